"""Masks, comparisons and integers as float arithmetic, and wide types as narrower ones.

A rewrite here ends in `carry`, so a chain of them converts only at its two ends.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from contextlib import nullcontext

import numpy as np

from opfit.analysis.bounds import bounds
from opfit.ir.builder import Builder
from opfit.ir.graph import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64, DType, Node, Value
from opfit.ir.schemas import COMPARISONS, RANDOM
from opfit.ir.views import trace
from opfit.rewrites.base import Replacement, Rewriter, require, require_float, rewrite
from opfit.rewrites.decompose.arithmetic import truncated

_STEEP_BITS, _STEEP_BITS_IN_HALF = 50, 14  # The exponents of factors that the device can hold.
_PAIR = "x[2,9] z[9] | "
_MASKS = _PAIR + "p = Greater(x, z) n = Neg(z) q = Less(x, n) "
# Operators that only pick among their inputs' values, and operators that compute new ones.
_PICKING = COMPARISONS | {
    *("Abs", "ArgMax", "ArgMin", "Clip", "Concat", "Expand", "Gather", "GatherElements"),
    *("GatherND", "Max", "MaxPool", "Min", "Neg", "Pad", "ReduceMax", "ReduceMin", "Relu"),
    *("Sign", "Slice", "Split", "Tile", "TopK", "Trilu", "Where"),
}
_COMPUTING = frozenset({"Add", "CumSum", "Div", "Mod", "Mul", "ReduceSum", "Sub"})
_INDEXED = ("Gather", "GatherElements", "GatherND")


@rewrite("Where", finite_only=True, examples=[_MASKS + "y = Where(p, x, z)"])
def where_as_arithmetic(b: Rewriter, node: Node) -> Value:
    """Where is m * a + (1 - m) * b, with the condition as a mask m."""
    condition, first, second = node.operands
    require_float(first)
    y = blend(b, b.cast(condition, first.dtype), first, second)
    return b.op("Expand", y, shape=node.y.shape)


def blend(b: Builder, mask: Value, first: Value, second: Value) -> Value:
    """`first` where a mask is 1 and `second` where it is 0. What is not picked must be finite."""
    terms = [] if first.scalar == 0 else [b.mul(mask, first)]
    if second.scalar != 0 or not terms:
        terms.append(b.mul(b.sub(1, mask), second))
    return b.add(*terms) if len(terms) == 2 else terms[0]


@rewrite(
    "And",
    "Not",
    "Or",
    "Xor",
    exactness="exact",
    examples=[_MASKS + f"y = {call}" for call in ("And(p, q)", "Or(p, q)", "Xor(p, q)", "Not(p)")],
)
def logic_as_arithmetic(b: Rewriter, node: Node) -> Value:
    """And, Or, Xor and Not are products and differences of zeros and ones."""
    p, *others = (b.cast(x, FLOAT32) for x in node.operands)
    match node.op:
        case "Not":
            y = b.sub(1, p)
        case "And":
            y = b.mul(p, *others)
        case "Or":
            y = b.clip(b.add(p, *others), 0, 1)
        case _:
            y = b.op("Abs", b.sub(p, *others))
    return b.carry(y, BOOL)


@rewrite(
    COMPARISONS,
    exactness="exact",
    finite_only=True,
    choices=lambda _: ("Ceil", "Sign", "Clip"),
    examples=[_PAIR + f"y = {op}(x, z)" for op in sorted(COMPARISONS)],
)
def comparison_as_arithmetic(b: Rewriter, node: Node, step: str) -> Value:
    """A comparison is a step function of the difference."""
    first, second = node.operands[:: -1 if node.op in ("Less", "GreaterOrEqual") else 1]
    require_float(first)
    difference = b.sub(first, second)
    y = b.op("Abs", difference) if node.op == "Equal" else difference
    if step == "Clip":
        is_half = b.arithmetic.is_half or first.dtype.itemsize < FLOAT32.itemsize
        bits = _STEEP_BITS_IN_HALF if is_half else _STEEP_BITS
        for _ in range(math.ceil(-math.log2(_least_difference(first, second)) / bits) or 1):
            y = b.clip(b.mul(y, 2.0**bits), 0, 1)
    else:
        y = b.clip(y, 0, 1)
        with b.terminal():
            y = b.op(step, y)
    return b.carry(y if node.op in ("Greater", "Less") else b.sub(1, y), BOOL)


def _least_difference(first: Value, second: Value) -> float:
    """By how much two tensors' elements differ at least, where they differ at all."""
    if all(_is_whole(x) for x in (first, second)):
        return 1.0
    least = float(np.finfo(first.dtype).smallest_subnormal)
    limits = (np.spacing(np.abs(x.data)).min() / 2 for x in (first, second) if x.constant)
    return min(max(least, *map(float, limits), 0), 1.0)


