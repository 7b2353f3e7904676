"""Constants from ONNX tensors, read only when their data is needed."""

from __future__ import annotations

import math
import os
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from msgspec import Struct

from opfit import limits
from opfit.errors import OpfitError
from opfit.formats.onnx.source import FileVersion
from opfit.ir.graph import SMALL_BYTES, Array, Constant, DType, Value
from opfit.ir.types import dtype_of

_ELEMENT_TYPES = frozenset(onnx.helper.get_all_tensor_dtypes())
_MOST_IN_A_BYTE = 4
_HUB_STORE = ".huggingface-shared-blobs"
EXPORT_AGAIN = "Export or download the model again."


class Extent(Struct, frozen=True):
    """Where a tensor's bytes lie."""

    path: Path
    offset: int
    length: int

    def read(self, dtype: DType, shape: tuple[int, ...]) -> Array:
        """Large data is mapped, and unmapped once dropped, so no descriptor stays open."""
        if self.length > SMALL_BYTES:
            return np.asarray(np.memmap(self.path, dtype, "r", self.offset, shape))
        return np.fromfile(self.path, dtype, math.prod(shape), offset=self.offset).reshape(shape)


class TensorReader:
    """Reads the tensors of one model, whose external data must lie in the model's folder."""

    def __init__(self, model_path: Path | None) -> None:
        self.stored_bytes = 0
        self.versions: list[FileVersion] = []
        """Of the files that hold weights."""
        self._model_path = model_path
        self._files: dict[str, tuple[Path, int]] = {}

    def initializers(self, graph: onnx.GraphProto) -> dict[str, Value]:
        values = [self.value(tensor, tensor.name) for tensor in graph.initializer]
        values += (self.sparse_value(each, each.values.name) for each in graph.sparse_initializer)
        by_name: dict[str, Value] = {}
        for value in values:
            if by_name.setdefault(value.name, value) is not value:
                raise OpfitError(f"Tensor {value.name!r} is defined twice.", EXPORT_AGAIN)
        return by_name

    def value(self, tensor: onnx.TensorProto, name: str) -> Value:
        shape = tuple(tensor.dims)
        is_shape = len(shape) <= limits.MAX_RANK and min(shape, default=0) >= 0
        if tensor.data_type not in _ELEMENT_TYPES or not is_shape:
            raise OpfitError(f"Tensor {name!r} has no valid type or shape.", EXPORT_AGAIN)
        dtype = dtype_of(tensor.data_type)
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            count = math.prod(shape)
            if count > SMALL_BYTES and count > _MOST_IN_A_BYTE * tensor.ByteSize():
                raise _misfit(name)
            read = partial(_decode, tensor, name)
        elif dtype.kind in "fiub":
            extent = self._extent(tensor, name, math.prod(shape) * dtype.itemsize)
            read = partial(extent.read, dtype, shape)
        else:
            read = partial(_decode_packed, tensor, name, self._extent(tensor, name, None))
        value = Value(dtype, shape, name, Constant(read))
        self.stored_bytes += value.nbytes
        return value

    def sparse_value(self, sparse: onnx.SparseTensorProto, name: str) -> Value:
        values, indices = (self.value(part, name).data for part in (sparse.values, sparse.indices))
        if math.prod(sparse.dims) * values.itemsize > limits.MAX_TOTAL_FOLDED_BYTES:
            raise OpfitError(f"Sparse tensor {name!r} is too large.", "Store it as a dense tensor.")
        try:
            dense = np.zeros(tuple(sparse.dims), values.dtype)
            flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
            dense.flat[flat] = values
        except (IndexError, TypeError, ValueError):
            raise OpfitError(f"Sparse tensor {name!r} has bad indices.", EXPORT_AGAIN) from None
        return Value.of(dense, name)

    def _extent(self, tensor: onnx.TensorProto, name: str, needed: int | None) -> Extent:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if location not in self._files:
            self._files[location] = self._find(location)
        path, size = self._files[location]
        numbers = entries.get("offset", "0"), entries.get("length", "0")
        if not all(number.isdecimal() and len(number) < 20 for number in numbers):
            raise OpfitError(f"Tensor {name!r} has a bad offset or length.", EXPORT_AGAIN)
        offset, length = map(int, numbers)
        length = length or (size - offset if needed is None else needed)
        if offset + length > size:
            raise OpfitError(
                f"The data file {location!r} is too short for tensor {name!r}.", EXPORT_AGAIN
            )
        if needed not in (None, length):
            raise _misfit(name)
        return Extent(path, offset, length)

    def _find(self, location: str) -> tuple[Path, int]:
        if self._model_path is None:
            raise OpfitError(
                f"The model keeps its weights in {location!r}, but came without a path.",
                "Pass the model's path, or load it with its external data.",
            )
        folder = self._model_path.absolute().parent
        path = Path(os.path.realpath(folder / location.replace("\0", "")))
        # A model that is itself a link, as in a download cache, has its data beside the target.
        stored = self._model_path.resolve().parent
        # The Hub's cache spreads its files over the subfolders of one marked store.
        homes = folder.resolve(), stored.parent if (stored.parent / _HUB_STORE).exists() else stored
        if not any(path.is_relative_to(home) for home in homes):
            raise OpfitError(
                f"The model's external data {location!r} lies outside the model's folder.",
                "Save the model again with its data file beside it.",
            )
        if not os.path.isfile(path):  # noqa: PTH113 (unlike Path, it takes any name)
            raise OpfitError(
                f"The model's external data file {location!r} is missing.",
                f"Put it in {str(folder)!r}, beside the model.",
            )
        self.versions.append(FileVersion.of(path, status := path.stat()))
        return path, status.st_size


def _decode(tensor: onnx.TensorProto, name: str) -> Array:
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (TypeError, ValueError):
        raise _misfit(name) from None


def _misfit(name: str) -> OpfitError:
    return OpfitError(f"The data of tensor {name!r} does not match its shape.", EXPORT_AGAIN)


def _decode_packed(tensor: onnx.TensorProto, name: str, extent: Extent) -> Array:
    """Types that numpy does not store as ONNX does, such as int4."""
    raw = extent.read(np.dtype("uint8"), (extent.length,)).tobytes()
    inline = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw)
    return _decode(inline, name)
