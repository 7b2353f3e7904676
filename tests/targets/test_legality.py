"""How the judge reads precisions, idioms, open shapes and the user's options."""

from random import Random

import pytest
from random_graphs import random_model
from targets.checking import assess, assess_all, graph_of
from targets.limits.edges import GELU, quantized

from opfit.errors import OpfitError
from opfit.formats.onnx.load import load
from opfit.ir.builder import Builder
from opfit.ir.graph import FLOAT32, Value
from opfit.targets.catalog import builtin_names, load_target
from opfit.targets.legality import LegalityChecker
from opfit.targets.properties import PROPERTIES
from opfit.targets.properties.reading import Live, Open

CONV = "<float[4,4,$,$] w> {y = Conv<kernel_shape=[$,$], strides=[#,1]>(x, w)}"
RSQRT = "{r = Sqrt(x) y = Reciprocal(r)}"


def conv(kernel: int = 3, stride: int = 1) -> str:
    return "(float[1,4,20,20] x)" + CONV.replace("$", str(kernel)).replace("#", str(stride))


@pytest.mark.parametrize(
    ("target", "text", "verdicts"),
    [
        ("sima", "{y = Softplus(x)}", {"int8": "ok", "bf16": "risky"}),
        ("sima", "{y = ReduceMin(x)}", {"int8": "unsupported", "bf16": "unsupported"}),
        ("sima", "{y = Sin(x)}", {"int8": "ok", "bf16": "slow"}),
        ("sima-3.0", "{y = Tanh(x)}", {"bf16": "ok"}),
        ("sima-3.0", "{y = Sqrt(x)}", {"bf16": "slow"}),
        ("synap", "{y = Relu(x)}", {"uint8": "ok", "int16": "ok", "fp16": "ok", "fp32": "slow"}),
        ("synap", conv(), {"uint8": "ok", "int8": "ok", "int16": "ok", "fp16": "slow"}),
        ("synap", "{y = Mul(x, x)}", {"uint8": "slow", "int16": "slow"}),
        ("rml-mps", "{y = Tanh(x)}", {"fp32": "ok", "fp16": "wrong"}),
        ("rml-miopen", "{y = Pow(x, x)}", {"fp32": "ok"}),
        ("rml-mps", "{y = Pow(x, x)}", {"fp32": "wrong"}),
        ("rml-mps", "<float[4,1,3,3] w> {y = Conv<group=4>(x, w)}", {"fp32": "unsupported"}),
    ],
)
def test_verdicts_follow_the_precision(target, text, verdicts):
    assert {name: assess(target, text, precision=name).verdict for name in verdicts} == verdicts


def test_a_models_own_types_outrank_the_precision():
    assert assess("rml-mps", "(float16[4] x) {y = Tanh(x)}", precision="fp32").verdict == "wrong"
    integers = assess("synap", quantized("MatMul", "uint8,1,3,0", "uint8,1,3,0"), precision="fp16")
    assert (integers.verdict, integers.engine) == ("ok", "NN")
    half = "(float16[1,8] x) <float16[8,8] w> {y = MatMul(x, w)}"
    assert assess("synap", half).verdict == "unsupported"


def test_float_counts_as_float16_where_the_precision_says_so():
    text = "<float[4,4,2,2] w> {y = ConvTranspose<kernel_shape=[2,2]>(x, w)}"
    assert assess("spacemit", text, precision="fp16").violations[0].seen == "float16"
    assert assess("spacemit-2026.08", text, precision="fp16").verdict == "ok"


def test_quantized_operators():
    text = """(uint8[1,4,8,8] q) <float s, uint8 z, uint8[4,4,3,3] w, int32[4] b>
        {y = QLinearConv(q, s, z, w, s, z, s, z, b)}"""
    verdicts = [assess(target, text).verdict for target in ("snpe", "synap", "spacemit", "sima")]
    assert verdicts == ["ok", "ok", "unsupported", "unsupported"]


def test_dynamic_quantization_is_explained():
    text = "{q, s, z = DynamicQuantizeLinear(x)}"
    assert "--calibration" in assess("snpe-htp", text).notes[0]
    assert assess("spacemit", text).verdict == "ok"


def test_qdq_pairs_import_on_sima():
    text = (
        "<float s, int8 z> {q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = Elu(d)}"
    )
    found = assess_all("sima", text, precision="bf16")
    assert [(a.verdict, a.translated) for a in found] == [("ok", True), ("ok", True), ("ok", False)]


def test_a_known_defect_is_a_note():
    text = quantized("Conv<kernel_shape=[3,3]>", "int8,1,0,0", "int8,4,0,0", "1,4,8,8", "4,4,3,3")
    found = assess("spacemit", text)
    assert found.verdict == "ok"
    assert "2.0.4" in found.notes[0]
    assert not assess("spacemit", conv()).notes


