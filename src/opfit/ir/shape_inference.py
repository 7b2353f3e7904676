"""The types and shapes of a node's outputs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from opfit.ir.graph import FLOAT32, OPAQUE, Body, Value
from opfit.ir.schemas import OPSET, schema
from opfit.ir.serialize import single_node_model
from opfit.ir.types import value_of_type

_ML = "ai.onnx.ml::"
_MAX_SHAPE_DATA = 64
_MAX_REMEMBERED = 50_000
_remembered: dict[Hashable, list[Value]] = {}


class ShapeError(ValueError):
    """The operator does not take these inputs."""


def infer(
    op: str, inputs: Sequence[Value | None], attrs: Mapping[str, Any], count: int
) -> list[Value]:
    """New values for the outputs. Whatever cannot be worked out stays unknown."""
    x = inputs[0] if inputs else None
    if op == "Reshape" and x and x.static and min(shape := attrs.get("shape", (0,)), default=1) > 0:
        if math.prod(shape) != x.size:
            raise ShapeError(f"cannot reshape {list(x.shape)} to {list(shape)}")
        return [Value(x.dtype, shape)]
    if x and x.static and len(inputs) == 1 and (shape := _moved_shape(op, x.shape, attrs)):
        return [Value(x.dtype, shape)]
    if op == "Compress" and x and x.static and (keep := inputs[1]) and keep.constant:
        sizes = list(x.shape) if "axis" in attrs else [x.size]
        axis = attrs.get("axis", 0)
        sizes[axis] = int(np.count_nonzero(keep.data[: sizes[axis]]))
        return [Value(x.dtype, sizes)]
    key = (op, count, frozen(attrs), *map(_type_key, inputs))
    outputs = _remembered.get(key)
    if outputs is None:
        if len(_remembered) > _MAX_REMEMBERED:
            _remembered.clear()
        outputs = _remembered[key] = _ask_onnx(op, inputs, attrs, count)
    return [output.twin() for output in outputs]


def _moved_shape(op: str, shape: Sequence[int], attrs: Mapping[str, Any]) -> list[int] | None:
    """The search makes these by the thousand, no two alike. Unusual forms are left to ONNX."""
    if op == "Transpose" and sorted(attrs.get("perm", ())) == list(range(len(shape))):
        return [shape[axis] for axis in attrs.get("perm", ())]
    axes = attrs.get("axes", ()) if op == "Slice" else ()
    steps = attrs.get("steps") or (1,) * len(axes)
    if not axes or len(set(axes)) < len(axes) or min(axes) < 0 or max(axes) >= len(shape):
        return None
    if {len(attrs["starts"]), len(attrs["ends"]), len(steps)} != {len(axes)} or min(steps) < 1:
        return None
    sizes = list(shape)
    for axis, start, end, step in zip(axes, attrs["starts"], attrs["ends"], steps):
        sizes[axis] = len(range(shape[axis])[start:end:step])
    return sizes


def frozen(attrs: Mapping[str, Any]) -> Hashable:
    """Attributes as a dictionary key."""
    return tuple(
        (name, value.SerializeToString() if isinstance(value, onnx.AttributeProto) else value)
        for name, value in attrs.items()
    )


def _may_set_a_shape(value: Value) -> bool:
    """Whether a constant could be a shape, a count or a bound. Weights are never looked at."""
    if not value.constant or value.size > _MAX_SHAPE_DATA:
        return False
    return value.rank == 0 or (value.rank == 1 and (value.dtype.kind == "i" or value.size == 1))


def _type_key(value: Value | None) -> Hashable:
    if value is None:
        return None
    if value.opaque_type:
        return value.opaque_type.SerializeToString()
    return value.dtype, value.dims, value.data.tobytes() if _may_set_a_shape(value) else None


def _ask_onnx(
    op: str, inputs: Sequence[Value | None], attrs: Mapping[str, Any], count: int
) -> list[Value]:
    unknown = [Value(OPAQUE, None) for _ in range(count)]
    defined = schema(op)
    if defined is None or any(isinstance(value, Body) for value in attrs.values()):
        return unknown
    if any(value and value.dtype == OPAQUE and not value.opaque_type for value in inputs):
        return unknown
    model = single_node_model(op, inputs, attrs, count, inline=_may_set_a_shape)
    node = model.graph.node[0]
    try:
        if defined.has_type_and_shape_inference_function:
            types = onnx.shape_inference.infer_node_outputs(
                defined,
                node,
                {entry.name: entry.type for entry in model.graph.input},
                {entry.name: entry for entry in model.graph.initializer},
                opset_imports=[onnx.helper.make_opsetid("", OPSET)],
            )
        else:  # Only the whole-model call looks into an operator's function body.
            defaults = (a.default_value for a in defined.attributes.values() if a.name not in attrs)
            node.attribute.extend(default for default in defaults if default.type)
            inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True)
            types = {entry.name: entry.type for entry in inferred.graph.output}
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ShapeError(str(error).rpartition("Error] ")[2].splitlines()[0]) from None
    outputs = [value_of_type(types.get(name, onnx.TypeProto())) for name in node.output]
    return _amend(op, inputs, attrs, outputs)


def _amend(
    op: str, inputs: Sequence[Value | None], attrs: Mapping[str, Any], outputs: list[Value]
) -> list[Value]:
    """Add what ONNX's inference leaves out, and follow onnxruntime where the two round apart."""
    x, y = (inputs[0] if inputs else None), outputs[0]
    if x is None or x.dims is None:
        return outputs
    if op == "Resize" and x.static and attrs.get("scales") and not attrs.get("axes"):
        sizes = np.array(x.shape, np.float32) * np.array(attrs["scales"], np.float32)
        return [Value(y.dtype, sizes.astype(int).tolist())]
    if y.dims is None and op in ("GroupNormalization", "MeanVarianceNormalization"):
        return [x.twin("")]
    if op.startswith(_ML):
        return _of_table(op.removeprefix(_ML), inputs, attrs) or outputs
    if op == "MaxUnpool" and inputs[2:] and (shape := inputs[2]) and _may_set_a_shape(shape):
        return [Value(x.dtype, shape.data.tolist())]
    if op == "Attention" and outputs[1:] and not any(inputs[4:6]):  # With no past, it is the keys.
        heads = attrs.get("kv_num_heads", 1)
        for index, new in enumerate(inputs[1 : min(len(outputs), 3)], start=1):
            if new and new.static:
                batch, length, width = new.shape[0], *new.shape[-2:]
                dims = new.shape if new.rank == 4 else (batch, heads, length, width // heads)
                outputs[index] = Value(new.dtype, dims)
    if y.dims is None and op in ("Slice", "Pad", "Tile", "Resize"):
        return [Value(y.dtype, [None] * x.rank)]
    return outputs


def _of_table(name: str, inputs: Sequence[Value | None], attrs: Mapping[str, Any]) -> list[Value]:
    """The outputs of an operator of `ai.onnx.ml`, which takes a vector as a table of one row."""
    x = inputs[0]
    if not (x and x.dims):
        return []
    rows = x.dims[0] if x.rank > 1 else 1
    match name:
        case "Imputer" | "Normalizer" | "Scaler":
            return [Value(x.dtype if name == "Imputer" else FLOAT32, x.dims)]
        case "LinearRegressor" | "SVMRegressor":
            return [Value(FLOAT32, (rows, attrs.get("targets", 1)))]
        case "SVMClassifier" if classes := len(attrs.get("vectors_per_class", ())):
            scores = classes if classes == 2 or "prob_a" in attrs else math.comb(classes, 2)
            labels = np.dtype(object if "classlabels_strings" in attrs else np.int64)
            return [Value(labels, (rows,)), Value(FLOAT32, (rows, scores))]
        case "FeatureVectorizer":
            return [Value(FLOAT32, (rows, sum(attrs["inputdimensions"])))]
        case "ArrayFeatureExtractor" if (indices := inputs[1]) and indices.static:
            return [Value(x.dtype, (*(x.dims[:-1] or (1,)), indices.size))]
    return []
