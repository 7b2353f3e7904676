"""Whole regions come out as a person would write them for each target."""

import numpy as np
import onnx
import pytest
from graphs import example

from opfit.demo import demo_model

MAIN_TARGETS = ("sima", "spacemit", "synap", "snpe-htp", "rml-directml")
MOVES = ("Reshape", "Transpose", "Slice", "Split", "Concat")
CONSTANTS = (
    "#heads=[1,10,4,8] #merged=[1,10,32] #last=[-1] #eps=1e-5 #two=2.0 #root=1.4142135 #one=1.0 "
    "#half=0.5 #scale=2.828 "
)


def linear(x, y, inputs=32, outputs=32):
    weights = f"#{y}_w[{inputs},{outputs}] #{y}_b[{outputs}] "
    return weights, f"{y}_m = MatMul({x}, {y}_w) {y} = Add({y}_b, {y}_m) "


def norm(x, y):
    return f"#{y}_g[32] #{y}_b[32] ", (
        f"{y}_mean = ReduceMean({x}, last) {y}_d = Sub({x}, {y}_mean) {y}_sq = Pow({y}_d, two) "
        f"{y}_var = ReduceMean({y}_sq, last) {y}_e = Add({y}_var, eps) {y}_sd = Sqrt({y}_e) "
        f"{y}_n = Div({y}_d, {y}_sd) {y}_s = Mul({y}_n, {y}_g) {y} = Add({y}_s, {y}_b) "
    )


def encoder_layer(x, y):
    """A BERT layer as TorchScript exports it."""
    parts = [linear(x, f"{y}{name}") for name in "qkv"]
    for name, perm in (("q", "0,2,1,3"), ("k", "0,2,3,1"), ("v", "0,2,1,3")):
        split = f"{y}{name}4 = Reshape({y}{name}, heads) "
        parts.append(("", split + f"{y}{name}h = Transpose<perm=[{perm}]>({y}{name}4) "))
    attend = (
        f"{y}s = MatMul({y}qh, {y}kh) {y}t = Div({y}s, scale) {y}u = Add({y}t, mask) "
        f"{y}p = Softmax({y}u) {y}c = MatMul({y}p, {y}vh) {y}j = Transpose<perm=[0,2,1,3]>({y}c) "
        f"{y}a = Reshape({y}j, merged) "
    )
    gelu = (
        f"{y}g1 = Div({y}f, root) {y}g2 = Erf({y}g1) {y}g3 = Add({y}g2, one) "
        f"{y}g4 = Mul({y}f, {y}g3) {y}g = Mul({y}g4, half) "
    )
    parts += [("", attend), linear(f"{y}a", f"{y}o"), ("", f"{y}r = Add({y}o, {x}) ")]
    parts += [norm(f"{y}r", f"{y}n"), linear(f"{y}n", f"{y}f", 32, 64), ("", gelu)]
    parts += [linear(f"{y}g", f"{y}z", 64), ("", f"{y}l = Add({y}z, {y}n) "), norm(f"{y}l", y)]
    return parts


def encoder(layers):
    parts = [part for i in range(layers) for part in encoder_layer(f"h{i}", f"h{i + 1}")]
    weights, nodes = ("".join(texts) for texts in zip(*parts))
    model, feed = example(f"h0[1,10,32] mask[1,1,1,10] {CONSTANTS} {weights} | {nodes}", opset=18)
    for tensor in model.graph.initializer:  # Trained weights keep the logits small.
        if tensor.name.endswith("_w"):
            scaled = onnx.numpy_helper.to_array(tensor) / np.float32(8)
            tensor.CopyFrom(onnx.numpy_helper.from_array(scaled, tensor.name))
    return model, feed


def one_more_layer(fitted, target):
    """What a layer adds, apart from the adapters at the borders."""
    two = fitted(encoder(2), target).operators()
    return fitted(encoder(3), target).operators() - two


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_an_encoder_fits_with_no_added_work(fitted, target):
    result = fitted(encoder(1), target).result
    assert result.fits
    assert result.work_growth < 0.01


