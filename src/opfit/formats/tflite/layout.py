"""The order in which a tensor's axes are stored: TFLite's images are NHWC, and ONNX's NCHW."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

from opfit.ir.shape_inference import ShapeError
from opfit.ir.views import REMEMBERED, Shape, View

Order: TypeAlias = Sequence[int]
"""A tensor's axes, outermost first."""


def channels_first(rank: int) -> Order:
    return (0, rank - 1, *range(1, rank - 1))


def inverse(order: Order) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


@lru_cache(REMEMBERED)
def transposing(shape: Shape, order: tuple[int, ...]) -> View:
    return View.transposing(shape, order)


def stored_order(view: View, source_shape: Shape) -> list[int]:
    """The order in which a view can be read without moving it, if there is one."""
    order = list(range(len(view.shape)))
    permutation = view.as_permutation(source_shape)
    if permutation and tuple(source_shape[axis] for axis in permutation) == view.shape:
        return list(inverse(permutation))
    groups = view.grouped(view.shape)
    if groups is None or any(len(group) > 1 for group in groups):
        return order
    long = sorted((axis for axis in order if groups[axis]), key=lambda a: -groups[a][0].stride)
    return [long.pop(0) if groups[axis] else axis for axis in order]


def position(order: Order, axis: int) -> int:
    """Where an axis is stored. A negative one counts from the end."""
    if not -len(order) <= axis < len(order):
        raise ShapeError(f"there is no axis {axis}")
    return order.index(axis % len(order))
