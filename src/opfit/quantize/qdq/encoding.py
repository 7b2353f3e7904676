"""How one tensor is stored: a number type, and for integers a scale and a zero point."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from opfit.ir.graph import BFLOAT16, FLOAT32, FLOATS, Array, DType
from opfit.targets.schemes import Format

# For a tensor of zeros. The product of two such scales, a bias's, is still a normal float32.
_LEAST_SCALE = 2.0**-40


@dataclass(frozen=True, eq=False)
class Encoding:
    """A number is `(code - zero_point) * scale`. Both are vectors if there is an `axis`."""

    dtype: DType
    scale: Array = field(default_factory=lambda: np.ones((), FLOAT32))
    zero_point: Array = field(default_factory=lambda: np.zeros((), np.int64))
    axis: int | None = None

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @cached_property
    def steps(self) -> tuple[Array, Array]:
        """The least and the greatest number that it holds, in steps from zero."""
        codes = np.iinfo(self.dtype)
        return codes.min - self.zero_point, codes.max - self.zero_point

    def equals(self, other: Encoding) -> bool:
        own, others = ((each.scale, each.zero_point) for each in (self, other))
        return self.dtype == other.dtype and np.array_equal(own, others)

    def shifted_to(self, dtype: DType) -> Encoding:
        """The same numbers in an integer type of the same width."""
        shift = np.iinfo(dtype).min - np.iinfo(self.dtype).min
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
        return np.asarray(steps + self.spread(self.zero_point, x.ndim), self.dtype)

    def rounded(self, x: Array) -> Array:
        """The float32 numbers that `x` reads back as."""
        if self.is_float:
            return self.codes(x).astype(FLOAT32)
        steps = self._in_steps(x)
        steps *= self.spread(self.scale, x.ndim)
        return steps

    @np.errstate(over="ignore")
    def _in_steps(self, x: Array) -> Array:
        low, high = (self.spread(limit.astype(x.dtype), x.ndim) for limit in self.steps)
        steps = np.asarray(x / self.spread(self.scale, x.ndim))
        return np.asarray(np.rint(steps, out=steps).clip(low, high, out=steps))


def dtype_for(form: Format) -> DType:
    return BFLOAT16 if form.type == "bfloat16" else np.dtype(form.type)


def encode_range(
    form: Format, low: Any, high: Any, axis: int | None = None, least_scale: Any = 0.0
) -> Encoding:
    """The encoding that a format's rule gives a range, or a range for each channel."""
    dtype = dtype_for(form)
    if form.is_float:
        return Encoding(dtype)
    codes = np.iinfo(dtype)
    low = np.asarray(low, np.float64)
    high = np.maximum(np.maximum(high, low + form.min_range), 0)
    low = np.minimum(low, 0)
    floor = np.maximum(least_scale, _LEAST_SCALE)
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
    low = data.min(others, initial=0, where=finite)
    return encode_range(form, low, data.max(others, initial=0, where=finite), axis, least_scale)
