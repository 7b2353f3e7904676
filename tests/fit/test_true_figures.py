"""A figure describes the delivered files, in the device's arithmetic, as the user reads them."""

import numpy as np
import pytest
from graphs import decibels, worst_decibels
from models import normal
from quantizing import Fitted, like, named

import opfit
from opfit.session import Session

INTEGER_TARGETS = ("sima", "spacemit", "synap", "snpe-htp")
HEAD = "x[1,32] #u[32,64] #v[64,8] {} | h = MatMul(x, u) r = Relu(h) l = MatMul(r, v) {}"
WEIGHTS = {"u": normal(32, 64) / 6, "v": normal(64, 8, seed=1) / 6}
UNITS = "[640.0,640.0,640.0,640.0,1.0,1.0,1.0,1.0]"
NORMS = {
    "node": "n = LayerNormalization(x, g, g)",
    "hugging face": "p = Pow(x, two) m = ReduceMean<axes=[-1]>(p) a = Add(m, eps) s = Sqrt(a) "
    "i = Div(one, s) t = Mul(x, i) n = Mul(g, t)",
    "rsqrt": "p = Mul(x, x) m = ReduceMean<axes=[-1]>(p) a = Add(m, eps) i = Pow(a, root) "
    "n = Mul(i, x)",
    "keras": "p = Mul(x, x) m = ReduceMean<axes=[-1]>(p) c = ReduceMean<axes=[-1]>(x) "
    "q = Mul(c, c) v = Sub(m, q) a = Add(v, eps) s = Sqrt(a) i = Reciprocal(s) d = Sub(x, c) "
    "n = Mul(d, i)",
    "l2": "s = ReduceL2<axes=[-1]>(x) c = Clip(s, tiny) n = Div(x, c)",
    "instance": "n = InstanceNormalization(x, four, four)",
}


@pytest.mark.parametrize("target", ["snpe-htp", "synap", "rml-directml", "spacemit"])
@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_survives_float16_at_any_size_with_no_samples(norm, target, tmp_path):
    model, feeds = named(
        "x[1,4,64] #g[64] #four[4] #w[64,64] #two=2.0 #one=1.0 #root=-0.5 #eps=1e-6 #tiny=1e-12 | "
        f"{NORMS[norm]} y = MatMul(n, w)"
    )
    assert opfit.fit(model, target, tmp_path / "out", precision="fp16").fits
    for size in (0, 1e-3, 1, 3000):
        given = {"x": feeds["x"] * np.float32(size)}
        expected = Session(model.SerializeToString()).run(given)
        assert worst_decibels(expected, dict(opfit.run(tmp_path / "out", given))) > 45, size


def test_an_uncalibrated_fit_is_measured_in_the_floats_that_the_device_will_use(tmp_path):
    model, _ = named(HEAD.format("", ""), **WEIGHTS)
    result = opfit.fit(model, "snpe-htp", tmp_path / "out")
    assert (result.precision, result.arithmetic, result.quantization) == ("uint8", "fp16", None)
    assert 55 < result.unquantized.outputs[0].sqnr < 75
    assert opfit.fit(model, "sima", tmp_path / "out").arithmetic is None


def test_what_overflows_float16_on_real_inputs_goes_to_the_host(tmp_path):
    model, feeds = named(HEAD.format("#k=1e5", "y = Mul(l, l) z = Mul(y, k)"), **WEIGHTS)
    result = opfit.fit(model, "snpe-htp", tmp_path / "out", inputs=feeds)
    assert [group.nodes for group in result.host_nodes] == [("z",)]
    assert result.unquantized.outputs[0].sqnr > 50


