"""Statistics that take samples one at a time, in memory that does not grow."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from opfit.ir.graph import FLOAT32, Array
from opfit.quantize.heuristics import HEURISTICS
from opfit.quantize.weights.linear import Linear

_DROPPED_BITS = 17
_BINS = 2 ** (32 - _DROPPED_BITS)
_OCTAVES, _CLIPPABLE, _LEAST_WITNESSES = 512, 8, 4

_STEP_ODDS = 12 * 255**2  # A range squared, over the noise of rounding to 8 bits in it.
_ROWS_PER_PRODUCT, _SHORT_ROW = 512, 16


class Histogram:
    """Counts by the leading bits of a float32: 64 bins an octave, so no range is needed first."""

    def __init__(self) -> None:
        self.low, self.high = math.inf, -math.inf
        self._counts = np.zeros(_BINS, FLOAT32)

    def add(self, x: Array) -> None:
        low, high = x.min(initial=math.inf), x.max(initial=-math.inf)
        if not (math.isfinite(low) and math.isfinite(high)):
            x = x[np.isfinite(x)]
            low, high = x.min(initial=math.inf), x.max(initial=-math.inf)
        self.low, self.high = min(self.low, float(low)), max(self.high, float(high))
        self._counts += np.bincount(x.ravel().view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)

    def bins(self) -> tuple[Array, Array]:
        """The centres of the bins that are not empty, ascending, and their counts."""
        filled = np.flatnonzero(self._counts)
        filled = filled[np.argsort(_centres()[filled])]
        return _centres()[filled].clip(self.low, self.high), self._counts[filled].astype(np.float64)


@cache
def _centres() -> Array:
    centres = (np.arange(_BINS, dtype=np.uint32) << _DROPPED_BITS) + (1 << _DROPPED_BITS - 1)
    centres[[0, _BINS // 2]] = 0
    return centres.view(FLOAT32)


class Importance:
    """How much an error matters in a value of each size, relative to the average value."""

    def __init__(self) -> None:
        self._counts, self._squares, self._samples = np.zeros((3, _OCTAVES))

    def add(self, x: Array, gradient: Array) -> None:
        """Only the largest values can be clipped, so only they are sorted into octaves."""
        x, squares = x.ravel(), np.square(gradient, dtype=np.float64).ravel()
        sizes = np.abs(x)
        large = np.flatnonzero(sizes > sizes.max(initial=0) / _CLIPPABLE)
        octaves = _octaves(x[large])
        counts = np.bincount(octaves, minlength=_OCTAVES)
        if 0 < (mean := squares.mean()) < math.inf:
            self._squares += np.bincount(octaves, squares[large], _OCTAVES) / mean
            self._counts += counts
            self._samples += counts > 0

    def of(self, values: Array) -> Array:
        """Values of a size that few samples had count fully, unless the next smaller do not."""
        is_known = self._samples >= _LEAST_WITNESSES
        found = np.where(is_known, self._squares / np.maximum(self._counts, 1), 1)
        found[1:] = np.where(is_known[1:], found[1:], found[:-1])
        return np.asarray(found[_octaves(values)].clip(HEURISTICS.least_importance, 1))


def _octaves(x: Array) -> Array:
    return np.asarray(x.astype(FLOAT32, copy=False).view(np.uint32) >> 23)


class Channels:
    """How large each channel is, and how much noise in it matters."""

    def __init__(self, axis: int, size: int) -> None:
        self.energy = np.zeros(size)
        """The mean square."""
        self.importance = np.zeros(size)
        """What noise of unit variance in each element adds to the outputs' relative noise."""
        self._seen, self._sum, self._squares = np.zeros((3, 2, size))
        """Of each sample's extremes, below zero and above it."""
        self._axis, self._samples, self._gradients, self._values = axis, 0, 0, 0

    def add(self, x: Array) -> None:
        x, others = by_channel(x, self._axis), (0, 2)
        self._samples += 1
        with np.errstate(over="ignore", invalid="ignore"):
            reach = np.array([-x.min(others, initial=0), x.max(others, initial=0)])
            self._seen = np.maximum(self._seen, reach)
            self._sum += reach
            self._squares += np.square(reach, dtype=np.float64)
            self._values += x.size // x.shape[1]
            energy = channel_dots(x, x, 1) * (x.shape[1] / x.size)
            self.energy += (energy - self.energy) / self._samples

    def weigh(self, gradient: Array) -> None:
        found = channel_dots(gradient, gradient, self._axis)
        self._gradients += 1
        self.importance += (np.nan_to_num(found, posinf=0) - self.importance) / self._gradients

    @property
    def reach(self) -> Array:
        """How far below zero and above it to allow for: [2, channels].

        That is where clipping would cost as much as rounding, if the tail is exponential and the
        samples' extremes show how fast it falls.
        """
        mean = self._sum / self._samples
        decay = np.sqrt(np.maximum(self._squares / self._samples - mean**2, 0))
        odds = (
            _STEP_ODDS
            * HEURISTICS.channel_clip_weight
            * decay
            / (self._values * self._seen.sum(axis=0) + 1e-30)
        )
        return np.asarray(self._seen + decay * np.log(np.maximum(odds, 1)))

    @property
    def wary_reach(self) -> Array:
        """A channel that few samples woke may go as far as any but the outliers."""
        steadiness = self._sum.sum(axis=0) / self._samples / (self._seen.sum(axis=0) + 1e-30)
        furthest = np.quantile(self._seen, 0.99, axis=1, keepdims=True)
        return np.asarray(
            np.maximum(furthest * (1 - steadiness) ** HEURISTICS.doubt_power, self.reach)
        )


