"""Measures of how far one array is from another, whole and by parts of unlike range."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opfit.ir.graph import Array
from opfit.results.verification import EXACT_DB

_THICK_SLICE = 16
_GAP, _ODDS = 16, 10**5
_FILL_GAP = 100


def decibels(signal: float, noise: float) -> float:
    """The ratio of two powers, within ±`EXACT_DB`. Noise that is not finite is the worst."""
    if noise == 0:
        return EXACT_DB
    ratio = signal / noise
    return max(-EXACT_DB, min(10 * math.log10(ratio), EXACT_DB)) if ratio > 0 else -EXACT_DB


def sqnr(reference: Array, candidate: Array) -> float:
    """The signal-to-noise ratio in dB."""
    return decibels(_power(reference), _power(difference(reference, candidate)))


def difference(reference: Array, candidate: Array) -> Array:
    """In float32 where both are: subtracting close numbers is exact, and it halves the memory."""
    with np.errstate(over="ignore", invalid="ignore"):
        dtype = np.result_type(reference, candidate, np.float32)
        return np.asarray(np.subtract(candidate, reference, dtype=dtype))


def cosine(reference: Array, candidate: Array) -> float:
    """1 for arrays that point the same way, and for two of nothing but zeros."""
    a, b = (np.asarray(array, np.float64).ravel() for array in (reference, candidate))
    norms = math.sqrt(_power(a)) * math.sqrt(_power(b))
    return _dot(a, b) / norms if norms else float(np.array_equal(a, b))


@dataclass(frozen=True, slots=True)
class SliceGroup:
    """Slices along one axis whose values are of one order of magnitude."""

    axis: int
    indices: Array

    def __str__(self) -> str:
        first, last, count = self.indices.min(), self.indices.max(), len(self.indices)
        if count == 1:
            return f"slice {first} of axis {self.axis}"
        if count == last - first + 1:
            return f"slices {first} to {last} of axis {self.axis}"
        return f"{count} slices of axis {self.axis}, from {first} to {last}"


def slice_groups(reference: Array) -> list[SliceGroup]:
    """The groups along each axis on which ranges differ, as boxes and scores do. Often none."""
    return [
        SliceGroup(axis, np.sort(indices))
        for axis in range(reference.ndim)
        if reference.shape[axis] > 1 and reference.size
        for indices in _like_ranges(_power_along(reference, axis), reference.size)
    ]


def worst_part(reference: Array, candidate: Array, least: float = 0) -> tuple[str, float] | None:
    """The part of its own range with the lowest ratio, and that ratio. None if ranges are alike.

    No part counts as quieter than an amplitude of `least`. Both arrays must be finite.
    """
    error = difference(reference, candidate)
    parts = []

    def measure(label: str, signal: float, noise: float, size: int) -> None:
        parts.append((label, decibels(max(signal, size * least**2), noise)))

    if (rest := _beside_fills(reference)) is not None:
        reference, error = np.where(rest, reference, 0), np.where(rest, error, 0)
        measure("the values far below the largest", _power(reference), _power(error), rest.sum())
    for axis, groups in itertools.groupby(slice_groups(reference), lambda group: group.axis):
        signal, noise = _power_along(reference, axis), _power_along(error, axis)
        for group in groups:
            size = reference.size // len(signal) * len(group.indices)
            measure(str(group), signal[group.indices].sum(), noise[group.indices].sum(), size)
    return min(parts, key=lambda part: part[1], default=None)


def _beside_fills(reference: Array) -> Array | None:
    """Where the ordinary values are, if a wide gap parts them from huge ones such as mask fills."""
    sizes = np.abs(reference)
    peak = sizes.max(initial=0)
    rest: Array = sizes < peak / _FILL_GAP
    ordinary = np.count_nonzero(rest)
    is_chance = ordinary * math.log(_FILL_GAP) < math.log(_ODDS)
    return rest if not is_chance and ordinary == np.count_nonzero(sizes < peak / 2) else None


def _like_ranges(powers: Array, size: int) -> Iterator[Array]:
    """The indices of the slices, grouped by amplitude, if that makes more than one group."""
    order = np.argsort(-powers, kind="stable")
    digits = np.log10(np.maximum(powers[order], np.finfo(np.float64).tiny)) / 2
    if size >= _THICK_SLICE * len(powers):
        starts = np.diff(np.floor(digits[0] - digits)) > 0
    else:  # Chance leaves n numbers below a gap of g about once in g**n times.
        gaps, below = -np.diff(digits), np.arange(len(powers) - 1, 0, -1) * (size // len(powers))
        starts = (gaps > math.log10(_GAP)) & (gaps * below > math.log10(_ODDS))
    if starts.any():
        yield from np.split(order, np.flatnonzero(starts) + 1)


def _power_along(array: Array, axis: int) -> Array:
    folded = array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)
    powers: Array = np.einsum("abc,abc->b", folded, folded, dtype=np.float64)
    return powers


def _power(array: Array) -> float:
    return _dot(np.ravel(array), np.ravel(array))


def _dot(a: Array, b: Array) -> float:
    # einsum widens a block at a time, so nothing overflows and no copy is made.
    return float(np.einsum("a,a->", a, b, dtype=np.float64))
