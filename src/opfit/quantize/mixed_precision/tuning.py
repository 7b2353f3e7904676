"""Narrowing ranges and promoting layers, for as long as the outputs need it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from opfit.evaluate.evaluator import student_t
from opfit.ir.graph import Value
from opfit.quantize.mixed_precision.search import PrecisionSearch
from opfit.quantize.mixed_precision.sensitivity import Rounding, Sensitivity
from opfit.quantize.simulate.simulation import Levels, Simulation
from opfit.quantize.simulate.simulator import Simulator

GOOD_DB = 26.0
"""Below this, the remedies that cost the device little are tried whatever the floor."""
_RANKING_SAMPLES = 8
_TENSORS_NARROWED, _TRUSTED_STRETCH = 24, 1.3
_LUCK = 1.3
"""In standard errors: how much worse the held-out samples may fare, nine times in ten."""


@dataclass(frozen=True)
class Tuned:
    simulation: Simulation
    noises: Mapping[Rounding, float]
    """If no promotion is left to make: what each rounding still costs."""


@dataclass(frozen=True)
class Tuner:
    simulator: Simulator

    def tune(self, simulation: Simulation) -> Tuned:
        config = self.simulator.config
        if not config.samples and len(simulation.precisions) == 1:
            return Tuned(simulation, {})  # There is nothing to choose, and no sample to blame by.
        can_narrow = config.ranges == "mse" and config.scheme.activations.bits == 8
        reached = self.reached(simulation)
        if reached >= config.min_sqnr and (reached >= GOOD_DB or not can_narrow):
            return Tuned(simulation, {})
        sensitivity = self.sensitivity(simulation, _RANKING_SAMPLES)
        if can_narrow:
            expected = self.expected(sensitivity) if reached < config.min_sqnr else simulation
            sensitivity.narrow_ranges(_noisiest(sensitivity.noises, expected))
            reached = self.reached(simulation)
        return Tuned(simulation, {}) if reached >= config.min_sqnr else self._promote(sensitivity)

    def reached(self, simulation: Simulation) -> float:
        """What the held-out samples can be expected to certify, going by those that steer."""
        config = self.simulator.config
        held_out = len(config.split.certification)
        lows = [math.inf]
        for sqnr, error, samples in self.simulator.estimates(simulation):
            count = samples if config.states else max(held_out, 2)
            theirs = error * math.sqrt(samples / count)
            lows.append(sqnr - student_t(count) * theirs - _LUCK * math.hypot(error, theirs))
        return min(lows) - config.extra_margin

    @property
    def permitted_noise(self) -> float:
        return float(10 ** (-self.simulator.config.min_sqnr / 10))

    def sensitivity(self, simulation: Simulation, most_samples: int) -> Sensitivity:
        simulator = self.simulator
        samples = simulator.samples or simulator.config.split.steering
        return Sensitivity(simulator, simulation, samples, most_samples)

    def expected(self, sensitivity: Sensitivity) -> Simulation:
        """With the layers that would be promoted if noises simply added up."""
        search = PrecisionSearch(sensitivity.simulation, sensitivity.noises)
        levels = search.run(lambda levels: search.noise_left(levels) <= self.permitted_noise)
        return sensitivity.simulation.with_levels(levels)

    def _promote(self, sensitivity: Sensitivity) -> Tuned:
        """Each round takes the roundings that remain one precision further."""
        config, trials = self.simulator.config, 0

        def suffices(search: PrecisionSearch, levels: Levels) -> bool:
            """By both measures, since a search would soon fit the few samples that steer it."""
            nonlocal trials
            if search.noise_left(levels) > self.permitted_noise:
                return False
            config.progress("Promoting layers", trials := trials + 1, 0)
            return self.reached(search.start.with_levels(levels)) >= config.min_sqnr

        while True:
            start = sensitivity.simulation
            search = PrecisionSearch(start, sensitivity.noises)
            simulation = start.with_levels(search.run(partial(suffices, search)))
            if simulation.promoted == start.promoted:
                return Tuned(simulation, sensitivity.noises)
            if self.reached(simulation) >= config.min_sqnr:
                return Tuned(simulation, {})
            sensitivity = self.sensitivity(simulation, _RANKING_SAMPLES)


def _noisiest(noises: Mapping[Rounding, float], expected: Simulation) -> list[Value]:
    """Of the tensors that will stay at the lowest precision, and whose range the samples show."""
    totals: dict[Value, float] = defaultdict(float)
    for rounding, noise in noises.items():
        if rounding.tensor and min(map(expected.level, rounding.layers), default=0) == 0:
            totals[expected.network.sources[rounding.tensor][1]] += noise
    ranges = expected.calibration.ranges
    trusted = (
        x for x in totals if ranges.margin(x).above < _TRUSTED_STRETCH and x not in ranges.masks
    )
    return sorted(trusted, key=totals.__getitem__, reverse=True)[:_TENSORS_NARROWED]
