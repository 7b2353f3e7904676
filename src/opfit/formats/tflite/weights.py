"""A constant tensor's data, from the ways in which TFLite stores it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opfit import limits
from opfit.errors import OpfitError
from opfit.formats.onnx.tensors import Extent
from opfit.formats.tflite.flatbuffer import Table
from opfit.formats.tflite.schema import INT4
from opfit.ir.graph import INT32, INT64, Array, DType

CONVERT_AGAIN = "Convert or download the model again."
_BYTE = np.dtype("int8")
_INDEX_TYPES: dict[int, DType] = {1: INT32, 2: np.dtype("uint16"), 3: np.dtype("uint8")}
"""By `SparseIndexVector`."""


class Level(NamedTuple):
    """One axis of a sparse tensor: dense, or compressed as the rows of a CSR matrix are."""

    size: int
    segments: Array | None
    indices: Array


class Sparsity(NamedTuple):
    order: Sequence[int]
    """The axis of each level. Those past the tensor's rank run within a block."""
    blocked: Sequence[int]
    """The tensor's axis that each of the block's lies along."""
    levels: Sequence[Level]

    @classmethod
    def of(cls, table: Table) -> Sparsity:
        levels = [
            Level(
                level.number(1, "i"),
                _index_vector(level, 2) if level.number(0, "b") else None,
                _index_vector(level, 4),
            )
            for level in table.tables(2)[: 2 * limits.MAX_RANK]
        ]
        return cls(table.numbers(0, "i"), table.numbers(1, "i"), levels)


def _index_vector(level: Table, field: int) -> Array:
    dtype, vector = _INDEX_TYPES.get(level.number(field, "B"), INT32), level.table(field + 1)
    return np.frombuffer(vector.raw(0, dtype.itemsize) if vector else b"", dtype)


def byte_count(dtype: DType, count: int) -> int:
    return (count + 1) // 2 if dtype == INT4 else count * dtype.itemsize


def dense(name: str, extent: Extent, dtype: DType, shape: tuple[int, ...]) -> Array:
    if dtype.kind == "O":
        return _strings(name, extent.read(_BYTE, (extent.length,)).tobytes(), shape)
    if dtype != INT4:
        return extent.read(dtype, shape)
    pairs = extent.read(_BYTE, (extent.length,))
    codes = np.stack([pairs << 4 >> 4, pairs >> 4], -1)  # The low half comes first.
    return codes.ravel()[: math.prod(shape)].reshape(shape)


def _strings(name: str, data: bytes, shape: tuple[int, ...]) -> Array:
    """A count, then where each string begins and the last ends, then their bytes."""
    try:
        bounds = np.frombuffer(data, INT32, math.prod(shape) + 1, INT32.itemsize)
    except ValueError:
        raise OpfitError(f"Tensor {name!r} has too few strings.", CONVERT_AGAIN) from None
    words = [data[start:end].decode(errors="replace") for start, end in itertools.pairwise(bounds)]
    return np.array(words, object).reshape(shape)


def densified(
    name: str, extent: Extent | None, dtype: DType, shape: tuple[int, ...], sparsity: Sparsity
) -> Array:
    if byte_count(dtype, math.prod(shape)) > limits.MAX_TOTAL_FOLDED_BYTES:
        raise OpfitError(f"Sparse tensor {name!r} is too large.", "Store it as a dense tensor.")
    try:
        positions = _positions(shape, sparsity)
        result = np.zeros(math.prod(shape), _BYTE if dtype == INT4 else dtype)
        if byte_count(dtype, positions.size) > (extent.length if extent else 0):
            raise ValueError
        if extent:
            result[positions] = dense(name, extent, dtype, positions.shape)
    except (LookupError, ValueError):
        raise OpfitError(f"Sparse tensor {name!r} has bad indices.", CONVERT_AGAIN) from None
    return result.reshape(shape)


def _positions(shape: Sequence[int], sparsity: Sparsity) -> Array:
    """Where in the dense tensor each stored element belongs."""
    rank, by_axis = len(shape), dict(zip(sparsity.order, sparsity.levels, strict=True))
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner, axis in enumerate(sparsity.blocked, start=rank):
        strides.append(strides[axis])
        strides[axis] *= by_axis[inner].size
    positions = np.zeros(1, INT64)
    for axis, (size, segments, indices) in by_axis.items():
        counts = (
            np.full(positions.size, size) if segments is None else np.diff(segments.astype(INT64))
        )
        if counts.sum() > math.prod(shape):
            raise ValueError
        if segments is None:
            indices = np.tile(np.arange(size), positions.size)
        positions = positions.repeat(counts.astype(INT64)) + indices.astype(INT64) * strides[axis]
    return positions
