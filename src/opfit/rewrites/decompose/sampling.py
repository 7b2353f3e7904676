"""Operators that sample at computed places, as a grid and a GridSample."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opfit.analysis.bounds import bounds
from opfit.ir.graph import Node, Value
from opfit.rewrites.base import Rewriter, require, require_table, rewrite

_MAX_ADAPTIVE_SAMPLES = 16
_ROIS = "#r=[[0.5,1.0,4.0,6.5],[-3.0,2.0,2.0,2.25],[3.0,3.0,12.0,9.0]] "


@rewrite(
    "AffineGrid",
    examples=[
        "t[2,2,3] #s=[2,1,4,5] | y = AffineGrid(t, s)",
        "t[1,3,4] #s=[1,1,2,3,4] | y = AffineGrid<align_corners=1>(t, s)",
    ],
)
def affine_grid_as_product(b: Rewriter, node: Node) -> Value:
    """An AffineGrid is a product with the constant grid of the identity."""
    sizes = node.y.shape[1:-1]
    require_table(math.prod(sizes) * node.x.shape[2])
    require(min(sizes) > 1 or not node["align_corners"], "an axis of one cell has no two corners")
    reaches = [1 if node["align_corners"] else 1 - 1 / size for size in sizes]
    axes = np.meshgrid(*(np.linspace(-r, r, n) for r, n in zip(reaches, sizes)), indexing="ij")
    points = np.stack([*reversed(axes), np.ones(sizes)]).reshape(len(sizes) + 1, -1)
    y = b.op("MatMul", node.x, b.constant(points, node.x.dtype))
    return b.reshape(b.transpose(y, (0, 2, 1)), node.y.shape)


def _sampled(b: Rewriter, x: Value, positions: Value, padding: str) -> Value:
    """`x` at positions that are given in cells, with the last axis of `x` first."""
    sizes = np.array(x.shape[:1:-1])
    step, start = (b.constant(each, x.dtype) for each in (2 / sizes, 1 / sizes - 1))
    return b.op("GridSample", x, b.add(b.mul(positions, step), start), padding_mode=padding)


@rewrite(
    "DeformConv",
    finite_only=True,
    examples=[
        "x[2,4,5,6] #w[6,2,2,3] o[2,24,3,4] #c[6] m[2,12,3,4] | y = DeformConv<group=2, "
        "offset_group=2, strides=[2,1], pads=[1,0,0,2], dilations=[1,2]>(x, w, o, c, m)"
    ],
)
def deform_conv_by_sampling(b: Rewriter, node: Node) -> Value:
    """A DeformConv samples its input for each tap, and is then a 1x1 convolution."""
    require(node.x.rank == 4, "it is not 2-D")
    x, weights, offsets = node.operands[:3]
    (batch, channels, *image), cells = x.shape, node.y.shape[2:]
    kernel, samples = weights.shape[2:], batch * node["offset_group"]
    taps, points = math.prod(kernel), math.prod(cells)
    require_table(2 * taps * points)
    strides, dilations, pads = (
        np.reshape((node[name] or (default,) * 2)[:2], (2, 1, 1))
        for name, default in (("strides", 1), ("dilations", 1), ("pads", 0))
    )
    home = np.indices(kernel).reshape(2, -1, 1) * dilations - pads
    home = home + np.indices(cells).reshape(2, 1, -1) * strides
    offsets = b.reshape(offsets, (samples, taps, 2, points))
    moved = b.add(offsets, b.constant(home.transpose(1, 0, 2), x.dtype))
    positions = b.concat([b.slice(moved, 2, 1, 2), b.slice(moved, 2, 0, 1)], 2)
    grouped = b.reshape(x, (samples, -1, *image))
    columns = _sampled(b, grouped, b.transpose(positions, (0, 1, 3, 2)), "zeros")
    if mask := node.input(4):
        columns = b.mul(columns, b.reshape(mask, (samples, 1, taps, points)))
    columns = b.reshape(columns, (batch, channels * taps, *cells))
    weights = b.reshape(weights, (weights.shape[0], -1, 1, 1))
    return b.op("Conv", columns, weights, node.input(3), kernel_shape=(1, 1), group=node["group"])


@rewrite(
    "RoiAlign",
    finite_only=True,
    examples=[
        "x[2,3,7,6] #i=[1,0,1] " + _ROIS + "| y = RoiAlign<output_height=2, output_width=3, "
        'coordinate_transformation_mode="output_half_pixel">(x, r, i)',
        "x[1,3,7,6] z[3,4] #i=[0,0,0] " + _ROIS + "| t = Tanh(z) s = Add(t, r) y = RoiAlign<"
        "output_height=3, output_width=2, sampling_ratio=2, spatial_scale=0.5>(x, s, i)",
    ],
)
def roi_align_by_sampling(b: Rewriter, node: Node) -> Value:
    """RoiAlign samples a grid in each bin, and takes the mean."""
    require(node["mode"] == "avg", "it takes the maximum")
    x, _, samples = node.operands
    count, channels, height, width = node.y.shape
    (rows, row_weights), (columns, column_weights) = (_bin_samples(b, node, a) for a in (2, 3))
    shape = (count, rows.shape[1], columns.shape[1], 1)
    coordinates = b.reshape(columns, (count, 1, -1, 1)), b.reshape(rows, (count, -1, 1, 1))
    positions = b.concat([b.op("Expand", each, shape=shape) for each in coordinates], 3)
    if x.shape[0] == 1:
        y = _sampled(b, x, b.reshape(positions, (1, -1, shape[2], 2)), "border")
        y = b.transpose(b.reshape(y, (channels, *shape[:3])), (1, 0, 2, 3))
    else:
        y = _sampled(b, b.op("Gather", x, samples), positions, "border")
    y = b.mul(y, b.reshape(row_weights, (count, 1, -1, 1)))
    y = b.mul(y, b.reshape(column_weights, (count, 1, 1, -1)))
    window = (shape[1] // height, shape[2] // width)
    return b.op("AveragePool", y, kernel_shape=window, strides=window)


def _bin_samples(b: Rewriter, node: Node, axis: int) -> Sequence[Value]:
    """The places along an axis and their weights, as [boxes, bins * samples].

    Every bin has as many as the largest needs. Those that it does not need weigh nothing.
    """
    rois, dtype, bins = node.operands[1], node.x.dtype, node.y.shape[axis]
    corners = b.mul(rois, node["spatial_scale"])
    start, end = (b.slice(corners, 1, first - axis, first - axis + 1) for first in (3, 5))
    extent = b.sub(end, start)
    if node["coordinate_transformation_mode"] == "half_pixel":
        start = b.sub(start, 0.5)
    else:
        extent = b.clip(extent, 1, None)
    step, most = b.div(extent, bins), node["sampling_ratio"]
    needed = b.constant(most, dtype)
    if not most:
        needed = b.op("Ceil", step)
        require(bounds(needed).high <= _MAX_ADAPTIVE_SAMPLES, "a box may need too many samples")
        most = max(int(bounds(needed).high), 1)
    home, within = (b.constant(each, dtype) for each in np.divmod(np.arange(bins * most), most))
    divisor = b.clip(needed, 1, None)
    places = b.add(start, b.mul(step, b.add(home, b.div(b.add(within, 0.5), divisor))))
    weights = b.mul(b.clip(b.sub(needed, within), 0, 1), b.div(most, divisor))
    for op, limit in (("GreaterOrEqual", -1), ("LessOrEqual", node.x.shape[axis])):
        weights = b.mul(weights, b.cast(b.op(op, places, limit), dtype))
    return places, weights
