"""Constants that still know their codes and scales, and moving them without losing those."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opfit.ir import params
from opfit.ir.graph import Array, Node, Value, derived
from opfit.ir.views import View, view_of


def dequantize(node: Node, codes: Array, scale: Array, zero: Array | None = None) -> Any:
    def spread(parameter: Array) -> Any:
        parameter = parameter.astype(np.float32)
        if parameter.size == 1:
            return parameter.reshape(())
        axis = params.axis(node)
        if node["block_size"]:
            return parameter.take(np.arange(codes.shape[axis]) // node["block_size"], axis)
        return parameter.reshape(-1, *[1] * (codes.ndim - 1 - axis))

    steps = codes.astype(np.float32) - (0 if zero is None else spread(zero))
    return np.asarray(steps * spread(scale), node.y.dtype)


def quantized_weights(node: Node) -> Value:
    """The output of a DequantizeLinear of constants."""
    node.y.constant = derived(node.y, node.operands, partial(dequantize, node)).constant
    return node.y


def moved_weights(node: Node) -> list[Value] | None:
    """The outputs of a view, Slice or Split of quantized weights, quantized in turn."""
    reader = node.x.made_by("DequantizeLinear")
    if reader is None or reader["block_size"] or not all(y.size for y in node.outputs):
        return None
    if view := view_of(node):
        viewed = view_of_quantized(node.x, view)
        return [viewed] if viewed else None
    if node.op in ("Slice", "Split") and not params.has_runtime_parameters(node):
        return [_part(reader, taken) for taken in params.parts(node)]
    return None


def view_of_quantized(x: Value, view: View) -> Value | None:
    """A view of quantized weights that is quantized in turn, where the scales' axis survives."""
    reader = x.producer
    if reader is None or reader["block_size"]:
        return None
    if view == View.contiguous(x.shape):
        return x
    is_per_channel = reader.operands[1].size > 1
    axis = view.axis_from(x.shape, params.axis(reader)) if is_per_channel else None
    if is_per_channel and axis is None:
        return None
    stored, order = view.factored()
    codes = _edited(reader.x, view.shape, lambda data: data.reshape(stored).transpose(order))
    return _read(reader, [codes, *reader.operands[1:]], axis)


def _part(reader: Node, taken: list[range]) -> Value:
    codes = _edited(reader.x, tuple(map(len, taken)), lambda data: data[np.ix_(*taken)])
    if reader.operands[1].size == 1:
        return _read(reader, [codes, *reader.operands[1:]], None)
    axis = params.axis(reader)
    channels = (Value.of(x.data[taken[axis]]) for x in reader.operands[1:])
    return _read(reader, [codes, *channels], axis)


def _edited(codes: Value, shape: tuple[int, ...], edit: Callable[[Array], Array]) -> Value:
    return derived(Value(codes.dtype, shape), [codes], lambda data: edit(data).reshape(shape))


def _read(like: Node, inputs: list[Value], axis: int | None) -> Value:
    attrs, y = {} if axis is None else {"axis": axis}, Value(like.y.dtype, inputs[0].dims)
    return quantized_weights(Node(like.op, inputs, attrs, [y], like.origin, like.written_as))
