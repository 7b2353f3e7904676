"""The remedies, each on a small model that needs it. Several are failures from the field."""

import tracemalloc

import numpy as np
import pytest
from graphs import example_graph, worst_decibels
from hypothesis import given, settings
from hypothesis import strategies as st
from models import normal
from quantizing import CNN, Fitted, constants, first, like, named, producers, stored

import opfit
from opfit.analysis.masks import fill_holders
from opfit.session import Session

SPREAD = np.geomspace(0.02, 2, 8).astype("float32")
ATTENTION = (
    "x[1,8,16] mask[1,1,8] #w[16,16] #one=1.0 #fill=-3.4e38 | q = MatMul(x, w) "
    "k = Transpose<perm=[0,2,1]>(x) s = MatMul(q, k) n = Sub(one, mask) m = Mul(n, fill) "
    "l = Add(s, m) p = Softmax(l) y = MatMul(p, x)"
)


@pytest.fixture
def fit(tmp_path):
    def fit(model, samples, target, **options):
        return Fitted(model, samples, target, tmp_path / str(len([*tmp_path.iterdir()])), **options)

    return fit


def unequal_channels(activation):
    """The first layer spreads its channels over two decades, and the second undoes that."""
    return named(
        "x[1,8,8,8] #w[8,8,1,1] #b[8] #v[8,8,1,1] #c[8] | "
        f"a = Conv(x, w, b) r = {activation}(a) y = Conv<strides=[2,2], pads=[1,1,0,0]>(r, v, c)",
        w=normal(8, 8, 1, 1) * SPREAD[:, None, None, None],
        b=normal(8) * SPREAD,
        v=normal(8, 8, 1, 1, seed=1) / SPREAD[:, None, None],
    )


@pytest.mark.parametrize(
    ("activation", "remedy", "target"),
    [("Relu", "equalize-channels", "synap"), ("HardSwish", "add-channel-gains", "snpe-htp")],
)
def test_channels_of_unequal_range_are_evened_out(fit, activation, remedy, target):
    model, feeds = unequal_channels(activation)
    mended, plain = (
        fit(model, like(feeds, 32), target, min_sqnr=0, skip=skip) for skip in ((), [remedy])
    )
    fresh = like(feeds, seed=2)
    assert mended.sqnr(fresh) > plain.sqnr(fresh) + 10
    assert not mended.report.raised


BETWEEN = [
    "{y} = Relu({x})",
    "{y} = HardSwish({x})",
    "{y} = Conv<group=4>({x}, d, b)",
    "{y} = Conv({x}, w, b)",
    "{y} = ConvTranspose<group=2>({x}, t, b)",
    "{y}m = MatMul({x}, m) {y} = Add({y}m, b)",
    "{y} = Add({x}, a)",
    "{y} = Add({x}, k)",
    "{y} = Add({x}, b)",
    "{y} = Mul(k, {x})",
    "{y} = Mul({x}, {x})",
    "{y} = PRelu({x}, k)",
    "{y}s = Sigmoid({x}) {y} = Mul({x}, {y}s)",
    "{y}p = GlobalAveragePool({x}) {y}c = Conv({y}p, w, b) {y}g = HardSigmoid({y}c) "
    "{y} = Mul({x}, {y}g)",
    "{y} = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({x})",
    "{y} = Transpose<perm=[0,3,2,1]>({x})",
    "{y} = LayerNormalization({x}, b, b)",
    "{y} = InstanceNormalization({x}, b, b)",
    "{y} = Pad({x}, shift)",
]


@settings(max_examples=30)
@given(st.lists(st.sampled_from(BETWEEN), max_size=4), st.integers(0, 9))
def test_equalization_never_changes_what_a_graph_computes(tmp_path_factory, steps, seed):
    names = ["a", *(f"y{index}" for index in range(len(steps)))]
    body = " ".join(step.format(x=x, y=y) for step, x, y in zip(steps, names, names[1:]))
    model, feeds = named(
        "x[1,4,4,4] #w[4,4,1,1] #b[4] #d[4,1,1,1] #t[4,2,1,1] #m[4,4] #k[4,1,1] "
        "#shift=[0,1,0,0,0,-1,0,0] #g=[[[[0.01]]],[[[1.0]]],[[[5.0]]],[[[0.1]]]] | "
        f"u = Mul(w, g) a = Conv(x, u, b) {body} y = Conv({names[-1]}, w, b)",
        seed,
    )
    folder = tmp_path_factory.mktemp("fit") / "out"
    Fitted(model, like(feeds, 8), "synap", folder, min_sqnr=-300, verify=False)
    expected = Session(model.SerializeToString()).run(feeds)
    assert worst_decibels(expected, dict(opfit.run(folder, feeds, quantized=False))) > 80


