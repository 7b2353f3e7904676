"""The least and greatest value that a tensor can hold, by interval arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opfit.ir import params
from opfit.ir.graph import BOOL, DType, Node, Value
from opfit.ir.schemas import RESHAPES
from opfit.ir.views import BORDER, VIEW

_MAX_CONSTANT_SIZE = 2**18  # Larger ones are weights, which cost more to read than they tell.
_INF = math.inf


class Bounds(NamedTuple):
    low: float
    high: float

    def within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


def bounds(value: Value) -> Bounds:
    """Bounds that hold for every finite input. They may be far from tight."""
    pending = [value]
    while pending:
        current = pending[-1]
        node = None if current.constant else current.producer
        rule = _RULES.get(node.op) if node and not params.has_runtime_parameters(node) else None
        if current.cached_bounds:
            pending.pop()
        elif node is None or rule is None:
            current.cached_bounds = _of_leaf(current)
        elif unknown := [operand for operand in node.operands if not operand.cached_bounds]:
            pending += unknown
        else:
            found = rule(node, current, *(operand.cached_bounds for operand in node.operands))
            current.cached_bounds = _fit_type(found, current.dtype)
    result: Bounds = value.cached_bounds
    return result


def _of_type(dtype: DType) -> Bounds:
    if dtype.kind in "iu":
        return Bounds(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Bounds(0, 1) if dtype == BOOL else Bounds(-_INF, _INF)


def _of_leaf(value: Value) -> Bounds:
    if value.constant and value.dtype.kind in "fiub" and 0 < value.size <= _MAX_CONSTANT_SIZE:
        return _fit_type((value.data.min().item(), value.data.max().item()), value.dtype)
    return _of_type(value.dtype)


def _fit_type(found: tuple[float, float], dtype: DType) -> Bounds:
    """Integers wrap, so a bound that the type cannot hold says nothing. Nor does NaN."""
    widest = _of_type(dtype)
    if not Bounds(*found).within(*widest):
        return widest
    if dtype.kind in "iu":
        return Bounds(math.floor(found[0]), math.ceil(found[1]))
    return Bounds(0, 1) if dtype == BOOL else Bounds(*found)


def _hull(*parts: tuple[float, float]) -> tuple[float, float]:
    return min(part[0] for part in parts), max(part[1] for part in parts)


def _product(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _magnitude(x: Bounds) -> tuple[float, float]:
    return max(x.low, -x.high, 0), max(-x.low, x.high)


def _inverse(x: Bounds) -> tuple[float, float]:
    if x.low < 0 <= x.high or not x.high:
        return -_INF, _INF
    return 1 / x.high, 1 / x.low if x.low else _INF


def _multiply(node: Node, _: Value, a: Bounds, b: Bounds) -> tuple[float, float]:
    if node.inputs[0] is node.inputs[1]:
        return _product(_magnitude(a), _magnitude(a))
    return _product(a, b)


def _power(node: Node, _: Value, base: Bounds, exponent: Bounds) -> tuple[float, float]:
    is_even = exponent.low == exponent.high and exponent.low % 2 == 0
    return (0 if base.low >= 0 or is_even else -_INF), _INF


def _clip(node: Node, _: Value, x: Bounds) -> tuple[float, float]:
    low, high = node.attrs.get("min", -_INF), node.attrs.get("max", _INF)
    return min(max(x.low, low), high), min(max(x.high, low), high)


def _sum(node: Node, _: Value, x: Bounds) -> tuple[float, float]:
    if not node.x.static:
        return _product(x, (0, _INF))
    axes = (params.axis(node),) if node.op == "CumSum" else params.reduced_axes(node)
    count = math.prod(node.x.shape[axis] for axis in axes)
    return _product(x, (0 if node.op == "CumSum" else count, count))


def _positions(node: Node, y: Value, x: Bounds) -> tuple[float, float]:
    if node.op == "TopK" and y is node.y:
        return x
    size = node.x.dims[node["axis"]] if node.x.dims else None
    return 0, size - 1 if isinstance(size, int) else _INF


def _remainder(node: Node, _: Value, a: Bounds, b: Bounds) -> tuple[float, float]:
    largest = _magnitude(b)[1]
    keeps_sign = a.low >= 0 if node["fmod"] else b.low > 0
    return (0 if keeps_sign else -largest), largest


def _fixed(low: float, high: float) -> Callable[..., tuple[float, float]]:
    return lambda *_: (low, high)


_PASS_THROUGH = (
    *RESHAPES,
    *(BORDER, VIEW, "Cast", "DepthToSpace", "Expand", "Gather", "GatherElements", "GatherND"),
    *("GlobalAveragePool", "GlobalMaxPool", "ReduceMax", "ReduceMean", "ReduceMin"),
    *("Slice", "SpaceToDepth", "Split", "Tile", "Transpose"),
)
_RULES: dict[str, Callable[..., tuple[float, float]]] = {
    **dict.fromkeys(_PASS_THROUGH, lambda _, y, x, *others: x),
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax", "Hardmax"), _fixed(0, 1)),
    **dict.fromkeys(("Tanh", "Erf", "Sin", "Cos", "Sign", "Softsign"), _fixed(-1, 1)),
    **dict.fromkeys(
        ("Exp", "Softplus", "ReduceL1", "ReduceL2", "ReduceSumSquare"), _fixed(0, _INF)
    ),
    **dict.fromkeys(("ArgMax", "ArgMin", "TopK"), _positions),
    **dict.fromkeys(("ReduceSum", "CumSum"), _sum),
    **dict.fromkeys(("Floor", "Ceil", "Round"), lambda _, y, x: (np.floor(x.low), np.ceil(x.high))),
    "Abs": lambda _, y, x: _magnitude(x),
    "Add": lambda _, y, a, b: (a.low + b.low, a.high + b.high),
    "AveragePool": lambda _, y, x: _hull(x, (0, 0)),
    "Clip": _clip,
    "Concat": lambda _, y, *parts: _hull(*parts),
    "Div": lambda _, y, a, b: _product(a, _inverse(b)),
    "Max": lambda _, y, *xs: (max(x.low for x in xs), max(x.high for x in xs)),
    "MaxPool": lambda node, y, x: x if y is node.y else (0, _INF),
    "Min": lambda _, y, *xs: (min(x.low for x in xs), min(x.high for x in xs)),
    "Mod": _remainder,
    "Mul": _multiply,
    "Neg": lambda _, y, x: (-x.high, -x.low),
    "Pad": lambda node, y, x: _hull(x, (node.attrs.get("constant_value", 0),) * 2),
    "Pow": _power,
    "Reciprocal": lambda _, y, x: _inverse(x),
    "Relu": lambda _, y, x: (max(x.low, 0), max(x.high, 0)),
    "Sqrt": lambda _, y, x: (math.sqrt(max(x.low, 0)), math.sqrt(max(x.high, 0))),
    "Sub": lambda _, y, a, b: (a.low - b.high, a.high - b.low),
    "Where": lambda _, y, condition, a, b: _hull(a, b),
}
