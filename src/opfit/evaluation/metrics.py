"""Measures of how far one array is from another."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from opfit.ir.graph import Array
from opfit.results.verification import EXACT_DB


def decibels(signal: float, noise: float) -> float:
    """The ratio of two powers, within ±`EXACT_DB`. Noise that is not finite is the worst."""
    if noise == 0:
        return EXACT_DB
    ratio = signal / noise
    return max(-EXACT_DB, min(10 * math.log10(ratio), EXACT_DB)) if ratio > 0 else -EXACT_DB


def sqnr(reference: Array, candidate: Array) -> float:
    """The signal-to-noise ratio in dB."""
    return decibels(power(reference), power(difference(reference, candidate)))


def difference(reference: Array, candidate: Array) -> Array:
    """In float32 where both are: subtracting close numbers is exact, and it halves the memory."""
    with np.errstate(over="ignore", invalid="ignore"):
        dtype = np.result_type(reference, candidate, np.float32)
        return np.asarray(np.subtract(candidate, reference, dtype=dtype))


def cosine(reference: Array, candidate: Array) -> float:
    """1 for arrays that point the same way, and for two of nothing but zeros."""
    return joint_cosine([(reference, candidate)])


def joint_cosine(pairs: Iterable[tuple[Array, Array]]) -> float:
    """Of all the references as one vector, and all the candidates. Infinities are left out."""
    sums = np.zeros(3)
    for pair in pairs:
        a, b = (np.nan_to_num(np.asarray(x, np.float64), posinf=0, neginf=0).ravel() for x in pair)
        sums += _dot(a, b), power(a), power(b)
    norms = math.sqrt(sums[1]) * math.sqrt(sums[2])
    return float(sums[0] / norms if norms else not sums.any())


def power(array: Array) -> float:
    return _dot(np.ravel(array), np.ravel(array))


def _dot(a: Array, b: Array) -> float:
    # einsum widens a block at a time, so nothing overflows and no copy is made.
    return float(np.einsum("a,a->", a, b, dtype=np.float64))
