"""Backpropagation: from the gradients of some nodes' outputs to those of their inputs.

The gradients say how much noise in a tensor matters, so they need the right size and direction,
but not every digit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opfit.ir import params
from opfit.ir.graph import FLOAT32, Array, Node, Value
from opfit.ir.schemas import ELEMENTWISE, RESHAPES
from opfit.runtime.interpreter import Interpreter

_NUDGE = np.float32(2**-9)
_LARGEST_INDEX = 2**24  # That float32 holds exactly.


@dataclass(frozen=True)
class Tape:
    """All the tensors of one run."""

    interpreter: Interpreter
    tensors: Mapping[Value, Array]

    def __getitem__(self, value: Value) -> Array:
        return self.tensors[value] if value in self.tensors else self.interpreter.data(value)

    def rerun(self, node: Node, x: Value, changed: Array) -> list[Array]:
        """The node's outputs with other data for one input."""
        given = {value: self[value] for value in node.activations} | {x: changed}
        tensors = self.interpreter.run([node], given)
        return [tensors[y] for y in node.outputs]

    def op(self, op: str, *inputs: Array, **attrs: Any) -> Array:
        return self.interpreter.apply(op, inputs, attrs)[0]


Rule: TypeAlias = Callable[[Tape, Node, Value, Array], Array | None]
"""The gradient of the input `x` from that of the output. None for a form that it does not know."""


def backpropagate(
    tape: Tape, nodes: Sequence[Node], gradients: Mapping[Value, Array]
) -> dict[Value, Array]:
    """The gradient of each float32 that the nodes read from outside, constants aside."""
    waiting = dict(gradients)
    for node in reversed(nodes):
        if given := {y: waiting.pop(y) for y in node.outputs if y in waiting}:
            floats = (x for x in dict.fromkeys(node.activations) if x.dtype == FLOAT32)
            add_gradients(waiting, {x: _gradient(tape, node, x, given) for x in floats})
    return waiting


def add_gradients(totals: dict[Value, Array], more: Mapping[Value, Array]) -> None:
    for x, gradient in more.items():
        totals[x] = totals[x] + gradient if x in totals else gradient


def _gradient(tape: Tape, node: Node, x: Value, given: Mapping[Value, Array]) -> Array:
    if node.static and not params.has_runtime_parameters(node):
        if node.op == "Split":
            parts = [given[y] if y in given else np.zeros(y.shape, FLOAT32) for y in node.outputs]
            return np.concatenate(parts, params.axis(node))
        rule = _RULES.get(node.op, _by_difference if node.op in ELEMENTWISE else None)
        found = rule(tape, node, x, given[node.y]) if rule and node.y in given else None
        if found is not None:
            return np.asarray(found, FLOAT32)
    return of_a_black_box(tape[x], [(tape[y], gradient) for y, gradient in given.items()])


def of_a_black_box(x: Array, outputs: list[tuple[Array, Array]]) -> Array:
    """As if the outputs, given with their gradients, took on the input's relative error."""
    effect = sum(float(np.square(np.nan_to_num(y * g), dtype=np.float64).sum()) for y, g in outputs)
    size = math.sqrt(effect / (float(np.square(x, dtype=np.float64).sum()) or 1))
    return random_signs(x.shape, np.random.default_rng(x.size)) * np.float32(size)