def test_what_equalization_adds_is_verified_listed_and_counted(fit):
    model, feeds = unequal_channels("HardSwish")
    fitted = fit(model, like(feeds, 32), "snpe-htp")
    delivered = opfit.check(fitted.folder / "model.onnx", "snpe-htp")
    assert {"add-channel-gains", "equalize-channels"} <= fitted.rewrites
    assert delivered.verdicts == fitted.result.after.verdicts != fitted.result.before.verdicts
    assert 70 < fitted.result.verification.outputs[0].sqnr < 200


def test_a_gain_is_a_depthwise_convolution_where_a_mul_is_slow(fit):
    spread = np.geomspace(0.02, 2, 32)[:, None, None]
    model, feeds = named(
        "x[1,32,8,8] #w[32,32,1,1] #v[32,32,1,1] | a = Conv(x, w) r = Tanh(a) y = Conv(r, v)",
        w=normal(32, 32, 1, 1) * spread[..., None] / 9,
        v=normal(32, 32, 1, 1, seed=1) / spread,
    )
    fitted = fit(model, like(feeds, 32), "synap")
    assert "add-channel-gains" in fitted.rewrites and fitted.report.activations_8bit_share > 0.9
    assert "Mul" not in {node.op_type for node in fitted.stage().graph.node}
    assert fitted.sqnr(like(feeds, seed=2)) > 20


def test_weight_rounding_is_compensated_where_inputs_correlate(fit):
    model, _ = named("x[1,16,64] #w[64,32] #b[32] | a = MatMul(x, w) y = Add(a, b)")
    x = normal(48, 1, 16, 4) @ normal(4, 64) + 0.05 * normal(48, 1, 16, 64) + 6
    steps = [["compensate-rounding", "correct-bias"], ["compensate-rounding"], []]
    plain, centred, compensated = (
        fit(model, {"x": x[:32]}, "snpe-htp", precision="a16", skip=skip).sqnr({"x": x[32:]})
        for skip in steps
    )
    assert plain + 6 < centred < compensated - 6


def test_a_mask_fill_is_derived_from_the_logits(fit):
    model, feeds = named(ATTENTION, w=normal(16, 16) / 16)
    samples = like(feeds, 64)
    samples["mask"] = np.float32(np.arange(8) < np.arange(64)[:, None, None, None] % 7 + 2)
    fitted = fit(model, samples, "snpe-htp", inputs={k: x[0] for k, x in samples.items()})
    stage = fitted.stage()
    factors = (stored(stage, node, 1) for node in stage.graph.node if node.op_type == "Mul")
    fill, scale, zero = next(factor for factor in factors if factor[0] is not None)
    assert "tame-mask" in fitted.rewrites
    assert -120 < (float(fill) - float(zero)) * scale < -20
    assert fitted.sqnr(samples) > 25 and not fitted.report.raised


def test_a_mask_survives_float16_without_samples(fit):
    model, feeds = named(ATTENTION, w=normal(16, 16) / 16)
    fitted = fit(model, None, "spacemit", precision="fp16")
    assert fitted.sqnr({"x": like(feeds, 1)["x"], "mask": np.float32([[[[1] * 5 + [0] * 3]]])}) > 50


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("x[2,2] bool c[2,2] #f=-1e9 | l = Where(c, x, f) y = Softmax(l)", 1),
        ("x[2,2] #m=[[0.0,-1e9],[0.0,0.0]] | l = Add(x, m) y = Softmax(l)", 1),
        ("x[2,2] #t=1e5 | a = Tanh(x) l = Mul(a, t) y = Softmax(l)", 0),
        ("x[2,2] #t=1e5 | a = MatMul(x, x) l = Mul(a, t) y = Softmax(l)", 0),
        ("x[2,2] bool c[2,2] #f=-1e9 | l = Where(c, x, f) y = Sigmoid(l)", 0),
    ],
)
def test_a_constant_is_a_mask_only_if_it_ends_in_a_softmax(text, count):
    assert sum(bool(x.constant) for x in fill_holders(example_graph(text)[0])) == count


