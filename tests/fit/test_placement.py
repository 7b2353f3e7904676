"""What `fit` changes, what it leaves, and what it keeps on the host."""

import hashlib

import numpy as np
import onnx
import pytest
from graphs import example

import opfit
from opfit.demo import demo_model
from opfit.rewrites import rewrite

NET = (
    "x[1,8,12,12] #w[8,8,3,3] | [first] a = Conv<kernel_shape=[3,3]>(x, w) {} "
    "[last] y = Conv<kernel_shape=[3,3]>(b, w)"
)


def between_convs(nodes, constants=""):
    return constants + " " + NET.format(nodes)


@pytest.mark.parametrize("target", ["sima", "spacemit", "synap", "snpe-htp", "rml-directml"])
def test_a_legal_model_is_left_alone(fitted, target):
    out = fitted(between_convs("r = Relu(a) b = Add(r, a)"), target, floor=np.inf)
    assert out.rewrites == set()
    assert [node.name for node in out.stages("accelerator")[0].graph.node] == [
        "first",
        "r",
        "b",
        "last",
    ]


@pytest.mark.parametrize(
    ("target", "nodes", "constants", "cure"),
    [
        ("sima", "m = ReduceMin(a, axes) b = Sub(a, m)", "#axes=[2,3]", "min-by-negation"),
        ("sima", "m = ReduceMean(a, axes) b = Sub(a, m)", "#axes=[1]", "product-as-conv"),
        ("sima", 'b = Pad<mode="reflect">(a, p)', "#p=[0,0,1,1,0,0,1,1]", "pad-as-concat"),
        (
            "sima",
            "b = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)",
            "",
            "average-counting-pads",
        ),
        ("sima", "b = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(a)", "", "max-pool-as-shifts"),
        ("sima", "b = ConvTranspose<strides=[3,3]>(a, w)", "", "transpose-conv-by-phases"),
        ("sima", "t = Tanh(a) b = Max(a, t)", "", "extreme-by-stacking"),
        ("spacemit", "t = Tanh(a) b = Exp(t)", "", "exp-as-pow"),
        ("spacemit", "b = LRN<size=3>(a)", "", "lrn-as-pool"),
        ("synap", "t = Tanh(a) b = Mul(t, c)", "#c[8,1,1]", "mul-as-conv"),
        ("snpe", "b = Erf(a)", "", "erf-as-tanh"),
        ("rml-directml", "t = Tanh(a) b = Pow(t, three)", "#three=3.0", "pow-as-products"),
        (
            "rml-directml",
            'b = Resize<mode="linear">(a, "", s)',
            "#s=[1.0,1.0,2.0,2.0]",
            "resize-as-blurred-nearest",
        ),
        (
            "rml-mps",
            "p, q = Split<axis=1, num_outputs=2>(a) b = Concat<axis=1>(q, p)",
            "",
            "split-projections",
        ),
    ],
)
def test_a_limit_in_mid_model_is_cured(fitted, target, nodes, constants, cure):
    out = fitted(between_convs(nodes, constants), target)
    assert out.devices == "a"
    assert cure in out.rewrites


def test_a_large_kernel_is_tiled_for_the_convolution_engine_and_a_stride_is_left(fitted):
    text = "x[1,8,40,40] #w[8,8,17,17] #v[8,8,3,3] | a = Conv(x, w) y = Conv<strides=[2,2]>(a, v)"
    out = fitted(text, "synap")
    assert out.operators()["Conv"] == 5
    assert [finding.node for finding in out.result.after.findings] == ["y"]


def test_a_where_that_guards_a_nan_becomes_arithmetic_that_still_guards_it(fitted):
    nodes = "positive = Greater(a, zero) logs = Log(a) b = Where(positive, logs, a)"
    out = fitted(between_convs(nodes, "#zero=0.0"), "sima")
    assert out.devices == "a" and "guards-as-arithmetic" in {x.name for x in out.result.rewrites}
    assert out.result.verification.passed and not out.result.blamed


def test_what_stays_on_the_host_stays_as_it_was_written(fitted):
    text = "x[1,8,12,12] #w[8,8,3,3] | e = Erf(x) s = Sign(e) [kept] b = Mul(s, x) y = Conv(b, w)"
    out = fitted(text, "rml-directml", host=["kept"])
    assert out.operators("host") == {"Erf": 1, "Sign": 1, "Mul": 1}
    assert any("--host kept" in group.reason for group in out.result.host_nodes)


def test_work_that_a_rewrite_added_earns_no_stage_of_its_own(fitted):
    """Here the Split could become two convolutions, with 4% of the work."""
    text = (
        "x[1,256,16,16] #w[16,256,1,1] #v[16,256,2,2] #k=[1,16,-1] | a = Conv(x, w) "
        "b = Conv<strides=[2,2]>(x, v) p = Reshape(a, k) q = Reshape(b, k) "
        "r = Concat<axis=2>(p, q) s, t = Split<axis=1, num_outputs=2>(r) "
        "u = Sigmoid(s) y = Mul(u, t)"
    )
    out = fitted(text, "rml-mps")
    assert (out.devices, out.operators("host")["Split"]) == ("ah", 1)


def test_a_pinned_node_is_not_folded_into_its_neighbour(fitted):
    out = fitted(between_convs("[scale] b = Mul(a, c)", "#c[8,1,1]"), "sima", host=["scale"])
    assert (out.devices, out.operators("host")) == ("aha", {"Mul": 1})


