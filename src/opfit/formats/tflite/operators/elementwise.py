"""Operators on each element, which run in the order that their input is stored in."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from opfit.formats.tflite.importer import Importer, converts, require
from opfit.formats.tflite.layout import Order, transposing
from opfit.formats.tflite.source import Operator, Tensor
from opfit.ir.builder import Builder
from opfit.ir.graph import FLOAT32, Value
from opfit.ir.views import View

ACTIVATION = "fused_activation_function"
_CLAMPS = {"RELU": 1, "RELU_N1_TO_1": 2, "RELU6": 3}
_SAME = {
    **{name.upper(): name for name in ("Abs", "Add", "Ceil", "Cos", "Div", "Elu", "Equal", "Exp")},
    **{name.upper(): name for name in ("Floor", "Greater", "Less", "Log", "Mul", "Neg", "Pow")},
    **{name.upper(): name for name in ("Round", "Sign", "Sin", "Sqrt", "Sub", "Tanh")},
    **{f"LOGICAL_{name.upper()}": name for name in ("And", "Not", "Or")},
    "BITWISE_XOR": "BitwiseXor",
    "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish",
    "LESS_EQUAL": "LessOrEqual",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "PRELU": "PRelu",
    "SELECT_V2": "Where",
}


def _square(b: Builder, x: Value) -> Value:
    return b.mul(x, x)


def _sum(b: Builder, *terms: Value) -> Value:
    return reduce(b.add, terms)


def _floor_div(b: Builder, x: Value, y: Value) -> Value:
    if x.dtype.kind == "f":
        return b.op("Floor", b.div(x, y))
    return b.div(b.sub(x, b.op("Mod", x, y)), y)


def _floor_mod(b: Builder, x: Value, y: Value) -> Value:
    return b.sub(x, b.mul(_floor_div(b, x, y), y)) if x.dtype.kind == "f" else b.op("Mod", x, y)


def _atan2(b: Builder, y: Value, x: Value) -> Value:
    is_origin = b.op("And", b.op("Equal", x, 0), b.op("Equal", y, 0))
    angle = b.op("Atan", b.div(y, b.op("Where", is_origin, 1, x)))
    half_turn = b.op("Where", b.op("Less", y, 0), b.constant(-math.pi, y.dtype), math.pi)
    return b.op("Where", b.op("Less", x, 0), b.add(angle, half_turn), angle)


_UNARY_FORMULAS: dict[str, Callable[[Builder, Value], Value]] = {
    "RELU_0_TO_1": lambda b, x: b.clip(x, 0.0, 1.0),
    "RSQRT": lambda b, x: b.op("Reciprocal", b.op("Sqrt", x)),
    "SQUARE": _square,
}
_BINARY_FORMULAS: dict[str, Callable[[Builder, Value, Value], Value]] = {
    "ATAN2": _atan2,
    "FLOOR_DIV": _floor_div,
    "FLOOR_MOD": _floor_mod,
    "NOT_EQUAL": lambda b, x, y: b.op("Not", b.op("Equal", x, y)),
    "SQUARED_DIFFERENCE": lambda b, x, y: _square(b, b.sub(x, y)),
}
_FORMULAS: dict[str, Callable[..., Value]] = {**_UNARY_FORMULAS, **_BINARY_FORMULAS, "ADD_N": _sum}


@converts(*_SAME, *_FORMULAS, layout="any")
def _broadcasting(g: Importer, op: Operator) -> None:
    order = g.order(op, *op.operands, rank=max(len(g.shape(x)) for x in op.operands))
    operands = [_aligned(g, tensor, order) for tensor in op.operands]
    y = g.b.op(_SAME[op.op], *operands) if op.op in _SAME else _FORMULAS[op.op](g.b, *operands)
    g.write(op.y, y, order, op.options[ACTIVATION])


def _aligned(g: Importer, tensor: Tensor, order: Order) -> Value:
    """An operand of a lower rank stays so: a constant for each channel is [C, 1, 1]."""
    shape = g.shape(tensor)
    if list(order) == sorted(order):
        return g.read(tensor)
    if len(shape) == len(order) or not g.held(tensor).value.constant:
        return g.read(tensor, order)
    view = transposing((1,) * (len(order) - len(shape)) + shape, tuple(order))
    first = next((axis for axis, size in enumerate(view.shape) if size != 1), len(order))
    return g.read_as(tensor, View(view.digits, view.shape[first:]))


@converts(*_CLAMPS, "QUANTIZE", layout="any")
def _clamp(g: Importer, op: Operator) -> None:
    order = g.order(op, op.x)
    g.write(op.y, g.read(op.x, order), order, _CLAMPS.get(op.op, 0))


@converts("LEAKY_RELU", layout="any")
def _leaky_relu(g: Importer, op: Operator) -> None:
    order = g.order(op, op.x)
    g.write(op.y, g.b.op("LeakyRelu", g.read(op.x, order), alpha=float(op.options["alpha"])), order)


@converts("GELU", layout="any")
def _gelu(g: Importer, op: Operator) -> None:
    order, form = g.order(op, op.x), "tanh" if op.options["approximate"] else None
    g.write(op.y, g.b.op("Gelu", g.read(op.x, order), approximate=form), order)


@converts("CAST", layout="any")
def _cast(g: Importer, op: Operator) -> None:
    require("c" not in (op.x.dtype.kind, op.y.dtype.kind), "it works on complex numbers")
    order = g.order(op, op.x)
    y = g.b.cast(g.codes(op.x, order), op.y.dtype)
    if op.y.quantization:
        g.write_codes(op.y, y, order)
    else:
        g.write(op.y, y, order)


@converts("DEQUANTIZE", "DENSIFY", layout="any")
def _widen(g: Importer, op: Operator) -> None:
    """Every tensor is held dense and in real numbers already."""
    held = g.held(op.x)
    x = held.value
    if op.op == "DEQUANTIZE" and x.dtype != FLOAT32:
        x = g.b.derive(x.shape, FLOAT32, np.asarray, x) if x.constant else g.b.cast(x, FLOAT32)
    g.hold(op.y, held._replace(value=x))


@converts("FAKE_QUANT", layout="any")
def _fake_quant(g: Importer, op: Operator) -> None:
    b, options, order = g.b, op.options, g.order(op, op.x)
    require(0 < options["num_bits"] <= 16, "it has too many bits")
    steps = 2 ** options["num_bits"] - 1
    scale = (options["max"] - options["min"]) / steps
    zero = min(max(math.floor(0.5 - options["min"] / scale), 0), steps)
    x = b.clip(g.read(op.x, order), -zero * scale, (steps - zero) * scale)
    g.write(op.y, b.mul(b.op("Round", b.div(x, scale)), scale), order)


@converts("SELECT")
def _select(g: Importer, op: Operator) -> None:
    """Unlike SELECT_V2, a condition of rank 1 picks along the first axis."""
    condition, first, second = map(g.read, op.operands)
    if condition.rank == 1:
        condition = g.b.reshape(condition, [-1, *[1] * (first.rank - 1)])
    g.write(op.y, g.b.op("Where", condition, first, second))
