"""Pools with the padding, dilation, rank or size that a target does not take."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from opfit.ir import params
from opfit.ir.graph import Array, Node, Value
from opfit.ir.params import Window
from opfit.ir.schemas import POOLS
from opfit.rewrites.base import Rewriter, known, require, require_copies, require_float, rewrite
from opfit.rewrites.decompose.convolutions import padded

_X = "x[1,2,7,8] | y = "
_ODD = "<kernel_shape=[3,2], strides=[2,3], pads=[1,0,0,1], ceil_mode=1>(x)"
_STAGE_SIZES = range(64, 1, -1)


def _floor_window(node: Node) -> Window:
    """The window with as much padding at the ends as `ceil_mode` implies."""
    require(len(node.outputs) == 1, "it also gives indices")
    window = params.window(node)
    count = len(window.kernel)
    axes = zip(node.x.shape[2:], node.y.shape[2:], window.strides, window.spans, window.pads)
    needed = [(m - 1) * stride + span - n - start for n, m, stride, span, start in axes]
    ends = [
        max(0, need) if node["ceil_mode"] else end for need, end in zip(needed, window.pads[count:])
    ]
    return replace(window, pads=(*window.pads[:count], *ends))


def _taps_counted(node: Node) -> Array:
    """The divisor of each of an AveragePool's outputs."""
    window = params.window(node)
    count, counts = len(window.kernel), []
    for axis, (size, cells) in enumerate(zip(node.x.shape[2:], node.y.shape[2:])):
        before, after = window.pads[axis::count]
        starts = np.arange(cells) * window.strides[axis] - before
        taps = np.add.outer(starts, np.arange(window.kernel[axis]) * window.dilations[axis])
        low, high = (-before, size + after) if node["count_include_pad"] else (0, size)
        counts.append(((taps >= low) & (taps < high)).sum(axis=1))
    return np.asarray(reduce(np.multiply.outer, counts))


def _border_corrected(b: Rewriter, mean_with_zeros: Value, node: Node) -> Value:
    factor = math.prod(params.window(node).kernel) / np.maximum(_taps_counted(node), 1)
    return b.mul(mean_with_zeros, b.constant(factor, node.x.dtype))


@rewrite("AveragePool", examples=[_X + "AveragePool" + _ODD])
def average_counting_pads(b: Rewriter, node: Node) -> Value:
    """An AveragePool counts its padding, and a constant map corrects the border."""
    require(not node["count_include_pad"] or node["ceil_mode"], "it does so already")
    window = _floor_window(node)
    require(all(pad < k for pad, k in zip(window.pads, window.kernel * 2)), "it is all padding")
    y = b.op("AveragePool", node.x, **window.attributes(), count_include_pad=1)
    return _border_corrected(b, y, node)


@rewrite("AveragePool", examples=[_X + "AveragePool" + _ODD])
def average_after_pad(b: Rewriter, node: Node) -> Value:
    """An AveragePool's padding is a Pad of its own, and a constant map corrects the border."""
    window = _floor_window(node)
    require(any(window.pads), "it has no padding")
    inner = replace(window, pads=(0,) * len(window.pads))
    y = b.op("AveragePool", padded(b, node.x, window.pads), **inner.attributes())
    return _border_corrected(b, y, node)


@rewrite(
    "AveragePool",
    examples=[_X + "AveragePool<kernel_shape=[2,2], dilations=[2,3], pads=[1,1,1,1]>(x)"],
)
def average_as_conv(b: Rewriter, node: Node) -> Value:
    """An AveragePool is a depthwise convolution with equal weights."""
    window, channels = _floor_window(node), node.x.shape[1]
    weights = np.full((channels, 1, *window.kernel), 1 / math.prod(window.kernel), node.x.dtype)
    y = b.op("Conv", node.x, weights, **window.attributes(), group=channels)
    return _border_corrected(b, y, node)


@rewrite("MaxPool", exactness="exact", examples=[_X + "MaxPool" + _ODD])
def max_pool_without_ceil(b: Rewriter, node: Node) -> Value:
    """`ceil_mode` is more padding at the ends."""
    require(node["ceil_mode"], "it has no ceil_mode")
    return b.op("MaxPool", node.x, **_floor_window(node).attributes())


