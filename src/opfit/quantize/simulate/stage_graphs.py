"""A stage as a graph of its own, to be changed freely."""

from __future__ import annotations

from opfit.ir.builder import clone, rebuild
from opfit.ir.graph import FLOAT32, FLOATS, Constant, Graph, Node, Origin, Value
from opfit.ir.types import code_of


def detach(graph: Graph) -> Graph:
    """A copy that computes in float32, in which each value bears its name in the stage's file."""
    values, _ = clone(graph, lambda value: _widened(value, graph.names[value]))
    inputs = {name: value.twin(name) for name, value in graph.inputs.items()}
    wide = {
        values[old]: _cast(inputs[name], values[old].twin()) for name, old in graph.inputs.items()
    }
    copy = rebuild(
        graph.with_outputs({k: values[y] for k, y in graph.outputs.items()}), _keep, wide
    )
    results = {name: _cast(y, graph.outputs[name].twin(name)) for name, y in copy.outputs.items()}
    return Graph(inputs, results, graph.domains)


def _keep(*_: Node) -> None:
    return None


def _widened(value: Value, name: str) -> Value:
    if value.dtype == FLOAT32 or value.dtype not in FLOATS:
        return Value(value.dtype, value.dims, name, value.constant)
    constant = value.constant and Constant(lambda: value.data.astype(FLOAT32))
    return Value(FLOAT32, value.dims, f"{name}/float32", constant)


def _cast(x: Value, y: Value) -> Value:
    if x.dtype == y.dtype:
        return x
    return Node("Cast", [x], {"to": code_of(y.dtype)}, [y], Origin((f"{y.name}/Cast",))).y