def test_an_unlisted_version_is_a_note():
    assert "at version 1 or 6, not 14" in assess("snpe", "{y = Relu(x)}").notes[0]
    assert not assess("snpe", "{y = Relu(x)}", opset=12).notes


def test_a_new_node_is_judged_at_the_targets_opset():
    node = Builder().op("LogSoftmax", Value(FLOAT32, (1, 8))).producer
    assert LegalityChecker(load_target("snpe")).assess(node).verdict == "risky"


def test_every_broken_rule_is_reported_with_its_value_and_source():
    text = "(float[2,4,8] x) <float[4,4,2] w> {y = ConvTranspose<strides=[3], dilations=[2]>(x, w)}"
    violations = assess("sima", text).violations
    assert [(violation.rule, violation.seen) for violation in violations] == [
        ("Each dilation must be 1.", "2"),
        ("Each stride must be 1, 2, 4, 8 or 16.", "3"),
        ("The rank of each activation must be 2, 4 or 5.", "3"),
        ("Axis 0 of each activation must be 1.", "2"),
    ]
    assert violations[0].source.startswith("SiMa.ai, Model compatibility")
    assert violations[0].basis == "documented"


@pytest.mark.parametrize(
    ("kernel", "stride", "engine", "leave"),
    [(3, 1, "NN", False), (3, 2, "TP", True), (17, 1, "PPU", False), (17, 2, "PPU", False)],
)
def test_engines_of_a_convolution(kernel, stride, engine, leave):
    found = assess("synap", conv(kernel, stride))
    assert (found.engine, found.leave, found.slowdown > 1) == (engine, leave, engine != "NN")


@pytest.mark.parametrize(
    ("target", "text", "vendor_op"),
    [
        ("sima", "<float c = {1.702}> {a = Mul(x, c) s = Sigmoid(a) y = Mul(x, s)}", "QuickGelu"),
        ("sima", RSQRT, "Rsqrt"),
        ("sima", "<int64 i> {y = Gather<axis=1>(x, i)}", "Take"),
        ("synap", "{s = Sigmoid(x) y = Mul(x, s)}", "SWISH"),
        ("synap", GELU.replace("$", "1.4142135"), "GELU"),
        ("synap", "{y = Mul(x, x)}", "SQUARE"),
        ("synap", "<float a = {0}, float b = {6}> {y = Clip(x, a, b)}", "RELUN"),
        ("synap", "<float a = {0}, float b = {5}> {y = Clip(x, a, b)}", "CLIP"),
        ("synap", "{y = Sum(x, x, x)}", "ADDN"),
        ("synap", "{y = MatMul(x, x)}", "MATRIXMUL"),
        ("synap", "{y, i = MaxPool<kernel_shape=[2,2]>(x)}", "POOLWITHARGMAX"),
        ("rml-miopen", RSQRT, "RML_OP_RSQRT"),
        ("rml-miopen", "(float[2] x) <int64[1] a> {u = Unsqueeze(x, a) y = Concat<axis=1>(u, u)}",
         "RML_OP_STACK"),
    ],
)  # fmt: skip
def test_nodes_become_the_vendors_operator(target, text, vendor_op):
    assert {found.vendor_op for found in assess_all(target, text)} == {vendor_op}


def test_an_idiom_that_breaks_its_rule_is_judged_node_by_node():
    text = "{m = ReduceMean<axes=[3]>(x) d = Sub(x, m) s = Mul(d, d) y = ReduceMean<axes=[3]>(s)}"
    found = assess("sima", text)
    assert (found.verdict, found.vendor_op) == ("ok", "ReduceMean")


@pytest.mark.parametrize(
    ("target", "text", "verdict"),
    [
        ("sima", "(float[N,4,8,8] x) {y = Relu(x)}", "unknown"),
        ("sima", "(float[1,4,H,W] x) {y = Relu(x)}", "ok"),
        ("sima", "(float[N,4,8] x) {y = Relu(x)}", "unsupported"),
        ("sima", "(float[1,4,H,8] x) {y = ReduceMean<axes=[2]>(x)}", "unknown"),
        ("sima", "(float[1,4,H,W] x) {y = ReduceMean<axes=[2,3]>(x)}", "ok"),
        ("sima", "(float[1,4,H,W] x) {y = MaxPool<kernel_shape=[2,2]>(x)}", "ok"),
        ("spacemit", "(float[N,4] x) {y = Relu(x)}", "ok"),
        ("spacemit", "(float[N,4] x) {s = Shape(x) y = Reshape(x, s)}", "unknown"),
        ("spacemit", "(float[N,4] x, int64[2] s) {y = Reshape(x, s)}", "unsupported"),
        ("rml-directml", "(float[] x) {y = Relu(x)}", "unknown"),
    ],
)
def test_unknown_only_where_a_rule_hangs_on_an_open_shape(target, text, verdict):
    assert assess(target, text).verdict == verdict


