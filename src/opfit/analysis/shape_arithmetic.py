"""Finding the shape arithmetic that would fold to constants if the open sizes were pinned."""

from __future__ import annotations

from opfit.ir.graph import OPAQUE, Graph, Node, Value
from opfit.ir.schemas import PARAMETERS, RANDOM, schema

_PENDING = "pending"
_SIZED_BY_DATA = "sized by data"
_ALWAYS_SIZED_BY_DATA = frozenset({"Compress", "Loop", "NonMaxSuppression", "NonZero", "Unique"})
_SIZING_INPUTS = {
    **dict.fromkeys(PARAMETERS.keys() - {"Clip", "CumSum", "Trilu"}, slice(1, None)),
    "ConstantOfShape": slice(1),
    "OneHot": slice(1, 2),
    "Range": slice(3),
}


def is_pending(value: Value) -> bool:
    """Whether `mark_pending` found that the value depends on nothing but open sizes."""
    return _PENDING in value.facts


def would_vanish(node: Node) -> bool:
    """Whether pinning would fold the node, or replace it by one of its branches."""
    return is_pending(node.y) or (node.op == "If" and is_pending(node.x))


def mark_pending(graph: Graph) -> None:
    """Mark the values that pinning would make constant, in subgraphs too."""
    if not all(value.static or value.dtype == OPAQUE for value in graph.inputs.values()):
        _mark(graph)


def _mark(graph: Graph) -> None:
    for node in graph.nodes:
        for body in node.bodies:
            for inner, outer in zip(reversed(body.captures), reversed(node.operands)):
                inner.facts.update(dict.fromkeys(outer.facts.keys() & {_PENDING, _SIZED_BY_DATA}))
            _mark(body.graph)
        if _would_fold(node):
            for value in node.outputs:
                value.facts[_PENDING] = True
        elif _is_sized_by_data(node):
            for value in node.outputs:
                if not value.static:
                    value.facts[_SIZED_BY_DATA] = True


def _would_fold(node: Node) -> bool:
    if node.op in ("Shape", "Size"):
        return _SIZED_BY_DATA not in node.x.facts
    if node.op in RANDOM or not schema(node.op):
        return False
    activations = node.activations
    return bool(activations) and all(map(is_pending, activations))


def _is_sized_by_data(node: Node) -> bool:
    if node.op in _ALWAYS_SIZED_BY_DATA:
        return True
    sizing = node.inputs[_SIZING_INPUTS.get(node.op, slice(0))]
    if any(value and not (value.constant or is_pending(value)) for value in sizing):
        return True
    return any(_SIZED_BY_DATA in value.facts for value in node.operands)
