"""Choosing the layers to promote."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from opfit.cost.model import RISK_FACTOR
from opfit.ir.graph import Node
from opfit.quantize.mixed_precision.sensitivity import Rounding
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.simulation import Levels, Simulation

_MAX_UNDO_TRIALS = 8


@dataclass(frozen=True)
class PrecisionSearch:
    """Noises add up, near enough, so their sizes give an order. Only runs decide where to stop."""

    start: Simulation
    noises: Mapping[Rounding, float]

    def run(self, suffices: Callable[[Levels], bool]) -> Levels:
        """The cheapest levels found that suffice, or else those that remove all that can be."""
        steps = list(self._greedy())
        first = bisect_left(steps, True, key=suffices)
        if first == len(steps):
            return steps[-1] if steps else self.start.promoted
        return self._undo_needless(steps[first], suffices)

    def noise_left(self, levels: Levels) -> float:
        cured = {rounding for rounding, cure in self._cures.items() if _meets(cure, levels, {})}
        return sum(noise for rounding, noise in self.noises.items() if rounding not in cured)

    @cached_property
    def _cures(self) -> dict[Rounding, Levels]:
        return {rounding: cure for rounding in self.noises if (cure := self._cure(rounding))}

    @cached_property
    def _touching(self) -> dict[Layer, list[Rounding]]:
        touching = defaultdict(list)
        for rounding, cure in self._cures.items():
            for layer in cure:
                touching[layer].append(rounding)
        return touching

    @cached_property
    def _cost(self) -> Callable[[Layer, int], float]:
        """The time that a layer adds at a level, over its time at the lowest."""

        def time(layer: Layer, level: int) -> float:
            precision, graph = self.start.precisions[level], self.start.network.graph_of(layer)
            is_risky = any(precision.is_risky(node, graph) for node in layer.nodes)
            total = sum(precision.time(node, graph) for node in layer.nodes)
            return total + precision.costs.least_per_node * (RISK_FACTOR * is_risky + level)

        return cache(lambda layer, level: max(time(layer, level) - time(layer, 0), level))

    @cached_property
    def _nodes(self) -> dict[Layer, list[Node]]:
        """The nodes that take each layer's precision: its own, and those that move its outputs."""
        nodes: dict[Layer, list[Node]] = defaultdict(list)
        for layer in self.start.network.layers:
            nodes[self.start.network.owner(layer)] += layer.nodes
        return nodes

    def _is_legal(self, layer: Layer, level: int) -> bool:
        precision, graph = self.start.precisions[level], self.start.network.graph_of(layer)
        return all(precision.takes(node, graph) for node in self._nodes[layer])

    def _cure(self, rounding: Rounding) -> Levels | None:
        """The least legal promotion that makes a rounding finer."""
        level = min(map(self.start.level, rounding.layers), default=0)
        cure = {}
        for layer in rounding.layers:
            if self.start.level(layer) == level:
                higher = range(level + 1, len(self.start.precisions))
                fit = (up for up in higher if self._refines(rounding, level, up))
                found = next((up for up in fit if self._is_legal(layer, up)), None)
                if found is None:
                    return None
                cure[layer] = found
        return cure

    def _refines(self, rounding: Rounding, level: int, higher: int) -> bool:
        form, precisions = rounding.layer.linear, self.start.precisions
        if rounding.tensor is None and form and not form.is_channel_scale:
            now, then = precisions[level].scheme, precisions[higher].scheme
            return not (now and then and now.weights == then.weights)
        return True

    def _greedy(self) -> Iterator[Levels]:
        """Ever more promoted layers, by the noise that each step removes for its cost."""
        levels, cost, touching = dict(self.start.promoted), self._cost, self._touching
        pending = {r: cure for r, cure in self._cures.items() if self.noises[r] > 0}

        def near(cure: Levels) -> list[Rounding]:
            return [*dict.fromkeys(r for layer in cure for r in touching[layer] if r in pending)]

        def cured_by(cure: Levels) -> list[Rounding]:
            return [r for r in near(cure) if _meets(pending[r], levels, cure)]

        def worth(cure: Levels) -> float:
            added = sum(max(cost(x, up) - cost(x, levels.get(x, 0)), 1) for x, up in cure.items())
            return sum(self.noises[rounding] for rounding in cured_by(cure)) / added

        worths = {rounding: worth(cure) for rounding, cure in pending.items()}
        while pending:
            best = pending[max(pending, key=worths.__getitem__)]
            neighbours = {layer: 0 for rounding in near(best) for layer in pending[rounding]}
            for rounding in cured_by(best):
                del pending[rounding]
            levels.update({layer: max(up, levels.get(layer, 0)) for layer, up in best.items()})
            worths.update({rounding: worth(pending[rounding]) for rounding in near(neighbours)})
            yield dict(levels)

    def _undo_needless(self, levels: Levels, suffices: Callable[[Levels], bool]) -> Levels:
        """The last step often overshoots, and makes some earlier ones needless."""
        tried = set()

        def worth(layer: Layer) -> float:
            held = [r for r in self._touching[layer] if _meets(self._cures[r], levels, {})]
            return sum(self.noises[rounding] for rounding in held) / self._cost(
                layer, levels[layer]
            )

        failures = 0
        while failures < _MAX_UNDO_TRIALS and (untried := [x for x in levels if x not in tried]):
            layer = min(untried, key=worth)
            tried.add(layer)
            fewer = {other: level for other, level in levels.items() if other is not layer}
            if suffices(fewer):
                levels = fewer
            else:
                failures += 1
        return levels


def _meets(cure: Levels, levels: Levels, more: Levels) -> bool:
    return all(max(levels.get(layer, 0), more.get(layer, 0)) >= up for layer, up in cure.items())
