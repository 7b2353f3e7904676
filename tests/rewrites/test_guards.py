"""A Where that guards a function or fills in an infinity, on a target that has no Where."""

import numpy as np
import pytest
from graphs import example, example_graph, run
from hypothesis import given, settings
from hypothesis import strategies as st

import opfit
from opfit.rewrites.passes.guards import guards_as_arithmetic

START = (
    "x[1,4,3,3] #w[4,4,1,1] bool #m[3,3] #never=-1e999 #lowest=-3e38 #zero=0.0 #one=1.0 "
    "#two=2.0 #last=[3] | c = Conv(x, w) g = Greater(c, zero) "
)
GUARDS = {
    "constant mask": "a = Where(m, never, c) e = Exp(a)",
    "computed mask": "a = Where(g, c, never) s = Div(a, two) e = Exp(s)",
    "finite fill": "a = Where(m, lowest, c) e = Sigmoid(a)",
    "power": "a = Where(g, never, c) e = Pow(two, a)",
    "two masks": "a = Where(m, never, c) k = Where(g, a, never) t = Transpose<perm=[0,1,3,2]>(k) "
    "s = Sub(t, c) e = Tanh(s)",
    "maximum": "a = Where(g, c, never) p = ReduceMax(a, last) e = Tanh(p)",
    "softmax": "a = Where(g, c, never) p = ReduceMax(a, last) s = Sub(a, p) q = Exp(s) "
    "u = ReduceSum(q, last) e = Div(q, u)",
    "entropy": "l = Log(c) p = Mul(l, c) e = Where(g, p, zero)",
    "quotient": "d = Relu(c) z = Equal(d, zero) q = Div(two, d) e = Where(z, one, q)",
    "elu": "q = Exp(c) s = Sub(q, one) e = Where(g, c, s)",
    "pieces": "h = Greater(c, one) l = Log(c) s = Sqrt(c) i = Where(h, l, s) e = Where(g, i, c)",
    "wrong guard": "l = Log(c) e = Where(m, l, c)",
}


def without_where(graph):
    return guards_as_arithmetic(graph, lambda _: False, has_ranges=False, kept=())


@pytest.mark.parametrize("name", GUARDS)
@settings(max_examples=10)
@given(seed=st.integers(0, 99), scale=st.sampled_from([0, 1e-6, 1, 300]))
def test_it_gives_the_same_numbers_infinities_and_nans(name, seed, scale):
    graph, feeds = example_graph(START + GUARDS[name], seed)
    graph = graph.with_outputs({"e": graph.outputs["e"]})
    feeds["x"] *= np.float32(scale)
    feeds["x"][..., seed % 3, :] = 0
    result = without_where(graph)
    assert "Where" not in {node.op for node in result.nodes}
    np.testing.assert_allclose(run(result, feeds)["e"], run(graph, feeds)["e"], 1e-5, 1e-7)


@pytest.mark.parametrize(
    "text",
    [
        "x[2,3] #zero=0.0 | g = Greater(x, zero) l = Log(x) e = Where(g, l, zero)",
        START + "l = Log(c) n = IsNaN(l) e = Where(n, zero, l)",
        START + "l = Log(c) s = ReduceSum(l, last) e = Where(g, s, zero)",
        START + "a = Where(g, c, never) l = Log(c) s = Sub(a, l) e = Exp(s)",
        START + "a = Where(g, c, never) e = Neg(a)",
    ],
)
def test_a_where_stays_if_what_it_drops_cannot_be_made_finite(text):
    graph, _ = example_graph(text)
    assert "Where" in {node.op for node in without_where(graph).nodes}


@pytest.mark.parametrize("name", ["constant mask", "elu"])
def test_it_ends_in_one_stage_that_survives_int8(name, tmp_path):
    model, _ = example(START + GUARDS[name] + " y = Conv(e, w)")
    del model.graph.output[:-1]  # A mask that nothing reads.
    samples = {"x": np.random.default_rng(0).standard_normal((64, 1, 4, 3, 3), np.float32) / 2}
    result = opfit.fit(model, "sima", tmp_path / "out", calibration=samples)
    assert (result.fits, result.failure, result.blamed) == (True, None, ())
