"""Resize in any mode, from the modes and operators that a target has.

A Resize is a matrix on each axis. onnxruntime gives us that matrix, so no mode's rounding rules
are written down here a second time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from opfit.ir import params
from opfit.ir.builder import Builder
from opfit.ir.graph import FLOAT32, Array, Node, Value, nodes_between
from opfit.rewrites.base import Declined, Rewriter, require, require_float, require_table, rewrite
from opfit.rewrites.decompose.reductions import along, shifted
from opfit.rewrites.layout.layouts import Atom, atoms_of, enter, leave, stored_layout

_NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_MODE = ("mode", "coordinate_transformation_mode", "nearest_mode")
_KERNEL = ("cubic_coeff_a", "exclude_outside", "antialias")
_MAX_TAPS = 6
_X = "x[1,2,4,5] | y = "
_ALIGNED = (
    _X
    + 'Resize<sizes=[1,2,8,15], mode="linear", coordinate_transformation_mode="align_corners">(x)'
)
_CUBIC = _X + 'Resize<scales=[1.0,1.0,1.5,0.7], mode="cubic">(x)'
_CROP = (
    _X + 'Resize<sizes=[3,4], axes=[3,2], roi=[0.4,-0.2,1.3,0.8], mode="linear", '
    'extrapolation_value=2.0, coordinate_transformation_mode="tf_crop_and_resize">(x)'
)
_TRIPLE = _X + "Resize<scales=[1.0,1.0,3.0,2.0]>(x)"


@lru_cache(256)
def _matrix(size: int, target: tuple[tuple[str, Any], ...]) -> Array:
    """How much of each input cell, by row, each output cell gets."""
    require_table(size * size)
    y = Builder().op(
        "Resize", np.eye(size, dtype=FLOAT32).reshape(1, size, 1, size), **dict(target)
    )
    require(y.constant, "onnxruntime does not compute this mode")
    return y.data.reshape(size, -1)


def _boxes(node: Node) -> dict[int, tuple[float, ...]]:
    """Where the crop starts and ends on each axis that is cropped."""
    if not node["roi"] or node[_MODE[1]] != "tf_crop_and_resize":
        return {}
    axes = [axis % node.x.rank for axis in node["axes"] or range(node.x.rank)]
    ends = {axis: node["roi"][index :: len(axes)] for index, axis in enumerate(axes)}
    return {axis: box for axis, box in ends.items() if box != (0, 1)}


def _matrices(
    node: Node, attrs: Mapping[str, Any] | None = None, crops: bool = False
) -> dict[int, Array]:
    """The matrix of each axis that changes, by the node's own mode or by another."""
    boxes = _boxes(node)
    require(crops or not boxes, "it crops")
    mode = attrs or {name: node.attrs[name] for name in (*_MODE, *_KERNEL) if name in node.attrs}
    by_scale = not attrs and (node["scales"] or node["keep_aspect_ratio_policy"] != "stretch")
    found = {}
    for axis, scale in enumerate(params.resize_scales(node)):
        size, cells = node.x.shape[axis], node.y.shape[axis]
        if scale != 1 or axis in boxes:
            target = ("scales", (1, 1, 1, scale)) if by_scale else ("sizes", (1, size, 1, cells))
            start, end = boxes.get(axis, (0, 1))
            roi = (0, 0, 0, start, 1, 1, 1, end) if node["roi"] else None
            found[axis] = _matrix(size, (target, ("roi", roi), *mode.items()))
            require(found[axis].shape[1] == cells, "the scale rounds another way")
    return found


def picks_alike(node: Node, mode: Sequence[str]) -> bool:
    """Whether a mode, with its coordinate transformation and rounding, gives the same result."""
    own, other = _matrices(node), _matrices(node, dict(zip(_MODE, mode)))
    return all(np.allclose(own[axis], other[axis], 0, 1e-6) for axis in own)


def _other_modes(node: Node) -> Iterator[dict[str, str]]:
    coordinates = ("asymmetric", "half_pixel")
    if node["mode"] == "nearest":
        for transform, rounding in itertools.product(coordinates, ("floor", "round_prefer_floor")):
            yield dict(zip(_MODE, ("nearest", transform, rounding)))
    elif node["mode"] == "linear":
        for transform in (*coordinates, "align_corners"):
            yield dict(zip(_MODE, ("linear", transform)))


@rewrite(
    "Resize",
    exactness="exact",
    choices=_other_modes,
    examples=[
        _TRIPLE,
        _X + 'Resize<sizes=[8,10], axes=[2,3], mode="linear", '
        'coordinate_transformation_mode="pytorch_half_pixel">(x)',
    ],
)
def resize_relabelled(b: Rewriter, node: Node, mode: dict[str, str]) -> Value:
    """A Resize is given another mode that picks the same cells, and its sizes on every axis."""
    require(picks_alike(node, [*mode.values()]), "the modes differ")
    scales = [cells / size for cells, size in zip(node.y.shape, node.x.shape)]
    target = {"scales": scales} if all(s % 1 == 0 for s in scales) else {"sizes": node.y.shape}
    with b.terminal():
        return b.op("Resize", node.x, **target, **mode)