class Hessian:
    """The mean and the second moments of what a weight matrix multiplies.

    A wide matrix is cut into blocks of columns, and correlations between blocks are left out.
    """

    def __init__(self, layer: Linear) -> None:
        columns = layer.weight.size // layer.weight.shape[layer.weight_axis]
        self.layer = layer
        self._blocks = math.ceil(columns / HEURISTICS.hessian_block)
        self._width = math.ceil(columns / self._blocks)
        self._random = np.random.default_rng(0)
        self._pending: list[Array] = []
        self.rows = 0
        self._sum = np.zeros((layer.groups * self._blocks, self._width))
        self._products = np.zeros((*self._sum.shape, self._width), FLOAT32)

    def blocked(self, matrix: Array) -> Array:
        """[groups, rows, columns] as [groups * blocks, rows, width], filled up with zeros."""
        groups, rows, columns = matrix.shape
        if missing := self._blocks * self._width - columns:
            matrix = np.pad(matrix, [(0, 0), (0, 0), (0, missing)])
        blocks = matrix.reshape(groups, rows, self._blocks, self._width)
        return blocks.swapaxes(1, 2).reshape(-1, rows, self._width)

    def unblocked(self, blocks: Array, columns: int) -> Array:
        rows = blocks.shape[1]
        grouped = blocks.reshape(-1, self._blocks, rows, self._width).swapaxes(1, 2)
        return grouped.reshape(len(grouped), rows, -1)[..., :columns]

    def add(self, x: Array) -> None:
        self._pending.append(self.layer.patches(x, HEURISTICS.hessian_rows, self._random))
        if len(self._pending) * self._pending[0].shape[1] >= _ROWS_PER_PRODUCT:
            self._multiply()

    def finish(self) -> bool:
        """Take in the last rows. False if some were not finite."""
        self._multiply()
        return bool(np.isfinite(self._products).all())

    def _multiply(self) -> None:
        """Multiply the rows gathered so far, which is much quicker than a few at a time."""
        if self._pending:
            rows = np.ascontiguousarray(self.blocked(np.concatenate(self._pending, axis=1)))
            self._pending.clear()
            self.rows += rows.shape[1]
            self._sum += rows.sum(axis=1)
            with np.errstate(over="ignore", invalid="ignore"):
                self._products += rows.swapaxes(1, 2) @ rows

    @property
    def mean(self) -> Array:
        return self._sum / self.rows

    @property
    def second(self) -> Array:
        return self._products / np.float64(self.rows)


def by_channel(x: Array, axis: int) -> Array:
    """As [before, channels, after]."""
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))


def channel_dots(a: Array, b: Array, axis: int) -> Array:
    """The sum of the products in each channel."""
    a, b = by_channel(a, axis), by_channel(b, axis)
    if a.shape[2] <= _SHORT_ROW:
        return np.asarray(np.einsum("bca,bca->c", a, b))
    return np.asarray((a[:, :, None] @ b[..., None]).sum((0, 2, 3)))
