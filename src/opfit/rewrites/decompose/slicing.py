"""Slices, pads, copies and block moves from one another."""

from __future__ import annotations

import math

import numpy as np

from opfit.ir import params
from opfit.ir.graph import Array, Node, Value
from opfit.rewrites.base import (
    Replacement,
    Rewriter,
    require,
    require_copies,
    require_float,
    require_table,
    rewrite,
)
from opfit.rewrites.layout.slice_hoisting import taken_by

_X = "x[2,4,6,6] | y = "
_WIDEST_CONCAT = 32


@rewrite("Split", exactness="exact", examples=["x[2,5] | y, z = Split<axis=1, split=[2,3]>(x)"])
def split_as_slices(b: Rewriter, node: Node) -> Replacement:
    """A Split is a Slice for each output."""
    axis = params.axis(node)
    parts = (taken_by(node, y)[axis] for y in node.outputs)
    return [b.slice(node.x, axis, part.start, part.stop) for part in parts]


@rewrite(
    "Slice",
    exactness="exact",
    examples=[_X + "Slice<starts=[1,-1], ends=[3,-9], axes=[1,3], steps=[1,-2]>(x)"],
)
def slice_axis_by_axis(b: Rewriter, node: Node) -> Value:
    """A Slice of several axes takes them one at a time."""
    taken, y = params.slices(node), node.x
    require(len(taken) > 1, "it cuts one axis")
    for axis, part in taken.items():
        y = b.slice(
            y, axis, part.start, part.stop if part.stop >= 0 else -y.shape[axis] - 1, part.step
        )
    return y


def _one_axis(node: Node) -> tuple[int, range]:
    taken = params.slices(node)
    require(len(taken) == 1 and node.y.size, "it does not cut just one axis")
    return next(iter(taken.items()))


@rewrite(
    "Slice",
    exactness="exact",
    examples=[_X + "Slice<starts=[-1], ends=[-9], axes=[3], steps=[-2]>(x)"],
)
def slice_as_gather(b: Rewriter, node: Node) -> Value:
    """A Slice is a Gather with constant indices."""
    axis, part = _one_axis(node)
    return b.op("Gather", node.x, np.array(part), axis=axis)


@rewrite(
    "Slice",
    exactness="exact",
    examples=[_X + "Slice<starts=[1], ends=[9], axes=[2], steps=[3]>(x)"],
)
def stride_by_reshape(b: Rewriter, node: Node) -> Value:
    """A Slice with a step takes one column of the axis, folded to rows as long as the step."""
    axis, part = _one_axis(node)
    require(part.step > 1, "it has no positive step")
    x, size, needed = node.x, node.x.shape[axis], len(part) * part.step
    start = max(0, min(part.start, size - needed))
    pads = params.axis_pads(x.rank, axis, -start, start + needed - size)
    shape = (*x.shape[:axis], len(part), part.step, *x.shape[axis + 1 :])
    rows = b.reshape(b.op("Pad", x, pads=pads), shape)
    column = part.start - start
    return b.reshape(b.slice(rows, axis + 1, column, column + 1), node.y.shape)


@rewrite(
    "Slice",
    exactness="exact",
    examples=[_X + "Slice<starts=[1,0], ends=[9,9], axes=[2,3], steps=[2,2]>(x)"],
)
def stride_as_pool(b: Rewriter, node: Node) -> Value:
    """A Slice with steps on an image is a MaxPool of one cell, with strides."""
    require_float(node.x)
    require(b.is_finite, "a pool of -inf gives the lowest float")
    taken = params.slices(node)
    steps = [taken[axis].step if axis in taken else 1 for axis in range(node.x.rank)]
    require(len(steps) == 4 and steps[:2] == [1, 1] and min(steps) > 0, "it is not spatial")
    require(max(steps) > 1 and node.y.size, "it has no step")
    starts = [part.start for part in taken.values()]
    ends = [min(part[-1] + part.step, node.x.shape[axis]) for axis, part in taken.items()]
    cropped = b.op("Slice", node.x, starts=starts, ends=ends, axes=tuple(taken))
    return b.op("MaxPool", cropped, kernel_shape=(1, 1), strides=steps[2:])


