"""Properties of nodes that are quantized already, between QDQ pairs or as operators."""

from __future__ import annotations

from typing import NamedTuple

from opfit.ir.graph import Node, Value
from opfit.ir.types import type_name
from opfit.targets.properties.reading import Live, is_constant, rank, reads


class _Stored(NamedTuple):
    """A tensor as integers."""

    codes: Value
    scale: Value
    zero_point: Value | None
    reader: Node | None
    """Its DequantizeLinear, if it has one."""


def _stored(node: Node, index: int) -> _Stored | None:
    """The first or the second operand."""
    if node.op in ("QLinearConv", "QLinearMatMul"):
        codes, scale, zero_point = node.operands[3 * index : 3 * index + 3]
        return _Stored(codes, scale, zero_point, None)
    value = node.input(index)
    if value and (reader := value.made_by("DequantizeLinear")):
        return _Stored(reader.x, reader.operands[1], reader.input(2), reader)
    return None


def _granularity(stored: _Stored, channel_axis: int) -> str:
    if stored.scale.static and stored.scale.size == 1:
        return "per tensor"
    if stored.reader is None:
        return "per channel"
    if stored.reader["block_size"]:
        return "per block"
    on_channels = (stored.reader["axis"] - channel_axis) % rank(stored.codes) == 0
    return "per channel" if on_channels else "per input channel"


def stored_type(value: Value) -> str:
    """The type of a value, or of the integers that it is read from."""
    reader = value.made_by("DequantizeLinear")
    return type_name((reader.x if reader else value).dtype)


@reads
def quantized(node: Node) -> bool:
    return _stored(node, 0) is not None


@reads
def quantized_type(node: Node) -> str | None:
    stored = _stored(node, 0)
    return type_name(stored.codes.dtype) if stored else None


@reads
def mixed_quantized_types(node: Node) -> bool:
    return len({stored_type(v) for v in node.activations if v.made_by("DequantizeLinear")}) > 1


@reads
def input_granularity(node: Node) -> str | None:
    stored = _stored(node, 0)
    return _granularity(stored, 1) if stored else None


@reads
def weight_granularity(node: Node) -> str | None:
    stored = _stored(node, 1)
    output_axis = {"Conv": 0, "ConvTranspose": 1}.get(node.op, 0 if node.get("transB") else -1)
    return _granularity(stored, output_axis) if stored else None


@reads
def weight_type(node: Node) -> str | None:
    stored = _stored(node, 1)
    return type_name(stored.codes.dtype) if stored else None


@reads
def symmetric_weights(node: Node) -> bool | None:
    """Signed, with every zero point at 0."""
    stored = _stored(node, 1)
    if stored is None:
        return None
    if not is_constant(stored.zero_point):
        raise Live
    centred = stored.zero_point is None or not stored.zero_point.data.any()
    return centred and not type_name(stored.codes.dtype).startswith("u")
