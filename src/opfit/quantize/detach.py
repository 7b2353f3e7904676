"""A stage as a graph of its own, to be changed freely."""

from __future__ import annotations

from typing import Any

from opfit.ir.graph import FLOAT32, FLOATS, Constant, Graph, Node, Origin, Value
from opfit.ir.types import code_of


def detach(graph: Graph) -> Graph:
    """A copy that computes in float32, in which each value bears its name in the stage's file."""
    names = graph.names
    new: dict[Value | None, Any] = {None: None}
    inputs = {name: value.twin(name) for name, value in graph.inputs.items()}
    for value, given in zip(graph.inputs.values(), inputs.values()):
        new[value] = _cast(given, _widened(given, given.name))
    for node in graph.nodes:
        for value in node.operands:
            if value not in new:
                new[value] = _widened(value, names[value])
        outputs = [_widened(value, names[value]) for value in node.outputs]
        attrs = {**node.attrs, "to": code_of(outputs[0].dtype)} if node.op == "Cast" else node.attrs
        copy = Node(node.op, [new[value] for value in node.inputs], attrs, outputs, node.origin)
        copy.idiom = node.idiom
        new.update(zip(node.outputs, outputs))
    results = {name: _cast(new.get(v, v), v.twin(name)) for name, v in graph.outputs.items()}
    return Graph(inputs, results, graph.domains)


def _widened(value: Value, name: str) -> Value:
    if value.dtype == FLOAT32 or value.dtype not in FLOATS:
        return Value(value.dtype, value.dims, name, value.constant)
    constant = value.constant and Constant(lambda: value.data.astype(FLOAT32))
    return Value(FLOAT32, value.dims, f"{name}/float32", constant)


def _cast(x: Value, y: Value) -> Value:
    if x.dtype == y.dtype:
        return x
    return Node("Cast", [x], {"to": code_of(y.dtype)}, [y], Origin((f"{y.name}/Cast",))).y