@rewrite(
    "MaxPool",
    exactness="exact",
    examples=[
        _X + "MaxPool<kernel_shape=[2,3], dilations=[2,2], pads=[1,2,1,0], strides=[1,2]>(x)"
    ],
)
def max_pool_as_shifts(b: Rewriter, node: Node) -> Value:
    """A dilated MaxPool is the Max of shifted copies, whose padding repeats a cell in reach."""
    window = _floor_window(node)
    require(max(window.dilations) > 1, "it is not dilated")
    require_copies(sum(window.kernel))
    y = node.x
    for axis, (size, cells) in enumerate(zip(node.x.shape[2:], node.y.shape[2:])):
        starts = np.arange(cells) * window.strides[axis] - window.pads[axis]
        taps = np.add.outer(starts, np.arange(window.kernel[axis]) * window.dilations[axis])
        inside = (taps >= 0) & (taps < size)
        require(inside.any(axis=1).all(), "a window sees only padding")
        first = np.where(inside, taps, size).min(axis=1, keepdims=True)
        last = np.where(inside, taps, -1).max(axis=1, keepdims=True)
        copies = [
            b.op("Gather", y, column, axis=axis + 2) for column in np.clip(taps, first, last).T
        ]
        y = b.op("Max", *copies)
    return y


@rewrite(
    "AveragePool",
    "MaxPool",
    examples=[
        "x[1,2,4,5,6] | y = MaxPool<kernel_shape=[2,3,2], strides=[2,1,2], pads=[0,1,0,1,1,0]>(x)",
        "x[2,2,4,5,6] | y = AveragePool<kernel_shape=[2,3,2], pads=[0,1,0,1,1,0]>(x)",
    ],
)
def pool_3d_in_two(b: Rewriter, node: Node) -> Value:
    """A 3-D pool is a 2-D one over each plane, then one along the depth."""
    require(node.x.rank == 5 and len(node.outputs) == 1, "it is not a plain 3-D pool")
    w = params.window(node)
    (_, _, depth, *plane), cells = node.x.shape, node.y.shape[3] * node.y.shape[4]
    flat = Window(w.kernel[1:], w.strides[1:], w.dilations[1:], (*w.pads[1:3], *w.pads[4:]))
    deep = Window(
        (w.kernel[0], 1), (w.strides[0], 1), (w.dilations[0], 1), (w.pads[0], 0, w.pads[3], 0)
    )
    (y,) = b.like(node, b.reshape(node.x, (1, -1, *plane)), **flat.attributes())
    (y,) = b.like(node, b.reshape(y, (1, -1, depth, cells)), **deep.attributes())
    return b.reshape(y, node.y.shape)


