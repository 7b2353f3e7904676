"""A user's own target file."""

import pytest
from targets.checking import assess

from opfit.errors import OpfitError
from opfit.targets.catalog import describe, load_target, operators

CONV = "<float[4,4,3,3] w> {y = Conv<strides=[$,1]>(x, w)}"
OWN = """
title = "Café NPU"
require = [{ property = "ranks", at_most = 4 }]

[ops.Relu]

[ops.Conv]
require = [{ property = "strides", one_of = [1, 2] }]
"""


@pytest.fixture
def written(tmp_path):
    def write(text, name="mine.toml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def test_a_target_from_scratch(written):
    path = written(OWN)
    info = describe(load_target(str(path)))
    assert (info.name, info.precisions, info.operators) == ("mine", ("fp32",), 2)
    assert assess(path, CONV.replace("$", "2")).verdict == "ok"
    (violation,) = assess(path, CONV.replace("$", "3")).violations
    assert (violation.rule, violation.seen) == ("Each stride must be 1 or 2.", "3")
    assert violation.source == "mine.toml"
    assert assess(path, "{y = Tanh(x)}").verdict == "unsupported"


def test_as_windows_saves_it(written):
    expected = load_target(written(OWN))
    assert load_target(written(OWN.replace("\n", "\r\n"), encoding="utf-8-sig")) == expected
    assert expected.title == "Café NPU"
    for encoding in ("utf-16", "cp1252"):
        with pytest.raises(OpfitError, match=r"line \d is not UTF-8 text. Save it as UTF-8"):
            load_target(written(OWN, encoding=encoding))


def test_extending_adds_lifts_and_overrides(written):
    path = written("""
        extends = "SiMa"
        lift = ["batch"]
        ops.Conv.require = [{ property = "strides", at_most = 2 }]
        ops.Softmax.lift = ["axes"]
        ops.Erf.verdict = "wrong"
        ops.Floor = {}
    """)
    added, inherited = assess(path, CONV.replace("$", "32")).violations[::-1]
    assert (added.source, inherited.source[:7]) == ("mine.toml", "SiMa.ai")
    assert assess(path, "(float[2,4,8,8] x) {y = Softmax(x)}").verdict == "ok"
    assert assess(path, "{y = Erf(x)}").verdict == "wrong"
    assert assess(path, "{y = Floor(x)}").verdict == "ok"
    assert assess(path, "(float[1,4,8] x) {y = Floor(x)}").verdict == "unsupported"
    assert (len(operators(path)), load_target(path).handoff) == (63, "sima")
    assert assess("sima", "{y = Erf(x)}").verdict == "ok"


def test_extending_a_file_beside_it(written):
    written(OWN, "base.toml")
    target = load_target(written('extends = "base.toml"\nopset = 13\nops.Tanh = {}'))
    assert (list(target.ops), target.opset, target.max_opset) == (["Relu", "Conv", "Tanh"], 13, 13)


def test_an_operator_may_be_named_as_the_vendor_does(written):
    path = written('extends = "rml-mps"\nops.RML_OP_GEMM.verdict = "ok"')
    assert assess(path, "(float[2,2] x) {y = MatMul(x, x)}").verdict == "ok"


def test_a_scheme_of_ones_own(written):
    path = written("""
        extends = "snpe"
        [precisions.w16.scheme]
        activations = { type = "int16" }
        weights = { type = "int16", rule = "symmetric" }
    """)
    assert load_target(path).precisions["w16"].scheme.weights.bits == 16


def test_nodes_that_no_operator_is_for(written):
    path = written("ops.Conv.when = { strides = 1 }")
    (violation,) = assess(path, CONV.replace("$", "2")).violations
    assert violation.rule == "Conv is taken when each stride is 1."


RULE = 'ops.Conv.require = [{ property = "strides", equals = 1 }, { %s }]'


@pytest.mark.parametrize(
    ("text", "key", "advice"),
    [
        ("titel = 'x'", "titel", "'title'"),
        ("opset = '17'", "opset", "expected `int`, got `str`"),
        ("opset = 7", "opset", ">= 11"),
        ("opset = 19\nmax_opset = 18", "max_opset", "19 or more"),
        ("name = '../x'", "name", "letters"),
        ("handoff = 'sinap'", "handoff", "'synap'"),
        ("default_precision = 'int9'", "default_precision", "'int8'"),
        ("types = ['float32']", "types", "'float"),
        ("lift = ['rank']", "lift", "'ranks'"),
        ("precisions.int8.scheme = 'sima-in8'", "precisions.int8.scheme", "'sima-int8'"),
        ("precisions.bf16.next = 'int8'", "precisions.bf16.next", "circle"),
        ("ops.Flor = {}", "ops.Flor", "'Floor'"),
        ("ops.LayerNormalization = {}", "ops.LayerNormalization", "[ops.LayerNorm]"),
        ("ops.X.onnx = ['Flor']", "ops.X.onnx", "'Floor'"),
        ("ops.Conv = 1", "ops.Conv", "expected a table"),
        ("ops.Conv.requires = []", "ops.Conv.requires", "'require'"),
        ("ops.Conv.verdict = 'unsuported'", "ops.Conv.verdict", "'unsupported'"),
        ("ops.Conv.precisions.in8 = 'ok'", "ops.Conv.precisions", "'int8'"),
        ("ops.Conv.precisions.int8 = 'okay'", "ops.Conv.precisions.int8", "'ok'"),
        ("ops.Conv.idioms = ['gelu']", "ops.Conv.idioms", "'Gelu'"),
        (RULE % "property = 'stride', equals = 1", "ops.Conv.require[1].property", "'strides'"),
        (RULE % "property = 'mode', equals = 'a'", "ops.Conv.require[1].property", "no attribute"),
        (RULE % "property = 'kernel', atmost = 1", "ops.Conv.require[1].atmost", "'at_most'"),
        (RULE % "property = 'kernel'", "ops.Conv.require[1]", "no limit"),
        (RULE % "equals = 1", "ops.Conv.require[1]", "`property`"),
        (RULE % "property = 'kernel', one_of = []", "ops.Conv.require[1].one_of", "empty"),
        (RULE % "property = 'kernel', equals = '3'", "ops.Conv.require[1].equals", "whole number"),
        (RULE % "property = 'padded', at_most = 1", "ops.Conv.require[1].at_most", "`equals`"),
        (RULE % "property = 'grouping', equals = 'dens'", "ops.Conv.require[1].equals", "'dense'"),
        (RULE % "property = 'k', at_least = 2, at_most = 1", "ops.Conv.require[1]", "Swap"),
        (
            RULE % "property = 'kernel', equals = 1, when = { grouping = 'depthwize' }",
            "ops.Conv.require[1].when.grouping",
            "'depthwise'",
        ),
        ("require = [{ property = 'k', equals = 1, only = ['Topk'] }]", "require[0].only", "TopK"),
    ],
)
def test_a_mistake_gets_the_file_the_key_and_advice(written, text, key, advice):
    path = written(f"extends = 'sima'\n{text}")
    with pytest.raises(OpfitError) as raised:
        load_target(path)
    assert raised.value.cause.startswith(f"{path}: {key}: ")
    assert advice in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "ops: there is no operator"),
        ("opset = = 1", "not valid TOML.*line 1"),
        ("extends = 'snpe_htp'", "Did you mean 'snpe-htp'"),
        ("extends = 'gone.toml'", "there is no file 'gone.toml'"),
        ("extends = 'mine.toml'", "extend each other"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda text: text[:20],
)
def test_files_that_are_no_target(written, text, message):
    with pytest.raises(OpfitError, match=message):
        load_target(written(text))


def test_names_that_are_no_target(tmp_path):
    with pytest.raises(OpfitError, match="Did you mean 'spacemit'"):
        load_target("spacemt")
    with pytest.raises(OpfitError, match=r"Cannot read .*gone\.toml"):
        load_target(tmp_path / "gone.toml")
