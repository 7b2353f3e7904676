"""Between values and ONNX's type descriptions."""

from __future__ import annotations

from functools import cache

import onnx

from opfit.ir.graph import OPAQUE, Dim, DType, Value


@cache
def dtype_of(code: int) -> DType:
    return onnx.helper.tensor_dtype_to_np_dtype(code) if code else OPAQUE


@cache
def code_of(dtype: DType) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(dtype)


@cache
def type_name(dtype: DType) -> str:
    """ONNX's name for an element type: "float", "float16", "int64"."""
    return "unknown" if dtype == OPAQUE else onnx.TensorProto.DataType.Name(code_of(dtype)).lower()


def value_of_type(described: onnx.TypeProto, name: str = "") -> Value:
    """A value of the described type. A negative size, as some exporters write, is open."""
    if not described.HasField("tensor_type"):
        return Value(OPAQUE, None, name, opaque_type=described if described.ByteSize() else None)
    tensor = described.tensor_type
    dims = [_dim(dim) for dim in tensor.shape.dim] if tensor.HasField("shape") else None
    return Value(dtype_of(tensor.elem_type), dims, name)


def _dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return dim.dim_param if dim.dim_param not in ("", "?") else None


def type_of(value: Value) -> onnx.TypeProto:
    if value.dtype == OPAQUE:
        return value.opaque_type or onnx.TypeProto()
    return _tensor_type(value.dtype, value.dims)


@cache
def _tensor_type(dtype: DType, dims: tuple[Dim, ...] | None) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(code_of(dtype), dims)
