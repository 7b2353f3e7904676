"""Computing nodes whose inputs are all constant.

Indexing and plain arithmetic, which shape computations and weight edits consist of, go straight
to numpy: a session for each would cost more than the rest of a run. All else runs in onnxruntime.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx

from opfit import limits
from opfit.errors import OpfitError
from opfit.ir import params
from opfit.ir.graph import OPAQUE, Array, Node, Value, derived
from opfit.ir.opsets import FLATTENS
from opfit.ir.quantized_weights import dequantize, moved_weights
from opfit.ir.schemas import RANDOM, RESHAPES, schema
from opfit.ir.serialize import lowest_opset, single_node_model
from opfit.session import RunError, Session


def _slice(node: Node, x: Array) -> Array:
    index = [slice(None)] * x.ndim
    for axis, taken in params.slices(node).items():
        end = None if taken.stop < 0 else taken.stop
        index[axis] = slice(taken.start, end, taken.step) if taken else slice(0)
    return x[tuple(index)]


def _pad(node: Node, x: Array) -> Any:
    return np.pad(x, params.pad_widths(node), constant_values=node["constant_value"] or 0)


def _divide(_: Node, a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # ONNX truncates.


def _fill(node: Node) -> Array:
    given = node["value"]
    return onnx.numpy_helper.to_array(given.t).reshape(()) if given else np.zeros((), np.float32)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arrays: function(*arrays)


MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, lambda node, x: x.reshape(node.y.shape)),
    "Concat": lambda node, *arrays: np.concatenate(arrays, node["axis"]),
    "Expand": lambda node, x: np.broadcast_to(x, node.y.shape),
    "Gather": lambda node, x, indices: np.take(x, indices, node["axis"]),
    "Slice": _slice,
    "Tile": lambda node, x: np.tile(x, node["repeats"]),
    "Transpose": lambda node, x: x.transpose(params.permutation(node)),
}
"""Kernels that only move elements, and so work on elements of any kind."""
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": _plain(np.abs),
    "Add": _plain(np.add),
    "Cast": lambda _, x: x,  # Every result is converted to its output's type.
    "ConstantOfShape": lambda node, _: np.broadcast_to(_fill(node), node.y.shape),
    "Div": _divide,
    "Equal": _plain(np.equal),
    "Greater": _plain(np.greater),
    "Less": _plain(np.less),
    "Max": lambda _, *arrays: reduce(np.maximum, arrays),
    "Min": lambda _, *arrays: reduce(np.minimum, arrays),
    "Mul": _plain(np.multiply),
    "Neg": _plain(np.negative),
    "Not": _plain(np.logical_not),
    "Range": lambda node, start, _, step: start + step * np.arange(node.y.size, dtype=step.dtype),
    "Relu": lambda _, x: np.maximum(x, 0),
    "Sqrt": _plain(np.sqrt),
    "Sub": _plain(np.subtract),
    "Where": _plain(np.where),
}


def fold(node: Node) -> list[Value] | None:
    """The outputs as constants, computed on demand. None if they are not, or are too large."""
    operands = node.operands
    if not all(value.constant for value in operands) or node.op in RANDOM:
        return None
    if not schema(node.op) or node.bodies or FLATTENS in node.attrs:
        return None
    if any(output.dtype == OPAQUE for output in node.outputs):
        return None
    if not node.static:
        return _fold_now(node)
    if growth(node) > limits.MAX_FOLDED_BYTES:
        return None
    if operands and (moved := moved_weights(node)):
        return moved
    kernel = dequantize if node.op == "DequantizeLinear" else MOVES.get(node.op)
    if kernel is None and all(v.dtype.kind in "fiub" for v in (*operands, node.y)):
        kernel = _ARITHMETIC.get(node.op)
    if node.op == "Pad" and node["mode"] == "constant" and min(node["pads"], default=-1) >= 0:
        kernel = _pad
    if kernel is None:
        return _fold_now(node)
    return [derived(node.y, operands, partial(_apply, kernel, node))]


def growth(node: Node) -> int:
    """By how many bytes a static node's outputs exceed its inputs."""
    return sum(value.nbytes for value in node.outputs) - sum(v.nbytes for v in node.operands)


def evaluate(node: Node) -> list[Array]:
    """Run a node on its constant inputs in onnxruntime."""
    count, opset = len(node.outputs), lowest_opset(node)
    model = single_node_model(node.op, node.inputs, node.attrs, count, lambda _: True, opset)
    return list(Session(model.SerializeToString()).run({}).values())


def _apply(kernel: Callable[..., Any], node: Node, *arrays: Array) -> Array:
    try:
        return np.asarray(kernel(node, *arrays)).astype(node.y.dtype, copy=False)
    except (IndexError, ValueError) as error:
        raise OpfitError(
            f"Node {node.name!r} ({node.op}) fails on its constant inputs: {error}.",
            "Check the pinned shapes against the sizes that the model was exported for.",
        ) from None


def _fold_now(node: Node) -> list[Value] | None:
    try:
        arrays = evaluate(node)
    except RunError:  # No kernel for this type, say. The node stays, and is checked as any other.
        return None
    return [Value.of(array, output.name) for array, output in zip(arrays, node.outputs)]
