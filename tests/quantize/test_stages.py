"""What a quantized stage holds."""

import numpy as np
import onnx
import pytest
from graphs import decibels
from hypothesis import given, settings
from hypothesis import strategies as st
from quantizing import CNN, Fitted, constants, first, like, named, producers, stored

import opfit
from opfit.errors import OpfitError

ROUNDING = ("QuantizeLinear", "DequantizeLinear", "Cast")
CERTIFYING = [0, 4, 8, 12]  # Of 16 samples.
SCHEMES = [
    # Activations, weights, whether those have a scale for each channel, bias, opset, dB.
    ("sima", "int8", "int8", "int8", True, "int32", 17, 30),
    ("spacemit", "int8", "int8", "int8", True, "float32", 17, 30),
    ("synap", "uint8", "uint8", "uint8", False, "int32", 17, 30),
    ("synap", "int8", "int8", "int8", True, "int32", 17, 30),
    ("synap", "int16", "int16", "int16", False, "int32", 21, 70),
    ("snpe-htp", "uint8", "uint8", "int8", True, "int32", 17, 30),
    ("snpe-htp", "a16", "uint16", "int8", True, "int32", 21, 45),
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: "-".join(scheme[:2]))
def test_each_scheme_gives_standard_pairs_of_its_own_types(scheme, tmp_path):
    target, precision, activations, weights, per_channel, bias, opset, least = scheme
    model, feeds = named(CNN)
    fitted = Fitted(model, like(feeds), target, tmp_path / "out", precision=precision)
    stage = fitted.stage()
    conv = first(stage, "Conv")
    codes, scale, _ = stored(stage, conv, 1)
    assert (codes.dtype, scale.size) == (weights, 8 if per_channel else 1)
    assert stored(stage, conv, 0)[2].dtype == activations
    if bias == "int32":
        codes, bias_scale, _ = stored(stage, conv, 2)
        assert (codes.dtype, bias_scale) == (bias, pytest.approx(stored(stage, conv, 0)[1] * scale))
    else:
        assert constants(stage)[conv.input[2]].dtype == bias
    assert stage.opset_import[0].version == opset
    assert least < fitted.sqnr(like(feeds, seed=2)) < least + 30
    assert (fitted.report.calibration_samples, fitted.report.held_out_samples) == (9, 4)


@pytest.mark.parametrize(
    ("target", "unrounded"),
    [
        ("snpe-htp", {("Conv", "Relu"), ("Add", "Relu")}),
        ("spacemit", {("Conv", "Relu")}),
        ("synap", {("Conv", "Relu")}),
    ],
)
def test_only_fusions_go_without_a_quantizer(target, unrounded, tmp_path):
    model, feeds = named(CNN)
    stage = Fitted(model, like(feeds), target, tmp_path / "out").stage()
    made_by = {name: node.op_type for name, node in producers(stage).items()}
    links = {
        (made_by.get(name, "input"), node.op_type)
        for node in stage.graph.node
        for name in node.input
        if node.op_type not in ROUNDING and name not in constants(stage)
    }
    assert {link for link in links if link[0] != "DequantizeLinear"} == unrounded
    assert made_by["y"] == "DequantizeLinear"


def test_moved_data_keeps_its_scale_and_a_sigmoid_has_a_fixed_one(tmp_path):
    model, feeds = named(
        "x[1,4,8,8] | p = MaxPool<kernel_shape=[2,2]>(x) s = Sigmoid(p) y = Neg(s)"
    )
    stage = Fitted(model, like(feeds), "snpe-htp", tmp_path / "out").stage()
    pool, sigmoid, last = (
        stored(stage, first(stage, op), 0) for op in ("MaxPool", "Sigmoid", "Neg")
    )
    assert pool == sigmoid
    assert last[1:] == (pytest.approx(1 / 255), 0)


@pytest.mark.parametrize(
    ("target", "precision", "dtype", "least"),
    [("rml-directml", "fp16", "float16", 55), ("sima", "bf16", "bfloat16", 38)],
)
def test_narrow_floats_need_no_samples(target, precision, dtype, least, tmp_path):
    model, feeds = named(CNN)
    fitted = Fitted(model, None, target, tmp_path / "out", precision=precision)
    stage = fitted.stage()
    weights = producers(stage)[first(stage, "Conv").input[1]]
    assert (weights.op_type, constants(stage)[weights.input[0]].dtype.name) == ("Cast", dtype)
    assert least < fitted.sqnr(like(feeds)) < least + 25
    assert fitted.report.on_probes and least - 10 < fitted.report.outputs[0].sqnr < least + 25