def test_a_cut_sends_the_lighter_side_to_the_host(fitted):
    text = between_convs("b = Relu(a)")
    assert fitted(text, "sima", cut=["b"]).devices == "ah"
    assert (
        fitted(
            text.replace("(x, w)", "(t, w)").replace("|", "| t = Tanh(x)"), "sima", cut=["t"]
        ).devices
        == "ha"
    )


def test_the_work_grows_by_a_quarter_at_most(fitted):
    text = (
        "x[1,61,6,6] #d[61,1,3,3] #p[61,61,1,1] | a = Conv(x, p) b = Conv<group=61>(a, d) "
        "y = Conv(b, p)"
    )
    out = fitted(text, "rml-mps")
    assert out.result.work_growth == 0
    assert out.devices == "aha"


def test_a_skipped_rewrite_gives_way_to_the_next(fitted):
    out = fitted(between_convs("b = LRN<size=3>(a)"), "spacemit", skip=["lrn-as-pool"])
    assert "lrn-as-product" in out.rewrites


def test_approximate_rewrites_are_opt_in_and_measured_apart(fitted):
    text = (
        "x[4,64] int8 #w[64,32] #t=0.01 | q, s, z = DynamicQuantizeLinear(x) "
        "i = MatMulInteger(q, w, z) f = Cast<to=1>(i) both = Mul(s, t) y = Mul(f, both)"
    )
    result = fitted(text, "rml-directml", floor=25, approximate=True).result
    assert result.fits
    assert result.verification.sqnr > 100
    assert 25 < result.approximation.sqnr < 60


def test_quantized_weights_keep_their_codes_through_a_change_of_layout(fitted):
    text = (
        "x[1,6,8] int8 #w[8,4] #s=[0.1,0.2,0.3,0.4] int8 #z=[0,0,0,0] | "
        "d = DequantizeLinear<axis=1>(w, s, z) y = MatMul(x, d)"
    )
    (stage,) = fitted(text, "sima").stages("accelerator")
    codes = [tensor for tensor in stage.graph.initializer if len(tensor.dims) == 4]
    assert [(t.data_type, list(t.dims)) for t in codes] == [(onnx.TensorProto.INT8, [4, 8, 1, 1])]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["erf-as-tan"]}, "Did you mean 'erf-as-tanh'"),
        ({"host": ["softmx"]}, "Did you mean 'Softmax'"),
        ({"cut": ["token"]}, "Did you mean 'tokens'"),
    ],
)
def test_a_misspelt_name_gets_a_suggestion(tmp_path, options, message):
    with pytest.raises(opfit.OpfitError, match=message):
        opfit.fit(demo_model(), "sima", tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_an_open_dimension_is_named_with_the_flag_that_pins_it(tmp_path):
    model = demo_model()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    with pytest.raises(opfit.OpfitError, match=r"\[batch, 3, 32, 32\].*--shape image=SIZE,3,32,32"):
        opfit.fit(model, "sima", tmp_path / "out")


def test_when_nothing_can_be_placed_nothing_is_written(tmp_path):
    result = opfit.fit(example("x[80,80] | y = Det(x)")[0], "sima", tmp_path / "out")
    assert (result.failure, result.directory) == (
        "Nothing could be placed on the accelerator.",
        None,
    )
    assert list(tmp_path.iterdir()) == []


def test_the_model_is_unchanged_and_the_stages_are_the_same_every_time(tmp_path):
    model = demo_model()
    before, digests = model.SerializeToString(), set()
    for name in ("one", "two"):
        opfit.fit(model, "rml-directml", tmp_path / name)
        digests.add(hashlib.sha256((tmp_path / name / "model.onnx").read_bytes()).digest())
    assert len(digests) == 1
    assert model.SerializeToString() == before


def test_a_model_of_mixed_floats_is_widened_where_there_is_no_cast(fitted):
    text = (
        "float16 x[1,8,12,12] float16 #w[8,8,1,1] | a = Conv(x, w) f = Cast<to=1>(a) "
        "s = Sigmoid(f) h = Cast<to=10>(s) y = Conv(h, w)"
    )
    out = fitted(text, "sima", floor=50)
    assert (out.devices, out.operators("host")) == ("hah", {"Cast": 2})


def test_unread_optional_outputs_are_left_off(fitted):
    model, feed = example(between_convs("b, places = MaxPool<kernel_shape=[2,2]>(a)"))
    del model.graph.output[0]
    assert fitted((model, feed), "sima").devices == "a"


def test_a_users_rewrite_can_define_a_custom_operator(tmp_path):
    @rewrite("my.domain::Double", phase="open")
    def double_as_add(b, node):
        """Twice a tensor is the tensor plus itself."""
        return b.add(node.x, node.x)

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17, "my.domain": 1]> '
        "g (float[1,2,3,4] x) => (float[1,2,3,4] y) { y = my.domain.Double(x) }"
    )
    result = opfit.fit(model, "sima", tmp_path / "out", rewrites=[double_as_add], verify=False)
    x = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)
    assert result.fits
    np.testing.assert_array_equal(opfit.run(tmp_path / "out", {"x": x})["y"], 2 * x)


def test_a_maximum_that_may_be_minus_infinity_is_not_made_a_pool(fitted):
    text = "x[1,4,8,8] #two=[2,3] | r = Relu(x) z = Sub(r, r) l = Log(z) y = ReduceMax(l, two)"
    assert "GlobalMaxPool" not in fitted(text, "synap", floor=np.inf).operators()


@pytest.mark.parametrize("target", ["sima", "rml-mps"])
def test_a_pool_that_overhangs_its_input_keeps_onnxruntimes_meaning(fitted, target):
    text = "x[1,4,2,8] | y = AveragePool<kernel_shape=[3,2], strides=[3,2]>(x)"
    assert fitted(text, target).devices == "a"
