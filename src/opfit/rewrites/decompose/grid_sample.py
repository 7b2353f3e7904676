"""GridSample, the heart of deformable attention, on targets that lack it."""

from __future__ import annotations

import itertools
from functools import reduce

import numpy as np

from opfit.ir.graph import INT32, Node, Value
from opfit.rewrites.base import Rewriter, require, rewrite
from opfit.rewrites.decompose.indexing import tent

_CUBIC_A = -0.75
_EXAMPLES = [
    "x[2,3,4,5] g[2,3,2,2] | y = GridSample(x, g)",
    'x[1,3,4,5] g[1,3,2,2] | y = GridSample<align_corners=1, padding_mode="border">(x, g)',
    'x[1,3,4,5] g[1,3,2,2] | y = GridSample<mode="nearest", padding_mode="reflection">(x, g)',
    *(
        f'x[1,3,4,5] g[1,3,2,2] | y = GridSample<mode="cubic", {options}>(x, g)'
        for options in (
            'padding_mode="zeros"',
            'padding_mode="border"',
            'padding_mode="reflection"',
            'padding_mode="reflection", align_corners=1',
        )
    ),
]


def _positions(b: Rewriter, node: Node) -> list[Value]:
    """Where each point lies on each spatial axis, in cells, as [batch, points, 1]."""
    x, grid = node.operands
    require(x.dtype == grid.dtype, "it mixes types")
    padding = "zeros" if node["mode"] == "cubic" else node["padding_mode"]  # Its taps are padded.
    count, aligned = x.rank - 2, node["align_corners"]
    points = b.reshape(grid, (x.shape[0], -1, count))
    positions = []
    for axis, size in enumerate(x.shape[2:]):
        unit = b.slice(points, 2, count - 1 - axis, count - axis)
        reach, middle = (size - aligned) / 2, (size - 1) / 2
        if padding == "reflection":  # A triangle wave of period 4.
            if node["mode"] == "nearest" and reach:  # A tie is broken before it is reflected.
                unit = b.div(b.sub(b.op("Round", b.add(b.mul(unit, reach), middle)), middle), reach)
            turns = b.op("Floor", b.mul(b.add(unit, 1), 0.25))
            unit = b.sub(1, b.op("Abs", b.sub(b.sub(unit, 1), b.mul(turns, 4))))
        position = b.add(b.mul(unit, reach), middle)
        if padding != "zeros":
            position = b.clip(position, 0, size - 1)
        positions.append(b.op("Round", position) if node["mode"] == "nearest" else position)
    return positions


def _weight(b: Rewriter, node: Node, distance: Value) -> Value:
    """Of a cell at this distance from a point."""
    if node["mode"] != "cubic":
        return tent(b, distance)
    # Each of the two pieces is zero at the ends of its interval.
    apart = b.op("Abs", distance)
    near, far = b.clip(apart, 0, 1), b.sub(b.clip(apart, 1, 2), 2)
    inner = b.mul(b.mul(near, near), b.sub(b.mul(near, _CUBIC_A + 2), _CUBIC_A + 3))
    outer = b.mul(b.mul(far, far), b.mul(b.add(far, 1), _CUBIC_A))
    return b.add(b.add(inner, 1), outer)


def _taps(b: Rewriter, node: Node, position: Value, size: int) -> list[tuple[Value, Value]]:
    """The cells that a point reads along one axis, each with its weight."""
    low, taps = b.op("Floor", position), []
    for step in {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[node["mode"]]:
        cell = b.add(low, step)
        weight = _weight(b, node, b.sub(position, cell))
        half = size - node["align_corners"]
        if node["mode"] == "cubic" and node["padding_mode"] == "reflection" and half:
            turns = b.op("Floor", b.div(b.add(cell, 0.5), 2 * half))
            mirror = size - (1 if node["align_corners"] else 0.5)
            cell = b.sub(mirror, b.op("Abs", b.sub(b.sub(cell, b.mul(turns, 2 * half)), mirror)))
        inside = b.clip(cell, 0, size - 1)
        if node["padding_mode"] == "zeros":  # A cell outside is moved by at least one.
            weight = b.mul(weight, tent(b, b.sub(cell, inside)))
        taps.append((inside, weight))
    return taps


@rewrite("GridSample", finite_only=True, examples=_EXAMPLES)
def grid_sample_as_product(b: Rewriter, node: Node) -> Value:
    """GridSample is a product with each point's weight for every cell, which needs no indices."""
    x = node.x
    batch, channels, *sizes = x.shape
    weights = None
    for position, size in zip(_positions(b, node), sizes):
        cells = np.arange(size, dtype=x.dtype)
        if node["mode"] == "cubic" and node["padding_mode"] != "zeros":
            taps = _taps(b, node, position, size)
            own = reduce(b.add, (b.mul(w, tent(b, b.sub(cell, cells))) for cell, w in taps))
        else:
            own = _weight(b, node, b.sub(position, cells))
        if weights:
            outer = b.mul(
                b.reshape(weights, (*weights.shape, 1)), b.reshape(own, (batch, -1, 1, size))
            )
            own = b.reshape(outer, (*own.shape[:2], -1))
        weights = own
    assert weights
    y = b.op("MatMul", b.reshape(x, (batch, channels, -1)), b.transpose(weights, (0, 2, 1)))
    return b.reshape(y, node.y.shape)


@rewrite("GridSample", finite_only=True, examples=_EXAMPLES)
def grid_sample_as_gathers(b: Rewriter, node: Node) -> Value:
    """GridSample is a weighted sum of a Gather for each corner."""
    x = node.x
    batch, channels, *sizes = x.shape
    count = x.size // channels
    require(b.holds_integers(count, x.dtype), "the floats cannot hold the indices")
    table = b.reshape(
        b.transpose(b.reshape(x, (batch, channels, -1)), (0, 2, 1)), (count, channels)
    )
    sides = [_taps(b, node, *each) for each in zip(_positions(b, node), sizes)]
    terms = []
    for corner in itertools.product(*sides):
        index = b.constant(np.arange(batch).reshape(-1, 1, 1), x.dtype)
        for (cell, _), size in zip(corner, sizes):
            index = b.add(b.mul(index, size), cell)
        rows = b.op("Gather", table, b.carry(b.reshape(index, (batch, -1)), INT32))
        terms.append(b.mul(rows, reduce(b.mul, (weight for _, weight in corner))))
    return b.reshape(b.transpose(reduce(b.add, terms), (0, 2, 1)), node.y.shape)
