"""What the user reads in an output: its parts, each about its offset, less fills and padding.

One ratio over a whole output is set by its largest numbers. Those may be a mask fill, an offset or
boxes in pixels, and say nothing of the logits, the variation or the scores beside them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opfit.evaluation.metrics import difference
from opfit.evaluation.padding import Padding
from opfit.ir.graph import Array

WHOLE, FILLS = "the whole", "the fills"
_THICK_SLICE = 16
_GAP, _ODDS = 16, 10**5
_LEAST_FILL, _FILL_GAP_OCTAVES = 64, 3
_LEAST_COUNT = 4
_DEAD = 1e-6  # A channel that training turned off: this far below both 1 and the largest.
_DOMINANT_OFFSET = 16
_SPIKY = 10  # A kurtosis. That of normal noise is 3, and 6 behind a Relu.


class Hints(NamedTuple):
    """What the graph and the inputs tell of an output, beyond its numbers."""

    bias: Array | None = None
    """The constant that is added last."""
    has_probabilities: bool = False
    padding: Padding | None = None


class Part(NamedTuple):
    """Some slices along one axis, or with no axis all of them."""

    label: str
    axis: int | None = None
    indices: Array | None = None
    is_probability: bool = False


class Powers(NamedTuple):
    """Sums over each part of one sample, in the order of `Readout.parts`."""

    size: Array
    total: Array
    squares: Array
    """These two are of the reference less its offset."""
    noise: Array

    def signal(self, mean: Array) -> Array:
        """The power about each part's mean."""
        return np.asarray(np.maximum(self.squares - (2 * self.total - self.size * mean) * mean, 0))


@dataclass(frozen=True)
class Readout:
    parts: list[Part] = field(default_factory=lambda: [Part(WHOLE)])
    offset: Array | float = 0.0
    least_fill: float = math.inf
    padding: Padding | None = None

    @classmethod
    def of(cls, stacked: Array, real: Array | bool = True, hints: Hints | None = None) -> Readout:
        """From the reference on some samples, stacked. `real` is False where they are padding.

        With `hints`, rare and small values count as one range, as they do for a user. Without,
        every range is a part, which suits a comparison at 70 dB.
        """
        read = np.isfinite(stacked) & real
        least_fill = _least_fill(np.where(read, stacked, 0))
        if least_fill < math.inf:
            read &= np.abs(stacked) < least_fill
        offset = _offset(stacked, read, hints.bias if hints else None)
        centred = np.where(read, stacked - offset, 0)
        parts = [part for axis in _axes(stacked) for part in _parts(centred, read, axis, hints)]
        is_probability = bool(hints and hints.has_probabilities and _are_unit(stacked[read]))
        parts = parts or [Part(WHOLE, is_probability=is_probability)]
        fills = [Part(FILLS)] * (least_fill < math.inf)
        return cls([*parts, *fills], offset, least_fill, hints.padding if hints else None)

    def powers(self, reference: Array, candidate: Array, feeds: Mapping[str, Array]) -> Powers:
        read, is_fill = self._read_and_fills(reference, feeds)
        error = difference(reference, candidate)
        centred, noise = np.where(read, reference - self.offset, 0), np.where(read, error, 0)
        by_axis: dict[int | None, Array] = {}
        rows = []
        for part in self.parts:
            if part.label == FILLS:  # They only have to stay as huge as they were.
                relative = error[is_fill] / reference[is_fill]
                rows.append([relative.size, 0, relative.size, np.square(relative).sum()])
                continue
            if part.axis not in by_axis:
                count, total, squares = _sums(centred, read, part.axis)
                by_axis[part.axis] = np.array([count, total, squares, _power(noise, part.axis)])
            rows.append(by_axis[part.axis][:, ... if part.indices is None else part.indices].sum(1))
        return Powers(*np.array(rows, np.float64).T)

    def spread(self, weights: Array, reference: Array, feeds: Mapping[str, Array]) -> Array:
        """From a weight for each part, that of each element's error."""
        read, is_fill = self._read_and_fills(reference, feeds)
        found = np.zeros(reference.shape, np.float32)
        for part, weight in zip(self.parts, weights):
            if part.label == FILLS:
                found[is_fill] = weight / np.abs(reference[is_fill])
            else:
                index = ... if part.axis is None else (*[slice(None)] * part.axis, part.indices)
                found[index] = np.maximum(found[index], read[index] * weight)
        return found

    def _read_and_fills(self, reference: Array, feeds: Mapping[str, Array]) -> tuple[Array, Array]:
        read = np.isfinite(reference)
        if self.padding:
            read = read & self.padding.real(feeds, reference.ndim)
        is_fill = read & (np.abs(reference) >= self.least_fill)
        return np.asarray(read & ~is_fill), np.asarray(is_fill)


def _axes(stacked: Array) -> list[int]:
    return [axis for axis in range(1, stacked.ndim) if stacked.shape[axis] > 1 and stacked.size]


