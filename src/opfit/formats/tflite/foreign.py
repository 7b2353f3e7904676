"""An operator that has no standard form, as a custom node with its options for attributes."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from typing import Any

from opfit.formats.tflite.source import Operator, Tensor
from opfit.ir.graph import Dim, Node, Origin, Value

DOMAIN = "tflite"
_UNREADABLE = (ArithmeticError, LookupError, RecursionError, TypeError, ValueError, struct.error)


def foreign_node(
    op: Operator, inputs: Sequence[Value | None], shapes: Sequence[Sequence[Dim]], origin: Origin
) -> Node:
    attrs = {
        name: int(v) if type(v) is bool else v
        for name, v in (custom_options(op) or op.options).items()
    }
    if op.custom_options and not attrs:
        attrs = {"custom_options": tuple(op.custom_options)}
    first = next((x for x in inputs if x and not x.constant), None)
    shapes = shapes or [_dims(op, y, first) for y in op.outputs]
    outputs = [Value(y.dtype, dims, y.name) for y, dims in zip(op.outputs, shapes)]
    return Node(f"{DOMAIN}::{op.op}", inputs, attrs, outputs, origin)


def custom_options(op: Operator) -> dict[str, Any]:
    """The numbers, strings and lists of numbers of a FlexBuffers map. Empty for other bytes."""
    if not op.custom_options:
        return {}
    from flatbuffers import flexbuffers  # Late: few models have custom operators.

    try:
        entries = flexbuffers.GetRoot(op.custom_options).AsMap
        keys = (key.AsKey for _, key in zip(op.custom_options, entries.Keys))
        found = {key: _plain(entries[key], len(op.custom_options)) for key in keys}
    except _UNREADABLE:
        return {}
    return {key: value for key, value in found.items() if key and value is not None}


def _plain(entry: Any, most: int) -> Any:
    if entry.IsBool or entry.IsInt or entry.IsFloat or entry.IsString:
        return entry.Value
    if not (entry.IsTypedVector or entry.IsVector) or entry.IsMap:
        return None
    items = entry.AsTypedVector if entry.IsTypedVector else entry.AsVector
    listed = list(itertools.islice(items, most))
    is_flat = all(item.IsInt or item.IsFloat for item in listed)
    return tuple(item.Value for item in listed) if is_flat else None


def _dims(op: Operator, y: Tensor, first: Value | None) -> list[Dim]:
    """As the file has them. An open one is unknown, unless it is the batch of the first input."""
    dims: list[Dim] = [None if axis in y.open_axes else n for axis, n in enumerate(y.shape)]
    if op.is_custom and first and first.dims and 0 in y.open_axes and 0 in op.x.open_axes:
        dims[0] = first.dims[0]
    return dims
