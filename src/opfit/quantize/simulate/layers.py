"""A stage as the device runs it: in layers, between which every tensor is rounded."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from opfit.analysis.idioms import find_idioms
from opfit.analysis.work import macs
from opfit.ir.graph import FLOAT32, Graph, Node, Value
from opfit.ir.schemas import RESHAPES
from opfit.quantize.weights.linear import Linear, linear
from opfit.targets.schemes import Scheme

_KEEP_SCALE = RESHAPES | {
    *("DepthToSpace", "Expand", "Gather", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin"),
    *("Relu", "Slice", "SpaceToDepth", "Split", "Tile", "Transpose"),
}
"""Each output element is an input element or zero, so the input's scale holds it exactly."""
_FIRST_PARAMETER = {
    "BatchNormalization": 3,
    "DequantizeLinear": 1,
    "OneHot": 0,
    "Pow": 1,
    "QuantizeLinear": 1,
}
"""The input from which constants configure the operator, and are not tensors on the device."""


@dataclass(frozen=True, eq=False)
class Layer:
    """A node and those fused into it. A layer of no nodes brings an input into the stage."""

    stage: int
    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    """Those computed at run time."""
    outputs: tuple[Value, ...]
    linear: Linear | None = None
    idiom: str | None = None
    keeps_scale: bool = False

    @property
    def name(self) -> str:
        return self.nodes[0].name if self.nodes else self.outputs[0].name

    @property
    def op(self) -> str:
        return self.idiom or "+".join(node.op for node in self.nodes) or "Input"

    @cached_property
    def macs(self) -> int:
        return sum(map(macs, self.nodes))

    @cached_property
    def made(self) -> tuple[Value, ...]:
        """The outputs, and the tensors between its nodes."""
        return (*(node.y for node in self.nodes[:-1]), *self.outputs)

    @cached_property
    def constants(self) -> list[Value]:
        """The constants that the device stores. An idiom's are part of its function."""
        if self.idiom:
            return []
        stored = (v for node in self.nodes for v in node.inputs[: _FIRST_PARAMETER.get(node.op)])
        return [v for v in dict.fromkeys(stored) if v and v.constant and v.dtype == FLOAT32]


def find_layers(graph: Graph, stage: int, scheme: Scheme, fixed: Collection[Value]) -> list[Layer]:
    """The layers, producers first. The values in `fixed` already have scales, and end a layer."""
    groups: dict[Node, tuple[tuple[Node, ...], str | None]] = {}
    for idiom in find_idioms(graph):
        if idiom.name in scheme.idioms and not any(n.y in fixed for n in idiom.nodes[:-1]):
            groups.update(dict.fromkeys(idiom.nodes, (tuple(idiom.nodes), idiom.name)))
    layers = []
    for node in graph.nodes:
        if not node.activations and node.y.constant:
            continue  # The DequantizeLinear of a weight.
        if node not in groups:
            follower = graph.sole_consumer(node.y) if node.y not in fixed else None
            fuses = follower and follower not in groups and _fuses(node, follower, scheme)
            fused = (node, follower) if follower and fuses else (node,)
            groups.update(dict.fromkeys(fused, (fused, None)))
        nodes, name = groups[node]
        if node is nodes[-1]:
            layers.append(_layer(stage, nodes, name, fixed))
    return layers


def _fuses(node: Node, follower: Node, scheme: Scheme) -> bool:
    if follower.op not in scheme.fusions.get(node.op, ()) or follower.activations != [node.y]:
        return False
    if follower.op == "Add":
        return follower.y.dims == node.y.dims and linear(node, _addend(follower)) is not None
    return True


def _addend(add: Node) -> Value:
    return next(value for value in add.operands if value.constant)


def _layer(
    stage: int, nodes: tuple[Node, ...], idiom: str | None, fixed: Collection[Value]
) -> Layer:
    first, last = nodes[0], nodes[-1]
    inner = {node.y for node in nodes}
    inputs = tuple(dict.fromkeys(v for n in nodes for v in n.activations if v not in inner))
    if idiom:
        return Layer(stage, nodes, inputs, last.outputs, idiom=idiom)
    added = _addend(last) if last is not first and last.op == "Add" else None
    moves = first.op in _KEEP_SCALE or (first.op == "Resize" and first["mode"] == "nearest")
    keeps_scale = moves and inputs == (first.x,) and first.y not in fixed and last is first
    return Layer(stage, nodes, inputs, last.outputs, linear(first, added), None, keeps_scale)