@rewrite(
    "Resize",
    examples=[
        'x[2,3,5] | y = Resize<scales=[1.0,1.0,2.0], mode="linear">(x)',
        "x[1,2,2,3,3] | y = Resize<sizes=[1,2,4,5,6]>(x)",
    ],
)
def resize_as_image(b: Rewriter, node: Node) -> Value:
    """A Resize of any rank and axes is one or more of an image's height and width."""
    require(node["keep_aspect_ratio_policy"] == "stretch", "the sizes are not the result's")
    require(not node["roi"] or node[_MODE[1]] != "tf_crop_and_resize", "it crops")
    scales = params.resize_scales(node)
    changed = [axis for axis, scale in enumerate(scales) if scale != 1]
    is_image = node.x.rank == 4 and node.x.shape[0] == 1 and set(changed) <= {2, 3}
    require(not is_image or node["axes"], "it is an image already")
    y = node.x
    while changed:
        axes, changed = changed[-2:], changed[:-2]
        rest = tuple(atom for atom in atoms_of(stored_layout(y)) if atom.axis not in axes)
        layout = ((), rest, *([()] + [(Atom(axis),) for axis in axes])[-2:])
        shape = [node.y.shape[axis] if axis in axes else n for axis, n in enumerate(y.shape)]
        image = enter(b, y, layout)
        target: dict[str, Any] = {"scales": None, "sizes": None, "axes": None, "roi": None}
        if node["scales"]:
            target["scales"] = [1.0, 1.0, 1.0, *(scales[axis] for axis in axes)][-4:]
        else:
            target["sizes"] = [*image.shape[: -len(axes)], *(shape[axis] for axis in axes)]
        y = leave(b, b.like(node, image, **target)[0], layout, shape)
    return y


def _repeats(node: Node) -> dict[int, int]:
    """How often each cell is repeated on each axis, if that is all that the Resize does."""
    counts = {}
    for axis, matrix in _matrices(node).items():
        size, cells = matrix.shape
        counts[axis] = cells // size
        require(np.array_equal(matrix, np.eye(size).repeat(counts[axis], 1)), "it does not repeat")
    return counts


@rewrite("Resize", exactness="exact", examples=[_TRIPLE])
def repeat_as_transpose_conv(b: Rewriter, node: Node) -> Value:
    """A nearest enlargement by whole factors is a depthwise ConvTranspose of ones."""
    require_float(node.x)
    counts = _repeats(node)
    require(node.x.rank == 4 and set(counts) <= {2, 3}, "it is not spatial")
    kernel, channels = (counts.get(2, 1), counts.get(3, 1)), node.x.shape[1]
    ones = np.ones((channels, 1, *kernel), node.x.dtype)
    with b.terminal():
        return b.op(
            "ConvTranspose", node.x, ones, kernel_shape=kernel, strides=kernel, group=channels
        )


@rewrite("Resize", exactness="exact", examples=[_TRIPLE])
def repeat_as_expand(b: Rewriter, node: Node) -> Value:
    """A nearest enlargement by whole factors is an Expand between Reshapes."""
    y = node.x
    for axis, count in _repeats(node).items():
        outer, shape = math.prod(y.shape[: axis + 1]), list(y.shape)
        shape[axis] *= count
        cells = b.reshape(y, (1, outer, 1, -1))
        y = b.reshape(b.op("Expand", cells, shape=(1, outer, count, cells.shape[3])), shape)
    return y


def _weighted(b: Rewriter, x: Value, axis: int, weights: Array) -> Value:
    return b.mul(x, b.constant(weights.reshape([-1] + [1] * (x.rank - 1 - axis)), x.dtype))


def _extrapolated(b: Rewriter, node: Node, y: Value, matrices: Mapping[int, Array]) -> Value:
    """`y` with a crop's fill in the cells that lie outside the image, which have no weights."""
    inside = np.ones((), bool)
    for axis, matrix in matrices.items():
        inside = inside & matrix.any(axis=0).reshape([-1] + [1] * (y.rank - 1 - axis))
    if inside.all() or not node["extrapolation_value"]:
        return y
    return b.add(y, b.constant(np.where(inside, 0, node["extrapolation_value"]), y.dtype))


