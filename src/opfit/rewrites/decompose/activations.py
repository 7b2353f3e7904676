"""Activation functions from simpler ones."""

from __future__ import annotations

import math

import numpy as np

from opfit.ir.graph import Node, Value
from opfit.rewrites.base import Declined, Rewriter, known, require, require_float, rewrite

_X = "x[2,9] | y = "


@rewrite("Gelu", examples=[_X + "Gelu(x)", _X + 'Gelu<approximate="tanh">(x)'])
def gelu_spelled_out(b: Rewriter, node: Node) -> Value:
    """Gelu is written as the cluster around Erf, or Tanh, that converters recognize."""
    x = node.x
    if node["approximate"] == "tanh":
        scale = math.sqrt(2 / math.pi)
        inner = b.mul(x, b.add(b.mul(b.mul(x, x), 0.044715 * scale), scale))
        return b.mul(x, b.add(b.mul(b.op("Tanh", inner), 0.5), 0.5))
    with b.idiom("Gelu"):
        return b.mul(b.mul(x, b.add(b.op("Erf", b.div(x, math.sqrt(2))), 1)), 0.5)


@rewrite("HardSwish", examples=[_X + "HardSwish(x)"])
def hard_swish_as_gate(b: Rewriter, node: Node) -> Value:
    """HardSwish is its input times a HardSigmoid."""
    return b.mul(node.x, b.op("HardSigmoid", node.x, alpha=1 / 6, beta=0.5))


@rewrite("HardSigmoid", examples=[_X + "HardSigmoid<alpha=0.4, beta=0.6>(x)"])
def hard_sigmoid_as_clip(b: Rewriter, node: Node) -> Value:
    """HardSigmoid is a Mul, an Add and a Clip."""
    return b.clip(b.add(b.mul(node.x, node["alpha"]), node["beta"]), 0, 1)


@rewrite("Swish", examples=[_X + "Swish<alpha=1.5>(x)"])
def swish_as_gate(b: Rewriter, node: Node) -> Value:
    """Swish is its input times a Sigmoid."""
    with b.idiom("Swish" if node["alpha"] == 1 else None):
        return b.mul(node.x, b.op("Sigmoid", b.mul(node.x, node["alpha"])))


@rewrite("Mish", examples=[_X + "Mish(x)"])
def mish_as_gate(b: Rewriter, node: Node) -> Value:
    """Mish is its input times the Tanh of a Softplus."""
    return b.mul(node.x, b.op("Tanh", b.op("Softplus", node.x)))


@rewrite("Softplus", examples=[_X + "Softplus(x)"])
def softplus_as_log(b: Rewriter, node: Node) -> Value:
    """Softplus is Relu(x) + Log(1 + Exp(-|x|)), which cannot overflow."""
    tail = b.op("Exp", b.op("Neg", b.op("Abs", node.x)))
    return b.add(b.op("Relu", node.x), b.op("Log", b.add(tail, 1)))


@rewrite("Softsign", examples=[_X + "Softsign(x)"])
def softsign_as_div(b: Rewriter, node: Node) -> Value:
    """Softsign is x / (1 + |x|)."""
    return b.div(node.x, b.add(b.op("Abs", node.x), 1))


@rewrite("Selu", "Celu", examples=[_X + "Selu(x)", _X + "Celu<alpha=2.0>(x)"])
def scaled_elu(b: Rewriter, node: Node) -> Value:
    """Selu and Celu are an Elu, scaled."""
    alpha = node["alpha"]
    if node.op == "Selu":
        return b.mul(b.op("Elu", node.x, alpha=alpha), node["gamma"])
    require(alpha > 0, "alpha is not positive")
    return b.mul(b.op("Elu", b.mul(node.x, 1 / alpha)), alpha)


@rewrite("Elu", examples=[_X + "Elu<alpha=2.0>(x)"])
def elu_as_exp(b: Rewriter, node: Node) -> Value:
    """Elu is a Relu plus the Exp of the negative part."""
    tail = b.sub(b.op("Exp", b.clip(node.x, None, 0)), 1)
    return b.add(b.op("Relu", node.x), b.mul(tail, node["alpha"]))


