"""Small models with state or open lengths, and data for them: `python -m opfit.examples.sequences`.

Their weights are seeded noise. They are spelled as exporters spell such models.
"""

from __future__ import annotations

import json
import string
from pathlib import Path

import numpy as np
import onnx

_WIDTH, _HEADS, _HEAD, _POSITIONS = 32, 4, 8, 64
_LETTERS = " " + string.ascii_lowercase + ".,\n?"

_STREAM = """(float[1, 16] frame, float[1, 32] state)
    => (float[1, 4] scores, float[1, 32] next_state) {
    a = MatMul(frame, w_in) b = MatMul(state, w_state) c = Add(a, b)
    next_state = Tanh(c) scores = MatMul(next_state, w_out)
}"""

_ENCODER = """(int64[batch, length] input_ids, int64[batch, length] attention_mask)
    => (float[batch, length, 32] hidden)
<float one = {1}, float fill = {-10000}, int64[1] second = {1}> {
    x = Gather(table, input_ids)
    q = MatMul(x, w_q) k = MatMul(x, w_k) v = MatMul(x, w_v)
    keys = Transpose<perm = [0, 2, 1]>(k) scores = MatMul(q, keys)
    flags = Cast<to = 1>(attention_mask) rows = Unsqueeze(flags, second)
    hide = Sub(one, rows) mask = Mul(hide, fill) masked = Add(scores, mask)
    weights = Softmax<axis = -1>(masked) mixed = MatMul(weights, v)
    sum = Add(x, mixed) hidden = MatMul(sum, w_out)
}"""

_VOCODER = """(float[1, 8, 40] features, int64[1] frames) => (float[1, 1, samples] audio)
<int64[1] zero = {0}, int64[1] last = {2}> {
    spoken = Slice(features, zero, frames, last)
    a = Conv<pads = [2, 2]>(spoken, w_in, b_in) b = LeakyRelu(a)
    c = ConvTranspose<strides = [4], pads = [2, 2]>(b, w_up, b_up) d = LeakyRelu(c)
    e = Conv<dilations = [3], pads = [3, 3]>(d, w_block, b_block) f = Add(c, e)
    g = Conv<pads = [3, 3]>(f, w_out) audio = Tanh(g)
}"""

_COUNTING = """
    sizes = Shape(past_0_key) before = Gather(sizes, two) shape = Shape(input_ids)
    count = Gather(shape, one) total = Add(before, count) own = Range(before, total, one)
    keys = Range(zero, total, one) rows = Unsqueeze(own, last) later = Greater(keys, rows)
    causal = Where(later, lowest, nothing) tokens = Gather(table, input_ids)"""
_MASKED = """
    flags = Cast<to = 9>(attention_mask) mask = Where(flags, causal, lowest) x_0 = Identity(tokens)
    cos_rows = Gather(cos_table, position_ids) cos = Unsqueeze(cos_rows, second)
    sin_rows = Gather(sin_table, position_ids) sin = Unsqueeze(sin_rows, second)"""
_LEARNED = "mask = Identity(causal) places = Gather(place_table, own) x_0 = Add(tokens, places)"
_PROJECTION = """
    @_flat_# = MatMul(normed_#, w_@_#) @_split_# = Reshape(@_flat_#, by_head)
    @_heads_# = Transpose<perm = [0, 2, 1, 3]>(@_split_#)"""
_ROTATION = """
    @_swapped_# = MatMul(@_heads_#, swap) @_cos_# = Mul(@_heads_#, cos)
    @_sin_# = Mul(@_swapped_#, sin) @_# = Add(@_cos_#, @_sin_#)"""
_LAYER = """
    present_#_key = Concat<axis = 2>(past_#_key, k_#)
    present_#_value = Concat<axis = -2>(past_#_value, v_heads_#)
    keys_# = Transpose<perm = [0, 1, 3, 2]>(present_#_key) scores_# = MatMul(q_#, keys_#)
    masked_# = Add(scores_#, mask) weights_# = Softmax<axis = -1>(masked_#)
    mixed_# = MatMul(weights_#, present_#_value)
    by_token_# = Transpose<perm = [0, 2, 1, 3]>(mixed_#)
    joined_# = Reshape(by_token_#, flat) out_# = MatMul(joined_#, w_o_#) y_# = Add(x_#, out_#)"""
_CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] second = {1},
    int64[1] last = {-1}, int64[4] by_head = {0, 0, -1, 8}, int64[3] flat = {0, 0, 32},
    float nothing = {0}, float lowest = {-3.4e38}>"""


def stream_model() -> onnx.ModelProto:
    """A recurrent cell, a frame at a time."""
    return _model(_STREAM, w_in=(16, 32), w_state=(32, 32), w_out=(32, 4))


def encoder_model() -> onnx.ModelProto:
    """One layer of attention over tokens, with a mask for padding."""
    weights = dict.fromkeys(("w_q", "w_k", "w_v", "w_out"), (_WIDTH, _WIDTH))
    return _model(_ENCODER, table=(len(_LETTERS), _WIDTH), **weights)


def vocoder_model() -> onnx.ModelProto:
    """Convolutions over as many frames as an input says."""
    weights = {"w_in": (16, 8, 5), "w_up": (16, 8, 8), "w_block": (8, 8, 3), "w_out": (1, 8, 7)}
    return _model(_VOCODER, b_in=(16,), b_up=(8,), b_block=(8,), **weights)


def decoder_model(rotary: bool = True, layers: int = 2) -> onnx.ModelProto:
    """A rotary one takes a mask and positions, and shares one head of keys. The other has learned
    positions, which it counts off its cache."""
    heads, body = 1 if rotary else _HEADS, [_COUNTING, _MASKED if rotary else _LEARNED]
    inputs = ["int64[batch, length] input_ids"]
    inputs += [
        'int64[batch, "past + length"] attention_mask',
        "int64[batch, length] position_ids",
    ] * rotary
    outputs = [f"float[batch, length, {len(_LETTERS)}] logits"]
    shapes: dict[str, tuple[int, ...]] = {"table": (len(_LETTERS), _WIDTH), "gain": (_WIDTH,)}
    for layer in range(layers):
        text = ["normed_# = LayerNormalization(x_#, gain)"]
        text += [_PROJECTION.replace("@", name) for name in "qkv"]
        text += [
            (_ROTATION if rotary else "@_# = Identity(@_heads_#)").replace("@", x) for x in "qk"
        ]
        text += [_LAYER, f"x_{layer + 1} = Identity(y_#)"]
        body.append(" ".join(text).replace("#", str(layer)))
        for part in ("key", "value"):
            inputs.append(f"float[batch, {heads}, past, {_HEAD}] past_{layer}_{part}")
            outputs.append(
                f'float[batch, {heads}, "past + length", {_HEAD}] present_{layer}_{part}'
            )
        shapes |= {
            f"w_{x}_{layer}": (_WIDTH, _HEAD * (heads if x in "kv" else _HEADS)) for x in "qkvo"
        }
    body.append(f"final = LayerNormalization(x_{layers}, gain) logits = MatMul(final, head)")
    shapes |= {"head": (_WIDTH, len(_LETTERS))} | (
        {} if rotary else {"place_table": (_POSITIONS, _WIDTH)}
    )
    text_ = f"({', '.join(inputs)}) => ({', '.join(outputs)}) {_CONSTANTS} {{{' '.join(body)}}}"
    model = _model(text_, **shapes)
    angles = np.outer(np.arange(_POSITIONS), np.tile(0.3 ** np.arange(_HEAD // 2), 2))
    swap = np.eye(_HEAD, k=_HEAD // 2) - np.eye(_HEAD, k=-_HEAD // 2)
    tables = (
        {"cos_table": np.cos(angles), "sin_table": np.sin(angles), "swap": swap} if rotary else {}
    )
    for name, table in tables.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(table.astype(np.float32), name))
    return model


def tokenizer_json() -> str:
    """A token for each letter."""
    model = {
        "type": "BPE",
        "vocab": {x: i for i, x in enumerate(_LETTERS)},
        "merges": [],
        "unk_token": "?",
    }
    stages = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor"))
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [],
            "model": model,
            "decoder": {"type": "Fuse"},
            **stages,
        }
    )


def lines(count: int, seed: int = 0) -> str:
    random = np.random.default_rng(seed)
    words = (random.choice([*_LETTERS[:27]], random.integers(8, 30)) for _ in range(count))
    return "".join(f"{''.join(letters).strip()}.\n" for letters in words)


def _model(text: str, **shapes: tuple[int, ...]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> example {text}')
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        inputs = np.prod(shape[1:]) if len(shape) == 3 else shape[0]
        scale = 1 if name.endswith(("table", "gain")) else (1.5 * inputs) ** -0.5
        data = (scale * random.standard_normal(shape)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
    return model


def main() -> None:
    makers = stream_model, encoder_model, vocoder_model, decoder_model
    for make in makers:
        onnx.save(make(), f"{make.__name__.removesuffix('_model')}.onnx")
    Path("tokenizer.json").write_text(tokenizer_json(), "utf-8")
    Path("text.txt").write_text(lines(60), "utf-8")
    random = np.random.default_rng(0)
    np.savez("frames.npz", frame=random.standard_normal((64, 1, 16), np.float32))
    np.savez("speech.npz", features=random.standard_normal((1, 8, 40), np.float32), frames=[37])


if __name__ == "__main__":
    main()