def test_the_range_of_a_fused_clip_stays_within_its_bounds(tmp_path):
    model, feeds = named(
        "x[1,4,4,4] #w[4,4,1,1] #low=0.0 #high=1.0 | a = Conv(x, w) c = Clip(a, low, high) "
        "y = Conv(c, w)"
    )
    stage = Fitted(model, like(feeds), "snpe-htp", tmp_path / "out", precision="a16").stage()
    assert constants(stage)["c/scale"] == pytest.approx(1 / 65535)


def test_a_normalization_has_the_types_that_the_htp_takes(tmp_path):
    model, feeds = named("x[1,4,16] #g[16] #b[16] | y = LayerNormalization(x, g, b)")
    stage = Fitted(model, like(feeds), "snpe-htp", tmp_path / "out", precision="a16").stage()
    types = [stored(stage, first(stage, "LayerNormalization"), at)[2].dtype for at in range(3)]
    assert types == ["uint16", "int16", "int32"]


def test_scales_that_the_model_carries_are_kept(tmp_path):
    codes = np.arange(-8, 8).reshape(4, 4, 1, 1)
    model, feeds = named(
        "x[1,4,4,4] #s=0.03125 uint8 #z=120 int8 #w[4,4,1,1] #t=0.07 #v[4,4,1,1] | "
        "q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) k = DequantizeLinear(w, t) "
        "b = Conv(a, k) r = Relu(b) y = Conv(r, v)",
        w=codes,
    )
    stage = Fitted(model, like(feeds), "spacemit", tmp_path / "out").stage()
    conv = first(stage, "Conv")
    assert stored(stage, conv, 0)[1:] == (0.03125, 120 - 128)
    assert np.array_equal(stored(stage, conv, 1)[0], codes)
    assert stored(stage, conv, 1)[1] == np.float32(0.07)
    assert [node.op_type for node in stage.graph.node].count("QuantizeLinear") == 3


def test_a_float16_model_keeps_its_types_at_the_borders(tmp_path):
    model, feeds = named("float16 x[1,4,4,4] float16 #w[4,4,1,1] | a = Conv(x, w) y = Relu(a)")
    fitted = Fitted(model, like(feeds), "spacemit", tmp_path / "out")
    assert fitted.stage().graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    assert 30 < fitted.sqnr(like(feeds)) < 55


def test_several_stages_are_measured_through_the_host(tmp_path):
    model, feeds = named(CNN)
    samples = like(feeds)
    fitted = Fitted(model, samples, "spacemit", tmp_path / "out", host=["s"], min_sqnr=0)
    low, high = fitted.report.outputs[0].interval
    assert low < fitted.sqnr({"x": samples["x"][CERTIFYING]}) < high < 70
    last = fitted.report.layers[-1]
    assert last.name != "s" and last.accumulated_sqnr < last.own_sqnr + 3


def test_indices_are_judged_by_the_scores_before_them(tmp_path):
    model, feeds = named("x[1,4,4,4] #w[6,4,1,1] | a = Conv(x, w) y = ArgMax<axis=1>(a)")
    fitted = Fitted(model, like(feeds), "snpe-htp", tmp_path / "out")
    assert [(output.name, output.passed) for output in fitted.report.outputs] == [("a", True)]
    assert np.mean(np.equal(*fitted.outputs(fitted.samples))) > 0.9


def test_the_users_metric_and_top1_are_reported(tmp_path):
    def largest_error(reference, quantized):
        return np.abs(reference["logits"] - quantized["logits"]).max()

    model, feeds = named(CNN.replace(" y = ", " logits = "))
    fitted = Fitted(model, like(feeds), "sima", tmp_path / "out", metric=largest_error)
    expected, actual = fitted.outputs({"x": fitted.samples["x"][CERTIFYING]})
    assert fitted.report.metric == pytest.approx(np.abs(expected - actual).max(axis=(1, 2)).mean())
    assert fitted.report.outputs[0].top1 == np.mean(expected.argmax(2) == actual.argmax(2))


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (3, {}, "Too few calibration samples: 3"),
        (8, {"ranges": "minmx"}, "Did you mean 'minmax'"),
        (8, {"precision": "fp32"}, "nothing to quantize in fp32"),
    ],
)
def test_a_request_that_cannot_work_is_refused(count, options, message, tmp_path):
    model, feeds = named(CNN)
    with pytest.raises(OpfitError, match=message):
        opfit.fit(model, "synap", tmp_path / "out", calibration=like(feeds, count), **options)


