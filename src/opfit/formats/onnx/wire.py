"""Just enough of protobuf's wire format to step over weights, which no library can do."""

from __future__ import annotations

import mmap
from collections.abc import Iterator

import onnx

LENGTH_DELIMITED = 2
GRAPH_FIELD, INITIALIZER_FIELD, RAW_DATA_FIELD = 7, 5, 9
# Packed `float_data` and `double_data` hold the very bytes that `raw_data` would.
_PLAIN_DATA_FIELDS = (RAW_DATA_FIELD, 4, 10)
_SMALL_FIELD = 4096
_LONGEST_SIZES = 2**20
_MAX_DEPTH = 100
# The fields that can lead to a tensor, by message and field number.
_CHILDREN = {
    "model": {GRAPH_FIELD: "graph"},
    "graph": {1: "node", INITIALIZER_FIELD: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}


def field_header(number: int, length: int) -> bytes:
    """What precedes the bytes of a length-delimited field."""
    return _varint(number << 3 | LENGTH_DELIMITED) + _varint(length)


def external_reference(location: str, offset: int, length: int) -> onnx.TensorProto:
    """The fields of a tensor that say where its data lies."""
    tensor = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def without_weights(file: mmap.mmap, location: str) -> bytes:
    """A serialized model whose large tensors refer to their place in `file`, named `location`.

    Raises ValueError on anything that is not protobuf.
    """

    def strip(kind: str, start: int, end: int, depth: int) -> bytes:
        parts, copied, reference = [], start, b""
        for number, head, body, tail in _large_fields(file, start, end):
            if kind == "tensor" and number in _PLAIN_DATA_FIELDS:
                # Appended last, so that it overrides an explicit data_location of DEFAULT.
                reference = external_reference(location, body, tail - body).SerializeToString()
                parts.append(file[copied:head])
            elif number in _CHILDREN[kind] and depth < _MAX_DEPTH:
                inner = strip(_CHILDREN[kind][number], body, tail, depth + 1)
                parts += [file[copied:head], field_header(number, len(inner)), inner]
            else:
                continue
            copied = tail
        stripped = b"".join([*parts, file[copied:end], reference])
        return file[start:end] if reference and _may_hold_sizes(stripped, end - start) else stripped

    try:
        return strip("model", 0, len(file), 0)
    except IndexError:
        raise ValueError("a field runs past the end of the file") from None


def _may_hold_sizes(tensor: bytes, length: int) -> bool:
    """onnxruntime infers no shapes from external data, and a wide Split lists many sizes."""
    is_short = length < _LONGEST_SIZES
    return is_short and onnx.TensorProto.FromString(tensor).data_type == onnx.TensorProto.INT64


def _large_fields(file: mmap.mmap, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each large field's number, and where its header starts, its body starts and it ends."""
    while position < end:
        head = position
        tag, position = _read_varint(file, position)
        match tag & 7:
            case 0:
                _, position = _read_varint(file, position)
            case 1:
                position += 8
            case 5:
                position += 4
            case 2:
                length, body = _read_varint(file, position)
                position = body + length
                if length > _SMALL_FIELD and position <= end:
                    yield tag >> 3, head, body, position
            case _:
                raise ValueError("unknown wire type")
    if position > end:
        raise ValueError("a field runs past the end of its message")


def _read_varint(file: mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = file[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("a number is too long")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
