"""Gathers and scatters: by slices where the indices are constant, and by products where not."""

from __future__ import annotations

import math

import numpy as np

from opfit.analysis.bounds import bounds
from opfit.ir import params
from opfit.ir.graph import FLOAT32, FLOATS, Array, DType, Node, Value
from opfit.rewrites.base import (
    Rewriter,
    known,
    require,
    require_copies,
    require_float,
    require_table,
    rewrite,
)
from opfit.rewrites.decompose.arithmetic import truncated
from opfit.rewrites.decompose.reductions import along

_X = "x[3,7,2] "
_PICKED = "z[4,7] | i = ArgMax<axis=1, keepdims=0>(z) "


def _constant_indices(node: Node) -> tuple[int, Array]:
    axis = params.axis(node)
    indices = known(node.inputs[1]).ravel().astype(np.int64)
    require(indices.size, "it takes nothing")
    return axis, indices % node.x.shape[axis]


@rewrite(
    "Gather",
    exactness="exact",
    examples=[
        _X + "#i=-1 | y = Gather<axis=1>(x, i)",
        _X + "#i=[[1,2,3],[6,6,0]] | y = Gather<axis=1>(x, i)",
    ],
)
def gather_as_slices(b: Rewriter, node: Node) -> Value:
    """A Gather with constant indices is a Concat of Slices, one for each run."""
    axis, indices = _constant_indices(node)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    require_copies(len(runs))
    spans = [(int(run[0]), int(run[-1]) + 1) for run in runs]
    b.expect(len(set(spans)) - 1, 2 * node.y.size * (len(spans) > 1))
    parts = {span: b.slice(node.x, axis, *span) for span in dict.fromkeys(spans)}
    return b.reshape(b.concat([parts[span] for span in spans], axis), node.y.shape)


@rewrite("Gather", exactness="exact", examples=[_X + "#i=[5,3,1] | y = Gather<axis=1>(x, i)"])
def gather_as_stride(b: Rewriter, node: Node) -> Value:
    """A Gather of evenly spaced constant indices is a Slice with a step."""
    axis, indices = _constant_indices(node)
    steps = set(np.diff(indices).tolist())
    require(len(steps) == 1 and not steps & {0, 1}, "the indices have no one step")
    step = steps.pop()
    end = int(indices[-1]) + (1 if step > 0 else -1 - node.x.shape[axis])
    return b.reshape(b.slice(node.x, axis, int(indices[0]), end, step), node.y.shape)


def one_hot(b: Rewriter, indices: Value, size: int, dtype: DType) -> Value:
    """A new last axis that is 1 at each index, counted from either end, and 0 elsewhere."""
    largest = 0 if indices.constant else size  # Constants fold before the device sees them.
    holds = size <= 2 ** np.finfo(dtype).nmant and b.holds_integers(largest, dtype)
    require(holds, "the floats cannot hold the indices")
    places = b.reshape(b.cast(indices, dtype), (*indices.shape, 1))
    cells = np.arange(size, dtype=dtype)
    hot = tent(b, b.sub(places, cells))
    return hot if bounds(indices).low >= 0 else b.add(hot, tent(b, b.sub(places, cells - size)))


def tent(b: Rewriter, distance: Value) -> Value:
    """1 at a distance of zero, falling evenly to 0 at a distance of one."""
    return b.op("Relu", b.sub(1, b.op("Abs", distance)))


@rewrite(
    "Gather",
    finite_only=True,
    examples=[
        _X + "#i=[4,0,0,6] | y = Gather<axis=1>(x, i)",
        _X + _PICKED + "y = Gather<axis=1>(x, i)",
    ],
)
def gather_as_product(b: Rewriter, node: Node) -> Value:
    """A Gather is a product with a matrix that holds a single 1 for each index."""
    x, indices = node.operands
    require_float(x)
    axis = params.axis(node)
    require_table(x.shape[axis] * indices.size)
    require(not x.constant or np.isfinite(x.data).all(), "the table is not finite")
    picks = one_hot(b, b.reshape(indices, [-1]), x.shape[axis], x.dtype)
    return b.reshape(along(b, x, axis, b.transpose(picks, (1, 0))), node.y.shape)


@rewrite(
    "GatherElements",
    finite_only=True,
    phase="fallback",
    examples=["x[4,7] z[4,7] | v, i = TopK<k=3>(z) y = GatherElements<axis=1>(x, i)"],
)
def gather_elements_as_sum(b: Rewriter, node: Node) -> Value:
    """GatherElements is a sum along the axis, weighted by a single 1 for each index."""
    x, indices = node.operands
    require_float(x)
    axis = params.axis(node)
    require_table(x.shape[axis] * indices.size)
    for other, size in enumerate(indices.shape):
        x = x if other == axis else b.slice(x, other, 0, size)
    order = [*range(axis), x.rank, *range(axis + 1, x.rank), axis]
    cells = b.transpose(b.reshape(x, (*x.shape, 1)), order)
    picked = b.mul(cells, one_hot(b, indices, x.shape[axis], x.dtype))
    return b.op("ReduceSum", picked, axes=(x.rank,), keepdims=0)


def _moved_cells(node: Node, *data: Value) -> Array:
    """Where each output cell comes from, among the cells of `data` laid end to end."""
    require_table(sum(x.size for x in (*data, node.y)))
    starts = np.cumsum([0, *(x.size for x in data)])
    numbered = {x: np.arange(at, at + x.size).reshape(x.shape) for x, at in zip(data, starts)}
    require(len(numbered) == len(data), "one tensor has two roles")
    (cells,) = Rewriter().like(node, *(numbered.get(x, x) for x in node.operands))
    return known(cells)


