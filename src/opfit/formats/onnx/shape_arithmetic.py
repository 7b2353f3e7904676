"""Finding the shape arithmetic that would fold to constants if the open sizes were pinned."""

from __future__ import annotations

from opfit.ir.graph import OPAQUE, Graph, Node, Value
from opfit.ir.schemas import PARAMETERS, RANDOM, schema

_ALWAYS_SIZED_BY_DATA = frozenset({"Compress", "Loop", "NonMaxSuppression", "NonZero", "Unique"})
_SIZING_INPUTS = {
    **dict.fromkeys(PARAMETERS.keys() - {"Clip", "CumSum", "Trilu"}, slice(1, None)),
    "ConstantOfShape": slice(1),
    "OneHot": slice(1, 2),
    "Range": slice(3),
}


def would_vanish(node: Node) -> bool:
    """Whether pinning would fold the node, or replace it by one of its branches."""
    return node.y.folds_once_pinned or (node.op == "If" and node.x.folds_once_pinned)


def mark_shape_arithmetic(graph: Graph) -> None:
    """The last step of an import: set `folds_once_pinned`, in subgraphs too."""
    if not all(value.static or value.dtype == OPAQUE for value in graph.inputs.values()):
        _mark(graph, set())


def sizes_by_data(node: Node) -> bool:
    """Whether the values that a node reads set the shape of its output."""
    sizing = node.inputs[_SIZING_INPUTS.get(node.op, slice(0))]
    is_computed = any(x and not (x.constant or x.folds_once_pinned) for x in sizing)
    return is_computed or node.op in _ALWAYS_SIZED_BY_DATA


def _mark(graph: Graph, sized_by_data: set[Value]) -> None:
    for node in graph.nodes:
        for body in node.bodies:
            for inner, outer in zip(reversed(body.captures), reversed(node.operands)):
                inner.folds_once_pinned = outer.folds_once_pinned
                sized_by_data.update([inner] * (outer in sized_by_data))
            _mark(body.graph, sized_by_data)
        if _would_fold(node, sized_by_data):
            for value in node.outputs:
                value.folds_once_pinned = True
        elif sizes_by_data(node) or not sized_by_data.isdisjoint(node.operands):
            sized_by_data.update(value for value in node.outputs if not value.static)


def _would_fold(node: Node, sized_by_data: set[Value]) -> bool:
    if node.op in ("Shape", "Size"):
        return node.x not in sized_by_data
    if node.op in RANDOM or not schema(node.op):
        return False
    activations = node.activations
    return bool(activations) and all(value.folds_once_pinned for value in activations)
