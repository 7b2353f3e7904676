"""Promoting layers for as long as the samples that steer say that the outputs need it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from opfit.quantize.mixed_precision.search import PrecisionSearch
from opfit.quantize.mixed_precision.sensitivity import Rounding, rounding_noises
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.simulation import Simulation
from opfit.quantize.simulate.simulator import Simulator

_CLOSE_DB, _MOST_STEP_DB = 0.8, 20
_ENOUGH_TRIALS, _MOST_TRIALS = 4, 6


@dataclass(frozen=True)
class Tuned:
    simulation: Simulation
    noises: Mapping[Rounding, float]
    """What each rounding that remains adds to the outputs."""
    is_exhausted: bool = False
    """The floor is not met, and no promotion is left to make."""

    @cached_property
    def shares(self) -> dict[Layer, float]:
        """Of the error that remains. A tensor counts for the coarser of the layers at its ends."""
        shares, total = defaultdict[Layer, float](float), sum(self.noises.values())
        for rounding, noise in self.noises.items() if total else ():
            shares[min(rounding.layers or [rounding.layer], key=self.simulation.level)] += (
                noise / total
            )
        return dict(shares)


def tune(simulator: Simulator, simulation: Simulation) -> Tuned:
    """Each round takes the roundings that remain one precision further."""
    if not simulator.config.samples and len(simulation.precisions) == 1:
        return Tuned(simulation, {})  # There is nothing to choose, and no sample to blame by.
    while True:
        search = PrecisionSearch(simulation, rounding_noises(simulator, simulation))
        found, suffices = _least_promotion(simulator, search)
        if suffices or found.promoted == simulation.promoted:
            return Tuned(found, search.remaining(found.promoted), not suffices)
        simulation = found


def _least_promotion(simulator: Simulator, search: PrecisionSearch) -> tuple[Simulation, bool]:
    """The noises give each candidate, and a run of it corrects the budget for the next."""
    config, best, tried = simulator.config, None, []
    budget, passes_at, fails_at = config.noise_budget, 0.0, math.inf
    for trial in range(1, _MOST_TRIALS + 1):
        is_last_hope = trial == _MOST_TRIALS and not best
        levels = search.fullest if is_last_hope else search.cheapest(budget)
        if best and levels in tried:
            break
        tried.append(levels)
        config.progress("Promoting layers", trial - 1, max(trial, _ENOUGH_TRIALS))
        candidate = search.start.with_levels(levels)
        spare, left = simulator.spare_db(candidate), search.noise_left(levels)
        if spare >= 0:
            best, passes_at = candidate, budget
        else:
            fails_at = left
        if best and (0 <= spare < _CLOSE_DB or trial >= _ENOUGH_TRIALS):
            break
        if levels == (search.start.promoted if spare >= 0 else search.fullest):
            break
        # Each miss aims further past the floor, since some of the error does not scale.
        aim = _CLOSE_DB / 2 * (1 if best else 2 ** (trial - 1))
        budget = left * 10 ** (max(min(spare - aim, _MOST_STEP_DB), -_MOST_STEP_DB) / 10)
        if not passes_at < budget < fails_at:
            budget = math.sqrt(passes_at * fails_at) if fails_at < math.inf else 2 * passes_at
    return best or candidate, best is not None
