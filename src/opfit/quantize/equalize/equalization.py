"""Scaling channels so that one scale suits them all: equalization and smoothing in one.

Rounding a tensor adds noise in proportion to its largest channel, and the next layer amplifies the
noise of each channel by its weights. The same holds for rounding the weights on either side. The
factors are those that make the sum of these noises least, which is a convex problem.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from opfit.ir.graph import FLOAT32, Array, Graph, Node, Value
from opfit.quantize.calibrate.observers import Channels
from opfit.quantize.equalize.channel_scales import scale_names
from opfit.quantize.equalize.constants import with_constants
from opfit.quantize.equalize.profile import Profile
from opfit.quantize.equalize.regions import Region
from opfit.quantize.heuristics import HEURISTICS
from opfit.quantize.weights.linear import Linear
from opfit.targets.schemes import Format, Scheme

_POWER = 16  # A maximum as a norm: smooth, and it leaves minor channels some room.
_STEPS = 30
_MOST_ROWS = 256
_LEVELS = 255
_TINY = 1e-300


class Equalization:
    """The factors for some regions of one graph."""

    def __init__(
        self, graph: Graph, regions: Sequence[Region], profile: Profile, scheme: Scheme
    ) -> None:
        self._graph, self._regions, self._profile = graph, regions, profile
        self._scales, self._coarseness = scale_names(graph), _coarseness(scheme.activations)
        forms = dict.fromkeys(x for region in regions for x in (*region.sources, *region.sinks))
        self._sides = {form: _Sides.of(form, profile, scheme, self._scales) for form in forms}
        self.factors: dict[Region, Array] = {}
        self.noises: dict[Region, tuple[float, float]] = {}
        """What each region adds to the outputs' relative noise, without factors and with them."""

    def sweep(self, least_saving: float) -> None:
        """Solve each region, given the factors that its neighbours have so far."""
        for region in self._regions:
            sources, sinks = (
                [self._sides[x] for x in side] for side in (region.sources, region.sinks)
            )
            rounded = [self._profile.of(x, region.axes[x]) for x in region.rounded]
            factors, before, after = _solve(
                rounded, self._coarseness, sources, sinks, self.factors.get(region)
            )
            if region not in self.factors:
                pays = before > HEURISTICS.least_benefit * after and before - after > least_saving
                self.noises[region] = before, after if pays else before
                if not pays:
                    continue
            if scale := next((x for x in sources if x.form.weight.name in self._scales), None):
                factors = scale.input_factors / _on_grid(scale.input_factors / factors)
            self.factors[region] = factors = factors if scale else _on_grid(factors)
            for source in sources:
                source.output_factors = factors
            for sink in sinks:
                sink.input_factors = factors

    @property
    def scaled(self) -> set[Linear]:
        return {form for region in self.factors for form in (*region.sources, *region.sinks)}

    def apply(self) -> Graph:
        """The graph with its constants scaled, and the same outputs."""
        constants: dict[Node, dict[Value, Array]] = defaultdict(dict)
        for region, factors in self.factors.items():
            for node, addend in region.addends:
                constants[node][addend] = addend.data.ravel() / factors
        for form in self.scaled:
            side = self._sides[form]
            constants[form.node][form.weight] = side.scaled_weights()
            if form.bias and form.bias in form.node.inputs:
                constants[form.node][form.bias] = form.bias.data.ravel() / side.output_factors
        return with_constants(self._graph, constants)


def _on_grid(factors: Array) -> Array:
    """Small whole multiples of a power of two, which a gain holds exactly in every format."""
    levels: Array = np.rint(factors / factors.max() * _LEVELS).clip(1)
    return levels * 2.0 ** -round(float(np.log2(levels).mean()))


