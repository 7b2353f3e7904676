"""Windows shuffle a model's rows. The shuffle must not spread along the residual stream."""

from graphs import example_graph
from quantizing import named

import opfit
from opfit.rewrites.layout.layouts import stored_layout
from opfit.rewrites.layout.propagation import lay_out_elementwise

WINDOWS = (
    "x[1,8,8,6] #w[6,6] #s=[1,2,4,2,4,6] #h=[4,16,2,3] #j=[4,16,6] #u=[1,2,2,4,4,6] #o=[1,8,8,6] | "
    "a = Reshape(x, s) b = Transpose<perm=[0,1,3,2,4,5]>(a) c = Reshape(b, h) "
    "d = Transpose<perm=[0,2,1,3]>(c) e = Softmax<axis=2>(d) f = Transpose<perm=[0,2,1,3]>(e) "
    "g = Reshape(f, j) p = MatMul(g, w) q = Reshape(p, u) r = Transpose<perm=[0,1,3,2,4,5]>(q) "
    "t = Reshape(r, o) y = Add(x, t)"
)


def test_joining_heads_and_windows_is_one_move(tmp_path):
    def transposes(**options):
        result = opfit.fit(named(WINDOWS)[0], "spacemit", tmp_path / "out", **options)
        assert result.verification.passed
        return sum(node.op == "Transpose" for node in result.after.placement.nodes)

    assert transposes() == transposes(skip=["reorder-rows-first"]) - 1


def test_a_sum_follows_the_input_that_is_not_shuffled():
    node = example_graph(
        "x[1,8,8,6] z[1,2,2,4,4,6] #o=[1,8,8,6] | n = Relu(z) "
        "r = Transpose<perm=[0,1,3,2,4,5]>(n) t = Reshape(r, o) y = Add(x, t)"
    )[0].nodes[-1]
    layouts = [layout for (layout,) in lay_out_elementwise.variants(node)]
    assert stored_layout(node.operands[0]) in layouts
    assert stored_layout(node.operands[1]) not in layouts
