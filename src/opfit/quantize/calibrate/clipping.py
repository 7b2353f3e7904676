"""Trading the error from clipping against that from rounding, on a histogram."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from opfit.ir.graph import FLOAT32, Array

Curve: TypeAlias = Callable[[Array], Array]

_FRACTIONS = 2 ** -np.linspace(0, 8, 129)
_STEPS = 255
_TAIL_VALUES = 32


def tail_allowance(descending: Array, counts: Array, span: float) -> float:
    """How far past the largest value clipping costs as much as rounding, in an exponential tail."""
    total = counts.sum()
    ranks = np.arange(min(_TAIL_VALUES, max(total // 4, 2)))
    largest = descending.take(np.searchsorted(np.cumsum(counts), ranks, "right"), mode="clip")
    decay = float(largest[:-1].mean() - largest[-1])
    return decay * math.log(max(12 * _STEPS**2 * decay / (total * span), 1))


@np.errstate(all="ignore")
def least_error_range(
    centres: Array,
    counts: Array,
    low: float,
    high: float,
    curve: Curve | None,
    clip_weight: float,
    importances: Array | None,
) -> tuple[float, float]:
    """The range with the least squared error after the curve that reads the tensor.

    `importances` says how much a small error matters in each bin.
    """

    def through(x: Array) -> Array:
        return (np.nan_to_num(curve(x.astype(FLOAT32))) if curve else x).astype(np.float64)

    def tail(limits: Array, sign: int) -> tuple[Array, Array]:
        """For each limit: the error of the bins beyond it, and what they no longer round."""
        places = np.searchsorted(-sign * centres[::-sign], -sign * limits)

        def beyond(terms: Array) -> Array:
            return np.asarray(np.append(0, terms[::-sign].cumsum())[places])

        def squared_errors(weights: Array) -> Array:
            zeroth, first, second = (beyond(weights * exact**power) for power in range(3))
            return np.asarray(np.maximum(second - 2 * ends * first + ends**2 * zeroth, 0))

        ends = through(limits)
        errors = squared_errors(counts)
        if importances is not None:
            # Huge values matter little ahead of a normalization, which divides by them. Cut to a
            # fraction, they leave the rest too large by its inverse.
            errors = np.fmin(errors, squared_errors(counts * importances * exact**2) / ends**2)
        return clip_weight * errors, beyond(exposed)

    lows, highs = np.append(low * _FRACTIONS, 0), np.append(high * _FRACTIONS, 0)
    exact, nudge = through(centres), np.maximum(np.abs(centres), 1e-30) / 64
    slopes = (through(centres + nudge) - through(centres - nudge)) / (2 * nudge)
    exposed = np.where(centres == 0, 0, counts * slopes**2)  # Zero is always held exactly.
    (under, spared_under), (over, spared_over) = tail(lows, -1), tail(highs, 1)
    inside = np.maximum(exposed.sum() - spared_under[:, None] - spared_over, 0)
    errors = under[:, None] + over + ((highs - lows[:, None]) / _STEPS) ** 2 / 12 * inside
    best_low, best_high = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[best_low]), float(highs[best_high])
