"""A quantized stage in the forms that vendors' tools read, where the standard one will not do."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import FLOAT16, FLOAT32, Graph, Node, Origin, Value
from opfit.ir.types import code_of
from opfit.quantize.qdq.stage import QuantizedStage


def with_batch(shape: Sequence[int]) -> tuple[int, ...]:
    """For a tool that takes an input's first axis for the batch, and makes it 1."""
    if len(shape) > 1 and shape[0] == 1:
        return tuple(shape)
    return (1, *(shape or (1,)))


def with_batches(graph: Graph) -> Graph:
    """Each input that lacks a leading 1 gets one, and a Reshape behind it. Its bytes stay."""
    inputs, views = dict(graph.inputs), {}
    for name, x in graph.inputs.items():
        if with_batch(x.shape) != x.shape:
            inputs[name] = Value(x.dtype, with_batch(x.shape), name)
            views[x] = Builder().reshape(inputs[name], x.shape)
            views[x].name = unbatched(name)
    if not views:
        return graph
    return Graph(inputs, rebuild(graph, lambda *_: None, views).outputs, graph.domains)


def unbatched(name: str) -> str:
    return f"{name}/unbatched"


def integers_only(stage: QuantizedStage) -> QuantizedStage:
    """Without the roundings to 16-bit floats, which a tool is told of in some other way."""
    return replace(
        stage,
        encodings={key: e for key, e in stage.encodings.items() if not e.is_float},
        conversions={key: e for key, e in stage.conversions.items() if not e.is_float},
    )


def in_float16(graph: Graph, nodes: Collection[Node], half_borders: bool = False) -> Graph:
    """The graph with some nodes computing in float16, and Casts only where they meet the rest."""
    builder = Builder()
    forms: dict[tuple[Value | None, Any], Value] = {}

    def form(value: Value, is_half: bool) -> Value:
        """The value as a node of that type reads it."""
        dtype = FLOAT16 if is_half and value.dtype == FLOAT32 else value.dtype
        if (value, dtype) not in forms:
            made = forms.get((value, None), value)
            builder.origin = Origin((f"{graph.names[value]}/Cast",))
            forms[value, dtype] = builder.cast(made, dtype)
        return forms[value, dtype]

    def retyped(value: Value, is_half: bool) -> Value:
        is_changed = is_half and value.dtype == FLOAT32
        twin = Value(FLOAT16, value.dims, value.name) if is_changed else value.twin()
        twin.constant = value.constant
        return forms.setdefault((value, None), twin)

    inputs = {name: retyped(value, half_borders) for name, value in graph.inputs.items()}
    for node in graph.nodes:
        is_half = node in nodes and not node.op.lower().endswith("quantizelinear")
        operands = [value and form(value, is_half) for value in node.inputs]
        outputs = [retyped(value, is_half) for value in node.outputs]
        attrs = {**node.attrs, "to": code_of(outputs[0].dtype)} if node.op == "Cast" else node.attrs
        Node(node.op, operands, attrs, outputs, node.origin)
    outputs_by_name = {name: form(value, half_borders) for name, value in graph.outputs.items()}
    return Graph(inputs, outputs_by_name, graph.domains)
