"""Verification catches a wrong rewrite, names it, and delivers a model without it."""

from graphs import example

import opfit
from opfit.rewrites import rewrite

MODEL = "x[1,4,8,8] #w[4,4,3,3] | t = Softsign(x) c = Conv(t, w) y = Conv(c, w)"


@rewrite("Softsign")
def softsign_without_abs(b, node):
    """Right on [0, 1), wrong on negatives."""
    return b.div(node.x, b.add(node.x, 1))


@rewrite("HardSwish")
def hard_swish_as_relu(b, node):
    """Wrong near zero."""
    return b.op("Relu", node.x)


@rewrite("Add", phase="fuse")
def drop_the_addend(b, node):
    """Wrong, and only beside a Mul, so that it cannot be tried on its own."""
    return b.absorb(node.x, "Mul").y


def test_a_rewrite_that_is_wrong_on_negatives_is_named_and_left_out(fitted):
    out = fitted(MODEL, "sima", deny=["Softsign"], rewrites=[softsign_without_abs])
    assert out.result.blamed == ("softsign-without-abs",)
    assert out.result.fits
    assert "softsign-as-div" in out.rewrites
    assert "softsign-without-abs" not in out.rewrites


def test_without_verification_the_wrong_rewrite_would_have_been_used(tmp_path):
    options = {"deny": ["Softsign"], "rewrites": [softsign_without_abs], "verify": False}
    result = opfit.fit(example(MODEL)[0], "sima", tmp_path / "out", **options)
    assert "softsign-without-abs" in [applied.name for applied in result.rewrites]


def test_the_rewrite_that_led_to_the_wrong_one_is_not_blamed(fitted):
    text = (
        "x[1,4,8,8] #w[4,4,3,3] #three=3.0 #zero=0.0 #six=6.0 | c = Conv(x, w) a = Add(c, three) "
        "k = Clip(a, zero, six) m = Mul(c, k) h = Div(m, six) y = Conv(h, w)"
    )
    out = fitted(text, "rml-directml", deny=["Div"], rewrites=[hard_swish_as_relu])
    assert out.result.blamed == ("hard-swish-as-relu",)
    assert "raise-idioms" in out.rewrites


def test_two_wrong_rewrites_are_both_found(fitted):
    text = "x[1,4,8,8] #w[4,4,3,3] | t = Softsign(x) m = Mul(t, x) a = Add(m, x) y = Conv(a, w)"
    own = [softsign_without_abs, drop_the_addend]
    out = fitted(text, "sima", deny=["Softsign"], rewrites=own)
    assert set(out.result.blamed) == {"softsign-without-abs", "drop-the-addend"}


def test_where_too_many_are_wrong_only_exact_rewrites_are_kept(fitted):
    def wrong(op):
        def build(b, node):
            return b.op("Relu", node.x)

        build.__name__ = f"wrong_{op.lower()}"
        return rewrite(op)(build)

    ops = ["Erf", "Sin", "Cos", "Softsign", "Softplus", "Elu", "Selu"]
    body = " ".join(f"t{index + 1} = {op}(t{index})" for index, op in enumerate(ops))
    text = f"x[1,4,8,8] #w[4,4,3,3] | t0 = Conv(x, w) {body}"
    out = fitted(text, "sima", deny=ops, rewrites=[*map(wrong, ops)])
    assert len(out.result.blamed) > 5
    assert {applied.exactness for applied in out.result.rewrites} <= {"exact"}
    assert (out.devices, set(out.operators("host"))) == ("ah", set(ops))
