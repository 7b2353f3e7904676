"""Seeded inputs that are made to expose a wrong rewrite."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opfit.analysis.finite import guarded_inputs
from opfit.analysis.input_roles import Role, role_of
from opfit.analysis.work import elements, sizes
from opfit.ir.graph import FLOATS, Array, DType, Graph, Value
from opfit.ir.types import value_of_type

_SCALES = (1.0, 3.0, 0.3)
_ZERO_SHARE, _OUTLIER_SHARE, _OUTLIER_GAIN = 0.05, 0.02, 6
_INTEGER_RANGE, _LARGEST_COUNT = 100, 8
_LEAST_IMAGE_SIDE = 16
_WORDS = np.array(["", "a", "fit", "model", "Edge case"], object)


class Style(enum.Enum):
    """From the most telling to the most widely accepted."""

    SIGNED = enum.auto()
    """Both signs, exact zeros and a few outliers."""
    GUARDED = enum.auto()
    """Without zeros, and positive where an input leads straight to a Log or a root."""
    POSITIVE = enum.auto()
    """Floats between 0 and 1, integers from 1."""
    PLAIN = enum.auto()
    """Floats from 1, integers 0 or 1."""


class Prober:
    """Makes values for some tensors of a graph, by the name under which each is fed."""

    def __init__(self, graph: Graph, fed: Mapping[str, Value]) -> None:
        self._fed = {name: (value, role_of(graph, value)) for name, value in fed.items()}

        self._guarded = [name for name, value in fed.items() if value in guarded_inputs(graph)]

    def probe(self, index: int, style: Style = Style.SIGNED) -> dict[str, Any]:
        """The same index always gives the same values."""
        return {
            name: _fill(value, role, _Draw(index, position, style))
            for position, (name, (value, role)) in enumerate(self._fed.items())
        }

    def guarded_probes(self) -> Iterator[dict[str, Any]]:
        """With infinities, then with NaN, in the inputs that the model guards against those."""
        for index, specials in enumerate(((np.inf, -np.inf), (np.nan,)) if self._guarded else ()):
            probe = self.probe(index)
            for name in self._guarded:
                probe[name].flat[:: max(probe[name].size // 3, 2)] = specials
            yield probe


def plain_probes(graph: Graph, count: int = 7) -> list[dict[str, Any]]:
    """Stand-ins for real samples: at a scale of 1, and positive where the model needs that.

    A colour image lies between 0 and 1, which every usual way of scaling pixels allows.
    """
    prober, images = (
        Prober(graph, graph.inputs),
        [each for each in graph.inputs.items() if _is_colour_image(each[1])],
    )
    return [
        prober.probe(index * len(_SCALES), Style.GUARDED)
        | {name: _picture(x, [index, place]) for place, (name, x) in enumerate(images)}
        for index in range(count)
    ]


def _picture(x: Value, seed: list[int]) -> Array:
    """As much detail at each scale, as photos have. White noise looks the same to a network."""
    random, shape = np.random.default_rng(seed), x.shape
    sides = (2, 3) if shape[1] == 3 else (1, 2)
    total = np.zeros(shape, np.float32)
    for octave in range(max(shape[axis] for axis in sides).bit_length() + 1):
        cells = [np.arange(size) >> octave * (axis in sides) for axis, size in enumerate(shape)]
        total += random.standard_normal([each[-1] + 1 for each in cells], np.float32)[
            np.ix_(*cells)
        ]
    return np.asarray((total - total.min()) / np.ptp(total), x.dtype)


def _is_colour_image(x: Value) -> bool:
    if x.dtype not in FLOATS or not x.static or x.rank != 4:
        return False
    fewest, *sides = sorted(x.shape[1:])
    return x.size > 0 and fewest == 3 != x.shape[2] and min(sides) >= _LEAST_IMAGE_SIDE


class _Draw:
    """The random numbers for one tensor of one probe."""

    def __init__(self, index: int, position: int, style: Style) -> None:
        self._random = np.random.default_rng([index, position])
        self._index = index
        self._style = style

    def tries_a_mask(self, value: Value, role: Role) -> bool:
        """A wide integer of no known use is often a mask, so every third probe takes it for one."""
        is_wide = value.dtype.kind == "i" and value.dtype.itemsize > 1 and elements(value) > 1
        return is_wide and not role.is_count and self._index % 3 == 1

    def mask(self, shape: tuple[int, ...]) -> Array:
        """No row is all padding. Probes pad on the left and on the right in turn, left first."""
        mask = np.array(self._random.random(shape) < 0.75)
        if mask.size == 1:
            mask[...] = self._index % 2 == 0
        elif mask.size:
            rows = mask.reshape(-1, next(size for size in reversed(shape) if size > 1))
            real, padded = (0, -1) if self._index % 2 else (-1, 0)
            rows[:, real], rows[0, padded] = True, False
        return mask

    def floats(self, shape: tuple[int, ...], role: Role) -> Array:
        chance = self._random.random(shape, np.float32).ravel()
        if self._style is Style.PLAIN:
            return 1 + 9 * chance
        if self._style is Style.POSITIVE or (self._style is Style.GUARDED and role.needs_positive):
            return 0.05 + 0.9 * chance
        values = self._random.standard_normal(chance.size, np.float32)
        values *= _SCALES[self._index % len(_SCALES)]
        values[chance > 1 - _OUTLIER_SHARE] *= _OUTLIER_GAIN
        # However small the tensor, both signs and a zero come up within a few probes.
        values[:1] = np.copysign(values[:1], self._index % 2 - 0.5)
        if self._style is Style.SIGNED:
            values[1:][chance[1:] < _ZERO_SHARE] = 0
            if self._index % 4 == 3:
                values[-1:] = 0
        return values

    def integers(self, shape: tuple[int, ...], dtype: DType, role: Role) -> Array:
        limits = np.iinfo(dtype)
        low, high = max(limits.min, -_INTEGER_RANGE), _INTEGER_RANGE
        if role.is_count:
            low, high = 1, min(_LARGEST_COUNT, role.limit - 1 if role.limit else _LARGEST_COUNT)
        elif role.limit:
            low, high = role.least, min(role.limit - 1, limits.max)
        elif dtype.itemsize == 1:
            low, high = limits.min, limits.max
        are_codes = dtype.itemsize == 1 and self._style is Style.GUARDED  # Or pixels.
        if self._style is Style.PLAIN:
            low, high = max(low, 0), min(high, 1)
        elif self._style is not Style.SIGNED and not role.limit and not are_codes:
            low, high = 1, min(high, _LARGEST_COUNT)
        values = np.array(self._random.integers(low, max(low, high) + 1, shape), dtype)
        if values.size > 2:
            values.flat[1], values.flat[-1] = max(low, 0), max(low, high)
        least, most = (role.least, role.limit - 1) if role.limit else (limits.min, limits.max)
        marks = [mark for mark in role.landmarks if least <= mark <= min(most, limits.max)]
        if marks and values.size and not role.is_count and self._index % 2 == 0:
            values.flat[values.size // 2] = marks[self._index // 2 % len(marks)]
        return values

    def words(self, shape: tuple[int, ...]) -> Array:
        return np.array(self._random.choice(_WORDS, shape), object)


def _fill(value: Value, role: Role, draw: _Draw) -> Any:
    if held := value.opaque_type:
        if held.HasField("optional_type"):
            return _fill(value_of_type(held.optional_type.elem_type), role, draw)
        return [_fill(value_of_type(held.sequence_type.elem_type), role, draw) for _ in range(2)]
    shape, dtype = sizes(value), value.dtype
    if dtype.kind == "O":
        return draw.words(shape)
    if not role.limit and (role.is_mask or draw.tries_a_mask(value, role)):
        values = draw.mask(shape)
    elif dtype.kind in "iu":
        values = draw.integers(shape, dtype, role)
    else:
        values = draw.floats(shape, role).reshape(shape)
    return values.astype(dtype if dtype in FLOATS or dtype.kind in "iub" else np.float32)