def random_signs(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    return np.asarray(random.integers(0, 2, shape, np.int8) * 2 - 1, FLOAT32)


def _summed_to(gradient: Array, x: Value) -> Array:
    """Over the axes along which `x` was broadcast."""
    if gradient.size == x.size:
        return gradient.reshape(x.shape)
    shape = (1,) * (gradient.ndim - x.rank) + x.shape
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return np.asarray(gradient.sum(axes)).reshape(x.shape)


def _by_difference(tape: Tape, node: Node, x: Value, g: Array) -> Array:
    """The slope of any elementwise function, from a small step."""
    step = np.asarray(np.abs(tape[x]))
    step += np.float32(np.median(step.ravel()[:: step.size // 61 + 1]) / 16 + 1e-20)
    step *= _NUDGE
    slope = np.asarray(tape.rerun(node, x, np.asarray(tape[x] + step))[0] - tape[node.y], FLOAT32)
    slope /= step
    slope *= g
    return _summed_to(
        slope if math.isfinite(slope.sum()) else np.nan_to_num(slope, posinf=0, neginf=0), x
    )


def _add(_: Tape, node: Node, x: Value, g: Array) -> Array:
    a, b = node.operands
    factor = (a is x) + (b is x) * (1 if node.op == "Add" else -1)
    return _summed_to(g if factor == 1 else g * np.float32(factor), x)


def _mul(tape: Tape, node: Node, x: Value, g: Array) -> Array:
    a, b = node.operands
    return _summed_to(g * (2 * tape[x] if a is b else tape[b if a is x else a]), x)


def _relu(tape: Tape, node: Node, _: Value, g: Array) -> Array:
    return np.asarray(g * (tape[node.y] > 0))


def _reshape(_: Tape, __: Node, x: Value, g: Array) -> Array:
    return g.reshape(x.shape)


def _transpose(_: Tape, node: Node, __: Value, g: Array) -> Array:
    return g.transpose(np.argsort(params.permutation(node)))


def _concat(_: Tape, node: Node, x: Value, g: Array) -> Array:
    axis = params.axis(node)
    parts = np.split(g, np.cumsum([each.shape[axis] for each in node.operands[:-1]]), axis)
    first, *more = (part for part, each in zip(parts, node.operands) if each is x)
    return sum(more, first)


def _slice(_: Tape, node: Node, x: Value, g: Array) -> Array:
    gradient, index = np.zeros(x.shape, FLOAT32), [slice(None)] * x.rank
    for axis, taken in params.slices(node).items():
        index[axis] = slice(taken.start, taken.stop if taken.stop >= 0 else None, taken.step)
    gradient[tuple(index)] = g
    return gradient


def _copy(tape: Tape, node: Node, x: Value, g: Array) -> Array | None:
    """Run on the elements' numbers, an operator that only copies shows where each one goes."""
    if x is not node.x or x.size >= _LARGEST_INDEX:
        return None
    numbers = np.arange(1, x.size + 1, dtype=FLOAT32).reshape(x.shape)
    if node.op == "Resize":  # Any interpolation is close to this one.
        scales = np.divide(node.y.shape, x.shape).tolist()
        sources = numbers[np.ix_(*(_nearest(n, scale) for n, scale in zip(node.y.shape, scales)))]
    elif node.op == "Pad" and node["constant_value"]:
        return None
    else:
        sources = tape.rerun(node, x, numbers)[0]
    return _scattered(g, sources.astype(np.intp), x.size + 1)[1:].reshape(x.shape)


def _nearest(count: int, scale: float) -> Array:
    return ((np.arange(count) + 0.5) / scale).astype(np.intp)


def _scattered(g: Array, indices: Array, size: int) -> Array:
    return np.bincount(indices.ravel(), g.ravel(), size).astype(FLOAT32)


def _max_pool(tape: Tape, node: Node, x: Value, g: Array) -> Array:
    attrs = {**node.attrs, "storage_order": 0}
    _, indices = tape.interpreter.apply("MaxPool", [tape[x]], attrs, (FLOAT32, np.dtype("int64")))
    return _scattered(g, indices.clip(min=0), x.size).reshape(x.shape)


def _average_pool(tape: Tape, node: Node, x: Value, g: Array) -> Array:
    window = params.window(node)
    taps = np.full((x.shape[1], 1, *window.kernel), 1 / math.prod(window.kernel), FLOAT32)
    return _spread(tape, g, taps, window, x)


def _conv(tape: Tape, node: Node, x: Value, g: Array) -> Array | None:
    if node.activations != [x] or x is not node.x:
        return None
    window, weights, groups = params.window(node), tape[node.operands[1]], node["group"]
    if node.op == "ConvTranspose":
        gradient = tape.op("Conv", g, weights, group=groups, **window.attributes())
        return _cropped(gradient, x, [0] * (x.rank - 2))
    return _spread(tape, g, weights, window, x)


def _spread(tape: Tape, g: Array, weights: Array, window: params.Window, x: Value) -> Array:
    """The transpose of a convolution."""
    attrs = window.attributes() | {"pads": None, "group": x.shape[1] // weights.shape[1]}
    return _cropped(tape.op("ConvTranspose", g, weights, **attrs), x, window.pads[: x.rank - 2])


def _cropped(padded: Array, x: Value, starts: Any) -> Array:
    """To the shape of `x`, with zeros for the last cells if no window reached them."""
    window = [slice(start, start + size) for start, size in zip(starts, x.shape[2:])]
    inner = padded[(slice(None), slice(None), *window)]
    missing = [(0, size - held) for size, held in zip(x.shape, inner.shape)]
    return inner if inner.shape == x.shape else np.pad(inner, missing)


def _matmul(tape: Tape, node: Node, x: Value, g: Array) -> Array | None:
    a, b = node.operands
    if a is b or min(a.rank, b.rank) < 2:
        return None
    if x is a and b.rank == 2:  # Gemm reads the weights as they lie.
        return tape.op("Gemm", g.reshape(-1, b.shape[1]), tape[b], transB=1).reshape(x.shape)
    factors = (g, tape[b].swapaxes(-1, -2)) if x is a else (tape[a].swapaxes(-1, -2), g)
    return _summed_to(tape.op("MatMul", *factors), x)


def _gemm(tape: Tape, node: Node, x: Value, g: Array) -> Array | None:
    if node.activations != [x] or x is not node.x or node["transA"]:
        return None
    return tape.op(
        "Gemm", g, tape[node.operands[1]], transB=1 - node["transB"], alpha=node["alpha"]
    )


def _einsum(tape: Tape, node: Node, x: Value, g: Array) -> Array | None:
    given, arrow, result = node["equation"].replace(" ", "").partition("->")
    terms = dict(zip(node.operands, given.split(",")))
    if not arrow or len(terms) != 2 or "." in given:
        return None
    own, (other, its) = terms.pop(x), terms.popitem()
    if len(set(own)) < len(own) or not set(own) <= set(its + result):
        return None
    gradient = tape.op("Einsum", g, tape[other], equation=f"{result},{its}->{own}")
    return gradient if gradient.shape == x.shape else None


def _softmax(tape: Tape, node: Node, _: Value, g: Array) -> Array:
    y, axis = tape[node.y], params.axis(node)
    if node.op == "LogSoftmax":
        return np.asarray(g - np.exp(y) * g.sum(axis, keepdims=True))
    weighted = g * y
    weighted -= y * weighted.sum(axis, keepdims=True)
    return np.asarray(weighted)


def _normalization(tape: Tape, node: Node, x: Value, g: Array) -> Array | None:
    if x is not node.x:
        return None
    scale, data = tape[node.operands[1]], tape[x]
    if node.op in ("LayerNormalization", "RMSNormalization"):
        rows = (-1, math.prod(x.shape[params.axis(node) :]))
    else:
        scale = scale.reshape(-1, *[1] * (x.rank - 2))
        if node.op == "BatchNormalization":
            variance = tape[node.operands[4]].reshape(scale.shape)
            return np.asarray(g * (scale / np.sqrt(variance + node["epsilon"])))
        rows = (x.shape[0] * (node.get("num_groups") or x.shape[1]), -1)
    data, g = data.reshape(rows), (g * scale).reshape(rows)
    if node.op != "RMSNormalization":
        data, g = (each - each.mean(1, keepdims=True) for each in (data, g))
    variance = _row_means(data, data) + np.float32(node["epsilon"])
    g -= data * (_row_means(g, data) / variance)
    return np.asarray(g / np.sqrt(variance)).reshape(x.shape)


def _row_means(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("rc,rc->r", a, b)[:, None] / np.float32(a.shape[1]))


def _reduction(tape: Tape, node: Node, x: Value, g: Array) -> Array:
    shape = node.y.shape if node.op.startswith("Global") else params.kept_shape(node)
    g, y = g.reshape(shape), tape[node.y].reshape(shape)
    match node.op:
        case "ReduceMean" | "GlobalAveragePool":
            return np.broadcast_to(g * np.float32(y.size / x.size), x.shape)
        case "ReduceSum":
            return np.broadcast_to(g, x.shape)
        case "ReduceL2":
            return np.asarray(tape[x] * (g / np.maximum(y, 1e-30)))
        case "ReduceSumSquare":
            return np.asarray(2 * g * tape[x])
    return np.asarray(g * (tape[x] == y))


_RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("Add", "Sub"), _add),
    **dict.fromkeys(("Conv", "ConvTranspose"), _conv),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth", "Expand", "Tile", "Pad", "Resize"), _copy),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), _copy),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _reduction),
    **{f"Reduce{name}": _reduction for name in ("L2", "Max", "Mean", "Min", "Sum", "SumSquare")},
    **{
        f"{name}Normalization": _normalization
        for name in ("Batch", "Group", "Instance", "Layer", "RMS")
    },
    "AveragePool": _average_pool,
    "Concat": _concat,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MaxPool": _max_pool,
    "Mul": _mul,
    "Relu": _relu,
    "Slice": _slice,
    "Transpose": _transpose,
}