@pytest.mark.parametrize("target", INTEGER_TARGETS)
@pytest.mark.parametrize(
    ("constants", "tail", "read"),
    [
        ("#k=1013.0", "y = Add(l, k)", lambda y: y - 1013),
        (f"#k={UNITS}", "s = Sigmoid(l) y = Mul(s, k)", lambda y: y[..., 4:]),
        (f"#k={UNITS}", "y = Mul(l, k)", lambda y: y[..., 4:]),
        ("#k=[0.0,0.0,0.0,0.0,0.0,-1e9,-1e9,-1e9]", "y = Add(l, k)", lambda y: y[..., :5]),
        (
            "z[1,8] #k=-3e38 #zero=0.0",
            "c = Greater(z, zero) y = Where(c, l, k)",
            lambda y: y * (y > -1e30),
        ),
    ],
    ids=["offset", "scores", "units", "constant fill", "mask"],
)
def test_the_host_adds_what_one_scale_cannot_serve(target, constants, tail, read, tmp_path):
    model, feeds = named(HEAD.format(constants, tail), **WEIGHTS)
    fitted = Fitted(model, like(feeds, 64), target, tmp_path / "out")
    assert fitted.result.fits and not fitted.report.raised
    unseen = decibels(*map(read, fitted.outputs(like(feeds, 200, seed=2))))
    assert 25 < unseen > fitted.report.outputs[0].sqnr - 1.5


@pytest.mark.parametrize("target", INTEGER_TARGETS)
def test_quiet_samples_meet_the_floor_too(target, tmp_path):
    model, feeds = named(HEAD.format("", ""), **WEIGHTS)
    levels = np.repeat(np.float32([1, 0.02, 0.02, 1]), 32)[:, None, None]
    fitted = Fitted(model, {"x": like(feeds, 128)["x"] * levels}, target, tmp_path / "out")
    assert fitted.sqnr({"x": like(feeds, 100, seed=2)["x"] * np.float32(0.02)}) > 20


@pytest.mark.parametrize("jitter", [0, 1e-4])
def test_one_sample_repeated_is_too_few(jitter, tmp_path):
    model, feeds = named(HEAD.format("", ""), **WEIGHTS)
    samples = {"x": feeds["x"] + like(feeds, 64)["x"] * np.float32(jitter)}
    result = opfit.fit(model, "sima", tmp_path / "out", calibration=samples)
    assert result.failure.startswith("Too few calibration samples: 1, since the other 63")
    assert not (tmp_path / "out").exists()


def test_more_samples_are_asked_for_only_where_they_would_help(tmp_path):
    model, feeds = named(HEAD.format("", ""), **WEIGHTS)

    def next_step(floor):
        options = {"inputs": like(feeds, 4), "precision": "bf16", "min_sqnr": floor}
        return opfit.fit(model, "sima", tmp_path / "out", **options)

    low, high = next_step(0).quantization.outputs[0].interval
    assert "more --inputs samples" in next_step(low + (high - low) / 10).next_step
    assert "more --inputs samples" not in next_step(high + 20).next_step


def test_padding_takes_no_part_in_the_figure(tmp_path):
    text = "x[1,12,16] attention_mask[1,12,1] #w[16,16] #one=1.0 #fill=-1e4 | q = MatMul(x, w) "
    text += "k = Transpose<perm=[0,2,1]>(x) s = MatMul(q, k) n = Sub(one, attention_mask) "
    text += "t = Transpose<perm=[0,2,1]>(n) m = Mul(t, fill) l = Add(s, m) p = Softmax(l) "
    model, feeds = named(text + "a = MatMul(p, x) y = Add(a, q)", w=normal(16, 16) / 16)
    samples = like(feeds, 64)
    real = np.arange(12)[:, None] < np.arange(64)[:, None, None, None] % 5 + 3
    samples = {
        "x": samples["x"] * np.where(real, 1, 4).astype("f"),
        "attention_mask": np.float32(real),
    }
    fitted = Fitted(model, samples, "snpe-htp", tmp_path / "out", min_sqnr=0)
    expected, actual = fitted.outputs(samples)
    low, high = fitted.report.outputs[0].interval
    assert low - 1 < decibels(expected[real[..., 0]], actual[real[..., 0]]) < high + 1


