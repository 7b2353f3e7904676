"""Properties of powers, products and recurrent layers."""

from __future__ import annotations

import math
import re
from collections import Counter

from opfit.ir.graph import Node, Value
from opfit.ir.views import trace
from opfit.targets.properties.reading import Live, is_constant, rank, reads, size

_GATES = {"GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh"), "RNN": ("tanh",)}


@reads
def exponent(node: Node) -> float | str | None:
    if node.op != "Pow":
        return None
    given = node.operands[1]
    if not is_constant(given):
        raise Live
    return "not a scalar" if given.scalar is None else float(given.scalar)


@reads
def squares(node: Node) -> bool:
    if node.op == "Pow":
        return node.operands[1].scalar == 2
    return node.op == "Mul" and node.inputs[0] is node.inputs[1]


@reads
def follows_layer(node: Node) -> bool:
    """An input comes straight from a convolution, or is the bias of a product."""
    layers = ("Conv", "ConvTranspose", *(("Gemm", "MatMul") if len(node.activations) == 1 else ()))
    return any(_source(x).made_by(*layers) for x in node.activations)


def _source(x: Value) -> Value:
    """Past quantizers, and past views that cancel."""
    while quantizer := x.made_by("DequantizeLinear", "QuantizeLinear"):
        x = quantizer.x
    source, view = trace(x) if x.static else (x, None)
    return source if view and not view.reorders and source.dims == x.dims else x


@reads
def heads(node: Node) -> int:
    """Axis 0 is the batch, so it does not count."""
    return math.prod(size(node.y, axis) for axis in range(1, rank(node.y) - 2))


@reads
def stacks_single_rows(node: Node) -> bool:
    """As a sequence of one sample has, with the sequence first."""
    sizes = [size(node.x, axis) for axis in range(rank(node.x) - 1)]
    return sizes[-1:] == [1] and math.prod(sizes) > 1


def _terms(node: Node) -> list[str]:
    """An Einsum's input terms, then its output term. An ellipsis is the index "."."""
    if node.op != "Einsum":
        return []
    given, arrow, output = re.sub(r"\s", "", node["equation"]).replace("...", ".").partition("->")
    if not arrow:
        counts = Counter(given.replace(",", ""))
        output = "".join(sorted(i for i, count in counts.items() if count == 1 or i == "."))
    return [*given.split(","), output]


@reads
def lone_indices(node: Node) -> int:
    counts = Counter(index for term in _terms(node) for index in set(term))
    return sum(count == 1 for count in counts.values())


@reads
def repeated_indices(node: Node) -> int:
    return len({index for term in _terms(node) for index in term if term.count(index) > 1})


@reads
def matrix_product(node: Node) -> bool | None:
    """Equal leading indices, and one contracted index among the last two of each input."""
    terms = _terms(node)
    if not terms:
        return None
    if len(terms) != 3 or lone_indices(node) or repeated_indices(node):
        return False
    a, b, y = (term[-2:] for term in terms)
    stacked_alike = len({term[:-2] for term in terms}) == 1 and "." not in a + b + y
    rows_then_columns = len(y) == 2 and set(a) - set(b) == {y[0]} and set(b) - set(a) == {y[1]}
    return stacked_alike and rows_then_columns and len(set(a) & set(b)) == 1


@reads
def default_activations(node: Node) -> bool:
    given = tuple(name.lower() for name in node.attrs.get("activations", ()))
    default = _GATES.get(node.op, ())
    tuned = node.get("activation_alpha") or node.get("activation_beta")
    return given in ((), default, default * 2) and not isinstance(tuned, tuple)


@reads
def names_activations(node: Node) -> bool:
    return "activations" in node.attrs


@reads
def clips_gates(node: Node) -> bool:
    return "clip" in node.attrs


@reads
def training(node: Node) -> bool:
    """Of a Dropout."""
    mode = node.input(2)
    return mode is not None and mode.scalar != 0