def test_scores_survive_beside_boxes(fit):
    model, feeds = named(
        "x[1,8,6,6] #w[4,8,1,1] #v[3,8,1,1] | b = Conv(x, w) l = Conv(x, v) s = Sigmoid(l) "
        "y = Concat<axis=1>(b, s)",
        w=normal(4, 8, 1, 1) * 100,
    )
    mended = fit(model, like(feeds), "snpe-htp")
    expected, actual = (y[:, :, 4:] for y in mended.outputs(mended.samples))
    assert np.abs(expected - actual).max() < 0.1 and not mended.report.raised
    assert [group.ops for group in mended.result.host_nodes] == [("Concat",)]
    joined = fit(model, like(feeds), "snpe-htp", skip=["split-unlike-outputs"], min_sqnr=-10)
    (output,) = joined.report.outputs
    assert output.cosine > 0.999 and output.sqnr == output.parts["slices 4 to 6 of axis 1"] < 6


def test_a_score_can_be_high_though_no_sample_scored(fit):
    model, feeds = named(
        "x[1,1,8,8] #w[1,1,1,1] #b=[-4.0] | l = Conv(x, w, b) y = Sigmoid(l)", w=[[[[1]]]]
    )
    stage = fit(model, like(feeds), "snpe-htp", min_sqnr=0).stage()
    _, scale, zero = stored(stage, first(stage, "Sigmoid"), 0)
    assert (255 - int(zero)) * scale == pytest.approx(5, abs=0.1)


@pytest.mark.parametrize("target", ["sima", "synap", "snpe-htp"])
def test_a_bias_that_would_overflow_widens_the_weight_scale(fit, target):
    text = "x[1,2,4,4] #w[2,2,1,1] #b=[5.0,-4.5] | y = Conv(x, w, b) z = Neg(x)"
    model, feeds = named(text, w=normal(2, 2, 1, 1) * 1e-9)
    fitted = fit(model, like(feeds), target)
    codes, scale, _ = stored(fitted.stage(), first(fitted.stage(), "Conv"), 2)
    assert codes * scale == pytest.approx([5, -4.5], rel=1e-4)
    assert any("widened" in note for note in fitted.report.notes)


def test_a_row_bias_and_a_filter_of_zeros_are_taken_in_silence(fit):
    weights = normal(3, 8) * [[1], [0], [1]]
    model, feeds = named("x[1,8] #w[3,8] #b[1,3] | y = Gemm<transB=1>(x, w, b)", w=weights)
    fitted = fit(model, like(feeds, 64), "snpe-htp")
    assert stored(fitted.stage(), first(fitted.stage(), "Gemm"), 2)[0].dtype == "int32"
    assert fitted.sqnr(fitted.samples) > 25 and not fitted.report.notes


def test_a_norm_is_prescaled_where_its_squares_overflow_float16(fit):
    model, feeds = named("x[1,4,16] #g[16] #b[16] | y = LayerNormalization(x, g, b)")
    samples = {"x": like(feeds, 4)["x"] * 795}
    assert fit(model, samples, "rml-directml", precision="fp16").sqnr(samples) > 50


def lossy_middle(op="Sub"):
    """A large offset is added, and taken off again: that one tensor loses the signal."""
    return named(
        "x[1,4,8,8] #w[4,4,1,1] #k=200.0 #v[4,4,1,1] | a = Conv(x, w) t = Tanh(a) "
        f"up = Add(t, k) down = {op}(up, k) r = Tanh(down) y = Conv(r, v)"
    )


@pytest.mark.parametrize(
    ("target", "higher"), [("snpe-htp", "a16"), ("synap", "int16"), ("spacemit", "fp16")]
)
def test_only_the_layers_at_fault_are_raised(fit, target, higher):
    model, feeds = lossy_middle()
    fitted = fit(model, like(feeds), target, skip=["fold-into-conv", "mul-as-conv"])
    assert {(x.name, x.precision) for x in fitted.report.raised} == {
        ("up", higher),
        ("down", higher),
    }
    assert fitted.sqnr(like(feeds, seed=2)) > 20
    assert (fitted.report.weights_8bit_share, fitted.report.activations_8bit_share) == (1, 1)