@dataclass
class _Sides:
    """A weighted node, with the factors chosen so far for the channels on each side of it."""

    form: Linear
    peaks: Array
    """Of the weights, over the taps: [groups, outputs, inputs]. Zero if they are held exactly."""
    energies: Array
    """Of the input channels, summed over the taps."""
    importance: Array
    """Of the output channels."""
    per_channel: bool
    input_factors: Array
    output_factors: Array

    @classmethod
    def of(cls, form: Linear, profile: Profile, scheme: Scheme, scales: Collection[str]) -> _Sides:
        matrix = form.matrix(form.weight.data)
        groups, outputs, inputs, taps = matrix.shape
        x, y = (profile.of(each, form.channel_axis) for each in (form.x, form.node.y))
        is_exact = form.weight.name in scales or (form.is_norm and scheme.float_norm_parameters)
        peaks = functools.reduce(np.maximum, np.abs(np.moveaxis(matrix, 3, 0)))
        format_ = scheme.activations if form.is_channel_scale else scheme.weights
        return cls(
            form,
            peaks * np.float32(not is_exact),
            (np.ones(groups) if form.is_norm else x.energy) * taps * _coarseness(format_),
            y.importance,
            scheme.weights.per_channel and not form.is_channel_scale,
            np.ones(groups * inputs),
            np.ones(groups * outputs),
        )

    def scaled_weights(self) -> Array:
        form = self.form
        inputs, outputs = (x.astype(FLOAT32) for x in (self.input_factors, self.output_factors))
        matrix = form.matrix(form.weight.data) * inputs.reshape(form.groups, 1, -1, 1)
        matrix /= outputs.reshape(form.groups, -1, 1, 1)
        return form.from_matrix(matrix)

    def equivalent_reach(self) -> Array:
        """That of an output whose rounding would be as noisy as the rounding of the weights."""
        factors = self.input_factors.reshape(self.form.groups, 1, -1)
        fan_in = (self.energies.reshape(factors.shape) / factors**2).sum(axis=2)
        peaks = (self.peaks * factors.astype(FLOAT32)).max(axis=2)
        return np.tile((peaks * np.sqrt(fan_in)).ravel(), (2, 1))

    def columns(self) -> tuple[Array, Array]:
        """Peaks [groups, rows, inputs] with one scale a row, and what each input's noise weighs."""
        groups = self.form.groups
        weights = self.energies.reshape(groups, -1)
        importance = self.importance.reshape(groups, -1, 1)
        if self.per_channel:  # Some rows stand for all.
            step = -(-self.peaks.shape[1] // _MOST_ROWS)
            return self.peaks[:, ::step] * np.sqrt(importance[:, ::step] * step), weights
        rows = self.output_factors.reshape(groups, -1, 1)
        peaks = (self.peaks / rows.astype(FLOAT32)).max(axis=1).reshape(1, 1, -1)
        return peaks.astype(np.float64), (weights * (importance * rows**2).sum(axis=1)).reshape(
            1, -1
        )


def _coarseness(form: Format) -> float:
    """Its rounding noise, over that of 8 bits. Of 16 bits, a few go to headroom."""
    return float(4.0 ** (8 - min(form.bits, 13)))


def _powered(x: Array) -> Array:
    for _ in range(_POWER.bit_length() - 1):
        x = x * x
    return x


@np.errstate(all="ignore")
def _solve(
    rounded: list[Channels],
    coarseness: float,
    sources: list[_Sides],
    sinks: list[_Sides],
    start: Array | None,
) -> tuple[Array, float, float]:
    """The factors, and the noise at the start and with them.

    Each factor moves until the noise that a step would add equals the noise that it would remove.
    """
    shared = [side for side in sources if not side.per_channel]
    reaches = np.array(
        [x.wary_reach for x in rounded] + [side.equivalent_reach() for side in shared]
    )
    importances = np.array(
        [x.importance * coarseness for x in rounded] + [side.importance for side in shared]
    )
    tops = reaches.max(axis=(1, 2))[:, None] + 1e-30
    powers = _powered(reaches / tops[..., None])
    columns = []
    for peaks, weights in (sink.columns() for sink in sinks):
        top = peaks.max() + 1e-30
        columns.append((_powered(peaks / top), weights * top**2))

    factors, totals = np.ones(reaches.shape[2]) if start is None else start / start.max(), []
    for _ in range(_STEPS):
        powered = _powered(factors)
        scaled = powers / powered
        sums = scaled.sum(axis=2) + _TINY
        halves = tops * sums ** (1 / _POWER) / 2
        noises = halves * halves.sum(axis=1, keepdims=True)
        amplified = importances * factors**2
        adds = noises.sum(axis=1) @ amplified
        shares = noises / sums * amplified.sum(axis=1, keepdims=True)
        removes = shares.ravel() @ scaled.reshape(shares.size, -1)
        for peaks, weights in columns:
            grouped = powered.reshape(weights.shape)
            sums = (peaks @ grouped[..., None]).swapaxes(1, 2) + _TINY
            noises, passed = sums ** (2 / _POWER), weights / factors.reshape(weights.shape) ** 2
            shares = ((noises / sums) @ peaks)[:, 0] * grouped
            adds += (shares * passed.sum(axis=1, keepdims=True)).ravel()
            removes += (noises.sum(axis=2) * passed).ravel()
        totals.append(float(adds.sum()) * (2 / _LEVELS) ** 2 / 12)
        factors = factors * ((removes + _TINY) / (adds + _TINY)) ** (1 / (_POWER + 2))
        factors = np.maximum(factors / factors.max(), 1 / _LEVELS)
    if not np.isfinite(factors).all():
        return np.ones(len(factors)), 0, 0
    return factors, totals[0], totals[-1]