@rewrite(
    "Resize",
    finite_only=True,
    examples=[_ALIGNED, _CUBIC, _CROP, _X + "Resize<sizes=[1,2,3,7]>(x)"],
)
def resize_as_gathers(b: Rewriter, node: Node) -> Value:
    """A Resize is, axis by axis, a weighted sum of a few Gathers."""
    y, matrices = node.x, _matrices(node, crops=True)
    for axis, matrix in matrices.items():
        taps = int((matrix != 0).sum(axis=0).max(initial=1))
        require(taps <= _MAX_TAPS, "it mixes too many cells")
        b.expect(3 * taps - 3, 7 * (taps - 1) * node.y.size)  # On the last axis.
        terms = []
        for rows in np.argsort(matrix == 0, axis=0, kind="stable")[:taps]:
            weights = matrix[rows, np.arange(rows.size)]
            terms.append(_weighted(b, b.op("Gather", y, rows, axis=axis), axis, weights))
        y = reduce(b.add, terms)
    return _extrapolated(b, node, y, matrices)


@rewrite("Resize", finite_only=True, examples=[_ALIGNED])
def resize_by_nearest(b: Rewriter, node: Node) -> Value:
    """An enlargement by whole factors is a weighted sum of nearest ones of the shifted input."""
    require(node["mode"] != "nearest", "it is nearest")
    y = node.x
    for axis, matrix in _matrices(node).items():
        size, cells = matrix.shape
        require(cells % size == 0, "the factor is not whole")
        home = np.arange(cells) // (cells // size)
        rows, columns = np.nonzero(matrix)
        offsets = np.unique(rows - home[columns]).tolist()
        require(len(offsets) <= _MAX_TAPS, "it mixes too many cells")
        scales = [cells / size if index == axis else 1.0 for index in range(y.rank)]
        surrounded = np.pad(matrix, ((_MAX_TAPS, _MAX_TAPS), (0, 0)))
        terms = []
        for offset in offsets:
            enlarged = b.op("Resize", shifted(b, y, axis, -offset), scales=scales, **_NEAREST)
            weights = surrounded[home + offset + _MAX_TAPS, np.arange(cells)]
            terms.append(_weighted(b, enlarged, axis, weights))
        y = reduce(b.add, terms)
    return y


def _blurred_nearest(b: Builder, node: Node) -> Value | None:
    """None unless it enlarges an image bilinearly, between pixel centres, by whole factors."""
    x, factors = node.x, params.resize_scales(node)
    is_whole = x.rank == 4 and all(factor % 1 == 0 for factor in factors) and not node["roi"]
    if not is_whole or max(factors[:2]) > 1 or node["mode"] != "linear":
        return None
    if not picks_alike(node, ("linear", "half_pixel")):
        return None
    # A box as wide as the factor. An even one ends in the middle of a cell.
    rows, columns = (np.convolve(np.ones(int(f)), np.ones(2 - int(f) % 2)) for f in factors[2:])
    kernel = np.outer(rows / rows.sum(), columns / columns.sum()).astype(x.dtype)
    pads = (0, 0, len(rows) // 2, len(columns) // 2) * 2
    enlarged = b.op("Resize", x, scales=[*map(float, factors)], **_NEAREST)
    padded, channels = b.op("Pad", enlarged, pads=pads, mode="edge"), x.shape[1]
    weights = np.tile(kernel, (channels, 1, 1, 1))
    return b.op("Conv", padded, weights, kernel_shape=kernel.shape, group=channels)


@rewrite("Resize", finite_only=True, examples=[_X + 'Resize<sizes=[1,2,8,15], mode="linear">(x)'])
def resize_as_blurred_nearest(b: Rewriter, node: Node) -> Value:
    """A bilinear enlargement by whole factors is a nearest one and a depthwise Conv."""
    require_float(node.x)
    if y := _blurred_nearest(b, node):
        return y
    raise Declined("it is no bilinear enlargement of an image by whole factors")


@rewrite(
    "Resize",
    finite_only=True,
    examples=[_CUBIC, _CROP, _X + 'Resize<sizes=[1,2,2,2], mode="linear", antialias=1>(x)'],
)
def resize_as_products(b: Rewriter, node: Node) -> Value:
    """A Resize is a product with a constant matrix on each axis."""
    require_float(node.x)
    # The products leave the image transposed. The next layer pays for that, unseen from here.
    is_doubling = node.y.size == 4 * node.x.size
    if is_doubling and (blurred := _blurred_nearest(Builder(), node)):
        is_taken = all(map(b.accepts, nodes_between([node.x], [blurred])))
        require(not is_taken, "a blurred nearest enlargement keeps the layout")
    y, matrices = node.x, _matrices(node, crops=True)
    for axis, matrix in matrices.items():
        y = along(b, y, axis, b.constant(matrix, y.dtype))
    return _extrapolated(b, node, y, matrices)


@rewrite("Resize", exactness="approximate", examples=["+" + _ALIGNED])
def resize_as_nearest(b: Rewriter, node: Node) -> Value:
    """An interpolating Resize that cannot be had exactly takes the nearest cell."""
    if node["mode"] == "nearest" or b.can_lower(node):
        raise Declined("it can be had exactly")
    y = b.op("Resize", node.x, sizes=node.y.shape, **_NEAREST)
    require(y.producer and b.can_lower(y.producer), "the target would not take that either")
    return y
