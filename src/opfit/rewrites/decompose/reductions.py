"""Reductions from other reductions, from pools and from products."""

from __future__ import annotations

import math
from itertools import accumulate

import numpy as np

from opfit.analysis.bounds import bounds
from opfit.ir import params
from opfit.ir.graph import INT64, Node, Value
from opfit.ir.schemas import REDUCTIONS
from opfit.rewrites.base import (
    Rewriter,
    known,
    require,
    require_copies,
    require_float,
    require_table,
    rewrite,
)
from opfit.rewrites.decompose.norm_scaling import scaled_root
from opfit.rewrites.layout.layouts import Layout, by_role, enter, leave, stored_layout

_X = "x[2,3,4,5] | y = "
_SUMMED_IN_HALF = 64


def _count(node: Node) -> int:
    return node.x.size // node.y.size


def _reduce(b: Rewriter, op: str, x: Value, like: Node) -> Value:
    """Another reduction over the same axes, with the same shape of result."""
    axes = params.reduced_axes(like)
    return b.reshape(b.op(op, x, axes=axes), like.y.shape) if axes else x


def along(b: Rewriter, x: Value, axis: int, matrix: Value) -> Value:
    """`x` with one axis multiplied by a matrix, whose rows that axis indexes."""
    last = [*range(axis), *range(axis + 1, x.rank), axis]
    y = b.op("MatMul", b.transpose(x, last), matrix)
    return b.transpose(y, [last.index(index) for index in range(x.rank)])


@rewrite(
    ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"),
    exactness="exact",
    examples=["x[2,1,4] | y = ReduceMean<axes=[1], keepdims=0>(x)"],
)
def reduce_nothing(b: Rewriter, node: Node) -> Value:
    """A reduction over axes of size 1 is a Reshape."""
    require(_count(node) == 1, "there is something to reduce")
    return b.reshape(node.x, node.y.shape)


@rewrite(
    ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"),
    examples=[
        *(_X + f"{op}<axes=[1,3]>(x)" for op in ("ReduceL1", "ReduceL2", "ReduceSumSquare")),
        _X + "ReduceLogSumExp<axes=[2], keepdims=0>(x)",
        "+x[2,3] | y = ReduceLogSum(x)",
    ],
)
def reduce_by_sum(b: Rewriter, node: Node) -> Value:
    """Norms and logarithms of sums are a ReduceSum between elementwise nodes."""
    x = node.x
    match node.op:
        case "ReduceL1":
            return _reduce(b, "ReduceSum", b.op("Abs", x), node)
        case "ReduceLogSum":
            return b.op("Log", _reduce(b, "ReduceSum", x, node))
        case "ReduceLogSumExp":
            peak = _reduce(b, "ReduceMax", x, node)
            if not b.is_finite:  # A row of nothing but -inf must not have -inf taken off.
                peak = b.clip(peak, -b.largest(x.dtype), b.largest(x.dtype))
            shifted = b.op("Exp", b.sub(x, b.reshape(peak, params.kept_shape(node))))
            return b.add(b.op("Log", _reduce(b, "ReduceSum", shifted, node)), peak)
        case "ReduceL2" if b.arithmetic.is_half and (axes := params.reduced_axes(node)):
            return b.reshape(scaled_root(b, x, axes, 1, 0).unscaled(b), node.y.shape)
    squares = _reduce(b, "ReduceSum", b.mul(x, x), node)
    return b.op("Sqrt", squares) if node.op == "ReduceL2" else squares


@rewrite(
    "ReduceSum",
    "ReduceMean",
    examples=[_X + "ReduceSum<axes=[1]>(x)", _X + "ReduceMean<axes=[0,2], keepdims=0>(x)"],
)
def sum_or_mean(b: Rewriter, node: Node) -> Value:
    """A sum is a mean times the count, and the other way about."""
    require_float(node.x)
    other, power = ("ReduceMean", 1) if node.op == "ReduceSum" else ("ReduceSum", -1)
    x, factor = node.x, _count(node) ** power
    if b.arithmetic.is_half and factor < 1 / _SUMMED_IN_HALF:  # The sum could overflow.
        x, factor = b.mul(x, factor * _SUMMED_IN_HALF), 1 / _SUMMED_IN_HALF
    require(factor <= b.largest(x.dtype), "the floats cannot hold the count")
    return b.mul(_reduce(b, other, x, node), factor)


