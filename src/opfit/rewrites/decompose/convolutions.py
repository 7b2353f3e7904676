"""Convolutions of the ranks, groups, strides and sizes that a target does not take."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from opfit.ir import params
from opfit.ir.graph import Array, Node, Value
from opfit.ir.params import Window
from opfit.rewrites.base import Rewriter, require, require_copies, require_table, rewrite
from opfit.rewrites.decompose.normalizations import per_channel

_CONVS = ("Conv", "ConvTranspose")
_GROUPED = "x[1,4,5,5] #w[6,2,3,3] #c[6] | y = Conv<group=2, pads=[1,0,1,1]>(x, w, c)"
_GROUPED_TRANSPOSE = "x[1,4,3,3] #w[4,3,2,2] #c[6] | y = ConvTranspose<group=2>(x, w, c)"
_TILE_SIZES = (13, 7, 2, 1)


def padded(b: Rewriter, x: Value, pads: Sequence[int], value: float = 0) -> Value:
    """`x` with its spatial axes padded as a window's `pads` say. Negative widths crop."""
    count = len(pads) // 2
    widths = (0, 0, *pads[:count], 0, 0, *pads[count:])
    return b.op("Pad", x, pads=widths, constant_value=value or None)


def shifted_part(
    b: Rewriter, x: Value, starts: Sequence[int], sizes: Sequence[int], steps: Sequence[int]
) -> Value:
    """From each spatial axis, so many cells from a start, in steps."""
    ends = [start + (size - 1) * step + 1 for start, size, step in zip(starts, sizes, steps)]
    axes = tuple(range(2, x.rank))
    return b.op("Slice", x, starts=tuple(starts), ends=ends, axes=axes, steps=tuple(steps))


def with_bias(b: Rewriter, y: Value, node: Node) -> Value:
    bias = node.input(2)
    return b.add(y, per_channel(b, bias, y.rank)) if bias else y


@rewrite(_CONVS, examples=["x[1,2,4,4] #w[3,2,3,3] c[3] | y = Conv(x, w, c)"])
def bias_as_add(b: Rewriter, node: Node) -> Value:
    """A bias that is computed at run time is added after the convolution."""
    require(node.input(2) in node.activations, "the bias is absent or constant")
    return with_bias(b, b.like(node, *node.inputs[:2])[0], node)


@rewrite(_CONVS, examples=[_GROUPED, _GROUPED_TRANSPOSE])
def conv_for_each_group(b: Rewriter, node: Node) -> Value:
    """A grouped convolution is one for each group, between Slices and a Concat."""
    groups = node["group"]
    require(groups > 1, "it has one group")
    require_copies(4 * groups)
    b.expect(groups, 3 * node.y.size)

    def part(x: Value, axis: int, index: int) -> Value:
        size = x.shape[axis] // groups
        return b.slice(x, axis, index * size, (index + 1) * size)

    parts = [
        b.like(node, part(node.x, 1, g), *(part(x, 0, g) for x in node.operands[1:]), group=None)[0]
        for g in range(groups)
    ]
    return b.concat(parts, 1)


def _merge_counts(node: Node) -> list[int]:
    groups = node["group"]
    require(groups > 1 and node.operands[1].constant, "it has one group, or computed weights")
    return sorted({groups, next(n for n in range(2, groups + 1) if groups % n == 0)}, reverse=True)


