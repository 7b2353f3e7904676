"""Writing into a tensor: scatters, unpooling and folding."""

from __future__ import annotations

import math

import numpy as np

from opfit.ir import params
from opfit.ir.graph import FLOAT32, Array, Node, Value
from opfit.rewrites.base import (
    Declined,
    Rewriter,
    known,
    require,
    require_copies,
    require_float,
    require_table,
    rewrite,
)
from opfit.rewrites.decompose.dynamic_indexing import flat_rows, from_the_front
from opfit.rewrites.decompose.indexing import gathered, tent

_COMBINERS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_PAIRS = "z[5,2,3] | i = ArgMax<axis=2, keepdims=0>(z) "


@rewrite(
    "ScatterElements",
    "ScatterND",
    examples=[
        f'x[2,4] u[2,3] #i=[[1,1,-1],[0,3,0]] | y = ScatterElements<axis=1, reduction="{name}">'
        "(x, i, u)"
        for name in _COMBINERS
    ]
    + ['x[3,4] u[3,4] #i=[[2],[0],[-1]] | y = ScatterND<reduction="mul">(x, i, u)'],
)
def scatter_in_turns(b: Rewriter, node: Node) -> Value:
    """A scatter that combines at constant indices gathers one update for every cell at a time."""
    x, indices, updates = node.operands
    require(node["reduction"] in _COMBINERS and indices.constant, "it replaces, or is computed")
    require(b.is_finite or node["reduction"] in ("add", "mul"), "an extreme passes over a NaN")
    require_table(x.size + updates.size)
    numbered = np.arange(x.size).reshape(x.shape)
    reader, axis = node.op.replace("Scatter", "Gather"), node.get("axis")
    homes = known(Rewriter().op(reader, numbered, indices, axis=axis)).ravel()
    require_copies(int(np.bincount(homes).max()))
    op, waiting, y = _COMBINERS[node["reduction"]], np.arange(updates.size), x
    neutral = {"Add": 0, "Mul": 1}.get(op)
    # Where a cell has no update left, an extreme meets its own first value again.
    rest = x if neutral is None else Value.of(np.full(x.shape, neutral, x.dtype))
    while waiting.size:
        cells, firsts = np.unique(homes[waiting], return_index=True)
        sources = numbered.copy()
        sources.flat[cells] = x.size + waiting[firsts]
        y = b.op(op, y, gathered(b, [rest, updates], sources))
        waiting = np.delete(waiting, firsts)
    return y


@rewrite(
    "ScatterElements",
    "ScatterND",
    "TensorScatter",
    finite_only=True,
    examples=[
        "x[2,2,4] u[5,4] z[5,2,2] | i = ArgMax<axis=2, keepdims=0>(z) y = ScatterND(x, i, u)",
        "x[4,5] u[2,5] z[4] #s=[2,1] | v, k = TopK<k=2>(z) "
        "i = Reshape(k, s) y = ScatterND(x, i, u)",
        "x[3,3,4] u[5,4] " + _PAIRS + 'y = ScatterND<reduction="add">(x, i, u)',
        "x[3,2] u[5,2] " + _PAIRS + "y = ScatterElements(x, i, u)",
        "x[5,3] u[5,2] " + _PAIRS + 'y = ScatterElements<axis=1, reduction="max">(x, i, u)',
        "x[2,3,6,4] u[2,3,2,4] z[2,5] | i = ArgMax<axis=1, keepdims=0>(z) "
        "y = TensorScatter(x, u, i)",
    ],
)
def scatter_as_product(b: Rewriter, node: Node) -> Value:
    """A scatter, as into a key and value cache, is a product with a single 1 for each update."""
    x, reduction = node.x, node.get("reduction") or "none"
    require_float(x)
    if node.op == "ScatterND":
        _, indices, updates = node.operands
        addressed = x.shape[: indices.shape[-1]]
        rows = b.reshape(flat_rows(b, indices, addressed), (1, -1))
        table = b.reshape(x, (1, math.prod(addressed), -1))
        return b.reshape(_scattered(b, table, rows, updates, reduction), x.shape)
    axis = params.axis(node)
    require(b.holds_integers(x.shape[axis], FLOAT32), "the floats cannot hold the indices")
    if node.op == "TensorScatter":
        require(node["mode"] == "linear" and node.input(2), "it wraps around, or has no indices")
        _, updates, starts = node.operands
        steps = np.arange(updates.shape[axis], dtype=FLOAT32)
        rows = b.add(b.reshape(b.cast(starts, FLOAT32), (-1, 1)), steps)
        order = [0, axis, *range(1, axis), *range(axis + 1, x.rank)]
    else:
        _, indices, updates = node.operands
        order = [*range(axis), *range(axis + 1, x.rank), axis]
        require(all(x.shape[a] == indices.shape[a] for a in order[:-1]), "it leaves rows out")
        rows = b.transpose(from_the_front(b, indices, x.shape[axis]), order)
        rows = b.reshape(rows, (-1, indices.shape[axis]))
    moved = b.transpose(x, order)
    table = b.reshape(moved, (rows.shape[0], x.shape[axis], -1))
    are_distinct = node.op == "TensorScatter"
    y = _scattered(b, table, rows, b.transpose(updates, order), reduction, are_distinct)
    return b.transpose(b.reshape(y, moved.shape), [order.index(a) for a in range(x.rank)])


