"""Operators that work along some axes, wherever those are stored."""

from __future__ import annotations

from opfit.formats.tflite.importer import Importer, converts
from opfit.formats.tflite.layout import Order, position
from opfit.formats.tflite.source import Operator
from opfit.ir.graph import BOOL, INT32, Value

_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "REDUCE_ALL": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_PROD": "ReduceProd",
    "SUM": "ReduceSum",
}
_LEAST_NORM = 1e-6


def _stored(g: Importer, op: Operator) -> tuple[Value, Order]:
    order = g.order(op, op.x)
    return g.read(op.x, order), order


def _without(g: Importer, op: Operator, order: Order, axes: list[int]) -> list[int]:
    return [n for axis, n in enumerate(g.shape(op.x)) if order.index(axis) not in axes]


@converts(*_REDUCTIONS, layout="any")
def _reduction(g: Importer, op: Operator) -> None:
    b, (y, order) = g.b, _stored(g, op)
    axes = sorted({position(order, axis) for axis in g.ints(op.input(1))})
    if op.op == "MEAN" and y.rank == 4 and axes == [2, 3] and y.dtype.kind == "f":
        y = b.op("GlobalAveragePool", y)
    elif axes:
        numbers = b.cast(y, INT32) if y.dtype == BOOL else y
        y = b.cast(b.op(_REDUCTIONS[op.op], numbers, axes=axes), y.dtype)
    g.write(op.y, y, order, shape=None if op.options["keep_dims"] else _without(g, op, order, axes))


@converts("ARG_MAX", "ARG_MIN")
def _arg_extreme(g: Importer, op: Operator) -> None:
    (x, order), [given] = _stored(g, op), g.ints(op.input(1))
    axis = position(order, given)
    y = g.b.cast(g.b.op(op.op.title().replace("_", ""), x, axis=axis), op.y.dtype)
    g.write(op.y, y, order, shape=_without(g, op, order, [axis]))


@converts("SOFTMAX", "LOG_SOFTMAX", layout="any")
def _softmax(g: Importer, op: Operator) -> None:
    x, order = _stored(g, op)
    if op.op == "SOFTMAX" and op.options["beta"] != 1:
        x = g.b.mul(x, op.options["beta"])
    g.write(op.y, g.b.op(op.op.title().replace("_", ""), x, axis=position(order, -1)), order)


@converts("L2_NORMALIZATION", layout="any")
def _l2_normalization(g: Importer, op: Operator) -> None:
    b, (x, order) = g.b, _stored(g, op)
    norm = b.op("ReduceL2", x, axes=[position(order, -1)])
    g.write(op.y, b.div(x, b.clip(norm, _LEAST_NORM, None)), order)


@converts("CUMSUM", layout="any")
def _cumulative_sum(g: Importer, op: Operator) -> None:
    (x, order), [axis] = _stored(g, op), g.ints(op.input(1))
    flags = {name: int(op.options[name]) for name in ("exclusive", "reverse")}
    g.write(op.y, g.b.op("CumSum", x, axis=position(order, axis), **flags), order)


@converts("TOPK_V2")
def _top_k(g: Importer, op: Operator) -> None:
    (x, order), [k] = _stored(g, op), g.ints(op.input(1))
    values, indices = g.b.emit("TopK", [x], {"k": k, "axis": position(order, -1)}, 2)
    g.write(op.y, values, order)
    g.write(op.outputs[1], g.b.cast(indices, op.outputs[1].dtype), order)
