"""Whole fits, on inputs that opfit never saw: padding, zeros, flat images and guarded NaN."""

import numpy as np
import pytest
from cases import MAIN_TARGETS
from graphs import worst_decibels
from models import normal
from quantizing import named

import opfit
from opfit.session import Session

IMAGE = "x[1,4,6,6] #w[8,4,3,3] #zero=0.0 #far=4.0 "
HOLES = normal(1, 4, 6, 6)
HOLES.flat[::7], HOLES.flat[3::11], HOLES.flat[5::13] = np.nan, np.inf, -np.inf
LEFT = np.int64([[0, 0, 1, 1, 1, 1]])
ATTENTION = (
    "x[1,6,8] int64 attention_mask[1,6] #w[8,8] #v[8,8] #zero=0.0 #one=1.0 #fill=0.0 "
    f"#causal={np.tri(6, dtype=bool).tolist()} | ".replace(", ", ",")
    + "real = Cast<to=9>(attention_mask) seen = And(causal, real) q = MatMul(x, w) "
    "k = Transpose<perm=[0,2,1]>(x) s = MatMul(q, k) {} a = MatMul(p, x) y = MatMul(a, v)"
)
GUARD = "r = Softmax(l) n = IsNaN(r) p = Where(n, zero, r)"
ROW_GUARD = "r = Softmax(l) rows = Transpose(real) p = Where(rows, r, zero)"
ADDED = "m = Where(seen, zero, fill) l = Add(s, m) "


def agreement(model, feeds, target, folder, **options):
    result = opfit.fit(model, target, folder, **options)
    assert (result.failure, result.blamed) == (None, ())
    expected = Session(model.SerializeToString()).run(feeds)
    assert all(np.isfinite(y).all() for y in expected.values())
    return worst_decibels(expected, dict(opfit.run(folder, feeds)))


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize(
    ("masking", "fill"),
    [
        (ADDED + GUARD, -np.inf),
        (ADDED + ROW_GUARD, -np.inf),
        ("l = Where(seen, s, fill) " + GUARD, -np.inf),
        (ADDED + "p = Softmax(l)", -3.4e38),
        (ADDED + "p = Softmax(l)", -1e4),
        ("l = Where(seen, s, fill) p = Softmax(l)", -3.4e38),
        (
            "f = Cast<to=1>(seen) o = Sub(one, f) m = Mul(o, fill) l = Add(s, m) p = Softmax(l)",
            -1e9,
        ),
    ],
)
def test_left_padding_gives_the_originals_rows(masking, fill, target, tmp_path):
    model, feeds = named(ATTENTION.format(masking), fill=fill, w=normal(8, 8) / 4)
    assert agreement(model, feeds | {"attention_mask": LEFT}, target, tmp_path / "out") > 60


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize(
    "guard",
    [
        "n = IsNaN(x) i = IsInf(x) bad = Or(n, i) g = Where(bad, zero, x)",
        "a = Abs(x) ok = Less(a, far) g = Where(ok, x, zero)",
        "same = Equal(x, x) t = Where(same, x, zero) g = Clip(t, zero, far)",
    ],
)
def test_a_guard_keeps_out_what_is_not_finite(guard, target, tmp_path):
    model, _ = named(f"{IMAGE}| {guard} y = Conv(g, w)")
    assert agreement(model, {"x": HOLES}, target, tmp_path / "out") > 100


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize(
    ("nodes", "x"),
    [
        ("c = Greater(x, zero) l = Log(x) g = Where(c, l, zero)", normal(1, 4, 6, 6).round()),
        ("c = Equal(x, zero) q = Div(far, x) g = Where(c, zero, q)", normal(1, 4, 6, 6).round()),
        ("e = Exp(x) c = Less(x, far) g = Where(c, e, x)", normal(1, 4, 6, 6) * 100),
        ("g = MeanVarianceNormalization(x)", 101325 + 30 * normal(1, 4, 6, 6)),
        ("g = LpNormalization<axis=1>(x)", np.zeros((1, 4, 6, 6), "f")),
        ("g = ReduceProd<axes=[0]>(x)", normal(1, 4, 6, 6).round()),
    ],
)
def test_zeros_and_branches_not_taken_do_no_harm(nodes, x, target, tmp_path):
    model, _ = named(f"{IMAGE}| {nodes} y = Conv(g, w)")
    assert agreement(model, {"x": x}, target, tmp_path / "out") > 100


def test_float64_is_narrowed_only_on_request(tmp_path):
    text = "double t[1,16] double #start=1.7e9 #w[16,8] | d = Sub(t, start) f = Cast<to=1>(d) "
    model, feeds = named(text + "y = MatMul(f, w)")
    assert agreement(model, {"t": feeds["t"] + 1.7e9}, "rml-directml", tmp_path / "out") > 120
    assert "real --inputs" in opfit.fit(model, "snpe-htp", tmp_path / "out").next_step
    narrowed = opfit.fit(model, "rml-directml", tmp_path / "out", approximate=True)
    assert "narrow-float64" in [rewrite.name for rewrite in narrowed.rewrites]


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_the_top_classes_of_a_confident_softmax_keep_their_order(target, tmp_path):
    text = "x[1,8] #w[8,16] #k=[5] | l = MatMul(x, w) p = Softmax(l) v, i = TopK(p, k)"
    model, feeds = named(text)
    assert agreement(model, {"x": feeds["x"] * 8}, target, tmp_path / "out") > 90
