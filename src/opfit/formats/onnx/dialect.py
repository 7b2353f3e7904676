"""What onnxruntime runs although ONNX does not define it, restated in ONNX's own terms.

That is inputs of another rank than the specification's, attributes that its kernels read their own
way, and the experimental operators that ONNX dropped at opset 10.
"""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from opfit.formats.onnx.upgrade import Draft
from opfit.ir.builder import Builder
from opfit.ir.graph import Value
from opfit.ir.schemas import POOLS

DROPPED = ("Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "ScaledTanh")
_SCALAR_INPUTS = {
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    "DFT": (1, 2),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
    "Range": (0, 1, 2),
    "STFT": (1, 3),
}
_END = 2**63 - 1


def standardize(b: Builder, draft: Draft, opset: int) -> None:
    """Edit the draft. The builder makes any node that has to go before it."""
    op, inputs, attrs = draft.op, draft.inputs, draft.attrs
    for index, given in enumerate(inputs):
        if given and given.dims == (1,) and index in _SCALAR_INPUTS.get(op, ()):
            inputs[index] = b.reshape(given, ())
    x = inputs[0] if inputs else None
    if x is None:
        return
    if op in DROPPED or (op == "MeanVarianceNormalization" and opset < 9):
        _restate(b, draft, x)
    elif x.dims is None:
        return
    elif (op, x.rank) in (("STFT", 2), ("Gemm", 1)):
        inputs[0] = b.op("Unsqueeze", x, axes=(2 if op == "STFT" else 0,))
    elif op == "PRelu" and x.static and (slope := inputs[1]) and slope.static:
        with suppress(ValueError):  # The node's own check names a slope that fits no way.
            shape = np.broadcast_shapes(x.shape, slope.shape)
            inputs[0] = x if shape == x.shape else b.op("Expand", x, shape=shape)
    elif op == "Concat":
        _drop_misshapen_empties(draft)
    elif op == "ConvTranspose" and len(attrs.get("output_shape", ())) == x.rank:
        attrs["output_shape"] = attrs["output_shape"][2:]
    elif op in POOLS and attrs.get("auto_pad", "NOTSET") not in ("NOTSET", ""):
        _settle_padding(draft, x)


def _drop_misshapen_empties(draft: Draft) -> None:
    parts = [x for x in draft.inputs if x and x.static]
    filled = [x for x in parts if x.size]
    if filled and len(filled) < len(parts):
        lead, axis = filled[0], draft.attrs["axis"]
        others = [index for index in range(lead.rank) if index != axis % lead.rank]
        for x in parts:
            is_empty = not x.size and x.rank == lead.rank
            if is_empty and any(x.shape[index] != lead.shape[index] for index in others):
                draft.inputs.remove(x)


def _settle_padding(draft: Draft, x: Value) -> None:
    """A pool's `auto_pad` overrides its `pads`, and takes no account of dilation."""
    attrs = draft.attrs
    attrs.pop("pads", None)
    if attrs["auto_pad"].startswith("SAME") and x.static and max(attrs.get("dilations", (1,))) > 1:
        kernel = attrs["kernel_shape"]
        axes = zip(x.shape[2:], attrs.get("strides", (1,) * len(kernel)), kernel)
        totals = [max((math.ceil(n / stride) - 1) * stride + k - n, 0) for n, stride, k in axes]
        is_lower = attrs.pop("auto_pad") == "SAME_LOWER"
        starts = [(total + is_lower) // 2 for total in totals]
        attrs["pads"] = (*starts, *(total - start for total, start in zip(totals, starts)))


def _restate(b: Builder, draft: Draft, x: Value) -> None:
    """The draft becomes the last node of its definition."""
    given, draft.attrs = draft.attrs, {}

    def end_with(op: str, value: Value, number: object) -> None:
        draft.op, draft.inputs = op, [value, b.constant(number, x.dtype)]

    match draft.op:
        case "Affine":
            end_with("Add", b.mul(x, given.get("alpha", 1.0)), given.get("beta", 0.0))
        case "ImageScaler":
            bias = np.reshape(given["bias"], (-1, 1, 1))
            end_with("Add", b.mul(x, given.get("scale", 1.0)), bias)
        case "ParametricSoftplus" | "ScaledTanh":
            curve = "Tanh" if draft.op == "ScaledTanh" else "Softplus"
            end_with("Mul", b.op(curve, b.mul(x, given["beta"])), given["alpha"])
        case "DynamicSlice":
            draft.op = "Slice"
        case "Crop":
            left, top, right, bottom = given["border"]
            ends = (-bottom or _END, -right or _END)
            if sizes := given.get("scale"):
                ends = (top + sizes[0], left + sizes[1])
            draft.op, draft.attrs = "Slice", {"starts": (top, left), "ends": ends, "axes": (2, 3)}
        case _:
            draft.attrs["axes"] = (0, 1, 2, 3) if given.get("across_channels") else (0, 2, 3)
            if not given.get("normalize_variance", 1):
                mean = b.op("ReduceMean", x, axes=draft.attrs.pop("axes"))
                draft.op, draft.inputs = "Sub", [x, mean]
