"""How one tensor is stored: a number type, and for integers a scale and a zero point."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from opfit.ir.graph import FLOAT32, FLOATS, Array, DType
from opfit.targets.schemes import Format

# For a tensor of zeros. The product of two such scales, a bias's, is still a normal float32.
LEAST_SCALE = 2.0**-40
_FRACTIONS, _ERROR_POWER = (1.0, 0.85, 0.7, 0.55), 3


iinfo: Callable[[DType], Any] = ml_dtypes.iinfo  # numpy's own knows no int4.


@dataclass(frozen=True, eq=False)
class Encoding:
    """A number is `(code - zero_point) * scale`. Both are vectors if there is an `axis`."""

    dtype: DType
    scale: Array = field(default_factory=lambda: np.ones((), FLOAT32))
    zero_point: Array = field(default_factory=lambda: np.zeros((), np.int64))
    axis: int | None = None
    token_axis: int | None = None
    """If set, the scale is found at run time, from the largest size along this axis."""

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize if self.is_float else int(iinfo(self.dtype).bits)

    @property
    def is_signed(self) -> bool:
        return self.is_float or iinfo(self.dtype).min < 0

    @cached_property
    def steps(self) -> tuple[Array, Array]:
        """The least and the greatest number that it holds, in steps from zero."""
        codes = iinfo(self.dtype)
        return codes.min - self.zero_point, codes.max - self.zero_point

    def equals(self, other: Encoding) -> bool:
        own, others = ((each.scale, each.zero_point) for each in (self, other))
        return self.dtype == other.dtype and np.array_equal(own, others)

    def shifted_to(self, dtype: DType) -> Encoding:
        """The same numbers in an integer type of the same width."""
        shift = iinfo(dtype).min - iinfo(self.dtype).min
        return Encoding(dtype, self.scale, np.asarray(self.zero_point + shift), self.axis)

    def spread(self, parameter: Array, rank: int) -> Array:
        """A scale or the like, shaped to broadcast against the tensor."""
        if self.axis is None:
            return parameter
        return parameter.reshape([-1 if axis == self.axis else 1 for axis in range(rank)])

    def codes(self, x: Array) -> Array:
        """What is stored for `x`."""
        if self.is_float:
            with np.errstate(over="ignore"):
                return x.astype(self.dtype)
        steps = self._in_steps(x.astype(np.float64))
        codes = np.asarray(steps + self.spread(self.zero_point, x.ndim))
        return (codes if self.bits >= 8 else codes.astype(np.int8)).astype(self.dtype)

    def rounded(self, x: Array) -> Array:
        """The float32 numbers that `x` reads back as."""
        if self.is_float:
            return self.codes(x).astype(FLOAT32)
        if self.token_axis is not None:
            peaks = np.abs(x).max(self.token_axis, keepdims=True)
            scale = np.maximum(peaks / np.float32(self.steps[1]), np.float32(LEAST_SCALE))
            return np.asarray(np.rint(x / scale) * scale)
        steps = self._in_steps(x)
        steps *= self.spread(self.scale, x.ndim)
        return steps

    @np.errstate(over="ignore")
    def _in_steps(self, x: Array) -> Array:
        low, high = (self.spread(limit.astype(x.dtype), x.ndim) for limit in self.steps)
        steps = np.asarray(x / self.spread(self.scale, x.ndim))
        return np.asarray(np.rint(steps, out=steps).clip(low, high, out=steps))


def dtype_for(form: Format) -> DType:
    return np.dtype(form.type)  # Importing ml_dtypes has taught numpy the narrow types' names.


def encode_range(
    form: Format, low: Any, high: Any, axis: int | None = None, least_scale: Any = 0.0
) -> Encoding:
    """The encoding that a format's rule gives a range, or a range for each channel."""
    dtype = dtype_for(form)
    if form.is_float:
        return Encoding(dtype)
    codes = iinfo(dtype)
    low = np.asarray(low, np.float64)
    high = np.maximum(np.maximum(high, low + form.min_range), 0)
    low = np.minimum(low, 0)
    floor = np.maximum(least_scale, LEAST_SCALE)
    zero_point = np.zeros(low.shape)
    match form.rule:
        case "affine":
            count = codes.max - codes.min
            width = np.maximum(high - low, floor * count)
            scale, zero_point = width / count, codes.min - np.rint(low / width * count)
        case "symmetric":
            scale = np.maximum(np.maximum(high, -low) / codes.max, floor)
        case "symmetric-full":
            scale = np.maximum(np.maximum(high / codes.max, low / codes.min), floor)
        case "fixed-point":
            scale = 2 ** np.ceil(np.log2(np.maximum(np.maximum(high, -low) / -codes.min, floor)))
    return Encoding(dtype, np.asarray(scale, FLOAT32), np.asarray(zero_point, np.int64), axis)


def encode_constant(
    form: Format, data: Array, axis: int | None = None, least_scale: Any = 0.0
) -> Encoding:
    """The encoding of known data. `axis` has its channels, should the format ask for them."""
    if not form.per_channel or axis is None:
        axis, least_scale = None, np.max(least_scale)
    others = tuple(other for other in range(data.ndim) if other != axis)
    finite = np.isfinite(data)
    low, high = (pick(data, others, initial=0, where=finite) for pick in (np.min, np.max))
    if form.bits < 8:  # With so few codes, it pays to clip the largest weights.
        tried = [encode_range(form, low * x, high * x, axis, least_scale) for x in _FRACTIONS]
        errors = [(np.abs(each.rounded(data) - data) ** _ERROR_POWER).sum(others) for each in tried]
        best = np.take(_FRACTIONS, np.argmin(errors, axis=0))
        low, high = low * best, high * best
    return encode_range(form, low, high, axis, least_scale)