@rewrite("ReduceMin", "ArgMin", exactness="exact", examples=[_X + "ArgMin<axis=1>(x)"])
def min_by_negation(b: Rewriter, node: Node) -> Value:
    """A minimum is the maximum of the negation."""
    require_float(node.x)
    (y,) = b.emit(node.op.replace("Min", "Max"), [b.op("Neg", node.x)], node.attrs)
    return y if node.op == "ArgMin" else b.op("Neg", y)


@rewrite("ReduceSum", "ReduceMean", examples=[_X + "ReduceMean<axes=[1,2]>(x)"])
def reduce_as_product(b: Rewriter, node: Node) -> Value:
    """A sum or mean is a product with constant weights, which may become a 1x1 convolution."""
    require_float(node.x)
    kept, reduced = _kept_and_reduced(node)
    require_table(_count(node))
    layout = (*kept, sum(reduced, ()))
    weights = np.full((_count(node), 1), 1 / _count(node) if node.op == "ReduceMean" else 1)
    y = b.op("MatMul", enter(b, node.x, layout), b.constant(weights, node.x.dtype))
    return b.reshape(leave(b, y, layout, params.kept_shape(node)), node.y.shape)


def _kept_and_reduced(node: Node) -> tuple[Layout, Layout]:
    """The stored groups of the axes that stay, and of those that go."""
    axes = params.reduced_axes(node)
    parts = [by_role((group,), lambda atom: atom.axis in axes) for group in stored_layout(node.x)]
    kept, reduced = (tuple(part[side] for part in parts if side in part) for side in (False, True))
    return kept, reduced


@rewrite(
    "ReduceMean",
    "ReduceMax",
    examples=[_X + "ReduceMax<axes=[2,3]>(x)", _X + "ReduceMean<axes=[1], keepdims=0>(x)"],
)
def reduce_as_pool(b: Rewriter, node: Node) -> Value:
    """A mean or maximum is a global pool."""
    require_float(node.x)
    require(node.op == "ReduceMean" or b.is_finite, "a pool of -inf gives the lowest float")
    kept, reduced = _kept_and_reduced(node)
    layout = ((), sum(kept, ()), sum(reduced[:-1], ()), sum(reduced[-1:], ()))
    pool = "GlobalAveragePool" if node.op == "ReduceMean" else "GlobalMaxPool"
    y = b.op(pool, enter(b, node.x, layout))
    return b.reshape(leave(b, y, layout, params.kept_shape(node)), node.y.shape)


@rewrite(
    ("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"),
    phase="fallback",
    examples=[_X + "ReduceProd<axes=[1,3]>(x)"],
)
def reduce_by_halves(b: Rewriter, node: Node) -> Value:
    """A reduction joins one half of an axis with the other, again and again."""
    op = {"ReduceProd": "Mul", "ReduceSum": "Add"}.get(node.op, node.op.removeprefix("Reduce"))
    x = node.x
    for axis in params.reduced_axes(node):
        leftovers = []
        while (size := x.shape[axis]) > 1:
            half = size // 2
            leftovers += [b.slice(x, axis, size - 1, size) for _ in range(size % 2)]
            x = b.op(op, b.slice(x, axis, 0, half), b.slice(x, axis, half, 2 * half))
        for leftover in leftovers:
            x = b.op(op, x, leftover)
    return b.reshape(x, node.y.shape)


@rewrite(
    REDUCTIONS - {"ReduceL2", "ReduceLogSum", "ReduceSumSquare"},
    exactness="exact",
    examples=[_X + "ReduceMax<axes=[1], keepdims=0>(x)"],
)
def reduce_keeping_axes(b: Rewriter, node: Node) -> Value:
    """A reduction lists its axes and keeps them, and a Reshape drops them."""
    require(not node["keepdims"] or not node["axes"], "it does so already")
    require(params.reduced_axes(node), "it has no axes")
    with b.terminal():
        return _reduce(b, node.op, node.x, node)


@rewrite(
    "ArgMax",
    "ArgMin",
    exactness="exact",
    examples=["x[3,9] | t = Floor(x) y = ArgMax<axis=1, select_last_index=1>(t)"],
)
def last_index_by_reversal(b: Rewriter, node: Node) -> Value:
    """The last index of an extreme is the first, counted from the other end."""
    require(node["select_last_index"], "it takes the first")
    axis = params.axis(node)
    size = node.x.shape[axis]
    (index,) = b.like(node, b.slice(node.x, axis, size - 1, -size - 1, -1), select_last_index=None)
    return b.sub(size - 1, index)


