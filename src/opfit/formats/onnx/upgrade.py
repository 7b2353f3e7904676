"""Giving a node of an older opset its meaning at the current one, still as one node."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from opfit.ir.graph import INT64, OPAQUE, Value
from opfit.ir.opsets import FLATTENS, SOFTMAXES
from opfit.ir.schemas import PARAMETERS, SCALAR_PARAMETERS
from opfit.ir.types import code_of

_NEW_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}
# The position of an optional last input without which onnxruntime aborts the process.
_OUTPUT_ZERO_POINTS = {
    **{f"com.microsoft::QLinear{name}": 4 for name in ("AveragePool", "LeakyRelu", "Sigmoid")},
    **{f"com.microsoft::QLinear{name}": 7 for name in ("Add", "Mul")},
}


@dataclass(slots=True)
class Draft:
    """A node as it is being read."""

    op: str
    inputs: list[Value | None]
    attrs: dict[str, Any]
    outputs: int


def upgrade(draft: Draft, opset: int) -> None:
    """Restate what changed in meaning since `opset`, and turn constant parameters to attributes."""
    op, inputs, attrs = draft.op, draft.inputs, draft.attrs
    x = inputs[0] if inputs else None
    if op == "Upsample" or (op == "Resize" and opset < 11):
        _upgrade_resize(draft)
    elif op == "CastLike" and (like := inputs[1]) and like.dtype != OPAQUE:
        draft.op, attrs["to"] = "Cast", code_of(like.dtype)
        del inputs[1]
    elif op == "Scatter":
        draft.op = "ScatterElements"
    elif op == "Pad" and "value" in attrs:
        attrs["constant_value"] = attrs.pop("value")
    elif op in SOFTMAXES and opset < 13 and x:
        _upgrade_softmax(x, attrs)
    elif op == "GridSample" and attrs.get("mode") in _NEW_GRID_MODES:
        attrs["mode"] = _NEW_GRID_MODES[attrs["mode"]]
    elif op == "RoiAlign" and opset < 16:
        attrs["coordinate_transformation_mode"] = "output_half_pixel"
    elif op == "BatchNormalization" and attrs.get("spatial") == 1:
        del attrs["spatial"]
    elif op == "DFT" and opset < 20:
        inputs += [None] * (2 - len(inputs))
        inputs.append(Value.of(np.array(attrs.pop("axis", 1), INT64)))
    elif op == "GroupNormalization" and opset < 21 and x and x.dims:
        inputs[1:] = [_for_each_channel(value, x.dims[1]) for value in inputs[1:]]
    _lift_parameters(draft)
    if x and len(inputs) == _OUTPUT_ZERO_POINTS.get(op):
        inputs.append(Value.of(np.zeros((), x.dtype)))
    if op == "Split" and x and x.dims and len(inputs) == 1 and "split" not in attrs:
        size = x.dims[attrs.get("axis", 0)]
        if isinstance(size, int):
            part = -(-size // draft.outputs)
            attrs["split"] = (part,) * (draft.outputs - 1) + (size - part * (draft.outputs - 1),)


def _upgrade_resize(draft: Draft) -> None:
    draft.op = "Resize"
    draft.inputs.insert(1, None)  # These had no `roi`.
    _lift_parameters(draft)
    if draft.attrs.get("mode") == "bilinear":
        draft.attrs["mode"] = "linear"
    # The old operators left rounding open. onnxruntime rounds up when it shrinks, else down.
    shrinks = min(draft.attrs.get("scales", (1,))) < 1
    draft.attrs["nearest_mode"] = "ceil" if shrinks else "floor"
    draft.attrs["coordinate_transformation_mode"] = "asymmetric"


def _upgrade_softmax(x: Value, attrs: dict[str, Any]) -> None:
    axis = attrs.setdefault("axis", 1)
    if axis == -1:
        return
    if x.dims is not None:
        long_axes = [index for index in range(x.rank)[axis:] if x.dims[index] != 1]
        if len(long_axes) <= 1:
            attrs["axis"] = long_axes[0] if long_axes else axis
            return
    attrs[FLATTENS] = 1


def _for_each_channel(per_group: Value | None, channels: object) -> Value | None:
    if per_group and per_group.constant and isinstance(channels, int):
        return Value.of(np.repeat(per_group.data, channels // per_group.size), per_group.name)
    return per_group


def _lift_parameters(draft: Draft) -> None:
    inputs = draft.inputs
    for index, name in zip(range(1, len(inputs)), PARAMETERS.get(draft.op, ())):
        value = inputs[index]
        if value and value.constant:
            inputs[index] = None
            numbers = value.data.ravel().tolist()
            if numbers and name in SCALAR_PARAMETERS:
                draft.attrs[name] = numbers[0]
            elif numbers or name in ("shape", "starts", "ends", "repeats", "pads"):
                draft.attrs[name] = tuple(numbers)
            elif draft.op == "Unsqueeze":
                draft.op = "Identity"
    while inputs and inputs[-1] is None:
        inputs.pop()
