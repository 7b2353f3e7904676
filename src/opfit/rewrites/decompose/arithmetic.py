"""Arithmetic from other arithmetic."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from opfit.analysis.bounds import bounds
from opfit.ir.graph import Node, Value
from opfit.rewrites.base import (
    Declined,
    Rewriter,
    constant_operand,
    known,
    require,
    require_float,
    require_table,
    rewrite,
)
from opfit.rewrites.layout.layouts import as_image, by_role, enter, leave, stored_layout

_MAX_POWER = 64
_MAX_QUOTIENT = 256  # The remainder's error is that of the dividend, which is this much larger.


@rewrite("Neg", exactness="exact", examples=["x[2,3] | y = Neg(x)"])
def neg_as_mul(b: Rewriter, node: Node) -> Value:
    """Neg is a Mul by -1."""
    return b.mul(node.x, -1)


@rewrite("Sub", exactness="exact", examples=["x[2,3] z[3] | y = Sub(x, z)"])
def sub_as_add(b: Rewriter, node: Node) -> Value:
    """Sub is an Add of the negation."""
    require_float(node.x)
    return b.add(node.x, b.op("Neg", node.operands[1]))


@rewrite("Div", examples=["x[2,3] #c=[2.0,3.0,-7.0] | y = Div(x, c)", "x[3] +z[3] | y = Div(x, z)"])
def div_as_mul(b: Rewriter, node: Node) -> Value:
    """Div is a Mul by the reciprocal."""
    require_float(node.x)
    divisor = node.operands[1]
    return b.mul(node.x, b.div(1, divisor) if divisor.constant else b.op("Reciprocal", divisor))


@rewrite("Reciprocal", exactness="exact", examples=["+x[2,3] | y = Reciprocal(x)"])
def reciprocal_as_div(b: Rewriter, node: Node) -> Value:
    """Reciprocal is a Div of 1."""
    return b.div(1, node.x)


@rewrite("Sum", "Max", "Min", examples=["a[2,3] c[3] d[2,1] | y = Sum(a, c, d)"])
def pair_by_pair(b: Rewriter, node: Node) -> Value:
    """A Sum, Max or Min of many inputs takes them two at a time."""
    require(node.op == "Sum" or len(node.inputs) > 2, "it has two inputs")
    op = "Add" if node.op == "Sum" else node.op
    return reduce(lambda first, second: b.op(op, first, second), node.operands)


@rewrite("Mean", examples=["a[2,3] c[3] d[2,1] | y = Mean(a, c, d)"])
def mean_as_sum(b: Rewriter, node: Node) -> Value:
    """The Mean of some inputs is their sum, scaled."""
    return b.mul(reduce(b.add, node.operands), 1 / len(node.inputs))


@rewrite(
    "Pow",
    examples=["x[2,3] #p=3.0 | y = Pow(x, p)", "+x[2,3] #p=-1.5 | y = Pow(x, p)"],
)
def pow_as_products(b: Rewriter, node: Node) -> Value:
    """A power in steps of a quarter is made of Mul, Sqrt and Reciprocal."""
    exponent = node.operands[1].scalar
    if not exponent or not abs(exponent) <= _MAX_POWER or exponent * 4 % 1:
        raise Declined("the exponent is no small multiple of a quarter")
    x = b.reshape(node.x, node.y.shape)
    whole, quarters = divmod(int(abs(exponent) * 4), 4)
    factors = []
    if quarters:
        root = b.op("Sqrt", x)
        factors = [root] * (quarters // 2) + [b.op("Sqrt", root) for _ in range(quarters % 2)]
    while whole:
        factors += [x] * (whole % 2)
        whole //= 2
        x = b.mul(x, x) if whole else x
    y = reduce(b.mul, factors)
    return b.op("Reciprocal", y) if exponent < 0 else y


@rewrite("Pow", finite_only=True, examples=["x[2,4] #p=[3.0,0.0,1.0,6.0] | y = Pow(x, p)"])
def pow_by_squaring(b: Rewriter, node: Node) -> Value:
    """Whole powers that differ from cell to cell multiply the squares that their bits pick."""
    require_float(node.x)
    exponents = known(node.inputs[1])
    is_whole = ((exponents % 1 == 0) & (exponents >= 0) & (exponents <= _MAX_POWER)).all()
    require(is_whole and exponents.min() < exponents.max(), "they are not small, whole and unlike")
    square, left, factors = node.x, exponents.astype(np.int64), []
    while left.any():
        bit, left = (left % 2).astype(square.dtype), left // 2
        factors.append(b.add(b.mul(square, bit), 1 - bit))
        if left.any():  # A square that is not needed could overflow.
            square = b.mul(b.mul(square, (left > 0).astype(square.dtype)), square)
    return reduce(b.mul, factors)


@rewrite("Pow", examples=["+x[2,3] #p=0.3 | y = Pow(x, p)", "#a=10.0 x[3] | y = Pow(a, x)"])
def pow_as_exp(b: Rewriter, node: Node) -> Value:
    """A power of a positive base is the Exp of a multiple of its Log."""
    base, exponent = node.operands
    require_float(base)
    is_fraction = exponent.constant and (exponent.data % 1).all()
    takes_zero = exponent.constant and exponent.data.all() and bounds(base).low == 0
    require(is_fraction or takes_zero or bounds(base).low > 0, "the base may be zero or negative")
    return b.op("Exp", b.mul(b.op("Log", base), b.cast(exponent, base.dtype)))


@rewrite(
    "Pow", examples=["+x[2,3] #p=0.3 | y = Pow(x, p)", "x[3] #p=[2.0,3.0,-1.0] | y = Pow(x, p)"]
)
def pow_of_magnitude(b: Rewriter, node: Node) -> Value:
    """A constant power is taken of the magnitude, and gets its sign back where it is odd."""
    require_float(node.x)
    require(bounds(node.x).low < 0, "the base is never negative")
    exponent = known(node.inputs[1]).astype(node.x.dtype)
    odd = (exponent % 2 == 1).astype(node.x.dtype)
    require(b.is_finite or not odd.any(), "the sign of an infinity would become NaN")
    y = b.op("Pow", b.op("Abs", node.x), exponent - odd)
    return b.mul(y, b.add(b.mul(node.x, odd), 1 - odd)) if odd.any() else y


@rewrite("Pow", exactness="exact", examples=["+x[2,3] #p=[2,1,3] | y = Pow(x, p)"])
def pow_of_one_type(b: Rewriter, node: Node) -> Value:
    """The exponent is given the type of the base."""
    base, exponent = node.operands
    require_float(base)
    require(exponent.dtype != base.dtype, "it has that type")
    return b.op("Pow", base, b.cast(exponent, base.dtype))


@rewrite("Sqrt", examples=["+x[2,3] | y = Sqrt(x)"])
def sqrt_as_pow(b: Rewriter, node: Node) -> Value:
    """Sqrt is a Pow of one half."""
    with b.terminal():
        return b.op("Pow", node.x, 0.5)


@rewrite("Max", "Min", exactness="exact", examples=["x[2,3] #c=0.25 | y = Max(c, x)"])
def extreme_as_clip(b: Rewriter, node: Node) -> Value:
    """Max or Min with one number is a Clip."""
    require(len(node.inputs) == 2, "it does not have two inputs")
    x, limit = constant_operand(node)
    require(limit.scalar is not None, "the limit is not one number")
    low, high = (limit.scalar, None) if node.op == "Max" else (None, limit.scalar)
    return b.reshape(b.clip(x, low, high), node.y.shape)


@rewrite("Max", "Min", exactness="exact", examples=["x[2,3] z[3] | y = Min(x, z)"])
def extreme_as_where(b: Rewriter, node: Node) -> Value:
    """Max or Min is a comparison and a Where."""
    require(len(node.inputs) == 2, "it does not have two inputs")
    with b.terminal():
        chosen = b.op("Greater" if node.op == "Max" else "Less", *node.operands)
        return b.op("Where", chosen, *node.operands)


@rewrite("Max", "Min", exactness="exact", examples=["x[2,3] z[3] #c[2,1] | y = Max(x, z, c)"])
def extreme_by_stacking(b: Rewriter, node: Node) -> Value:
    """Max or Min is a reduction over its inputs, stacked."""
    full = [b.op("Expand", x, shape=node.y.shape) for x in node.operands]
    lead = next(x for x in full if not x.constant)
    groups = tuple(filter(None, stored_layout(lead)))
    layout = ((), sum(groups[:1], ()), (), sum(groups[1:], ()))
    stacked = b.concat([enter(b, x, layout) for x in full], 2)
    return leave(b, b.op(f"Reduce{node.op}", stacked, axes=(2,)), layout, node.y.shape)


@rewrite("Abs", exactness="exact", examples=["x[2,3] | y = Abs(x)"])
def abs_as_leaky_relu(b: Rewriter, node: Node) -> Value:
    """Abs is a LeakyRelu with a slope of -1."""
    require_float(node.x)
    return b.op("LeakyRelu", node.x, alpha=-1.0)


@rewrite("Ceil", "Floor", exactness="exact", examples=["x[2,3] | y = Ceil(x)"])
def round_the_other_way(b: Rewriter, node: Node) -> Value:
    """Ceil is the Floor of the negation, negated, and the other way about."""
    other = "Floor" if node.op == "Ceil" else "Ceil"
    negated = b.op("Neg", node.x)
    with b.terminal():
        rounded = b.op(other, negated)
    return b.op("Neg", rounded)


@rewrite(
    "Floor",
    phase="fallback",
    exactness="exact",
    finite_only=True,
    examples=["x[2,9] | t = Clip<min=-2.5, max=4.0>(x) y = Floor(t)"],
)
def floor_by_counting(b: Rewriter, node: Node) -> Value:
    """The Floor of a bounded value counts the whole numbers that it has reached."""
    x, (low, high) = node.x, bounds(node.x)
    require(b.holds_integers(max(-low, high), x.dtype), "the value has no modest bounds")
    require_table(x.size * math.ceil(high - low + 1))
    steps = np.arange(math.floor(low), math.floor(high) + 1, dtype=x.dtype)
    reached = b.cast(b.op("GreaterOrEqual", b.reshape(x, (-1, 1)), steps), x.dtype)
    count = b.op("MatMul", reached, np.ones((steps.size, 1), x.dtype))
    return b.add(b.reshape(count, x.shape), math.floor(low) - 1)


@rewrite("Round", exactness="exact", examples=["x[12] #c=4.0 | t = Mul(x, c) y = Round(t)"])
def round_by_floor(b: Rewriter, node: Node) -> Value:
    """Rounding half to even is made of Floor and Ceil."""
    low = b.op("Floor", node.x)
    fraction = b.sub(node.x, low)
    odd = b.sub(low, b.mul(b.op("Floor", b.mul(low, 0.5)), 2))
    over_half, from_half = b.op("Ceil", b.sub(fraction, 0.5)), b.op("Floor", b.mul(fraction, 2))
    return b.add(b.add(low, over_half), b.mul(b.sub(from_half, over_half), odd))


def truncated(b: Rewriter, x: Value) -> Value:
    """`x` rounded toward zero."""
    if x.made_by("Floor", "Ceil", "Round"):
        return x
    if bounds(x).low >= 0:
        return b.op("Floor", x)
    return b.add(b.op("Floor", b.op("Relu", x)), b.op("Ceil", b.clip(x, None, 0)))


@rewrite(
    "Mod",
    examples=[
        "x[12] #c=0.5 | y = Mod<fmod=1>(x, c)",
        "x[12] #c=0.375 | t = Tanh(x) y = Mod<fmod=1>(t, c)",
    ],
)
def mod_by_division(b: Rewriter, node: Node) -> Value:
    """Mod is what a rounded Div leaves."""
    require_float(node.x)
    x, divisor = node.operands
    sizes = np.abs(known(divisor)).astype(np.float64)
    require(np.isfinite(sizes).all() and sizes.all(), "the divisor is infinite or zero")
    reach = _MAX_QUOTIENT * sizes.min()
    divides_exactly = (np.frexp(sizes)[0] == 0.5).all()  # As any power of two does.
    require(divides_exactly or bounds(x).within(-reach, reach), "the quotient may be large")
    quotient = b.div(x, divisor)
    whole = truncated(b, quotient) if node["fmod"] else b.op("Floor", quotient)
    return b.sub(x, b.mul(whole, divisor))


@rewrite("Mul", examples=["x[2,3,4] #c[3,1] | y = Mul(x, c)", "x[1,3,4,2] #c=3.0 | y = Mul(c, x)"])
def mul_as_conv(b: Rewriter, node: Node) -> Value:
    """A Mul by a constant for each channel is a depthwise 1x1 convolution."""
    x, factor = constant_operand(node)
    return _as_depthwise(b, node, x, factor, None)


@rewrite(
    "Add",
    "Sub",
    examples=["x[2,3,4] #c[3,1] | y = Add(x, c)", "x[1,3,4,2] #c=3.0 | y = Sub(c, x)"],
)
def shift_as_conv(b: Rewriter, node: Node) -> Value:
    """Adding a constant for each channel is the bias of a depthwise 1x1 convolution."""
    x, shift = constant_operand(node)
    require_float(x)
    is_negated = node.op == "Sub" and x is not node.x
    shift = b.op("Neg", shift) if node.op == "Sub" and not is_negated else shift
    sign = b.constant(np.full(shift.shape, -1 if is_negated else 1), x.dtype)
    return _as_depthwise(b, node, x, sign, shift)


@rewrite(
    "Add",
    "Sub",
    examples=["x[2,3,1] #c[4] | y = Sub(x, c)", "x[2,3,1] #c[1,1,4] | y = Sub(c, x)"],
)
def outer_sum_as_product(b: Rewriter, node: Node) -> Value:
    """A column plus a constant row is a layer with weights of one, and the row for its bias."""
    x, row = constant_operand(node)
    require_float(x)
    require(x.shape[-1:] == (1,) and row.shape[-1:] == (row.size,), "it is no column and row")
    require(row.size > 1 and x.rank == node.y.rank, "it is no outer sum")
    sign = -1 if node.op == "Sub" else 1
    weight, shift = (1, sign) if x is node.x else (sign, 1)
    product = b.op("MatMul", x, b.constant(np.full((1, row.size), weight), x.dtype))
    return b.add(product, b.mul(b.reshape(row, [-1]), shift))


def _as_depthwise(b: Rewriter, node: Node, x: Value, factor: Value, shift: Value | None) -> Value:
    """`x * factor + shift`, where both constants have one shape."""
    require_float(x)
    require(x.shape == node.y.shape and x.size > 1, "the tensor is broadcast")
    factor = b.reshape(factor, (1,) * (x.rank - factor.rank) + factor.shape)
    require(sum(size > 1 for size in factor.shape) <= 1, "the constant varies along several axes")
    stored = stored_layout(x)
    channels = by_role(stored, lambda atom: factor.shape[atom.axis] > 1).get(True, ())
    layout = stored
    if len(stored) != 4 or stored[0] or channels not in ((), stored[1]):
        channels = channels or next(filter(None, stored))
        rest = tuple(atom for group in stored for atom in group if atom not in channels)
        layout = next(as_image((channels, rest)))
    image = enter(b, x, layout)
    count = image.shape[1]
    require(count < math.prod(image.shape), "it would hold one weight for each element")
    require(np.isfinite(known(shift or factor)).all(), "the constant is not finite")

    def by_channel(constant: Value, shape: tuple[int, ...]) -> Value:
        laid_out = enter(b, b.reshape(constant, factor.shape), layout)
        return b.reshape(b.op("Expand", laid_out, shape=(1, count, 1, 1)), shape)

    weights, bias = by_channel(factor, (-1, 1, 1, 1)), shift and by_channel(shift, (-1,))
    with b.terminal():
        y = b.op("Conv", image, weights, bias, kernel_shape=(1, 1), group=count)
    return leave(b, y, layout, x.shape)