def _first_peak_rank(b: Rewriter, x: Value, axis: int, last: bool) -> tuple[Value, Value]:
    """A distinct positive rank for each cell along an axis, and the greatest rank of a maximum."""
    size = x.shape[axis]
    counted = np.arange(1, size + 1)[:: 1 if last else -1]
    ranks = b.constant(counted.reshape([size] + [1] * (x.rank - 1 - axis)), x.dtype)
    is_peak = b.cast(b.op("GreaterOrEqual", x, b.op("ReduceMax", x, axes=(axis,))), x.dtype)
    return ranks, b.op("ReduceMax", b.mul(is_peak, ranks), axes=(axis,))


@rewrite(
    "ArgMax",
    "Hardmax",
    exactness="exact",
    phase="fallback",
    finite_only=True,
    examples=["x[3,9] | t = Floor(x) y = ArgMax<axis=1>(t)", _X + "Hardmax<axis=2>(x)"],
)
def arg_max_by_comparison(b: Rewriter, node: Node) -> Value:
    """The place of a maximum is found by comparing each cell with it."""
    require_float(node.x)
    axis, last = params.axis(node), bool(node.get("select_last_index"))
    size = node.x.shape[axis]
    require(b.holds_integers(size, node.x.dtype), "the floats cannot hold the index")
    ranks, best = _first_peak_rank(b, node.x, axis, last)
    if node.op == "Hardmax":
        return b.op("Relu", b.sub(1, b.op("Abs", b.sub(ranks, best))))
    index = b.clip(b.sub(best, 1) if last else b.sub(size, best), 0, size - 1)
    return b.carry(b.reshape(index, node.y.shape), INT64)


@rewrite("CumSum", finite_only=True, examples=[_X + "CumSum<axis=2, reverse=1, exclusive=1>(x)"])
def cumulative_sum_as_product(b: Rewriter, node: Node) -> Value:
    """CumSum is a product with a triangle of ones."""
    require_float(node.x)
    axis = params.axis(node)
    size = node.x.shape[axis]
    require_table(size * size)

    def triangle() -> np.ndarray:
        upper = np.triu(np.ones((size, size)), node["exclusive"])
        return upper.T if node["reverse"] else upper

    return along(b, node.x, axis, b.derive((size, size), node.x.dtype, triangle))


@rewrite(
    "CumSum", examples=[_X + "CumSum<axis=3>(x)", _X + "CumSum<axis=1, reverse=1, exclusive=1>(x)"]
)
def cumulative_sum_by_doubling(b: Rewriter, node: Node) -> Value:
    """CumSum adds the tensor to itself, shifted by 1, 2, 4 and so on."""
    axis = params.axis(node)
    y = shifted(b, node.x, axis, -1 if node["reverse"] else 1) if node["exclusive"] else node.x
    for power in range(math.ceil(math.log2(y.shape[axis]))):
        y = b.add(y, shifted(b, y, axis, (-1 if node["reverse"] else 1) * 2**power))
    return y


@rewrite(
    "CumProd",
    examples=[
        "x[2,5] #a=1 | y = CumProd<exclusive=1, reverse=1>(x, a)",
        "x[7,2] #a=0 | t = Sigmoid(x) y = CumProd<exclusive=1>(t, a)",
    ],
)
def cumulative_product_by_steps(b: Rewriter, node: Node) -> Value:
    """CumProd multiplies cell by cell, or by doubling where no partial product can overflow."""
    axis, sign = int(known(node.input(1)).item()) % node.x.rank, -1 if node["reverse"] else 1
    size = node.x.shape[axis]
    y = shifted(b, node.x, axis, sign, fill=1) if node["exclusive"] else node.x
    if bounds(node.x).within(-1, 1):
        for power in range(math.ceil(math.log2(size))):
            y = b.mul(y, shifted(b, y, axis, sign * 2**power, fill=1))
        return y
    require_copies(size)
    cells = [b.slice(y, axis, index, index + 1) for index in range(size)]
    return b.concat([*accumulate(cells[::sign], b.mul)][::sign], axis)


def shifted(b: Rewriter, x: Value, axis: int, by: int, fill: float | None = None) -> Value:
    """`x` moved toward the end of an axis, with zeros or a fill coming in."""
    return b.op("Pad", x, pads=params.axis_pads(x.rank, axis, by, -by), constant_value=fill)
