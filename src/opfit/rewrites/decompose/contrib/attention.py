"""onnxruntime's Attention, MultiHeadAttention and RotaryEmbedding."""

from __future__ import annotations

import numpy as np

from opfit.ir.graph import Node, Value
from opfit.rewrites.base import Replacement, Rewriter, require, require_table, rewrite
from opfit.rewrites.decompose.contrib.heads import (
    PADDING,
    UNSEEN,
    attend,
    indices,
    join_heads,
    penalty,
    pieces,
    rotated,
    split_heads,
)
from opfit.rewrites.decompose.contrib.layers import contrib, plus, require_only

_CONDITION = "scores stay far below 10,000"
_OPTIONS = ("mask_filter_value", "num_heads", "scale", "unidirectional")
_PROJECTED = "x[2,3,4] #w[4,24] #c[24] "
_SEPARATE = "q[2,3,8] k[2,3,8] v[2,3,8] #c[24] "
_TABLES = "#cos[100,2] #sin[100,2] | y = com.microsoft.RotaryEmbedding"


def _padding(b: Rewriter, mask: Value, batch: int, keys: int) -> Value:
    """Which keys are padding, from flags, from lengths, or from all ends and then all starts."""
    if mask.rank > 1:
        require(mask.rank < 4 and mask.shape[-1] == keys, "the mask does not match the keys")
        return b.op("Less", b.reshape(mask, (batch, 1, -1, keys)), 1)
    require(mask.size in (batch, 2 * batch), "the mask describes packed sequences")
    end, *start = pieces(b, mask, [batch] * (mask.size // batch))
    places = indices(b, keys, mask)
    hidden = b.op("GreaterOrEqual", places, b.reshape(end, (batch, 1, 1, 1)))
    for first in start:
        hidden = b.op("Or", hidden, b.op("Less", places, b.reshape(first, (batch, 1, 1, 1))))
    return hidden


def _masks(b: Rewriter, node: Node, mask: Value | None, keys: int) -> list[Value]:
    batch, queries, _ = node.x.shape
    masks = []
    # The fill is kept, since a row that is all padding shows it. `tame-mask` deals with its size.
    fill = max(node.attrs.get("mask_filter_value", PADDING), float(np.finfo(node.x.dtype).min))
    if mask:
        masks.append(penalty(b, _padding(b, mask, batch, keys), fill, node.x))
    if node["unidirectional"] and queries > 1:
        require_table(queries * keys)
        unseen = -np.inf if mask and fill < PADDING else UNSEEN
        future = np.triu(np.full((1, 1, queries, keys), unseen), keys - queries + 1)
        masks.append(b.constant(future, node.x.dtype))
    return masks


@rewrite(
    contrib("Attention"),
    phase="open",
    condition=_CONDITION,
    examples=[
        _PROJECTED + "int32 n=[3,2] | y = com.microsoft.Attention<num_heads=2>(x, w, c, n)",
        _PROJECTED + "int32 n=[3,2,1,0] a[1,2,3,3] | y = com.microsoft.Attention"
        '<num_heads=2, scale=0.125, qkv_hidden_sizes=[6,6,12]>(x, w, c, n, "", a)',
        _PROJECTED + "int32 m=[[1,1,1,1,1],[0,1,1,0,1]] past[2,2,2,2,4] | y, present = "
        "com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, c, m, past)",
    ],
)
def open_fused_attention(b: Rewriter, node: Node) -> Replacement:
    """onnxruntime's Attention is three projections, two MatMuls and a Softmax."""
    require(not node["do_rotary"], "it rotates its heads")
    require(not node["past_present_share_buffer"], "it updates its cache in place")
    require_only(node, 6, [*_OPTIONS, "qkv_hidden_sizes", "do_rotary", "past_present_share_buffer"])
    weights, (bias, mask, past, offsets) = node.operands[1], map(node.input, range(2, 6))
    sizes = node["qkv_hidden_sizes"] or [weights.shape[1] // 3] * 3
    query, *cache = (
        split_heads(b, plus(b, b.op("MatMul", node.x, w), c), node["num_heads"])
        for w, c in zip(pieces(b, weights, sizes), pieces(b, bias, sizes) if bias else [None] * 3)
    )
    if past:
        earlier = (b.reshape(b.slice(past, 0, i, i + 1), past.shape[1:]) for i in range(2))
        cache = [b.concat(parts, 2) for parts in zip(earlier, cache)]
    key, value = cache
    y = attend(b, node, query, key, value, [offsets, *_masks(b, node, mask, key.shape[2])])
    if len(node.outputs) == 1:
        return y
    return [y, b.concat([b.reshape(part, (1, *part.shape)) for part in cache], 0)]


@rewrite(
    contrib("MultiHeadAttention"),
    phase="open",
    condition=_CONDITION,
    examples=[
        "q[2,3,8] k[2,5,8] v[2,5,4] #c[20] int32 n=[5,2] | y = "
        "com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, c, n)",
        "q[2,3,8] k[2,2,5,4] v[2,2,5,4] #c[24] | y = "
        "com.microsoft.MultiHeadAttention<num_heads=2, scale=0.25>(q, k, v, c)",
        _SEPARATE + "a[2,1,3,5] pk[2,2,2,4] pv[2,2,2,4] | y, keys, values = "
        "com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>"
        '(q, k, v, c, "", a, pk, pv)',
        "q[1,2,8] k[1,3,8] v[1,3,8] int32 m=[[[1,0,1],[0,1,1]]] | y = "
        'com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, "", m)',
    ],
)
def open_multi_head_attention(b: Rewriter, node: Node) -> Replacement:
    """MultiHeadAttention is two MatMuls and a Softmax."""
    require_only(node, 8, _OPTIONS)
    require(node.x.rank == 3 and node.input(2), "the query, key or value is packed")
    given = node.operands[:3]
    bias, mask, offsets, *past = map(node.input, range(3, 8))
    is_aligned = given[1].shape[-2] == node.x.shape[1]
    require(is_aligned or not node["unidirectional"], "it is causal across two sequences")
    sizes = [node.x.shape[2], node.x.shape[2], node.y.shape[2]]
    # A key and a value that come as heads are a cache, which holds their bias already.
    query, *cache = (
        x if x.rank == 4 else split_heads(b, plus(b, x, c), node["num_heads"])
        for x, c in zip(given, pieces(b, bias, sizes) if bias else [None] * 3)
    )
    key, value = (b.concat([old, new], 2) if old else new for old, new in zip(past, cache))
    y = attend(b, node, query, key, value, [offsets, *_masks(b, node, mask, key.shape[2])])
    return [y, key, value]


@rewrite(
    contrib("RotaryEmbedding"),
    phase="open",
    examples=[
        "x[2,3,8] int64 at[2,3] " + _TABLES + "(x, at, cos, sin)",
        "x[2,2,3,4] int64 at=[7] " + _TABLES + "<interleaved=1>(x, at, cos, sin)",
        "x[1,3,12] int64 at[1,3] "
        + _TABLES
        + "<num_heads=2, rotary_embedding_dim=4>(x, at, cos, sin)",
    ],
)
def open_fused_rotary(b: Rewriter, node: Node) -> Value:
    """onnxruntime's RotaryEmbedding looks up its angles, and turns pairs with Muls and Adds."""
    require(not node["is_packed_batching"] and node["scale"] in (None, 1), "it packs or scales")
    x, positions, cos, sin = node.operands
    half = (node["rotary_embedding_dim"] or 2 * cos.shape[1]) // 2
    tables = [b.slice(table, 1, 0, half) for table in (cos, sin)]
    if x.rank == 3:
        x = split_heads(b, x, node["num_heads"] or x.shape[2] // (2 * cos.shape[1]))
    batch, _, length, _ = x.shape
    if positions.rank < 2:  # Only the first position is given.
        positions = b.add(positions, np.tile(np.arange(length), (batch, 1)))
    y = rotated(b, x, positions, tables, node["interleaved"])
    return join_heads(b, y) if node.x.rank == 3 else y
