"""Scaling channels so that one scale suits them all: equalization and smoothing in one.

Rounding a tensor adds noise in proportion to its largest channel, and the next layer amplifies the
noise of each channel by its weights. The same holds for rounding the weights on either side. The
factors are those that make the sum of these noises least, which is a convex problem.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from opfit.ir.builder import rebuild
from opfit.ir.graph import FLOAT32, Array, Graph, Node, Value
from opfit.quantize.calibrate.observers import Channels
from opfit.quantize.equalize.regions import Region
from opfit.quantize.weights.linear import Linear
from opfit.targets.schemes import Scheme

EQUALIZE = "equalize-channels"
Observed: TypeAlias = Mapping[tuple[str, int], Channels]
"""Statistics by tensor name and channel axis."""

_POWER = 16  # A maximum as a norm: smooth, and it leaves minor channels some room.
_SWEEPS, _STEPS = 2, 60
_LEVELS = 255
_TINY = 1e-300


class Equalization:
    """The factors for some regions of one graph."""

    def __init__(
        self,
        regions: Sequence[Region],
        observed: Observed,
        scheme: Scheme,
        scales: Collection[str],
        least_benefit: float,
    ) -> None:
        """`scales` names the constants that were put there to be scaled. A region is left alone
        unless its noise falls by the factor `least_benefit`."""
        self._sides = {
            form: _Sides.of(form, observed[form.x.name, form.channel_axis], scheme, scales)
            for region in regions
            for form in (*region.sources, *region.sinks)
        }
        self.factors: dict[Region, Array] = {}
        for _ in range(_SWEEPS):
            for region in regions:
                sources = [self._sides[form] for form in region.sources]
                sinks = [self._sides[form] for form in region.sinks]
                reaches = [observed[v.name, region.axes[v]].reach for v in region.rounded]
                factors, benefit = _solve(reaches, sources, sinks)
                if benefit > least_benefit or region in self.factors:
                    scale = next(
                        (side for side in sources if side.form.weight.name in scales), None
                    )
                    if scale:
                        factors = scale.input_factors / _on_grid(scale.input_factors / factors)
                    self.factors[region] = factors = factors if scale else _on_grid(factors)
                    for source in sources:
                        source.output_factors = factors
                    for sink in sinks:
                        sink.input_factors = factors

    @property
    def scaled(self) -> set[Linear]:
        return {form for region in self.factors for form in (*region.sources, *region.sinks)}

    def apply(self, graph: Graph) -> Graph:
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
        return with_constants(graph, constants)


def with_constants(graph: Graph, constants: Mapping[Node, Mapping[Value, Array]]) -> Graph:
    """The graph with new data for some nodes' constants."""

    def replace(old: Node, node: Node) -> Sequence[Value] | None:
        if old not in constants:
            return None
        new = {
            value: Value.of(np.asarray(data, FLOAT32).reshape(value.shape), value.name)
            for value, data in constants[old].items()
        }
        inputs = [value and new.get(value, value) for value in node.inputs]
        return node.with_inputs(inputs, node.origin.through(EQUALIZE)).outputs

    return rebuild(graph, replace)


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
    output_energy: float
    importance: Array
    """The share of the output's energy that a unit of noise in each input channel makes."""
    per_channel: bool
    input_factors: Array
    output_factors: Array

    @classmethod
    def of(cls, form: Linear, x: Channels, scheme: Scheme, scales: Collection[str]) -> _Sides:
        matrix = form.matrix(form.weight.data)
        groups, outputs, inputs, taps = matrix.shape
        energies = np.ones(groups) if form.is_norm else x.energy
        squares = np.einsum("goit,goit->gi", matrix, matrix).ravel().astype(np.float64)
        output_energy = float(squares @ energies) + 1e-30
        is_exact = form.weight.name in scales or (form.is_norm and scheme.float_norm_parameters)
        return cls(
            form,
            np.abs(matrix).max(axis=3) * (not is_exact),
            energies * taps,
            output_energy,
            squares / output_energy,
            scheme.weights.per_channel and not form.is_channel_scale,
            np.ones(groups * inputs),
            np.ones(groups * outputs),
        )

    def scaled_weights(self) -> Array:
        form = self.form
        matrix = form.matrix(form.weight.data) * self.input_factors.reshape(form.groups, 1, -1, 1)
        return form.from_matrix(matrix / self.output_factors.reshape(form.groups, -1, 1, 1))

    def equivalent_reach(self) -> Array:
        """That of an output whose rounding would be as noisy as the rounding of the weights."""
        factors = self.input_factors.reshape(self.form.groups, 1, -1)
        fan_in = (self.energies.reshape(factors.shape) / factors**2).sum(axis=2)
        return np.tile(((self.peaks * factors).max(axis=2) * np.sqrt(fan_in)).ravel(), (2, 1))

    def columns(self) -> tuple[Array, Array]:
        """Peaks [groups, rows, inputs] with one scale a row, and what each input's noise weighs."""
        groups = self.form.groups
        weights = self.energies.reshape(groups, -1) / self.output_energy
        if self.per_channel:
            return self.peaks.astype(np.float64), weights
        rows = self.output_factors.reshape(groups, -1, 1)
        peaks = (self.peaks / rows).max(axis=1).reshape(1, 1, -1)
        return peaks, (weights * (rows**2).sum(axis=1)).reshape(1, -1)


@np.errstate(all="ignore")
def _solve(reaches: list[Array], sources: list[_Sides], sinks: list[_Sides]) -> tuple[Array, float]:
    """The factors, and by what factor they lower the noise.

    Each factor moves until the noise that a step would add equals the noise that it would remove.
    """
    importance = np.sum([sink.importance for sink in sinks], axis=0)
    reaches = reaches + [side.equivalent_reach() for side in sources if not side.per_channel]
    tops = np.array([reach.max() for reach in reaches])[:, None] + 1e-30
    powers = (np.array(reaches) / tops[..., None]) ** _POWER
    columns = []
    for peaks, weights in (sink.columns() for sink in sinks):
        top = peaks.max() + 1e-30
        columns.append(((peaks / top) ** _POWER, weights * top**2))

    factors, totals = np.ones(len(importance)), []
    for _ in range(_STEPS):
        scaled = powers / factors**_POWER
        sums = scaled.sum(axis=2) + _TINY
        halves = tops * sums ** (1 / _POWER) / 2
        noises = halves * halves.sum(axis=1, keepdims=True)
        amplified = importance * factors**2
        adds = noises.sum() * amplified
        removes = np.tensordot(noises / sums, scaled) * amplified.sum()
        for peaks, weights in columns:
            grouped = factors.reshape(weights.shape)
            sums = (peaks @ grouped[..., None] ** _POWER).swapaxes(1, 2) + _TINY
            noises, imported = sums ** (2 / _POWER), weights / grouped**2
            shares = ((noises / sums) @ peaks)[:, 0] * grouped**_POWER
            adds += (shares * imported.sum(axis=1, keepdims=True)).ravel()
            removes += (noises.sum(axis=2) * imported).ravel()
        totals.append(adds.sum())
        factors *= ((removes + _TINY) / (adds + _TINY)) ** (1 / (_POWER + 2))
        factors = np.maximum(factors / factors.max(), 1 / _LEVELS)
    if not np.isfinite(factors).all():
        return np.ones(len(factors)), 1.0
    return factors, float(totals[0] / totals[-1])
