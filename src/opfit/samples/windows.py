"""Parts of arrays that may reach past their ends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from opfit.ir.graph import Array


def window(array: Array, axis: int, start: int, size: int) -> Array:
    """`size` positions from `start` on, with zeros where the array has none."""
    source = np.moveaxis(array, axis, 0)
    result = np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
    inside = source[max(start, 0) : max(start + size, 0)]
    np.moveaxis(result, axis, 0)[max(-start, 0) :][: len(inside)] = inside
    return result


def along(
    tensors: Mapping[str, Array], axes: Mapping[str, Sequence[int]], size: int
) -> dict[str, Array]:
    """The tensors, with some of their axes cut off or filled up with zeros to one size."""
    result = dict(tensors)
    for name, each in axes.items():
        for axis in each:
            result[name] = window(result[name], axis, 0, size)
    return result


def resized(array: Array, shape: Sequence[int], repeats: bool = False) -> Array:
    """Cut off at the end of each axis, or filled up there with zeros or with itself."""
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            wrapped = repeats and array.size
            array = (
                array.take(np.arange(size), axis, mode="wrap")
                if wrapped
                else window(array, axis, 0, size)
            )
    return array