@rewrite(_CONVS, choices=_merge_counts, finite_only=True, examples=[_GROUPED, _GROUPED_TRANSPOSE])
def merge_groups(b: Rewriter, node: Node, count: int) -> Value:
    """Groups of a convolution are joined, with zeros between them in the weights."""
    weights = node.operands[1]
    first, second, *kernel = weights.shape
    groups = node["group"]
    require_table(weights.size * count)

    def blocks(w: Array) -> Any:
        w = w.reshape(groups // count, count, first // groups, 1, second, -1)
        return w * np.eye(count, dtype=w.dtype).reshape(1, count, 1, count, 1, 1)

    wide = b.derive((first, second * count, *kernel), weights.dtype, blocks, weights)
    with b.terminal():
        return b.like(node, node.x, wide, node.input(2), group=groups // count)[0]


@rewrite(
    "Conv",
    choices=lambda node: [
        size for size in _TILE_SIZES if size == 1 or size < max(params.window(node).kernel)
    ],
    examples=[
        "x[1,2,20,9] #w[4,1,15,2] #c[4] | y = Conv<group=2, pads=[3,0,1,2], strides=[1,2], "
        "dilations=[1,3]>(x, w, c)"
    ],
)
def conv_in_tiles(b: Rewriter, node: Node, tile: int) -> Value:
    """A large or dilated kernel is cut in tiles, each applied to a shifted input, and summed."""
    window, sizes = params.window(node), node.y.shape[2:]
    require(max(*window.kernel, *window.strides) > 1 or any(window.pads), "it is one tile")
    tiles = [math.ceil(k / math.ceil(k / tile)) for k in window.kernel]
    corners = list(itertools.product(*(range(0, k, t) for k, t in zip(window.kernel, tiles))))
    require_copies(len(corners))
    b.expect(2 * len(corners) - 1, (4 * len(corners) - 3) * node.y.size)
    x, ones = padded(b, node.x, window.pads), (1,) * len(sizes)
    terms: list[Value] = []
    for corner in corners:
        kernel = tuple(min(t, k - c) for t, k, c in zip(tiles, window.kernel, corner))
        starts = [c * d for c, d in zip(corner, window.dilations)]
        if tile == 1:
            own = Window(kernel, ones, ones, (0, 0) * len(sizes))
            part = shifted_part(b, x, starts, sizes, window.strides)
        else:
            own = Window(kernel, window.strides, window.dilations, (0, 0) * len(sizes))
            needed = [(n - 1) * s + span for n, s, span in zip(sizes, own.strides, own.spans)]
            part = shifted_part(b, x, starts, needed, ones)
        weights = shifted_part(b, node.operands[1], corner, kernel, ones)
        bias = None if terms else node.input(2)
        terms.append(b.op("Conv", part, weights, bias, **own.attributes(), group=node["group"]))
    return reduce(b.add, terms)


@rewrite(
    "Conv",
    examples=[
        "x[2,4,3,3] w[6,2,1,1] #c[6] | y = Conv<group=2>(x, w, c)",
        "x[1,4,3,3] #w[4,1,1,1] | y = Conv<group=4>(x, w)",
    ],
)
def pointwise_conv_as_product(b: Rewriter, node: Node) -> Value:
    """A 1x1 convolution is a MatMul, or a Mul where it is depthwise."""
    window = params.window(node)
    require(max(*window.kernel, *window.strides) == 1 and not any(window.pads), "it is not 1x1")
    x, weights = node.operands[:2]
    groups = node["group"]
    if weights.size == groups:
        return with_bias(b, b.mul(x, per_channel(b, weights, x.rank)), node)
    matrices = b.reshape(weights, (groups, -1, weights.shape[1]))
    y = b.op("MatMul", matrices, b.reshape(x, (x.shape[0], groups, weights.shape[1], -1)))
    return with_bias(b, b.reshape(y, node.y.shape), node)


@rewrite(
    "Conv",
    finite_only=True,
    examples=[
        "x[1,4,9,8] #w[6,2,3,4] #c[6] | y = Conv<group=2, strides=[3,2], pads=[1,0,0,1]>(x, w, c)"
    ],
)
def stride_into_channels(b: Rewriter, node: Node) -> Value:
    """A strided convolution is a plain one, once each block of the input is moved into channels."""
    window = params.window(node)
    require(max(window.strides) > 1 and max(window.dilations) == 1, "it is not just strided")
    count = len(window.kernel)
    kernel = tuple(math.ceil(k / s) for k, s in zip(window.kernel, window.strides))
    starts = window.pads[:count]
    sizes = [(n + k - 1) * s for n, k, s in zip(node.y.shape[2:], kernel, window.strides)]
    ends = [size - n - start for size, n, start in zip(sizes, node.x.shape[2:], starts)]
    filled = [k * s - old for k, s, old in zip(kernel, window.strides, window.kernel)]

    def into_channels(x: Value) -> Value:
        split = [n for size, s in zip(x.shape[2:], window.strides) for n in (size // s, s)]
        order = (0, 1, *range(3, 2 * count + 2, 2), *range(2, 2 * count + 2, 2))
        moved = b.transpose(b.reshape(x, (*x.shape[:2], *split)), order)
        return b.reshape(moved, (x.shape[0], -1, *split[::2]))

    x = into_channels(padded(b, node.x, (*starts, *ends)))
    weights = into_channels(padded(b, node.operands[1], (*[0] * count, *filled)))
    return b.op("Conv", x, weights, node.input(2), kernel_shape=kernel, group=node["group"])


@rewrite(
    _CONVS,
    finite_only=True,
    examples=["x[1,2,4,4] #w[2,3,2,3] | y = ConvTranspose<dilations=[2,3], strides=[2,1]>(x, w)"],
)
def dilation_into_kernel(b: Rewriter, node: Node) -> Value:
    """A dilated kernel is a larger one with zeros between its taps."""
    window, weights = params.window(node), node.operands[1]
    require(max(window.dilations) > 1 and weights.constant, "it is not dilated, or not constant")
    shape = (*weights.shape[:2], *window.spans)
    require_table(math.prod(shape))

    def spread(w: Array) -> Array:
        wide = np.zeros(shape, w.dtype)
        wide[tuple(slice(None, None, step) for step in (1, 1, *window.dilations))] = w
        return wide

    wide = b.derive(shape, weights.dtype, spread, weights)
    return b.like(node, node.x, wide, node.input(2), kernel_shape=window.spans, dilations=None)[0]


@rewrite(
    "Conv",
    phase="fallback",
    examples=[
        "x[1,4,5,4,4] #w[6,2,2,3,3] #c[6] | "
        "y = Conv<group=2, pads=[1,1,0,0,1,1], strides=[2,1,1]>(x, w, c)"
    ],
)
def conv_3d_as_planes(b: Rewriter, node: Node) -> Value:
    """A 3-D convolution is a 2-D one for each tap in depth, with the planes as a batch."""
    require(node.x.rank == 5, "it is not 3-D")
    window = params.window(node)
    require_copies(window.kernel[0])
    x = padded(b, node.x, (window.pads[0], 0, 0, window.pads[3], 0, 0))
    batch, _, depth = node.y.shape[:3]
    pads = (*window.pads[1:3], *window.pads[4:])
    plane = Window(window.kernel[1:], window.strides[1:], window.dilations[1:], pads).attributes()
    terms: list[Value] = []
    for tap in range(window.kernel[0]):
        start, step = tap * window.dilations[0], window.strides[0]
        planes = b.slice(x, 2, start, start + (depth - 1) * step + 1, step)
        planes = b.reshape(b.transpose(planes, (0, 2, 1, 3, 4)), (batch * depth, -1, *x.shape[3:]))
        w = b.slice(node.operands[1], 2, tap, tap + 1)
        w = b.reshape(w, (*w.shape[:2], *w.shape[3:]))
        bias = None if terms else node.input(2)
        terms.append(b.op("Conv", planes, w, bias, **plane, group=node["group"]))
    y = b.reshape(reduce(b.add, terms), (batch, depth, -1, *node.y.shape[3:]))
    return b.transpose(y, (0, 2, 1, 3, 4))
