"""How a node is written at a given opset, one node for one, and when it cannot be."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from msgspec import Struct

from opfit.ir.graph import FLOAT32, FLOATS, INT64, OPAQUE, Array, Value
from opfit.ir.schemas import (
    PARAMETERS,
    attribute_defaults,
    attribute_types,
    schema,
    split_op,
)
from opfit.ir.types import type_name

SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
FLATTENS = "flattens"
"""Marks a softmax from before opset 13, which runs over its axis and all later ones together."""
_OLD_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}


class NotInOpset(Exception):
    """The opset has no single node for this. The message says what it lacks."""


class ExportedNode(Struct, frozen=True):
    """A node's inputs and attributes as a file holds them. An array is a parameter input."""

    inputs: list[Value | Array | None]
    attrs: dict[str, Any]


def export_node(
    op: str, inputs: Sequence[Value | None], attrs: Mapping[str, Any], outputs: int, opset: int
) -> ExportedNode:
    """Export a node at an opset of 11 or more, or raise `NotInOpset`."""
    exported = ExportedNode(list(inputs), dict(attrs))
    if split_op(op)[0] or not schema(op):
        return exported
    defined = schema(op, opset)
    if defined is None or defined.deprecated:
        raise NotInOpset(f"opset {opset} has no {op}")
    _export_attributes(op, exported, outputs, opset)
    known = attribute_types(op, opset)
    for index, name in enumerate(PARAMETERS.get(op, ()), start=1):
        if name in exported.attrs and name not in known:
            assert inputs[0]
            exported.inputs.extend([None] * (index + 1 - len(exported.inputs)))
            exported.inputs[index] = _parameter(op, name, exported.attrs.pop(name), inputs[0])
    for name in [name for name in exported.attrs if name not in known]:
        if not _is_default(op, name, exported.attrs.pop(name)):
            raise NotInOpset(f"{op} has no attribute {name} at opset {opset}")
    if len(exported.inputs) > defined.max_input or outputs > defined.max_output:
        raise NotInOpset(f"{op} takes fewer inputs or outputs at opset {opset}")
    allowed = _input_types(op, opset)
    for index, value in enumerate(inputs):
        if value and value.dtype != OPAQUE:
            name = type_name(value.dtype)
            if f"tensor({name})" not in allowed[min(index, len(allowed) - 1)]:
                raise NotInOpset(f"{op} takes no {name} at opset {opset}")
    return exported


def _export_attributes(op: str, exported: ExportedNode, outputs: int, opset: int) -> None:
    """The changes between opsets that the schemas do not show."""
    attrs = exported.attrs
    if op in SOFTMAXES and opset < 13 and not attrs.pop(FLATTENS, 0):
        x = exported.inputs[0]
        assert isinstance(x, Value)
        axis = attrs.setdefault("axis", -1)
        if axis != -1 and (x.dims is None or any(dim != 1 for dim in x.dims[axis:][1:])):
            raise NotInOpset(f"{op} runs over all the later axes too at opset {opset}")
    elif op == "Split":
        attrs.pop("num_outputs", None)
        if opset >= 18 and "split" not in attrs and len(exported.inputs) == 1:
            attrs["num_outputs"] = outputs
    elif op == "Resize" and opset < 13:
        for index, name in ((1, "roi"), (2, "scales")):  # Both are required, if only as empty.
            if index >= len(exported.inputs) or exported.inputs[index] is None:
                attrs.setdefault(name, ())
    elif op == "Resize" and attrs.get("coordinate_transformation_mode") == "half_pixel_symmetric":
        if opset < 19:
            raise NotInOpset(f"Resize has no half_pixel_symmetric at opset {opset}")
    elif op == "Pad" and attrs.get("mode") == "wrap" and opset < 19:
        raise NotInOpset(f"Pad has no wrap mode at opset {opset}")
    elif op == "GridSample" and opset < 20:
        x = exported.inputs[0]
        if isinstance(x, Value) and x.dims is not None and x.rank != 4:
            raise NotInOpset(f"GridSample is 2-D only at opset {opset}")
        mode = attrs.get("mode", "linear")
        attrs["mode"] = _OLD_GRID_MODES.get(mode, mode)
    elif op == "RoiAlign" and opset < 16:
        if attrs.pop("coordinate_transformation_mode", None) != "output_half_pixel":
            raise NotInOpset(f"RoiAlign has no half_pixel mode at opset {opset}")
    elif op in ("ScatterND", "ScatterElements") and opset < 18:
        if attrs.get("reduction") in ("min", "max"):
            raise NotInOpset(f"{op} has no min or max reduction at opset {opset}")
    elif op == "Mod" and opset < 28 and not attrs.get("fmod"):
        x = exported.inputs[0]
        if isinstance(x, Value) and x.dtype in FLOATS:
            raise NotInOpset(f"Mod of floats needs fmod at opset {opset}")
    elif op == "Cast" and f"tensor({_cast_target(attrs)})" not in _input_types(op, opset)[0]:
        raise NotInOpset(f"Cast cannot give {_cast_target(attrs)} at opset {opset}")
    elif (op, True) in (("DFT", opset < 20), ("GroupNormalization", opset < 21)):
        raise NotInOpset(f"{op} has another meaning at opset {opset}")


def _cast_target(attrs: Mapping[str, Any]) -> str:
    return onnx.TensorProto.DataType.Name(attrs["to"]).lower()


def _parameter(op: str, name: str, value: Any, x: Value) -> Array:
    if name in ("min", "max", "constant_value"):
        return np.array(value, FLOAT32 if x.dtype == OPAQUE else x.dtype)
    if name in ("roi", "scales"):
        return np.array(value, FLOAT32)
    return np.array([value] if op == "TopK" else value, INT64)


def _is_default(op: str, name: str, value: Any) -> bool:
    if name == "dilations":
        return set(value) == {1}
    return bool(value == (attribute_defaults(op) or {}).get(name))


@cache
def _input_types(op: str, opset: int) -> list[frozenset[str]]:
    defined = schema(op, opset)
    assert defined
    return [frozenset(formal.types) for formal in defined.inputs]