def test_own_error_points_at_the_layer_and_accumulated_error_follows_it(fit):
    model, feeds = lossy_middle()
    layers = {x.name: x for x in fit(model, like(feeds), "snpe-htp", min_sqnr=-50).report.layers}
    assert min(layers, key=lambda name: layers[name].own_sqnr) in ("up", "down")
    assert layers["t"].accumulated_sqnr > 25 > 15 > layers["y"].accumulated_sqnr
    assert layers["y"].own_sqnr > 30


def test_precisions_meet_only_at_conversions(fit):
    model, feeds = lossy_middle()
    stage = fit(model, like(feeds), "synap", skip=["fold-into-conv", "mul-as-conv"]).stage()
    types = {
        node.name: {
            constants(stage)[producers(stage)[name].input[2]].dtype.name
            for name in node.input[:2]
            if name in producers(stage) and producers(stage)[name].op_type == "DequantizeLinear"
        }
        for node in stage.graph.node
        if node.op_type in ("Conv", "Add")
    }
    assert {*map(frozenset, types.values())} == {frozenset({"uint8"}), frozenset({"int16"})}


def test_a_floor_out_of_reach_names_the_layers_and_writes_nothing(fit):
    model, feeds = lossy_middle()
    fitted = fit(model, like(feeds), "sima")
    assert not fitted.report.passed and "under the floor of 20 dB" in fitted.result.failure
    assert fitted.report.blamed[0].name in ("up", "down")
    assert not fitted.folder.exists()


def test_a_layer_is_not_raised_to_where_it_is_illegal(fit):
    model, feeds = named("x[1,4,8,8] #w[4,4,1,1] | a = Conv(x, w) y = Sin(a)")
    report = fit(model, like(feeds), "sima-3.0", min_sqnr=60, ranges="minmax").report
    (blamed, *_) = report.blamed
    assert (blamed.name, blamed.reason) == ("y", "The target does not take it in bf16.")


def test_each_range_method_treats_an_outlier_in_its_own_way(fit):
    model, feeds = named("x[1,8,64,64] #w[4,8,1,1] | y = Conv(x, w)")
    samples = like(feeds)
    samples["x"][0, 0, 0, 0, 0] = 100
    tops = []
    for method in ("percentile", "mse", "minmax"):
        stage = fit(model, samples, "synap", ranges=method, min_sqnr=0).stage()
        _, scale, zero = stored(stage, first(stage, "Conv"), 0)
        tops.append((255 - int(zero)) * scale)
    assert 3 < tops[0] < 6 < tops[1] < 95 < tops[2] < 101


def test_an_input_that_never_varied_is_pointed_out(fit):
    model, feeds = named("x[1,4,4,4] z[1,4,4,4] #w[4,4,1,1] | a = Add(x, z) y = Conv(a, w)")
    samples = like(feeds) | {"z": np.zeros((16, 1, 4, 4, 4), "float32")}
    assert any("varied the input 'z'" in x for x in fit(model, samples, "sima").report.notes)


