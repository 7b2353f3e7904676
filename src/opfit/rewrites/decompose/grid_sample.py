"""GridSample, the heart of deformable attention, on targets that lack it."""

from __future__ import annotations

import itertools
from functools import reduce

import numpy as np

from opfit.ir.graph import INT32, Node, Value
from opfit.rewrites.base import Rewriter, require, rewrite
from opfit.rewrites.decompose.indexing import tent

_EXAMPLES = [
    "x[2,3,4,5] g[2,3,2,2] | y = GridSample(x, g)",
    'x[1,3,4,5] g[1,3,2,2] | y = GridSample<align_corners=1, padding_mode="border">(x, g)',
    'x[1,3,4,5] g[1,3,2,2] | y = GridSample<mode="nearest", padding_mode="reflection">(x, g)',
]


def _positions(b: Rewriter, node: Node) -> list[Value]:
    """Where each point lies on each spatial axis, in cells, as [batch, points, 1]."""
    x, grid = node.operands
    require(node["mode"] != "cubic" and x.dtype == grid.dtype, "it is cubic, or mixes types")
    count, aligned = x.rank - 2, node["align_corners"]
    points = b.reshape(grid, (x.shape[0], -1, count))
    positions = []
    for axis, size in enumerate(x.shape[2:]):
        unit = b.slice(points, 2, count - 1 - axis, count - axis)
        reach, middle = (size - aligned) / 2, (size - 1) / 2
        if node["padding_mode"] == "reflection":  # A triangle wave of period 4.
            if node["mode"] == "nearest" and reach:  # A tie is broken before it is reflected.
                unit = b.div(b.sub(b.op("Round", b.add(b.mul(unit, reach), middle)), middle), reach)
            turns = b.op("Floor", b.mul(b.add(unit, 1), 0.25))
            unit = b.sub(1, b.op("Abs", b.sub(b.sub(unit, 1), b.mul(turns, 4))))
        position = b.add(b.mul(unit, reach), middle)
        if node["padding_mode"] != "zeros":
            position = b.clip(position, 0, size - 1)
        positions.append(b.op("Round", position) if node["mode"] == "nearest" else position)
    return positions


@rewrite("GridSample", finite_only=True, examples=_EXAMPLES)
def grid_sample_as_product(b: Rewriter, node: Node) -> Value:
    """GridSample is a product with each point's weight for every cell, which needs no indices."""
    x = node.x
    batch, channels, *sizes = x.shape
    weights = None
    for position, size in zip(_positions(b, node), sizes):
        own = tent(b, b.sub(position, np.arange(size, dtype=x.dtype)))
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
    sides = []
    for position, size in zip(_positions(b, node), sizes):
        low = b.op("Floor", position)
        cells = [low] if node["mode"] == "nearest" else [low, b.add(low, 1)]
        inside = [b.clip(cell, 0, size - 1) for cell in cells]
        # A corner outside the image is moved in by at least one cell, which takes its weight to 0.
        weights = [
            b.mul(tent(b, b.sub(position, cell)), tent(b, b.sub(cell, moved)))
            for cell, moved in zip(cells, inside)
        ]
        sides.append(list(zip(inside, weights)))
    terms = []
    for corner in itertools.product(*sides):
        index = b.constant(np.arange(batch).reshape(-1, 1, 1), x.dtype)
        for (cell, _), size in zip(corner, sizes):
            index = b.add(b.mul(index, size), cell)
        rows = b.op("Gather", table, b.carry(b.reshape(index, (batch, -1)), INT32))
        terms.append(b.mul(rows, reduce(b.mul, (weight for _, weight in corner))))
    return b.reshape(b.transpose(reduce(b.add, terms), (0, 2, 1)), node.y.shape)
