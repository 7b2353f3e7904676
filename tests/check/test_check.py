"""`check` through the Python API."""

import numpy as np
import pytest
from graphs import example
from models import model as parsed

import opfit
from opfit.targets.catalog import builtin_names

CHAIN = """x[1,4,8,8] #w[4,4,1,1] #v[12,4,1,1] |
    a = Conv(x, w) b = Sigmoid(a) c = Conv(b, v) y = Sigmoid(c)"""


def verdicts(result):
    return {finding.node: finding.verdict for finding in result.findings}


def test_stages_share_and_border_bytes():
    result = opfit.check(example(CHAIN)[0], "snpe", deny=["Sigmoid"])
    placement = result.placement
    assert [stage.device for stage in placement.stages] == ["accelerator", "host"] * 2
    assert (placement.macs, placement.share) == (64 * (16 + 48), 1)
    assert placement.border_bytes == 4 * 64 * (4 + 4 + 4 + 12)
    assert result.verdicts == {"unsupported": 2, "ok": 2}


def test_nodes_that_break_one_rule_share_a_cause():
    result = opfit.check(example("x[1,4,8,8] | a = Tan(x) b = Relu(a) y = Tan(b)")[0], "sima")
    (cause,) = result.causes
    assert (cause.verdict, cause.ops, cause.seen) == ("unsupported", ("Tan",), ("Tan",))
    assert [result.findings[at].node for at in cause.findings] == ["a", "y"]
    assert cause.url.startswith("https://")


def test_a_finding_carries_every_broken_rule():
    model = example("x[1,4,8,8] #w[4,2,3,3] | y = ConvTranspose<dilations=[2,2], group=2>(x, w)")[0]
    (finding,) = opfit.check(model, "sima").findings
    assert {"2", "grouped"} <= {broken.seen for broken in finding.rules}
    assert all(broken.rule in finding.reason for broken in finding.rules)


def test_the_cure_is_a_rewrite_that_fit_applies(tmp_path):
    model = example("x[1,4,8,8] #w[4,4,1,1] | a = Conv(x, w) y = HardSwish(a)")[0]
    (cause,) = opfit.check(model, "rml-directml").causes
    applied = {r.name for r in opfit.fit(model, "rml-directml", tmp_path / "out").rewrites}
    assert cause.cures
    assert applied & set(cause.cures)


def test_a_cure_says_which_operators_it_is_for():
    model = example("x[1,4,8,8] | a = HardSwish(x) y = RandomNormalLike(a)")[0]
    (cause,) = opfit.check(model, "rml-directml").causes
    assert (cause.ops, cause.cured_ops) == (("HardSwish", "RandomNormalLike"), ("HardSwish",))


def test_it_goes_on_past_a_custom_operator_and_into_subgraphs():
    model = parsed("""(float[1,4,8,8] x, bool c) => (float[1,4,8,8] y) {
        a = acme.Mystery(x)
        b = Tan(a)
        y = If(c) <
            then_branch = t () => (float[1,4,8,8] p) { p = Tan(b) },
            else_branch = e () => (float[1,4,8,8] q) { q = Relu(x) }>
    }""")
    result = opfit.check(model, "sima")
    assert verdicts(result) == dict.fromkeys("abyp", "unsupported")
    assert {finding.node: finding.inside for finding in result.findings}["p"] == "y"


SHAPE_ARITHMETIC = """(float[n,4,8,8] x) => (float[n,4,8,8] y) {
    s = Shape(x)
    z = ConstantOfShape(s)
    y = Add(x, z)
}"""


@pytest.mark.parametrize("target", builtin_names())
def test_shape_arithmetic_is_no_obstacle_while_shapes_are_open(target):
    result = opfit.check(parsed(SHAPE_ARITHMETIC), target)
    assert result.obstacles == 0
    assert result.open_inputs == {"x": ("n", 4, 8, 8)}


def test_pinning_settles_what_was_unknown():
    model = parsed(SHAPE_ARITHMETIC)
    assert verdicts(opfit.check(model, "sima")) == dict.fromkeys("szy", "unknown")
    sample = {"x": np.zeros((1, 4, 8, 8), np.float32)}
    for pins in ({"dims": {"n": 1}}, {"shapes": {"x": [1, 4, 8, 8]}}, {"inputs": sample}):
        result = opfit.check(model, "sima", **pins)
        assert (result.findings, result.open_inputs) == ((), {})


def test_a_shape_that_hangs_on_data_never_folds():
    model = parsed("(float[n,4] x) => (int64[2] y) { a = NonZero(x) b = Abs(a) y = Shape(b) }")
    assert verdicts(opfit.check(model, "sima"))["y"] == "unsupported"


def test_shape_arithmetic_is_followed_into_a_subgraph():
    model = parsed("""(float[n,4] x, bool c) => (int64[2] y) {
        s = Shape(x)
        y = If(c) <
            then_branch = t () => (int64[2] p) { p = Neg(s) },
            else_branch = e () => (int64[2] q) { q = Abs(s) }>
    }""")
    assert verdicts(opfit.check(model, "sima"))["p"] == "unknown"


def test_side_by_side_agrees_with_each_target_alone():
    model = example(CHAIN)[0]
    before = model.SerializeToString()
    results = opfit.check(model, deny=["Sigmoid"])
    assert tuple(result.target for result in results) == builtin_names()
    for result in results:
        alone = opfit.check(model, result.target, deny=["Sigmoid"])
        assert (result.findings, result.placement.stages) == (
            alone.findings,
            alone.placement.stages,
        )
        assert (len(result.placement.nodes), len(alone.placement.nodes)) == (0, 4)
    assert model.SerializeToString() == before


def test_a_precision_picks_the_targets_that_have_it():
    model = example(CHAIN)[0]
    assert [result.target for result in opfit.check(model, precision="BF16")] == [
        "sima",
        "sima-3.0",
    ]
    with pytest.raises(opfit.OpfitError, match="Did you mean 'int8'"):
        opfit.check(model, precision="int88")


def test_a_misspelt_keyword_is_not_ignored():
    with pytest.raises(TypeError, match="'shape'"):
        opfit.check(example(CHAIN)[0], shape={})


def test_every_export_can_be_called():
    assert all(callable(getattr(opfit, name)) for name in opfit.__all__)
