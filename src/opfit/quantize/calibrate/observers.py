"""Statistics that take samples one at a time, in memory that does not grow."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from opfit.ir.graph import FLOAT32, Array
from opfit.quantize.weights.linear import Linear

_DROPPED_BITS = 17
_BINS = 2 ** (32 - _DROPPED_BITS)
_DOUBT_POWER = 8
_MAX_BLOCK = 1536
_PLACES_PER_SAMPLE = 256
_ROWS_PER_PRODUCT = 512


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


class Channels:
    """How large each channel is."""

    def __init__(self, axis: int, size: int) -> None:
        self.energy = np.zeros(size)
        """The mean square."""
        self._reach, self._usual_reach = np.zeros((2, size)), np.zeros((2, size))
        self._axis, self._samples = axis, 0

    def add(self, x: Array) -> None:
        others = tuple(axis for axis in range(x.ndim) if axis != self._axis)
        self._samples += 1
        with np.errstate(over="ignore", invalid="ignore"):
            reach = np.array([-x.min(others, initial=0), x.max(others, initial=0)])
            self._reach = np.maximum(self._reach, reach)
            self._usual_reach += (reach - self._usual_reach) / self._samples
            self.energy += (np.square(x).mean(others) - self.energy) / self._samples

    @property
    def reach(self) -> Array:
        """How far below zero and above it to allow for: [2, channels].

        A channel that few samples woke may go as far as any but the outliers.
        """
        steadiness = self._usual_reach.sum(axis=0) / (self._reach.sum(axis=0) + 1e-30)
        furthest = np.quantile(self._reach, 0.99, axis=1, keepdims=True)
        margin: Array = furthest * (1 - steadiness) ** _DOUBT_POWER
        return margin.clip(min=self._reach)


class Hessian:
    """The mean and the second moments of what a weight matrix multiplies.

    A wide matrix is cut into blocks of columns, and correlations between blocks are left out.
    """

    def __init__(self, layer: Linear) -> None:
        columns = layer.weight.size // layer.weight.shape[layer.weight_axis]
        self._layer = layer
        self._blocks = math.ceil(columns / _MAX_BLOCK)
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
        self._pending.append(self._layer.patches(x, _PLACES_PER_SAMPLE, self._random))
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