def test_memory_does_not_grow_with_the_samples(fit):
    model, feeds = named(CNN.replace("x[1,4,8,8]", "x[1,4,32,32]"))
    peaks = []
    for count in (16, 600, 1200):  # The first run fills caches. Past 512, no more are held out.
        samples = like(feeds, count)
        tracemalloc.start()
        fit(model, samples, "snpe", skip=["equalize-channels"], min_sqnr=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < samples["x"].nbytes / 4


BLOCK = (
    "n{0} = LayerNormalization({1}, g, b) u{0} = MatMul(n{0}, w) v{0} = Add(u{0}, b) "
    "r{0} = Tanh(v{0}) d{0} = MatMul(r{0}, v) s{0} = Add({1}, d{0}) "
)


@pytest.mark.parametrize("target", ["snpe-htp", "spacemit"])
def test_a_residual_stream_with_a_huge_channel_is_rotated(fit, target):
    model, feeds = named(
        "x[1,8,64] #e[64,64] #p[1,8,64] #g[64] #b[64] #w[64,64] #v[64,64] | "
        f"a = MatMul(x, e) s = Add(a, p) {BLOCK.format(0, 's')} {BLOCK.format(1, 's0')} "
        "n = LayerNormalization(s1, g, b) u = MatMul(n, w) y = Add(u, b)",
        p=normal(1, 8, 64) + 200 * (np.arange(64) == 3),
        g=20 * (np.arange(64) != 3),
        **{name: normal(64, 64, seed=seed) / 8 for seed, name in enumerate("ewv")},
    )
    rotated, plain = (
        fit(model, like(feeds, 32), target, min_sqnr=-20, skip=skip)
        for skip in ((), ["rotate-residuals"])
    )
    assert "rotate-residuals" in rotated.rewrites and rotated.result.work_growth == 0
    assert rotated.result.verification.passed and not rotated.result.blamed
    assert rotated.sqnr(like(feeds, seed=2)) > plain.sqnr(like(feeds, seed=2)) + 3


def test_a_stream_of_spelled_out_rms_norms_is_rotated_from_its_embeddings_on(fit):
    def normed(y, x):
        return (
            f"{y}s = Mul({x}, {x}) {y}m = ReduceMean<axes=[2]>({y}s) {y}e = Add({y}m, tiny) "
            f"{y}r = Sqrt({y}e) {y}n = Div({x}, {y}r) {y} = Mul(g, {y}n) "
        )

    model, _ = named(
        "int64 t[1,8] #e[200,16] #g[16] #w[16,16] #v[16,16] #tiny=1e-5 | x = Gather(e, t) "
        f"{normed('a', 'x')} u = MatMul(a, w) r = Tanh(u) d = MatMul(r, v) s = Add(x, d) "
        f"{normed('n', 's')} y = MatMul(n, w)"
    )
    tokens = {"t": np.random.default_rng(0).integers(0, 200, (16, 1, 8))}
    fitted = fit(model, tokens, "snpe", precision="a16")
    assert "rotate-residuals" in fitted.rewrites and not fitted.result.blamed
    assert fitted.result.verification.outputs[0].sqnr > 90


def test_layers_have_unique_names_and_shares_of_the_error(fit):
    model, feeds = lossy_middle()
    layers = fit(model, like(feeds), "snpe-htp", min_sqnr=-50).report.layers
    assert len({layer.name for layer in layers}) == len(layers)
    assert sum(layer.share for layer in layers if layer.name in ("up", "down")) > 0.9


def test_what_accuracy_costs_is_the_change_in_the_estimate(fit):
    model, feeds = lossy_middle()
    promoted, plain = (fit(model, like(feeds), "synap", min_sqnr=floor) for floor in (20, -50))
    before, after = (each.result.after.estimate.milliseconds for each in (plain, promoted))
    assert promoted.report.added_milliseconds == pytest.approx(after - before) != 0


def test_gains_are_left_out_where_nothing_stays_in_8_bits(fit):
    model, feeds = unequal_channels("HardSwish")
    fitted = fit(model, like(feeds, 32), "spacemit", min_sqnr=55)
    assert fitted.report.passed and fitted.report.activations_8bit_share == 0
    assert "add-channel-gains" not in fitted.rewrites


def test_the_weights_take_up_what_a_bf16_bias_loses(fit):
    text = "x[1,16,4,4] #w[8,16,1,1] #b[8] | y = Conv(x, w, b)"
    weights = normal(8, 16, 1, 1) + 2
    model, feeds = named(text, w=weights, b=-4 * weights.sum((1, 2, 3)))
    x = np.float32(4 + np.rint(like(feeds, 96)["x"] * 4) / 32)  # bf16 holds these exactly.
    mended, plain = (
        fit(model, {"x": x[:64]}, "sima", min_sqnr=32, skip=[*skip, "add-channel-gains"]).report
        for skip in ((), ["correct-bias"])
    )
    assert mended.outputs[0].sqnr > plain.outputs[0].sqnr + 6


def test_a_stream_that_starts_on_the_host_is_not_rotated(fit):
    model, feeds = named(
        "x[1,8,64] #p[1,8,64] #e[64,64] #g[64] #b[64] #w[64,64] #v[64,64] | "
        f"a = MatMul(x, e) s = Add(a, p) {BLOCK.format(0, 's')} "
        "n = LayerNormalization(s0, g, b) u = MatMul(n, w) y = Add(u, b)"
    )
    fitted = fit(model, like(feeds), "snpe-htp", min_sqnr=0, host=["a"])
    assert fitted.report.passed and "rotate-residuals" not in fitted.rewrites
