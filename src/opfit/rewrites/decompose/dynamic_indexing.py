"""Gathers and scatters by coordinates that are computed at run time, and TopK, which makes them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opfit.analysis.bounds import bounds
from opfit.ir import params
from opfit.ir.graph import FLOAT32, INT32, INT64, Node, Value
from opfit.ir.views import trace
from opfit.rewrites.base import (
    Declined,
    Replacement,
    Rewriter,
    require,
    require_float,
    require_table,
    rewrite,
)
from opfit.rewrites.decompose.indexing import tent
from opfit.rewrites.decompose.reductions import arg_max_by_comparison

_BEST = "z[3,4] | v, i = TopK<k=2>(z) "
_PAIRS = "z[5,2,3] | i = ArgMax<axis=2, keepdims=0>(z) "


def from_the_front(b: Rewriter, indices: Value, sizes: Sequence[int] | int) -> Value:
    """Indices as floats, with the negative ones counted from the end."""
    places = b.cast(indices, FLOAT32)
    if bounds(indices).low >= 0:
        return places
    return b.sub(places, b.mul(b.clip(places, -1, 0), np.array(sizes, FLOAT32)))


def flat_rows(b: Rewriter, coordinates: Value, sizes: Sequence[int]) -> Value:
    """Coordinates along the last axis, as one index each into the axes that they address."""
    require(b.holds_integers(math.prod(sizes), FLOAT32), "the floats cannot hold the indices")
    places = b.reshape(from_the_front(b, coordinates, sizes), (-1, len(sizes)))
    index = b.slice(places, 1, 0, 1)
    for axis, size in enumerate(sizes[1:], start=1):
        index = b.add(b.mul(index, size), b.slice(places, 1, axis, axis + 1))
    return b.reshape(index, (-1,))


def _gather_rows(b: Rewriter, table: Value, rows: Value) -> Value:
    return b.op("Gather", table, b.carry(b.clip(rows, 0, table.shape[0] - 1), INT32))


@rewrite(
    "GatherND",
    "GatherElements",
    exactness="exact",
    examples=[
        "x[3,3,4] " + _PAIRS + "y = GatherND(x, i)",
        "x[5,3,3] " + _PAIRS + "y = GatherND<batch_dims=1>(x, i)",
        "x[3,4] " + _BEST + "y = GatherElements<axis=1>(x, i)",
    ],
)
def gather_by_flat_index(b: Rewriter, node: Node) -> Value:
    """GatherND and GatherElements are a Gather, from the flattened tensor."""
    x, indices = node.operands
    require(not indices.constant, "the indices are constant")
    require(b.holds_integers(x.size, FLOAT32), "the floats cannot hold the indices")
    if node.op == "GatherND":
        batch = node["batch_dims"]
        addressed = x.shape[batch : batch + indices.shape[-1]]
        samples, cells = math.prod(x.shape[:batch]), math.prod(addressed)
        rows = b.reshape(flat_rows(b, indices, addressed), (samples, -1))
        rows = b.add(rows, np.arange(samples, dtype=FLOAT32).reshape(-1, 1) * cells)
        table = b.reshape(x, (samples * cells, -1))
    else:
        axis = params.axis(node)
        corner = tuple(slice(1 if a == axis else n) for a, n in enumerate(indices.shape))
        starts = np.arange(x.size, dtype=FLOAT32).reshape(x.shape)[corner]
        places = from_the_front(b, indices, x.shape[axis])
        rows = b.add(b.mul(places, math.prod(x.shape[axis + 1 :])), starts)
        table = b.reshape(x, (-1, 1))
    return b.reshape(_gather_rows(b, table, b.reshape(rows, (-1,))), node.y.shape)


@rewrite("TopK", exactness="exact", examples=["x[3,7] | y, i = TopK<k=2, largest=0>(x)"])
def smallest_by_negation(b: Rewriter, node: Node) -> Replacement:
    """The smallest values are the largest of the negation."""
    require_float(node.x)
    require(not node["largest"], "it takes the largest")
    values, indices = b.like(node, b.op("Neg", node.x), largest=None)
    return [b.op("Neg", values), indices]


@rewrite(
    "TopK",
    phase="fallback",
    finite_only=True,
    examples=["x[7,3] | t = Floor(x) y, i = TopK<k=3, axis=0>(t)"],
)
def top_k_by_ranking(b: Rewriter, node: Node) -> Replacement:
    """TopK of a short axis counts, for each value, the values that come before it."""
    x, axis = node.x, params.axis(node)
    require_float(x)
    size, last = x.shape[axis], [*range(axis), *range(axis + 1, x.rank), axis]
    require(node["largest"] and b.holds_integers(size, x.dtype), "it is long, or ascending")
    require_table(x.size * size)
    row = b.reshape(b.transpose(x, last), (-1, 1, size))
    column = b.reshape(row, (-1, size, 1))
    beats = b.cast(b.op("Greater", row, column), x.dtype)
    # A tie goes to the lower index: an earlier value comes first unless it is beaten.
    earlier = np.tri(size, k=-1, dtype=x.dtype)
    ahead = b.add(
        b.mul(beats, 1 - earlier), b.mul(b.sub(1, b.transpose(beats, (0, 2, 1))), earlier)
    )
    ranks = b.reshape(b.op("ReduceSum", ahead, axes=(2,)), (-1, 1, size))
    hot = tent(b, b.sub(ranks, np.arange(node["k"], dtype=x.dtype).reshape(-1, 1)))

    def picked(source: Value) -> Value:
        chosen = b.op("ReduceSum", b.mul(hot, source), axes=(2,))
        chosen = b.reshape(chosen, [node.y.shape[index] for index in last])
        return b.transpose(chosen, [last.index(index) for index in range(x.rank)])

    places = b.clip(picked(b.constant(np.arange(size), x.dtype)), 0, size - 1)
    return [picked(row), b.carry(places, INT64)]


@rewrite("Cast", phase="fallback", finite_only=True, examples=[_PAIRS + "y = Cast<to=1>(i)"])
def indices_as_floats(b: Rewriter, node: Node) -> Value:
    """Indices from ArgMax or TopK that cannot be converted are found anew, by float arithmetic."""
    require_float(node.y)
    source, view = trace(node.x)
    finder = source.made_by("ArgMax", "TopK")
    if finder is None or len(finder.inputs) > 1:
        raise Declined("they come from no ArgMax or TopK")
    by_arithmetic = top_k_by_ranking if finder.op == "TopK" else arg_max_by_comparison
    return b.cast(b.view(by_arithmetic.apply(b, finder)[-1], view), node.y.dtype)