@pytest.mark.parametrize("target", INTEGER_TARGETS)
def test_state_is_measured_as_it_is_fed_back(target, tmp_path):
    text = (
        "x[1,16] h0[1,16] #w[16,16] #keep=0.995 | u = MatMul(x, w) a = Mul(h0, keep) hn = Add(a, u)"
    )
    model, _ = named(text, w=normal(16, 16) / 100)
    signal = normal(600, 1, 16) + normal(1, 1, 16, seed=1)

    def streamed(run):
        states = [np.zeros((1, 16), "f")]
        for x in signal:
            states.append(run({"x": x, "h0": states[-1]})["hn"])
        return np.stack(states)

    expected = streamed(Session(model.SerializeToString()).run)
    samples = {"x": signal[::5], "h0": expected[:-1:5]}
    fitted = Fitted(model, samples, target, tmp_path / "out")
    assert fitted.result.before.states == {"hn": "h0"} and fitted.report.streamed_steps > 100
    files = sorted(fitted.folder.glob("stages/*.onnx"))
    sessions = [Session(x) for x in files if not x.with_suffix(".q.onnx").exists()]

    def chain(tensors):
        for session in sessions:
            tensors = tensors | session.run(tensors)
        return tensors

    assert decibels(expected, streamed(chain)) > 20


def test_calibrating_on_zeros_fails(tmp_path):
    model, _ = named(HEAD.format("", ""), **WEIGHTS)
    assert opfit.fit(
        model, "sima", tmp_path / "out", calibration=np.zeros((64, 1, 32), "f")
    ).failure


UNKNOWN_LENGTH = (
    "x[1,64] #w[64,64] #t[64,256] #v[256,256] #zero=0.0 #first=[0] | h = MatMul(x, w) "
    "f = Squeeze(h, first) c = Greater(f, zero) rows = Compress<axis=0>(t, c) y = MatMul(rows, v)"
)


def test_a_share_is_counted_on_real_sizes_or_not_stated(tmp_path):
    model, feeds = named(UNKNOWN_LENGTH.replace("#v[256,256]", "#v[256,4]"))
    assert opfit.fit(model, "spacemit", tmp_path / "out").after.placement.share is None
    rows = len(Session(model.SerializeToString()).run(feeds)["y"])
    placement = opfit.fit(model, "spacemit", tmp_path / "out", inputs=feeds).after.placement
    assert placement.share == pytest.approx(64 * 64 / (64 * 64 + rows * 256 * 4))


def test_placing_next_to_nothing_is_a_failure(tmp_path):
    model, feeds = named(UNKNOWN_LENGTH)
    result = opfit.fit(model, "spacemit", tmp_path / "out", inputs=feeds)
    assert result.failure == "Under 1% of the work could be placed on the accelerator."


def test_weights_that_grow_are_pointed_out(tmp_path):
    model, _ = named(
        "x[1,64] uint8 #w[64,2,16] #s[128] | y = com.microsoft.MatMulNBits"
        "<K=64, N=64, bits=4, block_size=32>(x, w, s)"
    )
    (warning,) = opfit.fit(model, "sima", tmp_path / "out").warnings
    assert "The weights grew 6.4 times" in warning


def test_an_offset_that_float16_cannot_hold_is_left_to_the_host(tmp_path):
    model, _ = named(HEAD.format("#k=5013.0", "y = Add(l, k)"), **WEIGHTS)
    result = opfit.fit(model, "snpe-htp", tmp_path / "out")
    assert result.fits and [group.nodes for group in result.host_nodes] == [("y",)]


def test_a_late_position_keeps_its_phase_in_float16(tmp_path):
    model, feeds = named(
        "x[4,64] int64 position[4,1] #rate[64] #w[64,64] | p = Cast<to=1>(position) "
        "a = Mul(p, rate) c = Cos(a) t = Mul(x, c) y = MatMul(t, w)"
    )
    assert opfit.fit(model, "snpe-htp", tmp_path / "out", precision="fp16").fits
    feeds["position"] += 3001
    expected = Session(model.SerializeToString()).run(feeds)
    assert worst_decibels(expected, dict(opfit.run(tmp_path / "out", feeds))) > 60