@rewrite("PRelu", exactness="exact", examples=["x[2,3] #s=[0.2,0.2,0.2] | y = PRelu(x, s)"])
def prelu_as_leaky_relu(b: Rewriter, node: Node) -> Value:
    """A PRelu with one slope throughout is a LeakyRelu."""
    require_float(node.x)
    slopes = np.unique(known(node.inputs[1]))
    require(slopes.size == 1, "the slopes differ")
    return b.op("LeakyRelu", node.x, alpha=float(slopes[0]))


@rewrite("PRelu", "LeakyRelu", examples=["x[2,3] s[2,3] | y = PRelu(x, s)", _X + "LeakyRelu(x)"])
def leak_as_mul(b: Rewriter, node: Node) -> Value:
    """PRelu or LeakyRelu is a Relu plus a multiple of the negative part."""
    slope = node.input(1) or node["alpha"]
    require(b.is_finite or len(node.activations) == 1, "a slope that is not finite would spread")
    return b.add(b.op("Relu", node.x), b.mul(b.clip(node.x, None, 0), slope))


@rewrite("Relu", exactness="exact", examples=[_X + "Relu(x)"])
def relu_as_clip(b: Rewriter, node: Node) -> Value:
    """Relu is a Clip at zero."""
    return b.clip(node.x, 0, None)


@rewrite("Clip", exactness="exact", examples=[_X + "Clip<min=0.0>(x)"])
def clip_as_relu(b: Rewriter, node: Node) -> Value:
    """A Clip at zero alone is a Relu."""
    require(node["min"] == 0 and node["max"] is None, "it has other bounds")
    return b.op("Relu", node.x)


@rewrite(
    "Clip",
    exactness="exact",
    dynamic=True,
    examples=[_X + "Clip<min=-0.5, max=1.0>(x)", "x[2,9] low[] | y = Clip<max=1.0>(x, low)"],
)
def clip_as_extremes(b: Rewriter, node: Node) -> Value:
    """Clip is a Max and a Min, also where the bounds are computed."""
    y = node.x
    for op, bound in (("Max", node.input(1) or node["min"]), ("Min", node.input(2) or node["max"])):
        y = y if bound is None else b.op(op, y, bound)
    return y


@rewrite("Sigmoid", examples=[_X + "Sigmoid(x)"])
def sigmoid_as_exp(b: Rewriter, node: Node) -> Value:
    """Sigmoid is the Exp of a negated Softplus, which stays between 0 and 1."""
    return b.op("Exp", b.op("Neg", b.op("Softplus", b.op("Neg", node.x))))


@rewrite("Sigmoid", examples=[_X + "Sigmoid(x)"])
def sigmoid_as_tanh(b: Rewriter, node: Node) -> Value:
    """Sigmoid is a Tanh, scaled and shifted."""
    return b.add(b.mul(b.op("Tanh", b.mul(node.x, 0.5)), 0.5), 0.5)


@rewrite("Tanh", examples=[_X + "Tanh(x)"])
def tanh_as_sigmoid(b: Rewriter, node: Node) -> Value:
    """Tanh is a Sigmoid, scaled and shifted."""
    return b.sub(b.mul(b.op("Sigmoid", b.mul(node.x, 2)), 2), 1)


@rewrite(
    "ThresholdedRelu",
    "Shrink",
    finite_only=True,
    examples=[_X + "ThresholdedRelu<alpha=0.5>(x)", _X + "Shrink<lambd=0.5, bias=0.25>(x)"],
)
def threshold_as_gate(b: Rewriter, node: Node) -> Value:
    """ThresholdedRelu and Shrink multiply by a comparison."""
    x = node.x
    require_float(x)

    def where(op: str, limit: float) -> Value:
        return b.cast(b.op(op, x, limit), x.dtype)

    if node.op == "ThresholdedRelu":
        return b.mul(x, where("Greater", node["alpha"]))
    if node["lambd"] < 0:
        raise Declined("the two sides overlap")
    above = b.mul(b.sub(x, node["bias"]), where("Greater", node["lambd"]))
    return b.add(above, b.mul(b.add(x, node["bias"]), where("Less", -node["lambd"])))