def _least_fill(stacked: Array) -> float:
    """A size in the empty stretch between the ordinary values and huge ones, if there is one."""
    sizes = np.abs(stacked)
    if sizes.max(initial=0) < _LEAST_FILL:
        return math.inf
    octaves, counts = np.unique(np.frexp(sizes[sizes > 0])[1], return_counts=True)
    for lower, upper, below in zip(octaves.tolist(), octaves[1:].tolist(), np.cumsum(counts)):
        gap = upper - lower - 1
        is_chance = below * gap * math.log(2) < math.log(_ODDS)
        if gap >= _FILL_GAP_OCTAVES and 2.0**upper > _LEAST_FILL and not is_chance:
            is_huge = sizes >= 2.0 ** (lower + 1)
            # Slices that are huge throughout are a range of their own, as boxes are beside scores.
            shares = (_sums(is_huge, True, axis)[1] * sizes.shape[axis] for axis in _axes(sizes))
            if not any(np.isin(share, (0, sizes.size)).all() for share in shares):
                return float(2.0 ** (lower + 1))
    return math.inf


def _offset(stacked: Array, read: Array, bias: Array | None) -> Array:
    """The bias, if the numbers lie around it, and the mean of each slice that is far from zero."""
    offset = np.zeros((1,) * (stacked.ndim - 1), np.result_type(stacked, np.float32))
    if bias is not None and read.any() and (stacked - bias)[read].std() < stacked[read].std():
        offset = offset + bias
    for axis in _axes(stacked):
        count, mean, variance = _moments(np.where(read, stacked - offset, 0), read, axis)
        is_far = (count >= _LEAST_COUNT) & (mean**2 > _DOMINANT_OFFSET**2 * variance)
        if is_far.any():
            shape = [-1 if other == axis else 1 for other in range(1, stacked.ndim)]
            offset = offset + (mean * is_far).astype(offset.dtype).reshape(shape)
    return offset


def _parts(centred: Array, read: Array, axis: int, hints: Hints | None) -> Iterator[Part]:
    """The groups of slices along an axis, if their ranges differ."""
    count, mean, variance = _moments(centred, read, axis)
    powers = np.where(count >= _LEAST_COUNT, variance, variance + mean**2)
    groups: list[tuple[Array, bool]] = []
    dead = _DEAD**2 * min(powers.max(), 1)
    left = np.flatnonzero(powers > dead if hints else count > 0)
    if hints:
        others = tuple(other for other in range(centred.ndim) if other != axis)
        if hints.has_probabilities:
            is_unit = (centred.min(others) >= -1) & (centred.max(others) <= 1)
            groups, left = [(np.flatnonzero(is_unit), True)], left[~is_unit[left]]
        # A channel that is rarely on has not shown its range. It goes with the largest.
        fourth = _power(np.square(centred, dtype=np.float64), axis)
        is_spiky = fourth > _SPIKY * count * (variance + mean**2) ** 2
        powers = np.where(is_spiky, powers[left].max(initial=0), powers)
    if left.size:
        groups += [(left[group], False) for group in _like_ranges(powers[left], count[left].min())]
    groups = [(np.sort(indices), is_unit) for indices, is_unit in groups if indices.size]
    for indices, is_probability in groups if len(groups) > 1 else ():
        yield Part(_label(indices, axis - 1), axis - 1, indices, is_probability)


def _like_ranges(powers: Array, thickness: float) -> list[Array]:
    """The indices of the slices, grouped by amplitude."""
    order = np.argsort(-powers, kind="stable")
    digits = np.log10(np.maximum(powers[order], np.finfo(np.float64).tiny)) / 2
    if thickness >= _THICK_SLICE:
        starts = np.diff(np.floor(digits[0] - digits)) > 0
    else:  # Chance leaves n numbers below a gap of g about once in g**n times.
        gaps, below = -np.diff(digits), np.arange(len(powers) - 1, 0, -1) * thickness
        starts = (gaps > math.log10(_GAP)) & (gaps * below > math.log10(_ODDS))
    return np.split(order, np.flatnonzero(starts) + 1)


def _label(indices: Array, axis: int) -> str:
    first, last, count = indices[0], indices[-1], len(indices)
    if count == 1:
        return f"slice {first} of axis {axis}"
    if count == last - first + 1:
        return f"slices {first} to {last} of axis {axis}"
    return f"{count} slices of axis {axis}, from {first} to {last}"


def _are_unit(values: Array) -> bool:
    return bool(values.min(initial=0) >= 0 and values.max(initial=0) <= 1)


def _moments(x: Array, read: Array, axis: int) -> tuple[Array, Array, Array]:
    """The count, the mean and the variance of each slice. `x` is zero where it is not read."""
    count, total, squares = _sums(x, read, axis)
    mean = total / np.maximum(count, 1)
    return count, mean, np.maximum(squares / np.maximum(count, 1) - mean**2, 0)


def _sums(x: Array, read: Array | bool, axis: int | None) -> tuple[Array, Array, Array]:
    folded = _folded(x, axis)
    if np.all(read):
        count = np.full(folded.shape[1], folded.size / folded.shape[1])
    else:
        count = _folded(np.broadcast_to(read, x.shape), axis).sum((0, 2), np.float64)
    return count, np.einsum("abc->b", folded, dtype=np.float64), _power(x, axis)


def _power(x: Array, axis: int | None) -> Array:
    # einsum widens a block at a time, so nothing overflows and no copy is made.
    folded = _folded(x, axis)
    powers: Array = np.einsum("abc,abc->b", folded, folded, dtype=np.float64)
    return powers


def _folded(x: Array, axis: int | None) -> Array:
    if axis is None:
        return x.reshape(1, 1, x.size)
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
