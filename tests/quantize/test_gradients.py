"""Backpropagation against small steps of the real operators."""

import numpy as np
import pytest
from graphs import example_graph
from hypothesis import given, settings
from hypothesis import strategies as st

from opfit.runtime.gradients import Tape, backpropagate
from opfit.runtime.interpreter import Interpreter

CONSTANTS = (
    "#w[4,4,3,3] #d[4,1,3,3] #t[4,2,2,2] #m[6,6] #b[4] #g[6] #k[4,1,1] #v=[1.0,2.0,0.5,1.5] "
    "#pads=[0,0,1,0,0,0,-1,0] #five=[5] #last=[3] #back=[-1] #far=[-9] #order=[3,0,0,1,2,5] "
    "#rows=[24,6] #image=[1,4,6,6] #twice=[1.0,1.0,2.0,2.0] #halves=[2,2]"
)
STEPS = [
    "{y} = Conv<pads=[1,1,1,1]>({x}, w, b)",
    "{y}c = Conv<group=4, strides=[2,2], pads=[1,1,0,0]>({x}, d) "
    "{y} = ConvTranspose<group=2, strides=[2,2]>({y}c, t)",
    "{y} = Conv<group=4, dilations=[2,2], pads=[2,2,2,2]>({x}, d)",
    "{y}p = AveragePool<kernel_shape=[2,2], strides=[2,2]>({x}) {y} = Resize({y}p, , twice)",
    "{y} = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({x})",
    "{y} = MatMul({x}, m)",
    "{y}t = Tanh({x}) {y} = MatMul({y}t, {x})",
    '{y}t = Sin({x}) {y} = Einsum<equation="nchw,ncwk->nchk">({x}, {y}t)',
    "{y}r = Reshape({x}, rows) {y}g = Gemm<transB=1, alpha=0.5>({y}r, m) "
    "{y} = Reshape({y}g, image)",
    "{y} = Softmax<axis=1>({x})",
    "{y} = LogSoftmax({x})",
    "{y} = LayerNormalization({x}, g, g)",
    "{y} = InstanceNormalization({x}, b, b)",
    "{y} = BatchNormalization({x}, b, b, b, v)",
    "{y}p = GlobalAveragePool({x}) {y}s = Sigmoid({y}p) {y} = Mul({x}, {y}s)",
    "{y}m = ReduceMax<axes=[1]>({x}) {y} = Sub({x}, {y}m)",
    "{y}n = ReduceL2<axes=[2,3]>({x}) {y} = Div({x}, {y}n)",
    "{y} = Mul({x}, {x})",
    "{y} = PRelu({x}, k)",
    "{y} = Relu({x})",
    "{y} = Transpose<perm=[0,1,3,2]>({x})",
    "{y} = Pad({x}, pads)",
    "{y} = Gather<axis=2>({x}, order)",
    "{y} = Slice({x}, five, far, last, back)",
    "{y}a, {y}b = Split<axis=1>({x}, halves) {y} = Concat<axis=1>({y}b, {y}b)",
]


def slopes(steps, seed):
    """Along a random direction: by backpropagation, and by running the graph a step away."""
    names = ["x", *(f"y{index}" for index in range(len(steps) - 1)), "y"]
    body = " ".join(step.format(x=x, y=y) for step, x, y in zip(steps, names, names[1:]))
    graph, feeds = example_graph(f"x[1,4,6,6] {CONSTANTS} | {body}")
    interpreter, x, y = Interpreter(), graph.inputs["x"], graph.outputs["y"]
    direction, weights = np.random.default_rng(seed).standard_normal((2, *x.shape), np.float32)
    tape = Tape(interpreter, interpreter.run(graph.nodes, {x: feeds["x"]}))
    gradient = backpropagate(tape, graph.nodes, {y: weights})[x]
    step = np.float32(3e-4)
    ahead, behind = (
        interpreter.run(graph.nodes, {x: feeds["x"] + sign * step * direction})[y]
        for sign in (1, -1)
    )
    measured = ((ahead - behind) * weights).sum() / (2 * step)
    return (gradient * direction).sum(), pytest.approx(
        measured, abs=0.05 * float(np.linalg.norm(gradient))
    )


@pytest.mark.parametrize("step", STEPS)
def test_each_operators_gradient_is_its_slope(step):
    found, measured = slopes([step], 0)
    assert found == measured


@settings(max_examples=20)
@given(st.lists(st.sampled_from(STEPS), min_size=2, max_size=3), st.integers(0, 9))
def test_gradients_chain(steps, seed):
    found, measured = slopes(steps, seed)
    assert found == measured


def test_an_operator_without_a_rule_passes_on_relative_error():
    graph, feeds = example_graph("x[1,4,6,6] | y = LRN<size=3>(x)")
    interpreter, x, y = Interpreter(), graph.inputs["x"], graph.outputs["y"]
    tape = Tape(interpreter, interpreter.run(graph.nodes, {x: feeds["x"]}))
    gradient = backpropagate(tape, graph.nodes, {y: np.full(y.shape, 3, "float32")})[x]
    assert np.linalg.norm(gradient * tape[x]) == pytest.approx(3 * np.linalg.norm(tape[y]), 1e-4)