@rewrite(
    "Pad",
    exactness="exact",
    examples=[_X + "Pad<pads=[1,0,2,-1,0,1,-3,2], constant_value=1.5>(x)"],
)
def pad_axis_by_axis(b: Rewriter, node: Node) -> Value:
    """A Pad crops by a Slice, and pads one axis at a time."""
    widths, y = params.pad_widths(node), node.x
    require(sum(map(any, widths)) > 1 or min(node["pads"]) < 0 or node["axes"], "it pads one axis")
    for axis, (before, after) in enumerate(widths):
        require(min(before, 0) + min(after, 0) + y.shape[axis] > 0, "it crops everything")
        y = b.slice(y, axis, max(-before, 0), y.shape[axis] + min(after, 0))
    for axis, (before, after) in enumerate(widths):
        pads = params.axis_pads(y.rank, axis, max(before, 0), max(after, 0))
        (y,) = b.like(node, y, pads=pads, axes=None)
    return y


@rewrite(
    "Pad",
    exactness="exact",
    examples=[
        _X + "Pad<pads=[0,0,2,0,0,1,1,0], constant_value=1.5>(x)",
        *(
            _X + f'Pad<pads=[0,0,2,1,0,0,1,3], mode="{mode}">(x)'
            for mode in ("reflect", "edge", "wrap")
        ),
    ],
)
def pad_as_concat(b: Rewriter, node: Node) -> Value:
    """A Pad is a Concat with constants, or with cells of the input."""
    require(min(node["pads"]) >= 0, "it crops")
    y, mode = node.x, node["mode"]
    for axis, (before, after) in enumerate(params.pad_widths(node)):
        size = y.shape[axis]
        borders = []
        for width, side in ((before, slice(before)), (after, slice(before + size, None))):
            if width and mode == "constant":
                fill = np.array(node["constant_value"] or 0).astype(y.dtype)
                shape = (*y.shape[:axis], width, *y.shape[axis + 1 :])
                borders.append([Value.of(np.broadcast_to(fill, shape))])
            elif width:
                cells = np.pad(np.arange(size), (before, after), mode)[side]
                borders.append([b.op("Gather", y, cells, axis=axis)])
            else:
                borders.append([])
        y = b.concat([*borders[0], y, *borders[1]], axis)
    return y


@rewrite("Expand", exactness="exact", examples=["x[3,1] | y = Expand<shape=[2,3,4]>(x)"])
def expand_by_broadcast(b: Rewriter, node: Node) -> Value:
    """Expand is an Add of zeros."""
    x, shape = node.x, node.y.shape
    require(x.dtype.kind != "b", "booleans cannot be added")
    given = (1,) * (len(shape) - x.rank) + x.shape
    spread = [size if own == 1 else 1 for size, own in zip(shape, given)]
    require_table(math.prod(spread))
    zeros = Value.of(np.zeros(spread, x.dtype))
    return b.add(b.reshape(x, given), zeros)


