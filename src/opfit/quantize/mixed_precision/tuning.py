"""The remedies, from the cheapest on, for as long as the outputs need them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from opfit.ir.graph import Value
from opfit.quantize.accuracy import Yardstick
from opfit.quantize.equalize.channel_scales import ADD_SCALES, ChannelScale, gate_scales
from opfit.quantize.equalize.passes import Preparation
from opfit.quantize.equalize.regions import is_excited
from opfit.quantize.mixed_precision.search import Search
from opfit.quantize.mixed_precision.sensitivity import Rounding, Sensitivity
from opfit.quantize.simulate.precision_levels import PrecisionLevel
from opfit.quantize.simulate.simulation import Levels, Simulation

_GOOD_DB = 26.0
"""Below this, the remedies that cost the device little are tried whatever the floor."""
_MARGIN_DB, _DOUBTFUL_MARGIN_DB = 1.5, 3.0
"""Once layers are raised, it is to this much above the floor: other inputs will fare worse, and
worse still where some ranges are likely to be overshot."""
_WIDE_WEIGHTS_SHARE = 0.1
"""If more of the work than this would lose its narrow weights, gains are tried first."""
_GAIN_WORTHY = 0.005
"""The share of the permitted noise from which a rounding is worth a gain."""
_ROUGH_SAMPLES, _RANKING_SAMPLES = 2, 8
_TENSORS_NARROWED, _TRUSTED_STRETCH = 24, 1.3


@dataclass(frozen=True)
class Tuned:
    simulation: Simulation
    noises: Mapping[Rounding, float]
    """If the floor is out of reach: what each rounding still costs."""


@dataclass(frozen=True)
class Tuner:
    preparation: Preparation
    precisions: Sequence[PrecisionLevel]
    yardstick: Yardstick
    floor: float

    def tune(self) -> Tuned:
        simulation = self._calibrated([])
        reached = self.yardstick.worst(simulation)
        if reached >= max(self.floor, _GOOD_DB):
            return Tuned(simulation, {})
        may_add_gains = self.preparation.equalizes and ADD_SCALES not in self.preparation.skip
        graphs = simulation.network.graphs.values() if may_add_gains else ()
        if scales := [scale for graph in graphs for scale in gate_scales(graph)]:
            gated = self._calibrated(scales)
            if (gated_reach := self.yardstick.worst(gated)) > reached + 1:
                simulation, reached = gated, gated_reach
            else:
                scales = []
            del gated
        if reached >= max(self.floor, _GOOD_DB):
            return Tuned(simulation, {})

        if may_add_gains and reached < self.floor and (more := self._gains_needed(simulation)):
            del simulation  # Before the next one takes as much memory.
            simulation = self._calibrated(scales + more)
        sensitivity = self._sensitivity(simulation, _RANKING_SAMPLES)
        if self.preparation.method == "mse" and self.preparation.scheme.activations.bits == 8:
            expected = self._expected(sensitivity) if reached < self.floor else simulation
            sensitivity.narrow_ranges(_noisiest(sensitivity.noises, expected))
        if self.yardstick.worst(simulation) >= self.floor:
            return Tuned(simulation, {})
        return self._raise_layers(sensitivity)

    def _calibrated(self, scales: list[ChannelScale]) -> Simulation:
        return Simulation(self.preparation.calibrate(scales), self.precisions, {})

    def _sensitivity(self, simulation: Simulation, most_samples: int) -> Sensitivity:
        noise = partial(self.yardstick.noise, simulation.network)
        samples = self.preparation.samples or self.yardstick.samples
        return Sensitivity(simulation, samples, most_samples, noise, self.preparation.progress)

    @property
    def _permitted_noise(self) -> float:
        return float(10 ** (-self.floor / 10))

    def _expected(self, sensitivity: Sensitivity) -> Simulation:
        """The layers that would be raised if noises simply added up."""
        search = Search(sensitivity.simulation, sensitivity.noises)
        levels = search.run(lambda levels: search.noise_left(levels) <= self._permitted_noise)
        return sensitivity.simulation.with_levels(levels)

    def _gains_needed(self, simulation: Simulation) -> list[ChannelScale]:
        rough = self._sensitivity(simulation, _ROUGH_SAMPLES)
        is_costly = self._expected(rough).narrow_shares()[0] < 1 - _WIDE_WEIGHTS_SHARE
        return list(self._border_gains(rough)) if is_costly else []

    def _border_gains(self, sensitivity: Sensitivity) -> Iterator[ChannelScale]:
        """Gains around the products that are noisy where equalization could not reach."""
        network = sensitivity.simulation.network
        noise: dict[Value, float] = defaultdict(float)
        for rounding, amount in sensitivity.noises.items():
            layer, tensor = rounding.layer, rounding.tensor
            if tensor:
                noise[network.sources[tensor][1]] += amount
            elif not self.preparation.scheme.weights.per_channel:
                noise[layer.outputs[0]] += amount
        regions = (r for graph in network.graphs.values() for r in self.preparation.regions(graph))
        reached = {value for region in regions for value in region.axes if not is_excited(value)}
        worthy = _GAIN_WORTHY * self._permitted_noise
        for layer in network.layers:
            if (form := layer.linear) and not form.is_channel_scale:
                x, y = form.x, layer.outputs[0]
                if x not in reached and noise[network.sources[x][1]] > worthy:
                    yield ChannelScale("before", x.name, form.channel_axis)
                if y not in reached and noise[y] > worthy:
                    yield ChannelScale("after", y.name, form.channel_axis)

    def _raise_layers(self, sensitivity: Sensitivity) -> Tuned:
        """Each round takes the roundings that remain one precision further."""
        calibration = sensitivity.simulation.calibration
        margins = map(calibration.ranges.margin, calibration.network.sources)
        is_doubtful = any(margin.overshoot > _TRUSTED_STRETCH for margin in margins)
        aim, trials = self.floor + (_DOUBTFUL_MARGIN_DB if is_doubtful else _MARGIN_DB), 0

        def suffices(search: Search, levels: Levels) -> bool:
            """By both measures, since a search would soon fit the few held-out samples."""
            nonlocal trials
            if search.noise_left(levels) > self._permitted_noise:
                return False
            self.preparation.progress("Raising layers", trials := trials + 1, 0)
            trial = sensitivity.simulation.with_levels(levels)
            return self.yardstick.worst(trial) >= aim

        while True:
            start = sensitivity.simulation
            search = Search(start, sensitivity.noises)
            simulation = start.with_levels(search.run(partial(suffices, search)))
            if self.yardstick.worst(simulation) >= self.floor:
                return Tuned(simulation, {})
            if simulation.raised == start.raised:
                return Tuned(simulation, sensitivity.noises)
            sensitivity = self._sensitivity(simulation, _RANKING_SAMPLES)


def _noisiest(noises: Mapping[Rounding, float], expected: Simulation) -> list[Value]:
    """Of the tensors that will stay at the lowest precision, and whose range the samples show."""
    totals: dict[Value, float] = defaultdict(float)
    for rounding, noise in noises.items():
        if rounding.tensor and min(map(expected.level, rounding.layers), default=0) == 0:
            totals[expected.network.sources[rounding.tensor][1]] += noise
    margin = expected.calibration.ranges.margin
    trusted = (value for value in totals if margin(value).above < _TRUSTED_STRETCH)
    return sorted(trusted, key=totals.__getitem__, reverse=True)[:_TENSORS_NARROWED]