STEPS = [
    "{y} = Conv<pads=[1,1,1,1]>({x}, w, b)",
    "{y} = Conv<group=4, pads=[2,2,2,2], dilations=[2,2]>({x}, d)",
    "{y} = ConvTranspose<group=2>({x}, t, b)",
    "{y} = Conv({x}, p, b)",
    "{y} = MatMul({x}, m)",
    "{y} = Add({x}, x)",
    "{y} = Mul({x}, k)",
    "{y} = Sub(k, {x})",
    "{y} = Relu({x})",
    "{y} = HardSwish({x})",
    "{y} = Tanh({x})",
    "{y} = Softmax<axis=1>({x})",
    "{y} = LayerNormalization({x}, b, b)",
    "{y} = Transpose<perm=[0,2,1,3]>({x})",
]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=5), st.sampled_from(SCHEMES))
def test_the_file_computes_what_the_search_saw(tmp_path_factory, steps, scheme):
    names = ["x", *(f"y{index}" for index in range(len(steps)))]
    body = " ".join(step.format(x=x, y=y) for step, x, y in zip(steps, names, names[1:]))
    model, feeds = named(
        "x[1,4,4,4] #w[4,4,3,3] #b[4] #d[4,1,3,3] #t[4,2,1,1] #p[4,4,1,1] #m[4,4] #k[4,1,1] | "
        f"{body} z = Conv({names[-1]}, p) y = Abs(z)"
    )
    folder = tmp_path_factory.mktemp("fit") / "out"
    fitted = Fitted(model, like(feeds), scheme[0], folder, precision=scheme[1], min_sqnr=-100)
    fitted.stage()
    # The one comes from the simulation, layer by layer, and the other from the file.
    written = fitted.sqnr({"x": fitted.samples["x"][CERTIFYING]})
    assert written == pytest.approx(fitted.report.layers[-1].accumulated_sqnr, abs=0.5)


def test_weights_have_4_bits_until_the_floor_needs_8(tmp_path):
    model, feeds = named(CNN)
    types = []
    for floor in (0, 40):
        options = {"precision": "w4a16", "min_sqnr": floor}
        fitted = Fitted(model, like(feeds, 32), "snpe-htp", tmp_path / str(floor), **options)
        stage = fitted.stage()
        codes, scale, _ = stored(stage, first(stage, "Conv"), 1)
        types.append((codes.dtype.name, stored(stage, first(stage, "Conv"), 0)[2].dtype.name))
        assert scale.size == 8 and fitted.sqnr(like(feeds, seed=2)) > max(floor, 15)
    assert types == [("int4", "uint16"), ("int8", "uint16")]


def test_4_bit_weights_that_a_model_came_with_are_kept(tmp_path):
    codes = np.arange(16).reshape(4, 4, 1, 1) - 8
    text = "x[1,4,8,8] int8 #q[4,4,1,1] #s=0.3 | w = DequantizeLinear(q, s) y = Conv(x, w)"
    model, feeds = named(text, q=codes)
    stage = Fitted(model, like(feeds), "snpe-htp", tmp_path / "out", precision="w4a16").stage()
    kept, scale, _ = stored(stage, first(stage, "Conv"), 1)
    assert (kept.dtype.name, scale) == ("int4", np.float32(0.3))
    assert np.array_equal(kept.astype("int8"), codes)


def test_bf16_beside_int8_weights_rounds_each_position_with_its_own_scale(tmp_path):
    model, feeds = named("x[1,16,1,8] #w[8,16,1,1] | y = Conv(x, w)")
    fitted = Fitted(model, None, "sima-3.0", tmp_path / "out", precision="w8a16")
    assert stored(fitted.stage(), first(fitted.stage(), "Conv"), 1)[0].dtype == "int8"
    x = like(feeds)["x"] * np.float32(10) ** np.arange(-4, 4, dtype="float32")
    expected, actual = fitted.outputs({"x": x})
    assert 35 < decibels(expected[..., 0], actual[..., 0]) < 46
    x[:, :, 0], x[:, :, 1:] = 1000, 1  # Beside that channel, the others round to zero.
    assert not np.allclose(*fitted.outputs({"x": x}), atol=0.5)


def test_a_state_has_one_encoding_in_and_out(tmp_path):
    model, feeds = named(
        "x[1,4] state[1,4] #w[4,4] | a = MatMul(x, w) s = Add(a, state) t = Softsign(s) "
        "next_state = Add(t, t) y = MatMul(t, w)"
    )
    stage = Fitted(model, like(feeds), "snpe-htp", tmp_path / "out", min_sqnr=10).stage()
    made_by, known = producers(stage), constants(stage)
    into, out = ([known[x] for x in made_by[n].input[1:]] for n in ("state/rounded", "next_state"))
    assert into == out
