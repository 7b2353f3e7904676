"""Missing functions, from those that a target has, to float32 accuracy over their whole range."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opfit.ir.graph import FLOAT64, Node, Value
from opfit.rewrites.base import Rewriter, require, require_float, rewrite

# Minimax fits. erf(x) = tanh(x * P(x * x)) on [-4, 4] within 6e-8; beyond, erf is 1 in float32.
_ERF = (
    1.12837971,
    0.102765481,
    -1.8438368e-4,
    -6.25719582e-4,
    8.971259e-5,
    -5.98569102e-6,
    1.5896024e-7,
)
_ERF_RANGE = 4.0
# atan(x) = x * P(x * x) on [-1, 1] within 9e-8 of its value.
_ATAN = (
    0.999999911,
    -0.333320934,
    0.199713733,
    -0.140294066,
    0.0994271629,
    -0.0599040101,
    0.0245565552,
    -0.00478027661,
)
_X = "x[2,9] | y = "
_UNIT = "x[2,9] | t = Tanh(x) y = "


def _odd_polynomial(
    b: Rewriter, x: Value, coefficients: Sequence[float], reach: float = 1
) -> Value:
    """x * P(x * x), computed on x / reach so that no coefficient is too small for 16 bits."""
    require(x.dtype != FLOAT64, "the fit is only as accurate as float32")
    x = b.mul(x, 1 / reach)
    square = b.mul(x, x)
    *lower, highest = (c * reach ** (2 * power + 1) for power, c in enumerate(coefficients))
    total: Value | float = highest
    for coefficient in reversed(lower):
        total = b.add(b.mul(square, total), coefficient)
    return b.mul(x, total)


@rewrite("Erf", examples=["x[2,9] #c=3.0 | t = Mul(x, c) y = Erf(t)"])
def erf_as_tanh(b: Rewriter, node: Node) -> Value:
    """Erf is the Tanh of a polynomial, within 4e-7."""
    require_float(node.x)
    x = b.clip(node.x, -_ERF_RANGE, _ERF_RANGE)
    return b.op("Tanh", _odd_polynomial(b, x, _ERF, _ERF_RANGE))


@rewrite("Exp", examples=[_X + "Exp(x)"])
def exp_as_pow(b: Rewriter, node: Node) -> Value:
    """Exp is a Pow of e."""
    with b.terminal():
        return b.op("Pow", math.e, node.x)


@rewrite("Sinh", "Cosh", examples=[_X + "Sinh(x)", _X + "Cosh(x)"])
def hyperbolic_by_exp(b: Rewriter, node: Node) -> Value:
    """Cosh is the mean of two Exps, and Sinh is that times Tanh."""
    halves = (b.op("Exp", b.sub(x, math.log(2))) for x in (node.x, b.op("Neg", node.x)))
    cosh = b.add(*halves)
    return cosh if node.op == "Cosh" else b.mul(cosh, b.op("Tanh", node.x))


@rewrite(
    "Acosh",
    "Asinh",
    "Atanh",
    examples=[
        _X + "Asinh(x)",
        "x[2,9] | t = Cosh(x) y = Acosh(t)",
        "x[2,9] | t = Softsign(x) y = Atanh(t)",
    ],
)
def inverse_hyperbolic_by_log(b: Rewriter, node: Node) -> Value:
    """Asinh, Acosh and Atanh are logarithms."""
    x = node.x
    if node.op == "Atanh":
        return b.mul(b.sub(b.op("Log", b.add(1, x)), b.op("Log", b.sub(1, x))), 0.5)
    if node.op == "Acosh":
        return b.op("Log", b.add(x, b.mul(b.op("Sqrt", b.add(x, 1)), b.op("Sqrt", b.sub(x, 1)))))

    def of_positive(part: Value) -> Value:
        scale = b.clip(part, 1, None)  # Keeps the square from overflowing.
        small, unit = b.div(part, scale), b.div(1, scale)
        root = b.op("Sqrt", b.add(b.mul(small, small), b.mul(unit, unit)))
        return b.add(b.op("Log", scale), b.op("Log", b.add(small, root)))

    return b.sub(of_positive(b.op("Relu", x)), of_positive(b.op("Relu", b.op("Neg", x))))


@rewrite("Cos", "Sin", examples=[_X + "Cos(x)", _X + "Sin(x)"])
def cosine_by_sine(b: Rewriter, node: Node) -> Value:
    """Cos is 1 - 2 Sin(x / 2)², and Sin is a shifted Cos."""
    x = b.mul(node.x, 0.5) if node.op == "Cos" else b.sub(node.x, math.pi / 2)
    with b.terminal():
        other = b.op("Sin" if node.op == "Cos" else "Cos", x)
    return b.sub(1, b.mul(b.mul(other, other), 2)) if node.op == "Cos" else other


@rewrite("Tan", examples=[_UNIT + "Tan(t)"])
def tan_as_ratio(b: Rewriter, node: Node) -> Value:
    """Tan is Sin over Cos."""
    return b.div(b.op("Sin", node.x), b.op("Cos", node.x))


@rewrite("Atan", examples=["x[2,9] #c=9.0 | t = Mul(x, c) y = Atan(t)"])
def atan_as_polynomial(b: Rewriter, node: Node) -> Value:
    """Atan is twice a polynomial in the tangent of half the angle, within 4e-7."""
    largest = b.largest(node.x.dtype)
    x = node.x if b.is_finite else b.clip(node.x, -largest, largest)  # As of y / x, where x is 0.
    scale = b.clip(b.op("Abs", x), 1, None)  # Keeps the square from overflowing.
    sine, cosine = b.div(x, scale), b.div(1, scale)
    length = b.op("Sqrt", b.add(b.mul(sine, sine), b.mul(cosine, cosine)))
    return _odd_polynomial(b, b.div(sine, b.add(cosine, length)), [2 * c for c in _ATAN])


@rewrite("Asin", "Acos", examples=[_UNIT + "Asin(t)", _UNIT + "Acos(t)"])
def arcsine_as_polynomial(b: Rewriter, node: Node) -> Value:
    """Asin and Acos are twice a polynomial in the tangent of half the angle."""
    x = node.x
    cosine = b.op("Sqrt", b.mul(b.sub(1, x), b.add(1, x)))
    angle = _odd_polynomial(b, b.div(x, b.add(cosine, 1)), [2 * c for c in _ATAN])
    return angle if node.op == "Asin" else b.sub(math.pi / 2, angle)