def _is_whole(x: Value) -> bool:
    if x.constant:
        return not (x.data % 1).any()
    maker = trace(x)[0].made_by("Cast", "Ceil", "Floor", "Round")
    return maker is not None and (maker.op != "Cast" or maker.x.dtype not in FLOATS)


@rewrite(
    "GreaterOrEqual", "LessOrEqual", exactness="exact", examples=[_PAIR + "y = LessOrEqual(x, z)"]
)
def comparison_in_two(b: Rewriter, node: Node) -> Value:
    """GreaterOrEqual is Greater or Equal, and LessOrEqual likewise."""
    with b.terminal():
        strict = b.op(node.op.removesuffix("OrEqual"), *node.operands)
        equal = b.op("Equal", *node.operands)
    return b.op("Or", strict, equal)


@rewrite("IsNaN", "IsInf", exactness="exact", examples=[_PAIR + "t = Log(x) y = IsNaN(t)"])
def special_value_by_comparison(b: Rewriter, node: Node) -> Value:
    """A NaN is not equal to itself, and an infinity is equal to one."""
    x = node.x
    if node.op == "IsInf":
        sides = node["detect_negative"], node["detect_positive"]
        require(any(sides), "it detects nothing")
        x = b.op("Abs", x) if all(sides) else x
    with b.terminal():
        if node.op == "IsInf":
            return b.op("Equal", x, float("inf" if sides[1] else "-inf"))
        is_number = b.op("Equal", x, x)
    return b.op("Not", is_number)


@rewrite("Sign", exactness="exact", examples=[_PAIR + "y = Sign(x)"])
def sign_by_comparison(b: Rewriter, node: Node) -> Value:
    """Sign is the difference of two comparisons with zero."""
    require_float(node.x)
    return b.sub(*(b.cast(b.op(op, node.x, 0), node.x.dtype) for op in ("Greater", "Less")))


def _fits_floats(b: Rewriter, x: Value) -> bool:
    """Whether the device's floats hold every value of an integer tensor."""
    cast = trace(x)[0].made_by("Cast")
    was_float32 = cast and cast.x.dtype in FLOATS and cast.x.dtype != FLOAT64
    largest = max(-bounds(x).low, bounds(x).high)
    return b.holds_integers(min(largest, 2**24) if was_float32 else largest, FLOAT32)


@rewrite(
    "Cast",
    exactness="exact",
    examples=[
        _PAIR + "i = Cast<to=6>(x) y = Cast<to=1>(i)",
        _PAIR + "y = Cast<to=9>(x)",
        _PAIR + "y = Cast<to=7>(x)",
    ],
)
def cast_by_arithmetic(b: Rewriter, node: Node) -> Value:
    """A Cast to integers truncates, one to booleans compares, and floats carry the result."""
    x, wanted = node.x, node.y.dtype
    require({x.dtype.kind, wanted.kind} <= set("fiub"), "a type is not a plain number")
    require(x.dtype != FLOAT64, "float32 may not hold the values")
    if x.dtype not in FLOATS:
        require(_fits_floats(b, x), "the floats may not hold the values")
        require(wanted.kind not in "iu" or bounds(x).within(*bounds(node.y)), "it may wrap")
    require(wanted not in FLOATS or wanted.itemsize >= min(x.dtype.itemsize, 4), "it rounds")
    y = b.cast(x, FLOAT32)
    if wanted == BOOL:
        require(b.is_finite, "a NaN would become false")
        return b.op("Greater", b.op("Abs", y), 0)
    return b.carry(truncated(b, y) if x.dtype in FLOATS and wanted not in FLOATS else y, wanted)


@rewrite("Cast", exactness="exact", examples=[_MASKS + "y = Cast<to=1>(p)"])
def cast_as_where(b: Rewriter, node: Node) -> Value:
    """A Cast of booleans is a Where that picks 1 or 0."""
    require(node.x.dtype == BOOL and node.y.dtype in FLOATS, "it is not from booleans to floats")
    with b.terminal():
        return b.op("Where", node.x, *(b.constant(number, node.y.dtype) for number in (1, 0)))


