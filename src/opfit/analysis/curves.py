"""Recognizing activation functions by their values, in whatever order an exporter spelled them.

A candidate is one nonlinear node amid arithmetic with scalars. Such an expression has few degrees
of freedom, so one that agrees with a known function on some dozens of points is that function.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opfit.ir.graph import FLOAT32, Array, Graph, Node, Value

_MAX_NODES = 12
_MAX_STEPS = 5
_SIGNED = np.concatenate([np.linspace(-4.1, 4.2, 31), [-1e3, -30, -1e-4, 1e-4, 30, 1e3]])
_POSITIVE = np.geomspace(1e-20, 1e20, 31)
_erf = np.vectorize(math.erf)


def _sigmoid(x: Array) -> Any:
    return (1 + np.tanh(x / 2)) / 2


def _gelu_tanh(x: Array) -> Any:
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


_HARD_SWISH = {"HardSwish": _SIGNED * np.clip(_SIGNED / 6 + 0.5, 0, 1)}
# By the nonlinear operator at their heart: the points to try, and each function's values there.
_CURVES: dict[str, tuple[Array, dict[str, Array]]] = {
    "Erf": (_SIGNED, {"Gelu": _SIGNED * (1 + _erf(_SIGNED / math.sqrt(2))) / 2}),
    "Tanh": (_SIGNED, {"GeluTanh": _gelu_tanh(_SIGNED)}),
    "Clip": (_SIGNED, _HARD_SWISH),
    "HardSigmoid": (_SIGNED, _HARD_SWISH),
    "Sigmoid": (
        _SIGNED,
        {"Swish": _SIGNED * _sigmoid(_SIGNED), "QuickGelu": _SIGNED * _sigmoid(1.702 * _SIGNED)},
    ),
    "Sqrt": (_POSITIVE, {"Rsqrt": _POSITIVE**-0.5}),
    "Log": (_POSITIVE, {"Log2": np.log2(_POSITIVE), "Log10": np.log10(_POSITIVE)}),
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Div": np.divide,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Sub": np.subtract,
}
_HEARTS: dict[str, Callable[[Node, Array], Any]] = {
    "Clip": lambda node, x: np.clip(x, node["min"], node["max"]),
    "Erf": lambda _, x: _erf(x),
    "HardSigmoid": lambda node, x: np.clip(node["alpha"] * x + node["beta"], 0, 1),
    "Log": lambda _, x: np.log(x),
    "Sigmoid": lambda _, x: _sigmoid(x),
    "Sqrt": lambda _, x: np.sqrt(x),
    "Tanh": lambda _, x: np.tanh(x),
}


def recognize_curve(graph: Graph, heart: Node) -> tuple[str, Value, Value, list[Node]] | None:
    """The name, input, output and nodes of a known function around a nonlinear node."""
    if heart.op not in _CURVES or len(heart.inputs) > 1:
        return None
    points, curves = _CURVES[heart.op]
    # Room for constants that were typed with six digits, or stored in 16 bits.
    tolerance = 3e-6 if heart.y.dtype.itemsize >= FLOAT32.itemsize else 2e-3
    for y in _later(graph, heart.y):
        for x in _earlier(heart.x):
            nodes = _expression(graph, x, y, heart)
            if nodes is None or x.dims != y.dims:
                continue
            values = _evaluate(nodes, x, points)
            for name, expected in curves.items():
                scale = np.abs(points if points is _SIGNED else expected) + 1e-30
                if np.all(np.abs(values - expected) <= tolerance * scale):
                    return name, x, y, nodes
    return None


def _later(graph: Graph, value: Value) -> Iterator[Value]:
    for _ in range(_MAX_STEPS):
        reader = graph.sole_consumer(value)
        if reader is None or reader.op not in _ARITHMETIC:
            return
        value = reader.y
        yield value


def _earlier(value: Value) -> Iterator[Value]:
    for _ in range(_MAX_STEPS + 1):
        yield value
        node = value.made_by(*_ARITHMETIC)
        if node is None or not node.activations:
            return
        value = node.activations[0]


def _expression(graph: Graph, x: Value, y: Value, heart: Node) -> list[Node] | None:
    """The nodes from x to y, if they read only x and scalars, and nothing else reads them."""
    nodes: set[Node] = set()
    pending = [y]
    while pending:
        value = pending.pop()
        node = value.producer
        if value is x or value.scalar is not None or node in nodes:
            continue
        if node is None or len(nodes) == _MAX_NODES:
            return None
        if node is not heart and node.op not in _ARITHMETIC:
            return None
        nodes.add(node)
        pending += node.operands
    for inner in (node.y for node in nodes if node.y is not y):
        if inner in graph.output_values or not nodes.issuperset(graph.consumers[inner]):
            return None
    return sorted(nodes, key=lambda node: node.serial)


def _evaluate(nodes: list[Node], x: Value, points: Array) -> Array:
    values = {x: points}
    with np.errstate(all="ignore"):
        for node in nodes:
            operands = [values.get(v, v.scalar) for v in node.operands]
            if node.op in _ARITHMETIC:
                values[node.y] = _ARITHMETIC[node.op](*operands)
            else:
                values[node.y] = _HEARTS[node.op](node, values[node.x])
    return values[nodes[-1].y]