def _scattered(
    b: Rewriter,
    table: Value,
    rows: Value,
    updates: Value,
    reduction: str,
    are_distinct: bool = False,
) -> Value:
    """A table of [batch, cells, width], updated at the cells in `rows`, which is [batch, count]."""
    (batch, cells, width), count = table.shape, rows.shape[1]
    require_table(batch * max(cells, count) * count)
    updates, across = b.reshape(updates, (batch, count, width)), b.reshape(rows, (batch, 1, count))
    places = np.arange(cells, dtype=FLOAT32).reshape(-1, 1)
    hot = b.cast(tent(b, b.sub(across, places)), table.dtype)
    if reduction not in ("none", "add"):
        require_copies(count)
        for turn in range(count):
            here, update = b.slice(hot, 2, turn, turn + 1), b.slice(updates, 1, turn, turn + 1)
            elsewhere = b.sub(1, here)
            idle = elsewhere if reduction == "mul" else b.mul(elsewhere, table)
            table = b.op(_COMBINERS[reduction], table, b.add(b.mul(here, update), idle))
        return table
    if reduction == "none":
        if count > 1 and not are_distinct:  # Of several updates to one cell, the last one counts.
            same = tent(b, b.sub(across, b.reshape(rows, (batch, count, 1))))
            later = b.op("ReduceSum", b.mul(same, np.tri(count, k=-1, dtype=FLOAT32)), axes=(1,))
            hot = b.mul(hot, b.cast(b.sub(1, b.clip(later, 0, 1)), table.dtype))
        table = b.mul(table, b.sub(1, b.clip(b.op("ReduceSum", hot, axes=(2,)), 0, 1)))
    return b.add(table, b.op("MatMul", hot, updates))


@rewrite(
    "MaxUnpool",
    exactness="exact",
    examples=[
        "x[1,1,2,2] #i=[[[[5,7],[13,10]]]] | y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(x, i)"
    ],
)
def unpool_as_gather(b: Rewriter, node: Node) -> Value:
    """MaxUnpool with constant indices is a Gather, from its input and a zero."""
    x = node.x
    require(node.activations == [x], "the indices are not constant")
    require_table(node.y.size)
    numbered = np.arange(1, x.size + 1, dtype=FLOAT32).reshape(x.shape)
    sources: Array = known(Rewriter().like(node, numbered, *node.inputs[1:])[0]).astype(np.int64)
    return gathered(b, [b.constant([0], x.dtype), x], sources)


@rewrite(
    "MaxUnpool",
    phase="open",
    exactness="exact",
    examples=[
        "x[1,2,4,6] | p, i = MaxPool<kernel_shape=[2,3], strides=[2,3]>(x) t = Tanh(p) "
        "y = MaxUnpool<kernel_shape=[2,3], strides=[2,3]>(t, i)"
    ],
)
def unpool_by_hardmax(b: Rewriter, node: Node) -> Value:
    """MaxUnpool after a pool whose windows tile the image finds each window's peak anew."""
    pool = node.operands[1].made_by("MaxPool")
    if pool is None or pool.x.dims != node.y.dims or pool.x.dtype != node.y.dtype:
        raise Declined("the indices come from no MaxPool of a tensor like the result")
    window, cells = params.window(pool), node.x.shape[2:]
    is_tiled = window.kernel == window.strides == window.spans and not any(window.pads)
    covers = tuple(n * k for n, k in zip(cells, window.kernel)) == node.y.shape[2:]
    require(is_tiled and covers and not pool["storage_order"], "the windows do not tile the image")
    count = len(cells)
    order = [0, *range(1, 2 * count, 2), *range(2, 2 * count + 1, 2)]
    split = b.reshape(pool.x, (-1, *(n for pair in zip(cells, window.kernel) for n in pair)))
    windows = b.transpose(split, order)
    peaks = b.op("Hardmax", b.reshape(windows, (node.x.size, -1)), axis=1)
    y = b.op("Where", b.op("Greater", peaks, 0), b.reshape(node.x, (-1, 1)), 0)
    y = b.reshape(y, windows.shape)
    return b.reshape(b.transpose(y, [order.index(a) for a in range(len(order))]), node.y.shape)


@rewrite(
    "Col2Im",
    examples=[
        "x[2,12,12] #s=[6,7] #k=[2,3] | "
        "y = Col2Im<strides=[2,1], dilations=[1,2], pads=[1,0,0,1]>(x, s, k)",
        "x[1,8,6] #s=[4,6] #k=[2,2] | y = Col2Im<strides=[2,2]>(x, s, k)",
    ],
    finite_only=True,
)
def fold_as_transpose_conv(b: Rewriter, node: Node) -> Value:
    """Col2Im is a ConvTranspose that puts each tap in its place, or a Transpose if none overlap."""
    (batch, channels, *image), kernel = node.y.shape, tuple(known(node.input(2)).tolist())
    count, taps, ones = len(kernel), math.prod(kernel), (1,) * len(kernel)
    pads = node["pads"] or (0, 0) * count
    window = params.Window(kernel, node["strides"] or ones, node["dilations"] or ones, pads)
    room = [n + sum(pads[a::count]) - span for a, (n, span) in enumerate(zip(image, window.spans))]
    steps, spare = zip(*map(divmod, room, window.strides))
    cells = [n + 1 for n in steps]
    if kernel == window.strides == window.spans and not any((*pads, *spare)):
        order = [0, *(axis for a in range(1, count + 1) for axis in (count + a, a))]
        return b.reshape(b.transpose(b.reshape(node.x, (-1, *kernel, *cells)), order), node.y.shape)
    require_table(channels * taps * taps)
    picks = np.tile(np.eye(taps, dtype=node.x.dtype), (channels, 1)).reshape(-1, 1, *kernel)
    x, extra = b.reshape(node.x, (batch, -1, *cells)), spare if any(spare) else None
    attrs = window.attributes()
    return b.op("ConvTranspose", x, picks, **attrs, group=channels, output_padding=extra)