def _data_inputs(node: Node) -> list[Value]:
    """The inputs that hold values, as opposed to indices or a condition."""
    if node.op in _INDEXED:
        return [node.x]
    return node.operands[1:] if node.op == "Where" else node.operands


def _converted(b: Rewriter, node: Node, data: list[Value], dtype: DType) -> list[Value | None]:
    return [b.cast(x, dtype) if x in data else x for x in node.inputs]


def _carried(b: Rewriter, node: Node, results: Replacement) -> list[Value]:
    results = [results] if isinstance(results, Value) else results
    return [b.carry(result, y.dtype) for result, y in zip(results, node.outputs)]


@rewrite(
    _PICKING | _COMPUTING,
    exactness="exact",
    examples=[
        "x[4,9] #n=4 | i = ArgMax<axis=1>(x) y = Div(i, n)",
        "x[4,9] #n=4 | i = ArgMax<axis=1>(x) y = Mod(i, n)",
        _MASKS + "y = Concat<axis=0>(p, q)",
    ],
)
def integers_as_floats(b: Rewriter, node: Node) -> Replacement:
    """Integers and booleans that the device's floats provably hold are computed in those."""
    data = _data_inputs(node)
    require(
        data[0].dtype.kind in "iub" and all(_fits_floats(b, x) for x in data), "they may not fit"
    )
    require(node.op in _PICKING or _fits_floats(b, node.y), "the result may not fit")
    require(node.op in _PICKING or node.y.dtype.itemsize >= 4, "the result may wrap")
    inputs = _converted(b, node, data, FLOAT32)
    if node.op in ("Div", "Mod"):
        x, divisor = (b.cast(value, FLOAT32) for value in node.operands)
        require(bounds(node.x).within(0, 2**20) and bounds(divisor).low > 0, "it may be negative")
        # Half a step keeps a quotient that a device computes by reciprocal off the boundary.
        quotient = b.op("Floor", b.div(b.add(x, 0.5), divisor))
        return _carried(
            b, node, quotient if node.op == "Div" else b.sub(x, b.mul(quotient, divisor))
        )
    return _carried(b, node, b.like(node, *inputs))


@rewrite(
    _PICKING | _COMPUTING,
    exactness="exact",
    examples=["x[4,9] #n=4 | i = ArgMax<axis=1>(x) y = Add(i, n)"],
)
def narrow_integers(b: Rewriter, node: Node) -> Replacement:
    """int64 becomes int32 where the values provably fit, and indices always do."""
    wide = [x for x in node.operands if x.dtype == INT64]
    proved = [x for x in (*_data_inputs(node), node.y) if x.dtype == INT64]
    require(wide and all(bounds(x).within(-(2**31), 2**31 - 1) for x in proved), "it may not fit")
    # Narrower constant indices open no way to lower the node that the wide ones did not.
    with b.terminal() if node.op in _INDEXED and all(x.constant for x in wide) else nullcontext():
        return _carried(b, node, b.like(node, *_converted(b, node, wide, INT32)))


@rewrite("*", phase="fallback", examples=["float16 x[2,9] | y = Softplus(x)"])
def compute_in_float32(b: Rewriter, node: Node) -> Replacement:
    """A node on 16-bit floats computes in float32."""
    return _in_float32(b, node, FLOATS - {FLOAT32, FLOAT64})


@rewrite("*", exactness="approximate", examples=["double +x[2,9] | y = Sqrt(x)"])
def narrow_float64(b: Rewriter, node: Node) -> Replacement:
    """A node on float64 computes in float32, which loses the detail of times and coordinates."""
    require(any(x.dtype == FLOAT64 for x in node.operands), "it has no float64 input")
    require(not b.accepts(node), "the target takes it as it is")
    return _in_float32(b, node, {FLOAT64})


def _in_float32(b: Rewriter, node: Node, dtypes: Collection[DType]) -> Replacement:
    data = [x for x in node.operands if x.dtype in dtypes]
    require(data and node.op != "Cast" and node.op not in RANDOM, "it has no other floats")
    require(not node.bodies, "it has subgraphs")
    return _carried(b, node, b.like(node, *_converted(b, node, data, FLOAT32)))