def gathered(b: Rewriter, data: list[Value], cells: Array) -> Value:
    """The given cells of `data` laid end to end, by a Gather along as short an axis as will do."""
    shape = cells.shape
    splits = [(i, j) for i in range(len(shape) + 1) for j in range(i, len(shape) + 1)]
    sizes = [(math.prod(shape[:i]), math.prod(shape[j:])) for i, j in splits]
    for outer, inner in sorted({*sizes, (1, 1)}, key=lambda pair: -pair[0] * pair[1]):
        if any(x.size % (outer * inner) for x in data):
            continue
        starts = np.cumsum([0, *(x.size for x in data)])
        blocks = [
            np.arange(at, at + x.size).reshape(outer, -1, inner) for x, at in zip(data, starts)
        ]
        numbered, wanted = np.concatenate(blocks, 1), cells.reshape(outer, -1, inner)
        rows = np.searchsorted(numbered[0, :, 0], wanted[0, :, 0]).clip(0, numbered.shape[1] - 1)
        if np.array_equal(numbered[:, rows], wanted):
            break
    joined = b.concat([b.reshape(x, (outer, -1, inner)) for x in data], 1)
    return b.reshape(b.op("Gather", joined, rows, axis=1), shape)


@rewrite(
    ("GatherElements", "GatherND", "ReverseSequence", "ScatterElements", "ScatterND"),
    ("Compress", "TensorScatter"),
    exactness="exact",
    examples=[
        _X + "#i=[[0,6],[2,-1]] | y = GatherND(x, i)",
        _X + "#i=[[2],[0]] u[2,7,2] | y = ScatterND(x, i, u)",
        "x[2,3] #i=[[2,0],[1,1]] | y = GatherElements<axis=1>(x, i)",
        "x[4,2] #n=[3,4] | y = ReverseSequence(x, n)",
        _X + "#keep=[true,false,true] | y = Compress<axis=1>(x, keep)",
        _X + 'u[3,2,2] #i=[6,0,3] | y = TensorScatter<mode="circular">(x, u, i)',
    ],
)
def constant_indexing_as_gather(b: Rewriter, node: Node) -> Value:
    """Any gather or scatter with constant indices is one plain Gather."""
    data, indices = [node.x, *node.operands[2:]], node.operands[1:2]
    if node.op == "TensorScatter":
        data, indices = node.operands[:2], node.operands[2:]
    require(all(x.constant for x in indices) and node.y.size, "the indices are not constant")
    require(node.get("reduction") in (None, "none"), "it combines values")
    return gathered(b, data, _moved_cells(node, *data))


@rewrite(
    "OneHot",
    exactness="exact",
    examples=[
        "#n=7 #v=[0.5,3.0] " + _PICKED + "y = OneHot<axis=0>(i, n, v)",
        "x[4,2] #n=3.0 #v=[0.0,1.0] | y = OneHot(x, n, v)",
    ],
)
def one_hot_by_arithmetic(b: Rewriter, node: Node) -> Value:
    """OneHot measures the distance from each index to each place."""
    indices, _, values = node.operands
    if indices.dtype in FLOATS:
        require(b.is_finite, "an index may be NaN")
        indices = truncated(b, indices)
    off, on = known(values).tolist()
    is_held = all(math.isfinite(value) and float(np.float32(value)) == value for value in (off, on))
    require(is_held, "floats cannot hold the two values")
    axis = node["axis"] % node.y.rank
    hot = one_hot(b, indices, node.y.shape[axis], FLOAT32)
    hot = b.transpose(hot, [*range(axis), indices.rank, *range(axis, indices.rank)])
    y = b.mul(hot, on)
    return b.carry(b.add(y, b.mul(b.sub(1, hot), off)) if off else y, node.y.dtype)


@rewrite(
    "NegativeLogLikelihoodLoss",
    finite_only=True,
    examples=[
        "x[4,7] +#w[7] " + _PICKED + "y = NegativeLogLikelihoodLoss(x, i, w)",
        'x[2,3,2] #i=[[0,-9],[2,1]] | y = NegativeLogLikelihoodLoss<reduction="none", '
        "ignore_index=-9>(x, i)",
        "x[3,4] #i=[1,3,0] | y = NegativeLogLikelihoodLoss<ignore_index=3>(x, i)",
    ],
)
def loss_as_weighted_sum(b: Rewriter, node: Node) -> Value:
    """A negative log likelihood is a sum, weighted by a single 1 for each label."""
    (x, labels), given = node.operands[:2], node.input(2)
    require_table(x.size)
    classes, ignored = x.shape[1], node["ignore_index"]
    weights = one_hot(b, labels, classes, x.dtype)
    if ignored is not None:
        is_ignored = b.reshape(b.op("Equal", labels, ignored), (*labels.shape, 1))
        weights = b.mul(weights, b.sub(1, b.cast(is_ignored, x.dtype)))
    weights = b.mul(weights, given) if given else weights
    weights = b.transpose(weights, (0, x.rank - 1, *range(1, x.rank - 1)))
    if node["reduction"] == "mean":
        weights = b.div(weights, b.op("ReduceSum", weights))
    axes = (1,) if node["reduction"] == "none" else tuple(range(x.rank))
    return b.op("ReduceSum", b.mul(x, b.op("Neg", weights)), axes=axes, keepdims=0)
