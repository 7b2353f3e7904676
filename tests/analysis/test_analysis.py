"""Work counts, bounds and idioms."""

import math
from random import Random

import onnx
import pytest
from graphs import example_graph, run
from hypothesis import given
from hypothesis import strategies as st
from random_graphs import random_model

from opfit.analysis.bounds import bounds
from opfit.analysis.finite import non_finite_readers
from opfit.analysis.idioms import find_idioms
from opfit.analysis.work import macs
from opfit.formats.onnx.load import load


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("x[1,4,8,8] #w[6,2,3,3] | y = Conv<group=2>(x, w)", 6 * 36 * 18),
        ("x[1,4,3,3] #w[4,5,2,2] | y = ConvTranspose(x, w)", 36 * 20),
        ("a[2,3,4] c[4,5] | y = MatMul(a, c)", 120),
        ("a[4,3] c[4,5] | y = Gemm<transA=1>(a, c)", 60),
        ('a[2,3,4] c[2,5,4] | y = Einsum<equation="...ik,...jk">(a, c)', 120),
        ("a[3,1,4] c[1,5,4] #last=[2] | p = Mul(a, c) y = ReduceSum(p, last)", 60),
        ("a[3,4] c[4] #last=[1] | p = Mul(a, c) y = ReduceSum(p, last)", 0),
    ],
)
def test_multiply_adds(text, count):
    assert sum(map(macs, example_graph(text)[0].nodes)) == count


@pytest.mark.parametrize("name", ["Conv", "LSTM", "QLinearConv", "Attention"])
def test_a_custom_operator_is_not_counted_as_its_namesake(name):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17, "acme": 1]> '
        f"g (float[2,3] x) => (float[2,3] y) {{ y = acme.{name}(x) }}"
    )
    assert macs(load(model).graph.nodes[0]) == 0


@given(st.integers(0, 2**32))
def test_every_tensor_stays_within_its_bounds(seed):
    model, feed = random_model(Random(seed))
    graph = load(model).graph
    values = {graph.names[node.y]: node.y for node in graph.nodes}
    for name, data in run(graph.with_outputs(values), feed).items():
        low, high = bounds(values[name])
        assert (
            low - 1e-5 * (1 + abs(low)) <= data.min() <= data.max() <= high + 1e-5 * (1 + abs(high))
        )


@pytest.mark.parametrize(
    ("nodes", "expected", "finite"),
    [
        ("s = Mul(x, x) y = Add(s, one)", (1, math.inf), True),
        ("s = Sigmoid(x) t = Add(s, one) y = Reciprocal(t)", (0.5, 1), True),
        ("s = Relu(x) y = Log(s)", (-math.inf, math.inf), False),
        ("y = ArgMax<axis=1>(x)", (0, 6), True),
    ],
)
def test_what_is_known_of_a_value(nodes, expected, finite):
    graph = example_graph(f"x[2,7] #one=1.0 | {nodes} reader = Abs(y)")[0]
    reader = graph.outputs["reader"].producer
    assert (bounds(reader.x), reader not in non_finite_readers(graph)) == (expected, finite)


NUMBERS = "x[2,8] #half=0.5 #one=1.0 #root=1.4142135 #inverse=0.70710678 #eps=1e-8 #last=[-1] | "


@pytest.mark.parametrize(
    ("nodes", "names"),
    [
        ("a = Div(x, root) e = Erf(a) s = Add(e, one) m = Mul(x, s) y = Mul(m, half)", ["Gelu"]),
        ("h = Mul(half, x) a = Mul(x, inverse) e = Erf(a) s = Add(one, e) y = Mul(h, s)", ["Gelu"]),
        ("a = Div(x, root) e = Erf(a) h = Mul(e, half) s = Add(h, half) y = Mul(s, x)", ["Gelu"]),
        ("a = Mul(x, half) e = Erf(a) s = Add(e, one) m = Mul(x, s) y = Mul(m, half)", []),
        ("s = Sigmoid(x) y = Mul(x, s)", ["Swish"]),
        ("s = Sigmoid(x) y = Mul(x, s) also = Neg(s)", []),
        ("s = Sqrt(x) y = Div(one, s)", ["Rsqrt"]),
        ("s = Sqrt(x) e = Add(s, eps) y = Div(one, e)", []),
        ("q = Mul(x, x) m = ReduceMean(q, last) s = Sqrt(m) y = Div(x, s)", ["RMSNorm"]),
    ],
)
def test_an_idiom_is_found_in_any_spelling_and_a_lookalike_is_not(nodes, names):
    assert [idiom.name for idiom in find_idioms(example_graph(NUMBERS + nodes)[0])] == names