@rewrite(
    "AveragePool",
    "MaxPool",
    examples=[
        "x[1,1,2,300] | y = MaxPool<kernel_shape=[1,131], strides=[1,3], pads=[0,9,0,70]>(x)",
        "x[1,1,2,400] | y = AveragePool<kernel_shape=[2,130], strides=[1,65]>(x)",
    ],
)
def pool_in_stages(b: Rewriter, node: Node) -> Value:
    """A long pool is a shorter one and then another."""
    window = _floor_window(node)
    longest = max(window.kernel)
    require(longest > _STAGE_SIZES[0] and max(window.dilations) == 1, "it is short, or dilated")
    count, ones = len(window.kernel), (1,) * len(window.kernel)
    if node.op == "MaxPool":  # Windows may overlap, so any length can be halved.
        kernel = tuple(k // 2 + 1 if k == longest else 1 for k in window.kernel)
        pads = tuple(min(pad, k - 1) for pad, k in zip(window.pads, kernel * 2))
        rest = tuple(k - first + 1 for k, first in zip(window.kernel, kernel))
        first = Window(kernel, ones, ones, pads)
        second = Window(rest, window.strides, ones, tuple(a - c for a, c in zip(window.pads, pads)))
    else:  # The first stage's windows must tile those of the second.
        require(not any(window.pads), "it has padding")
        periods = [
            k if m == 1 else math.gcd(k, s)
            for k, s, m in zip(window.kernel, window.strides, node.y.shape[2:])
        ]
        kernel = tuple(next((n for n in _STAGE_SIZES if p % n == 0), 1) for p in periods)
        require(kernel[window.kernel.index(longest)] > 1, "no shorter window tiles it")
        first = Window(kernel, kernel, ones, (0, 0) * count)
        rest = tuple(k // n for k, n in zip(window.kernel, kernel))
        strides = tuple(math.ceil(s / n) for s, n in zip(window.strides, kernel))
        second = Window(rest, strides, ones, first.pads)
    (y,) = b.like(node, node.x, **first.attributes(), ceil_mode=None)
    return b.like(node, y, **second.attributes(), ceil_mode=None)[0]


@rewrite(
    "GlobalAveragePool",
    "GlobalMaxPool",
    choices=lambda _: (False, True),
    examples=[_X + "GlobalMaxPool(x)", _X + "GlobalAveragePool(x)"],
)
def global_pool_spelled_out(b: Rewriter, node: Node, as_pool: bool) -> Value:
    """A global pool is a reduction, or a pool as large as its input."""
    is_max = node.op == "GlobalMaxPool"
    if as_pool:
        return b.op(node.op.removeprefix("Global"), node.x, kernel_shape=node.x.shape[2:])
    return b.op("ReduceMax" if is_max else "ReduceMean", node.x, axes=tuple(range(2, node.x.rank)))


@rewrite(
    "LpPool",
    "GlobalLpPool",
    examples=[_X + "LpPool<kernel_shape=[2,3], pads=[1,0,0,1], p=3>(x)", _X + "GlobalLpPool(x)"],
)
def lp_pool_as_average(b: Rewriter, node: Node) -> Value:
    """An Lp pool is a root of the average of powers, times their count."""
    require_float(node.x)
    p, x = node["p"], node.x
    powers = b.op("Pow", b.op("Abs", x) if p % 2 else x, p)
    if node.op in POOLS:
        window = _floor_window(node)
        mean = b.op("AveragePool", powers, **window.attributes(), count_include_pad=1)
        count = math.prod(window.kernel)
    else:
        mean, count = b.op("GlobalAveragePool", powers), math.prod(x.shape[2:])
    return b.op("Pow", b.mul(mean, count), 1 / p)


@rewrite(
    "MaxRoiPool",
    exactness="exact",
    examples=[
        "x[2,3,7,8] #r=[[1.0,1.0,0.0,13.0,9.0],[0.0,8.0,5.0,30.0,5.0]] | "
        "y = MaxRoiPool<pooled_shape=[2,3], spatial_scale=0.5>(x, r)"
    ],
)
def roi_pool_as_gathers(b: Rewriter, node: Node) -> Value:
    """MaxRoiPool of constant boxes gathers each bin's cells, and takes their maximum."""
    boxes, parts = known(node.input(1)), []
    require_copies(len(boxes))
    require(b.is_finite, "it gives the lowest float for -inf")
    scaled = boxes[:, 1:] * np.float32(node["spatial_scale"])
    corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.int64)
    for sample, box in zip(boxes[:, 0].astype(int).tolist(), corners):
        y, filled = b.slice(node.x, 0, sample, sample + 1), []
        for axis, (start, end) in ((2, box[1::2]), (3, box[::2])):
            size, bins = node.x.shape[axis], node.y.shape[axis]
            edges = np.arange(bins + 1, dtype=np.float32) * np.float32(
                max(end - start + 1, 1) / bins
            )
            low = (np.floor(edges[:-1]).astype(int) + start).clip(0, size)
            high = (np.ceil(edges[1:]).astype(int) + start).clip(0, size)
            # A short bin repeats its last cell.
            cells = np.minimum(
                low[:, None] + np.arange(max((high - low).max(), 1)), high[:, None] - 1
            )
            y = b.op("Gather", y, cells.clip(0), axis=axis)
            y = b.op("ReduceMax", y, axes=(axis + 1,), keepdims=0)
            filled.append(high > low)
        parts.append(b.op("Where", np.outer(*filled), y, 0))
    return b.concat(parts, 0)
