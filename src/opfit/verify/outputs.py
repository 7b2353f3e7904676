"""Whether one output matches the original's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opfit.evaluation.metrics import decibels, difference, sqnr
from opfit.evaluation.readout import Readout
from opfit.ir.graph import Array
from opfit.results.verification import EXACT_DB, Outcome, OutputCheck

FLOAT_FLOOR, COARSE_FLOOR = 70.0, 40.0
# What rounding leaves of a saturated Sigmoid or Tanh. Quiet parts are not held to less than this.
_ROUNDING_AT_ONE = {FLOAT_FLOOR: 3e-7, COARSE_FLOOR: 3e-4}
_NOISE_MARGIN = 4
_ULPS = 16  # What a long sum may lose of a large offset, in units of that rounding.


def as_array(output: Any) -> Array:
    """A tensor as it is; a sequence, a map or an empty optional as its contents in a row."""
    if isinstance(output, np.ndarray):
        return output
    if isinstance(output, Mapping):
        return np.array([output[key] for key in sorted(output)])
    parts = [as_array(part).ravel() for part in output or ()]
    return np.concatenate(parts) if parts else np.zeros(0)


def has_nan(outputs: Mapping[str, Any]) -> bool:
    arrays = map(as_array, outputs.values())
    return any(array.dtype.kind == "f" and math.isnan(array.max(initial=0)) for array in arrays)


def why_uninformative(references: Sequence[Array]) -> str | None:
    """Why agreeing with an output's values, one array for each input tried, would prove nothing."""
    usable = [
        array
        for array in references
        if (np.isfinite(array).any() if array.dtype.kind == "f" else array.size)
    ]
    if not usable:
        is_empty = not any(array.size for array in references)
        return f"the original's is {'empty' if is_empty else 'not finite'} on every input tried"
    first, *others = usable
    if others:
        varies = not all(np.array_equal(first, other, first.dtype.kind == "f") for other in others)
    else:
        varies = (first != first.flat[0]).any()
    return None if varies else "the original's is constant on every input tried"


def check_output(
    name: str,
    reference: Array,
    candidate: Array,
    floor: float,
    *,
    out_of_domain: bool = False,
    noise: Array | None = None,
) -> OutputCheck:
    """Compare on one input.

    On an input that is `out_of_domain`, only what is finite on both sides counts. `noise` is how
    far each element of the original jumps when its inputs move by a rounding error.
    """
    if (reference.dtype, reference.shape) != (candidate.dtype, candidate.shape):
        expected, got = (f"{a.dtype}{list(a.shape)}" for a in (reference, candidate))
        return OutputCheck(name, "mismatch", detail=f"it is {got}, not {expected}")
    if reference.dtype.kind != "f":
        return _check_equal(name, reference, candidate, noise)
    size, left_out = reference.size, []
    finite = np.isfinite(reference)
    compared = finite & np.isfinite(candidate)
    if not compared.all():
        disagree = ~compared & ~np.isnan(reference) & (reference != candidate)
        if not out_of_domain and (count := np.count_nonzero(disagree)):
            detail = f"{count} of {size} values are infinite or NaN on one side only"
            return OutputCheck(name, "mismatch", detail=detail)
        if not compared.any():
            return OutputCheck(name, "unproven", detail="the original's is not finite")
        left_out.append(f"{size - np.count_nonzero(compared)} of {size} values are not finite")
        reference, candidate = np.where(compared, reference, 0), np.where(compared, candidate, 0)
    if np.array_equal(reference, candidate):
        return OutputCheck(name, "match", EXACT_DB, 0.0, _leaving_out(left_out))
    error = np.abs(difference(reference, candidate))
    if noise is not None:
        # An element's own few trials may all have come out small, hence the median.
        allowed = _NOISE_MARGIN * np.maximum(noise, np.median(noise))
        if sqnr(reference, reference + noise) < min(sqnr(reference, candidate), floor):
            allowed *= _NOISE_MARGIN  # As a whole, the original jumps further than we are from it.
        excused = (error > 0) & (error <= allowed)
        candidate, error = np.where(excused, reference, candidate), np.where(excused, 0, error)
        unsettled = np.count_nonzero(excused & (noise > np.abs(reference) * _amplitude(floor)))
        if unsettled > size / 2 and _rate(reference, candidate, floor)[1] is None:
            return OutputCheck(name, "unproven", detail="the original's is mostly rounding noise")
        if count := np.count_nonzero(excused):
            left_out.append(f"{count} of {size} values differ by the original's own rounding")
    ratio, shortfall = _rate(reference, candidate, floor)
    outcome: Outcome = "mismatch" if shortfall else "match"
    return OutputCheck(
        name, outcome, ratio, float(error.max()), shortfall or _leaving_out(left_out)
    )


def _rate(reference: Array, candidate: Array, floor: float) -> tuple[float, str | None]:
    """The ratio over the whole, and what falls short of the floor."""
    ratio = sqnr(reference, candidate)
    if ratio < floor:
        return ratio, f"it reaches {ratio:.1f} dB, under the {floor:g} dB required"
    label, worst = _worst_part(reference, candidate, floor)
    if worst < floor:
        return ratio, f"it reaches {worst:.1f} dB in {label}, under the {floor:g} dB required"
    return ratio, None


def _worst_part(reference: Array, candidate: Array, floor: float) -> tuple[str, float]:
    """No part is held to less than the rounding of its own numbers, or of those near 1."""
    reference, candidate = (
        x.astype(np.result_type(x, np.float32), copy=False) for x in (reference, candidate)
    )
    readout = Readout.of(reference[np.newaxis])
    powers = readout.powers(reference, candidate, {})
    plain = (
        replace(readout, offset=0.0).powers(reference, reference, {})
        if np.any(readout.offset)
        else powers
    )
    allowance = (_ROUNDING_AT_ONE[floor] / _amplitude(floor)) ** 2
    scale = min(1.0, float(max(reference.max(), -reference.min())))
    least = np.maximum(
        min(_ULPS**2 * allowance, 1) * plain.squares, allowance * powers.size * scale**2
    )
    signal = np.maximum(powers.signal(powers.total / np.maximum(powers.size, 1)), least)
    ratios = map(decibels, signal.tolist(), powers.noise.tolist())
    return min(zip((part.label for part in readout.parts), ratios), key=lambda pair: pair[1])


def _check_equal(name: str, reference: Array, candidate: Array, noise: Array | None) -> OutputCheck:
    differs = reference != candidate
    count, size = np.count_nonzero(differs), reference.size
    if not count:
        return OutputCheck(name, "match")
    if noise is None or (differs & (noise == 0)).any():
        return OutputCheck(name, "mismatch", detail=f"{count} of {size} values differ")
    if count > size / 2:
        return OutputCheck(name, "unproven", detail="the original's is mostly near-ties")
    return OutputCheck(name, "match", detail=_leaving_out([f"{count} of {size} are near-ties"]))


def _amplitude(decibels: float) -> float:
    return math.pow(10, -decibels / 20)


def _leaving_out(reasons: Sequence[str]) -> str:
    return f"left out: {'; '.join(reasons)}" if reasons else ""