def test_a_kernel_shape_that_differs_from_the_weights():
    (node,) = graph_of(conv()).nodes
    checker = LegalityChecker(load_target("snpe"))
    assert checker.assess(node).verdict == "ok"
    node.attrs = {"kernel_shape": (3, 2)}
    assert [(b.verdict, b.seen) for b in checker.assess(node).violations] == [
        ("unsupported", "kernel [3, 2]")
    ]


def test_a_breach_shows_the_attribute_behind_it():
    def seen(text):
        return assess("sima", text).violations[0].seen

    assert seen("(float[1,1,2,2] x) {y = Transpose<perm=[1,0,3,2]>(x)}") == "perm [1, 0, 3, 2]"
    assert seen("{y = ReduceMean<axes=[-3]>(x)}") == "channel (axes [1])"


def test_indices_are_exempt_from_type_lists():
    text = "(int64[1,8] ids) <float[9,4] table> {y = Gather(table, ids)}"
    assert assess("spacemit", text).verdict == "ok"
    assert assess("synap", text).verdict == "slow"
    assert assess("sima", "{y = ArgMax<axis=1>(x)}").output_types == {0: "int32"}


def test_constants_are_not_held_to_the_rank_rule():
    assert assess("sima", "<float[8] s> {y = LayerNormalization(x, s)}").verdict == "ok"
    assert assess("sima", "<float[4,1,1] c> {y = Mul(x, c)}").verdict == "ok"


@pytest.mark.parametrize("target", builtin_names())
def test_a_custom_operator_is_unsupported(target):
    (violation,) = assess(target, "{y = my.domain.Relu(x)}").violations
    assert (violation.verdict, violation.seen) == ("unsupported", "my.domain::Relu")


def test_a_branch_counts_for_its_if():
    text = """(bool c, float[4] x) {y = If(c) <then_branch = a () => (float[4] t) {t = Relu(x)},
        else_branch = b () => (float[4] e) {e = Acosh(x)}>}"""
    assert [violation.seen for violation in assess("snpe", text).violations] == ["Acosh"]


@pytest.mark.parametrize("name", ["Log", "log", "LOGN", "rml_op_logn"])
def test_deny_takes_either_name(name):
    found = assess_all("rml-mps", "{a = Log(x) y = Exp(a)}", deny=[name])
    assert [each.verdict for each in found] == ["unsupported", "ok"]


def test_denying_an_idiom_leaves_its_nodes_to_themselves():
    found = assess_all("rml-miopen", RSQRT, deny=["RSQRT"])
    assert [each.verdict for each in found] == ["ok", "unsupported"]


def test_mistaken_options():
    with pytest.raises(OpfitError, match="Did you mean 'HardSigmoid'"):
        LegalityChecker(load_target("snpe"), deny=["HardSigmod"])
    with pytest.raises(OpfitError, match="Choose int8 or bf16"):
        LegalityChecker(load_target("sima"), "fp16")


@pytest.mark.parametrize(
    "text",
    [
        conv(),
        "(float[] x) {y = Softmax(x)}",
        "(float x) {y = Neg(x)}",
        "(float[N,C,H,W] x, int64[4] s) {y = Resize(x, , , s)}",
        '(float[N,C,L] x) {y = MaxPool<kernel_shape=[2], strides=[2], auto_pad="SAME_UPPER">(x)}',
        "{r = RandomNormal<shape=[8]>() y = Add(x, r)}",
        '{y = my.Op<axis="first", strides=2, mode=[1.5], kernel_shape=1, pads=1.0>(x)}',
    ],
)
def test_any_property_can_be_asked_of_any_node(text):
    for node in graph_of(text).nodes:
        for read in PROPERTIES.values():
            try:
                value = read(node)
            except (Open, Live):
                continue
            values = value if isinstance(value, tuple) else (value,)
            assert all(isinstance(each, bool | int | float | str | None) for each in values)


@pytest.mark.parametrize("target", builtin_names())
def test_remembering_like_nodes_changes_no_verdict(target):
    checker = LegalityChecker(load_target(target))
    for seed in range(40):
        for node in load(random_model(Random(seed))[0]).graph.nodes:
            assert checker.assess(node) == LegalityChecker(checker.target).assess(node)