def test_a_layer_for_a_rank_4_target_is_convolutions_and_einsums(fitted):
    layer = one_more_layer(fitted, "sima")
    assert (layer["Conv"], layer["Einsum"], layer["LayerNormalization"]) == (6, 2, 2)
    assert sum(layer[op] for op in MOVES) == 8
    assert layer.total() == 27


def test_a_layer_for_a_matrix_target_moves_data_once(fitted):
    layer = one_more_layer(fitted, "rml-directml")
    assert {op: layer[op] for op in MOVES if layer[op]} == {"Concat": 1}
    assert layer["Softmax"] == 4


def test_dense_layers_move_to_the_convolution_engine(fitted):
    out = fitted(encoder(1), "synap")
    assert out.operators()["MatMul"] == 2  # Those of the attention, which have no weights.
    assert out.result.after.placement.share_by_engine["NN"] > 0.9


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_the_demo_fits(fitted, target):
    feed = {"image": np.random.default_rng(1).standard_normal((1, 3, 32, 32), np.float32)}
    assert fitted((demo_model(), feed), target).devices == "a"


ATTEND = "kt = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, kt) {} y = MatMul(p, v)"
QKV = "q[1,2,6,4] k[1,2,6,4] v[1,2,6,4] "


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_an_infinite_causal_mask_and_its_nan_guard_stay_on_the_device(fitted, target):
    rows = str(np.tri(6, dtype=bool).tolist()).replace(" ", "")
    masking = (
        "fill = Log(zero) m = Where(seen, s, fill) raw = Softmax(m) bad = IsNaN(raw) "
        "p = Where(bad, zero, raw)"
    )
    out = fitted(f"{QKV} #seen={rows} #zero=0.0 | " + ATTEND.format(masking), target)
    assert out.result.fits
    assert not out.operators("host")


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_the_attention_operator_is_opened(fitted, target):
    text = "q[1,8,64] k[1,8,32] v[1,8,32] | "
    text += "y = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q, k, v)"
    assert fitted(text, target).result.fits


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_windows_of_rank_6_are_lowered(fitted, target):
    text = (
        "x[1,8,4,4] #w[8,8,1,1] #cut=[1,8,2,2,2,2] #windows=[4,4,8] #back=[1,2,2,2,2,8] "
        "#image=[1,8,4,4] | c = Conv(x, w) r = Reshape(c, cut) "
        "t = Transpose<perm=[0,2,4,3,5,1]>(r) "
        "q = Reshape(t, windows) k = Transpose<perm=[0,2,1]>(q) s = MatMul(q, k) p = Softmax(s) "
        "a = MatMul(p, q) u = Reshape(a, back) j = Transpose<perm=[0,5,1,3,2,4]>(u) "
        "i = Reshape(j, image) y = Conv(i, w)"
    )
    assert fitted(text, target).devices == "a"


@pytest.mark.parametrize("target", ["sima", "spacemit", "rml-directml"])
def test_a_recurrent_net_is_unrolled(fitted, target):
    text = "x[5,1,8] #w[2,18,8] #r[2,18,6] | "
    text += 'y = GRU<hidden_size=6, direction="bidirectional">(x, w, r)'
    out = fitted(text, target)
    assert out.result.fits
    assert "unroll-recurrence" in out.rewrites


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_a_detectors_choice_of_queries_stays_on_the_device(fitted, target):
    text = (
        "x[1,50,64] #w[64,64] #c[64,5] #last=[2] #wide=[1,8,64] #k=[8] | h = MatMul(x, w) "
        "s = MatMul(h, c) m = ReduceMax<keepdims=0>(s, last) v, i = TopK(m, k) "
        "u = Unsqueeze(i, last) j = Expand(u, wide) g = GatherElements<axis=1>(h, j) "
        "t = MatMul(g, w) e = Unsqueeze(v, last) y = Mul(t, e)"
    )
    assert fitted(text, target).result.fits


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_a_cache_is_written_at_a_position_given_at_run_time(fitted, target):
    text = (
        "x[1,128] int64 at[1,1] cache[120,128] #w[128,128] | k = MatMul(x, w) "
        "n = ScatterND(cache, at, k) y = MatMul(n, w)"
    )
    assert fitted(text, target).result.fits
