"""onnxruntime's GroupQueryAttention, whose cache is filled up to a length given at run time."""

from __future__ import annotations

import numpy as np

from opfit.ir.graph import Node, Value
from opfit.rewrites.base import Replacement, Rewriter, known, require, require_table, rewrite
from opfit.rewrites.decompose.contrib.heads import (
    PADDING,
    attend,
    indices,
    penalty,
    pieces,
    rotated,
    split_heads,
)
from opfit.rewrites.decompose.contrib.layers import contrib, require_only

_OPTIONS = (
    *("num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "smooth_softmax"),
    *("do_rotary", "rotary_interleaved"),
)
_CALL = "| y, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2"


def _heads(b: Rewriter, node: Node) -> list[Value]:
    """The query, and the new keys and values."""
    counts = node["num_heads"], node["kv_num_heads"], node["kv_num_heads"]
    size = node.y.shape[2] // counts[0]
    given = node.operands[:3] if node.input(1) else pieces(b, node.x, [n * size for n in counts])
    require(given[1].shape[1] == node.x.shape[1], "the keys are of another sequence")
    return [split_heads(b, x, count) for x, count in zip(given, counts)]


def _updated(b: Rewriter, past: Value | None, new: Value, positions: Value, slots: int) -> Value:
    """The cache: the past up to the first position, then the new rows, then zeros."""
    batch, heads, length, size = new.shape

    def filled_up(*parts: Value) -> Value:
        missing = slots - sum(part.shape[2] for part in parts)
        zeros = b.constant(np.zeros((batch, heads, missing, size)), new.dtype)
        return b.concat([part for part in (*parts, zeros) if part.size], 2)

    if positions.constant and not np.ptp(positions.data[:, 0]):
        start = int(positions.data[0, 0])
        return filled_up(b.slice(past, 2, 0, start), new) if past and start else filled_up(new)
    assert past
    places = b.reshape(indices(b, slots, positions), (slots, 1))
    written = b.reshape(positions, (batch, 1, 1, length))
    kept = b.cast(b.op("Less", places, b.slice(written, 3, 0, 1)), new.dtype)
    chosen = b.cast(b.op("Equal", places, written), new.dtype)
    return b.add(b.mul(filled_up(past), kept), b.op("MatMul" if length > 1 else "Mul", chosen, new))


def attend_to_cache(b: Rewriter, node: Node, positions: Value, mask: Value) -> list[Value]:
    """The outputs where the new rows follow the whole cache, and `mask` hides what is unused."""
    _require_plain(node)
    past_key, past_value, _, _, cos, sin, turns, offsets = map(node.input, range(3, 11))
    assert past_key and past_value
    query, key, value = _heads(b, node)
    if node["do_rotary"]:
        query, key = (
            rotated(b, x, turns or positions, (cos, sin), node["rotary_interleaved"])
            for x in (query, key)
        )
    key, value = b.concat([past_key, key], 2), b.concat([past_value, value], 2)
    return [attend(b, node, query, key, value, [offsets, mask]), key, value]


def _require_plain(node: Node) -> None:
    require_only(node, 11, _OPTIONS)
    require(node["smooth_softmax"] != 1, "its softmax has a sink")


@rewrite(
    contrib("GroupQueryAttention"),
    phase="open",
    condition="the cache holds finite numbers, and scores stay far below 10,000",
    examples=[
        f'q[2,3,32] k[2,3,16] v[2,3,16] int32 #n=[2,2] int32 #t=3 {_CALL}>(q, k, v, "", "", n, t)',
        f"x[2,5,64] int32 n=[4,2] int32 #t=5 {_CALL}, local_window_size=2, softcap=1.5>"
        '(x, "", "", "", "", n, t)',
        f"x[1,3,128] int32 n=[2] int32 #t=3 #cos[9,8] #sin[9,8] {_CALL}, do_rotary=1>"
        '(x, "", "", "", "", n, t, cos, sin)',
    ],
)
def open_group_query_attention(b: Rewriter, node: Node) -> Replacement:
    """GroupQueryAttention updates its cache, and is then two MatMuls and a Softmax."""
    _require_plain(node)
    past_key, past_value, last, total, cos, sin, turns, offsets = map(node.input, range(3, 11))
    query, key, value = _heads(b, node)
    batch, _, length, _ = query.shape
    slots = node.outputs[1].shape[2]
    require_table(batch * length * slots)
    is_prompt = known(total).item() == length
    require(last and (is_prompt or past_key), "it continues a sequence that has no cache")
    assert last
    last = b.reshape(last, (batch, 1))
    positions = b.constant(np.tile(np.arange(length), (batch, 1)), last.dtype)
    if not is_prompt:
        positions = b.add(last, b.sub(positions, length - 1))
    if node["do_rotary"]:
        require(not (turns and is_prompt), "kernels differ on the given positions of a prompt")
        query, key = (
            rotated(b, x, turns or positions, (cos, sin), node["rotary_interleaved"])
            for x in (query, key)
        )
    key = _updated(b, past_key, key, positions, slots)
    value = _updated(b, past_value, value, positions, slots)
    require(not offsets or offsets.shape[3] == slots, "the bias does not cover the cache")
    # A prompt may be padded at its end.
    newest = b.op("Min", positions, last) if is_prompt else positions
    age = b.sub(b.reshape(newest, (batch, 1, length, 1)), indices(b, slots, last))
    hidden = b.op("Less", age, 0)
    if (window := node.attrs.get("local_window_size", -1)) >= 0:
        hidden = b.op("Or", hidden, b.op("GreaterOrEqual", age, window))
    y = attend(b, node, query, key, value, [offsets, penalty(b, hidden, PADDING, query)])
    return [y, key, value]
