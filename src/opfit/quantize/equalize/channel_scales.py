"""Multiplications by one, put where they let equalization give each channel a scale of its own.

A gate `x * sigmoid(x)` does not commute with a factor, but `x * sigmoid(k * x)` does, for k takes
it back. A gain beside a product does the same for any neighbour, at the neighbour's precision.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from opfit.analysis.idioms import find_idioms
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import FLOAT32, Array, Graph, Node, Value

ADD_SCALES, FOLD_GATES = "add-channel-gains", "fold-hard-sigmoid"
_CLOSED_SIGMOID = -9.0


@dataclass(frozen=True, slots=True)
class ChannelScale:
    place: Literal["gate", "before", "after"]
    """On a gate's input; on a tensor as products read it; on a tensor as it is made."""
    tensor: str
    axis: int

    @property
    def name(self) -> str:
        """Of the constant."""
        return f"{self.tensor}/gain_{self.place}"


def gate_scales(graph: Graph) -> Iterator[ChannelScale]:
    """A gain for each HardSwish and Swish that follows a convolution."""
    inputs = [node.x for node in graph.nodes if _is_gated(node)]
    inputs += [idiom.x for idiom in find_idioms(graph) if idiom.name in ("HardSwish", "Swish")]
    for x in inputs:
        if x.made_by("Conv", "ConvTranspose") and x.shape[1] > 1:
            yield ChannelScale("gate", x.name, 1)


def insert_scales(
    graph: Graph, scales: Collection[ChannelScale], is_legal: Callable[[Node], bool]
) -> Graph:
    """The graph with those of the gains that the target takes, as a Mul or else as a Conv."""
    wanted = {(scale.place, scale.tensor): scale for scale in scales}
    builder, made = Builder(), dict[ChannelScale, Value]()

    def gained(x: Value, scale: ChannelScale | None, node: Node) -> Value:
        if scale and scale not in made:
            builder.origin = node.origin.through(ADD_SCALES)
            shape = [size if axis == scale.axis else 1 for axis, size in enumerate(x.shape)]
            ones = np.ones(shape, FLOAT32)
            y = builder.mul(x, Value.of(ones, scale.name))
            if y.producer and not is_legal(y.producer) and (x.rank, scale.axis) == (4, 1):
                filters = Value.of(ones.swapaxes(0, 1), scale.name)
                y = builder.op("Conv", x, filters, group=ones.size, kernel_shape=(1, 1))
            y.name = f"{scale.name}/Mul"
            made[scale] = y if y.producer and is_legal(y.producer) else x
        return made[scale] if scale else x

    def replace(old: Node, node: Node) -> Sequence[Value]:
        name = old.operands[0].name if old.operands else ""
        gate = wanted.get(("gate", name))
        if gate and _is_gated(node):
            opened = _open_gate(builder, node, gained(node.x, gate, node))
            return [opened[-1].y] if all(map(is_legal, opened)) else node.outputs
        product = graph.sole_consumer(old.y) if gate else None
        if product and node.op in ("HardSigmoid", "Sigmoid") and is_legal(product):
            node = node.with_inputs([gained(node.x, gate, node)])
        elif node.op in ("Conv", "ConvTranspose", "Gemm", "MatMul") and node.operands[1].constant:
            x = gained(node.x, wanted.get(("before", name)), node)
            node = node.with_inputs([x, *node.inputs[1:]])
        if after := wanted.get(("after", node.y.name)):
            node = node.with_inputs(node.inputs)
            y = gained(node.y, after, node)
            y.name, node.y.name = node.y.name, y.name  # The name stays with the unscaled values.
            return [y]
        return node.outputs

    return rebuild(graph, replace) if scales else graph


def scale_names(graph: Graph) -> set[str]:
    """Of the constants that `insert_scales` put into a graph."""
    added = (node for node in graph.nodes if ADD_SCALES in node.origin.rewrites)
    return {value.name for node in added for value in node.operands if value.constant}


def unscaled_name(x: Value) -> str:
    """Of the tensor that held the same numbers before `insert_scales`."""
    return re.sub(r"(/gain_(gate|before|after)/Mul)+$", "", x.name)


def _is_gated(node: Node) -> bool:
    return node.op == "HardSwish" or (node.op == "Swish" and node["alpha"] == 1)


def _open_gate(builder: Builder, node: Node, gained: Value) -> list[Node]:
    builder.origin = node.origin.through(ADD_SCALES)
    if node.op == "HardSwish":
        gate = builder.op("HardSigmoid", gained, alpha=1 / 6, beta=0.5)
    else:
        gate = builder.op("Sigmoid", gained)
    gate.name = f"{node.y.name}/gate"
    y = builder.mul(node.x, gate)
    y.name = node.y.name
    return [value.producer for value in (gate, y) if value.producer]


def fold_gates(graph: Graph, is_legal: Callable[[Node], bool]) -> Graph:
    """A Conv and its HardSigmoid as a Conv and a Clip, so that a nearly shut gate is near zero."""
    builder = Builder()

    def replace(old: Node, node: Node) -> Sequence[Value] | None:
        conv = node.op == "HardSigmoid" and graph.sole_consumer(old.x) and node.x.made_by("Conv")
        if not conv or conv.activations != [conv.x] or len(conv.operands) < 3:
            return None
        builder.origin = conv.origin.through(FOLD_GATES)
        weight, bias = conv.operands[1:]
        weight = Value.of(weight.data * node["alpha"], weight.name)
        bias = Value.of(bias.data * node["alpha"] + node["beta"], bias.name)
        (ramp,) = builder.like(conv, conv.x, weight, bias)
        builder.origin, ramp.name = node.origin.through(FOLD_GATES), conv.y.name
        gate = builder.clip(ramp, 0.0, 1.0)
        return [gate] if gate.producer and is_legal(gate.producer) else None

    return rebuild(graph, replace)


def gate_floors(graph: Graph) -> dict[Value, Array]:
    """For each gated tensor, the values below which its gate is shut, so that none matter."""
    floors = {}
    for node in graph.nodes:
        scale = node.op in ("HardSigmoid", "Sigmoid") and node.x.made_by("Mul")
        if scale and ADD_SCALES in scale.origin.rewrites:
            product = graph.sole_consumer(node.y)
            if product and {*graph.consumers[scale.x]} == {scale, product}:
                shut = _CLOSED_SIGMOID if node.op == "Sigmoid" else -node["beta"] / node["alpha"]
                floors[scale.x] = shut / scale.operands[1].data
    return floors
