"""Cutting out the operators that onnxruntime does not know, so that the rest can be run.

On both sides, such a node's outputs become inputs, to be fed the same probes, and its inputs
become outputs, to be compared.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx

from opfit.analysis.work import macs
from opfit.errors import OpfitError
from opfit.formats.onnx.custom_types import shape_request
from opfit.ir.builder import rebuild
from opfit.ir.graph import FLOAT32, FLOATS, OPAQUE, Graph, Node, Value
from opfit.ir.schemas import schema, split_op
from opfit.ir.serialize import COMMON_OPSET, single_node_model
from opfit.ir.types import type_of
from opfit.session import RunError, Session


class CustomOps:
    def __init__(self, graph: Graph) -> None:
        known: dict[str, bool] = {}
        self.nodes = [node for node in graph.nodes if _is_unknown(node, known)]
        self._by_output = {value.name: node for node in self.nodes for value in node.outputs}
        self._by_name = {node.name: node for node in self.nodes}
        guessed = _guessed_types(graph) if self.nodes else {}
        self.fed = {
            port(node, "output", index): guessed.get(value, value)
            for node in self.nodes
            for index, value in enumerate(node.outputs)
        }
        self.compared = [
            port(node, "input", index) for node in self.nodes for index in _computed_inputs(node)
        ]

    def entries(self, stages: Iterable[Graph]) -> dict[str, Value]:
        """The computed floats that enter a stage with such a node. No error is seen beyond them."""
        hosts = (stage for stage in stages if not set(stage.nodes).isdisjoint(self.nodes))
        given = ((name, x) for stage in hosts for name, x in stage.inputs.items())
        return {name: x for name, x in given if x.producer and x.dtype in FLOATS}

    def cut_from(self, stage: Graph) -> Graph:
        """A stage in which the stand-ins are inputs."""
        nodes = set(stage.nodes).intersection(self.nodes)
        ports = {port(n, "output", i): y for n in nodes for i, y in enumerate(n.outputs)}
        if not ports:
            return stage
        opened = Graph(
            {**stage.inputs, **dict(sorted(ports.items()))}, stage.outputs, stage.domains
        )
        return rebuild(opened, lambda *_: None, {y: self.fed[n].twin() for n, y in ports.items()})

    def cut(self, graph: onnx.GraphProto) -> None:
        """Edit the original or a stage."""
        for position in reversed(range(len(graph.node) if self.nodes else 0)):
            proto = graph.node[position]
            node = self._by_output.get(next(iter(proto.output), "")) or self._by_name.get(
                proto.name
            )
            if node is None or split_op(node.op)[1] != proto.op_type:
                continue
            for index in _computed_inputs(node):
                read = graph.output.add(name=port(node, "input", index)).name
                graph.node.add(op_type="Identity", input=[proto.input[index]], output=[read])
            for index, name in enumerate(proto.output[: len(node.outputs)]):
                fed = port(node, "output", index)
                if name:
                    graph.input.add(name=fed, type=type_of(self.fed[fed]))
                    graph.node.add(op_type="Identity", input=[fed], output=[name])
            del graph.node[position]


def require_custom_shapes(graph: Graph, ahead_of: Callable[[Node], object] = macs) -> None:
    """Ask for the first missing shape that a layer, or another kind of node, depends on."""
    sources: dict[Value, tuple[str, str]] = {}
    for node in graph.nodes:
        request = next((sources[x] for x in node.operands if x in sources), None)
        if request and ahead_of(node):
            raise OpfitError(*request)
        if request := request or shape_request(node):
            sources.update((y, request) for y in node.outputs if y.dims is None)


def port(node: Node, side: str, index: int) -> str:
    return f"{side} {index} of {node.name}"


def _computed_inputs(node: Node) -> list[int]:
    return [i for i, value in enumerate(node.explicit_inputs) if value and not value.constant]


def _guessed_types(graph: Graph) -> dict[Value, Value]:
    """Whatever the file does not say of a tensor is taken from its node's first input."""
    guessed: dict[Value, Value] = {}
    for node in graph.nodes:
        first = next(iter(node.operands), Value(FLOAT32, None))
        like = guessed.get(first, first)
        for output in node.outputs:
            if output.dims is None and not output.opaque_type:
                dtype = next(d for d in (output.dtype, like.dtype, FLOAT32) if d != OPAQUE)
                guessed[output] = Value(dtype, like.dims, output.name)
    return guessed


def _is_unknown(node: Node, known: dict[str, bool]) -> bool:
    """Whether onnxruntime lacks this operator, or one in its subgraphs. `known` keeps answers."""
    if schema(node.op):
        return any(_is_unknown(inner, known) for body in node.bodies for inner in body.graph.nodes)
    if node.op not in known:
        known[node.op] = not node.bodies and _loads(node)
    return not known[node.op]


def _loads(node: Node) -> bool:
    count = len(node.outputs)
    model = single_node_model(
        node.op, node.inputs, node.attrs, count, lambda _: False, COMMON_OPSET
    )
    try:
        Session(model.SerializeToString())
    except RunError:
        return False
    return True
