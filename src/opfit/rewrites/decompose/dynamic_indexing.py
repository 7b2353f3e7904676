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
    require_copies,
    require_float,
    require_table,
    rewrite,
)
from opfit.rewrites.decompose.reductions import arg_max_by_comparison

_ENTRANTS_PER_WINNER, _SHORTEST_HEAT = 3, 128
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
    require(b.holds_integers(table.shape[0], FLOAT32), "the floats cannot hold the indices")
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


@rewrite(
    "GatherElements",
    phase="open",
    exactness="exact",
    examples=[
        f"x[1,4,3] z[1,4] | v, i = TopK<k=2>(z) u = Unsqueeze<axes=[2]>(i) t = {spread}(u) "
        "y = GatherElements<axis=1>(x, t)"
        for spread in ("Tile<repeats=[1,1,3]>", "Expand<shape=[1,2,3]>")
    ]
    + [
        "x[2,4,3] z[2,4] | v, i = TopK<k=2>(z) u = Unsqueeze<axes=[2]>(i) "
        "t = Tile<repeats=[1,1,3]>(u) y = GatherElements<axis=1>(x, t)"
    ],
)
def gather_whole_rows(b: Rewriter, node: Node) -> Value:
    """GatherElements by indices that are repeated along the later axes is a Gather of rows."""
    (x, indices), axis = node.operands, params.axis(node)
    rows = _before_spreading(b, indices)
    later = (1,) * (x.rank - 1 - axis)
    require(rows.shape == (*indices.shape[: axis + 1], *later), "the indices vary within a row")
    require(
        x.shape[:axis] + x.shape[axis + 1 :] == indices.shape[:axis] + indices.shape[axis + 1 :],
        "it leaves cells out",
    )
    samples = math.prod(x.shape[:axis])
    require_copies(samples)
    tables, rows = b.reshape(x, (samples, x.shape[axis], -1)), b.reshape(rows, (samples, -1))
    parts = [
        b.op(
            "Gather",
            b.slice(tables, 0, n, n + 1),
            b.reshape(b.slice(rows, 0, n, n + 1), (-1,)),
            axis=1,
        )
        for n in range(samples)
    ]
    return b.reshape(b.concat(parts, 0), node.y.shape)


def _before_spreading(b: Rewriter, indices: Value) -> Value:
    """What a Tile or an Expand made the indices of, at their rank."""
    spread = indices.made_by("Expand", "Tile")
    if spread is None or not spread.x.static:
        raise Declined("the indices are not repeated")
    return b.reshape(spread.x, (1,) * (indices.rank - spread.x.rank) + spread.x.shape)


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
    examples=[
        "x[7,3] | t = Floor(x) y, i = TopK<k=3, axis=0>(t)",
        "x[2,300] | t = Floor(x) y, i = TopK<k=5>(t)",
    ],
)
def top_k_by_ranking(b: Rewriter, node: Node) -> Replacement:
    """TopK counts the values that come before each, in heats and a final if the axis is long."""
    x, axis, count = node.x, params.axis(node), node["k"]
    require_float(x)
    size, last = x.shape[axis], [*range(axis), *range(axis + 1, x.rank), axis]
    require(node["largest"] and b.holds_integers(size, x.dtype), "it is long, or ascending")
    values = b.reshape(b.transpose(x, last), (-1, size))
    rows, heat = values.shape[0], max(_ENTRANTS_PER_WINNER * count, _SHORTEST_HEAT)
    places = b.constant(np.tile(np.arange(size), (rows, 1)), x.dtype)
    while (left := values.shape[1]) > 2 * heat:
        if spare := -left % heat:  # The least value, last in line, can displace no other.
            least = b.op("ReduceMin", values, axes=(1,))
            values = b.concat([values, b.op("Expand", least, shape=(rows, spare))], 1)
            places = b.op("Pad", places, pads=params.axis_pads(2, 1, 0, spare))
        winners = _winners(b, b.reshape(values, (-1, heat)), b.reshape(places, (-1, heat)), count)
        values, places = (b.reshape(each, (rows, -1)) for each in winners)
    values, places = (
        b.transpose(b.reshape(each, [node.y.shape[a] for a in last]), np.argsort(last).tolist())
        for each in _winners(b, values, places, count)
    )
    return [values, b.carry(b.clip(places, 0, size - 1), INT64)]


def _winners(b: Rewriter, values: Value, places: Value, count: int) -> tuple[Value, Value]:
    """The largest values of each row, in order, and their places."""
    size, dtype = values.shape[1], values.dtype
    require_table(values.size * size)
    row, column = b.reshape(values, (-1, 1, size)), b.reshape(values, (-1, size, 1))
    beats = b.cast(b.op("Greater", row, column), dtype)
    # A tie goes to the lower index: an earlier value comes first unless it is beaten.
    earlier = np.tri(size, k=-1, dtype=dtype)
    unbeaten = b.sub(1, b.transpose(beats, (0, 2, 1)))
    ahead = b.add(b.mul(beats, 1 - earlier), b.mul(unbeaten, earlier))
    ranks = b.reshape(b.op("ReduceSum", ahead, axes=(2,)), (-1, 1, size))
    # A sum may be lowered to a mean, and so miss its whole number by a little. A product does not.
    apart = b.op("Abs", b.sub(ranks, np.arange(count, dtype=dtype).reshape(-1, 1)))
    hot = b.clip(b.sub(1.5, b.mul(apart, 2)), 0, 1)
    return b.op("MatMul", hot, column), b.op("MatMul", hot, b.reshape(places, (-1, size, 1)))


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