@rewrite("Expand", exactness="exact", examples=["x[3,1] | y = Expand<shape=[2,3,4]>(x)"])
def expand_as_tile(b: Rewriter, node: Node) -> Value:
    """Expand is a Tile."""
    given = (1,) * (node.y.rank - node.x.rank) + node.x.shape
    repeats = [size // own for size, own in zip(node.y.shape, given)]
    return b.op("Tile", b.reshape(node.x, given), repeats=repeats)


@rewrite("Tile", exactness="exact", examples=["x[3,2] | y = Tile<repeats=[2,70]>(x)"])
def tile_as_concat(b: Rewriter, node: Node) -> Value:
    """Tile is a Concat of copies on each axis."""
    require(node.y.size, "it makes nothing")
    y = node.x
    for axis, count in enumerate(node["repeats"]):
        leftovers: list[Value] = []
        while count > _WIDEST_CONCAT:
            count, rest = divmod(count, _WIDEST_CONCAT)
            leftovers += [y] * rest
            y = b.concat([y] * _WIDEST_CONCAT, axis)
        y = b.concat([y] * count + leftovers, axis)
    return y


@rewrite(
    "Concat",
    exactness="exact",
    phase="fallback",
    examples=["a[2,1] c[2,2] | y = Concat<axis=1>(a, c, a, c, c)"],
)
def concat_in_halves(b: Rewriter, node: Node) -> Value:
    """A Concat of many inputs is one of two shorter ones."""
    parts, axis = node.operands, params.axis(node)
    require(len(parts) > 2, "it has two inputs")
    require_copies(len(parts))
    with b.terminal():
        while len(parts) > 1:
            parts = [b.concat(parts[i : i + 2], axis) for i in range(0, len(parts), 2)]
    return parts[0]


def _is_depth_first(node: Node) -> bool:
    return node.get("mode") in (None, "DCR")  # SpaceToDepth has no `mode` before onnx 1.23.


@rewrite(
    "DepthToSpace",
    "SpaceToDepth",
    exactness="exact",
    examples=[
        "x[2,8,2,3] | y = DepthToSpace<blocksize=2>(x)",
        'x[2,8,2,3] | y = DepthToSpace<blocksize=2, mode="CRD">(x)',
        _X + "SpaceToDepth<blocksize=3>(x)",
    ],
)
def blocks_as_transpose(b: Rewriter, node: Node) -> Value:
    """DepthToSpace and SpaceToDepth are a Transpose between Reshapes."""
    block, is_dcr = node["blocksize"], _is_depth_first(node)
    batch, channels, height, width = node.x.shape
    if node.op == "SpaceToDepth":
        shape = (batch, channels, height // block, block, width // block, block)
        order = (0, 3, 5, 1, 2, 4) if is_dcr else (0, 1, 3, 5, 2, 4)
    elif is_dcr:
        shape, order = (batch, block, block, -1, height, width), (0, 3, 4, 1, 5, 2)
    else:
        shape, order = (batch, -1, block, block, height, width), (0, 1, 4, 2, 5, 3)
    return b.reshape(b.transpose(b.reshape(node.x, shape), order), node.y.shape)


@rewrite(
    "DepthToSpace",
    exactness="exact",
    examples=['x[2,8,2,3] | y = DepthToSpace<blocksize=2, mode="CRD">(x)'],
)
def blocks_depth_first(b: Rewriter, node: Node) -> Value:
    """DepthToSpace in CRD order is one in DCR order, on reordered channels."""
    require(node["mode"] == "CRD", "it is in DCR order")
    order = np.arange(node.x.shape[1]).reshape(-1, node["blocksize"] ** 2).T.ravel()
    return b.like(node, b.op("Gather", node.x, order, axis=1), mode=None)[0]


@rewrite("SpaceToDepth", finite_only=True, examples=[_X + "SpaceToDepth<blocksize=2>(x)"])
def blocks_as_conv(b: Rewriter, node: Node) -> Value:
    """SpaceToDepth is a strided convolution whose weights pick one cell each."""
    require_float(node.x)
    block, channels, depth = node["blocksize"], node.x.shape[1], node.y.shape[1]
    require_table(depth * depth)
    picks: Array = np.eye(depth, dtype=node.x.dtype)
    if _is_depth_first(node):
        picks = picks.reshape(depth, block, block, channels).transpose(0, 3, 1, 2)
    weights, kernel = picks.reshape(depth, channels, block, block), (block, block)
    with b.terminal():
        return b.op("Conv", node.x, weights, kernel_shape=kernel, strides=kernel)


@rewrite("Trilu", exactness="exact", examples=[_X + "Trilu<k=1>(x)", _X + "Trilu<upper=0>(x)"])
def triangle_as_where(b: Rewriter, node: Node) -> Value:
    """Trilu is a Where with a constant condition."""
    require_table(math.prod(node.x.shape[-2:]))
    kept = (np.triu if node["upper"] else np.tril)(np.ones(node.x.shape[-2:], bool), node["k"] or 0)
    return b.op("Where", kept, node.x, 0)
