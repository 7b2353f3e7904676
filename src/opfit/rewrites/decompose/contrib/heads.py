"""Attention as an exporter writes it, on tensors of [batch, heads, length, size]."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from opfit.ir.graph import Node, Value
from opfit.rewrites.base import Rewriter
from opfit.rewrites.decompose.contrib.layers import plus

PADDING = -1e4
"""What onnxruntime adds, by default, to the score of a key that is padding."""
UNSEEN = 2 * PADDING
"""For a key that a query must not see even if all the others are padding. The sums fit float16."""


def split_heads(b: Rewriter, x: Value, heads: int) -> Value:
    """From [batch, length, heads * size]."""
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3))


def join_heads(b: Rewriter, x: Value) -> Value:
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (x.shape[0], x.shape[2], -1))


def pieces(b: Rewriter, x: Value, sizes: Iterable[int]) -> list[Value]:
    """Consecutive parts of the last axis."""
    ends = np.cumsum([0, *sizes]).tolist()
    return [b.slice(x, x.rank - 1, start, end) for start, end in pairwise(ends)]


def indices(b: Rewriter, count: int, like: Value) -> Value:
    return b.constant(np.arange(count), like.dtype)


def penalty(b: Rewriter, hidden: Value, fill: float, like: Value) -> Value:
    """The additive mask for a boolean one."""
    return b.mul(b.cast(hidden, like.dtype), fill)


def rotated(
    b: Rewriter, x: Value, positions: Value, tables: Iterable[Value | None], interleaved: int | None
) -> Value:
    """`x` turned by the rows of a cosine and a sine table at positions of [batch, length]."""
    rows = [b.op("Gather", table, positions) for table in tables]
    batch, _, half = rows[0].shape
    step = 1 if interleaved else half  # From an element to its partner.
    cos, sin = (b.reshape(part, (batch, 1, -1, step)) for part in rows)
    turning, rest = pieces(b, x, (2 * half, x.shape[3] - 2 * half))
    first, second = pieces(b, b.reshape(turning, (*x.shape[:2], -1, 2 * step)), (step, step))
    turned = [
        b.sub(b.mul(first, cos), b.mul(second, sin)),
        b.add(b.mul(second, cos), b.mul(first, sin)),
    ]
    y = b.reshape(b.concat(turned, 3), turning.shape)
    return b.concat([y, rest], 3) if rest.size else y


def attend(
    b: Rewriter, node: Node, query: Value, key: Value, value: Value, masks: Iterable[Value | None]
) -> Value:
    """The joined heads. `masks` are added to the scores; `node` gives their scale and cap."""
    batch, heads, length, size = query.shape
    # Query heads that share a key head are stacked as rows, so that no key is copied.
    stacked = (batch, key.shape[1], -1)
    scores = b.op("MatMul", b.reshape(query, (*stacked, size)), b.transpose(key, (0, 1, 3, 2)))
    scores = b.mul(b.reshape(scores, (batch, heads, length, -1)), node["scale"] or size**-0.5)
    if cap := node["softcap"]:
        scores = b.mul(b.op("Tanh", b.mul(scores, 1 / cap)), cap)
    weights = b.op("Softmax", plus(b, scores, *masks), axis=-1)
    y = b.op("MatMul", b.reshape(weights, (*stacked, key.shape[2])), value)
    return join_heads(b, b.reshape(y, (batch, heads, length, -1)))
