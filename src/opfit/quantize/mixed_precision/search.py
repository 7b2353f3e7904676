"""Choosing the layers to raise."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from opfit.analysis.work import elements
from opfit.ir.graph import Node
from opfit.quantize.mixed_precision.sensitivity import Rounding
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.simulation import Levels, Simulation

_MAX_UNDO_TRIALS = 8
# What raising costs, for the whole model: each part is shared out among the layers.
_LAYERS_COST, _TRAFFIC_COST, _ACTIVATIONS_COST, _WEIGHTS_COST = 1.0, 0.25, 1.0, 15.0
_RISK_FACTOR = 3  # For a layer that the vendor does not confirm at that precision.


@dataclass(frozen=True)
class Search:
    """Noises add up, near enough, so their sizes give an order. Only runs decide where to stop."""

    start: Simulation
    noises: Mapping[Rounding, float]

    def run(self, suffices: Callable[[Levels], bool]) -> Levels:
        """The cheapest levels found that suffice, or else those that remove all that can be."""
        steps = list(self._greedy())
        first = bisect_left(steps, True, key=suffices)
        if first == len(steps):
            return steps[-1] if steps else self.start.raised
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
        return cache(_Costs(self.start).of)

    @cached_property
    def _nodes(self) -> dict[Layer, list[Node]]:
        """The nodes that take each layer's precision: its own, and those that move its outputs."""
        nodes: dict[Layer, list[Node]] = defaultdict(list)
        for layer in self.start.network.layers:
            nodes[self.start.network.owner(layer)] += layer.nodes
        return nodes

    def _is_legal(self, layer: Layer, level: int) -> bool:
        return all(map(self.start.precisions[level].takes, self._nodes[layer]))

    def _cure(self, rounding: Rounding) -> Levels | None:
        """The least legal raise that makes a rounding finer."""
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
        """Ever more raised layers, by the noise that each step removes for its cost."""
        levels, cost, touching = dict(self.start.raised), self._cost, self._touching
        pending = {r: cure for r, cure in self._cures.items() if self.noises[r] > 0}

        def near(cure: Levels) -> list[Rounding]:
            return [*dict.fromkeys(r for layer in cure for r in touching[layer] if r in pending)]

        def cured_by(cure: Levels) -> list[Rounding]:
            return [r for r in near(cure) if _meets(pending[r], levels, cure)]

        def worth(cure: Levels) -> float:
            added = sum(max(cost(x, up) - cost(x, levels.get(x, 0)), 0) for x, up in cure.items())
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


class _Costs:
    def __init__(self, simulation: Simulation) -> None:
        layers = simulation.network.layers
        self._precisions, self._count = simulation.precisions, len(layers)
        self._macs = sum(layer.macs for layer in layers) or 1
        self._elements = sum(elements(layer.outputs[0]) for layer in layers) or 1

    def of(self, layer: Layer, level: int) -> float:
        base, precision = self._precisions[0], self._precisions[level]
        each_mac = _ACTIVATIONS_COST * (precision.activation_bits > base.activation_bits)
        each_mac += _WEIGHTS_COST * (precision.factor_bits(layer) > base.factor_bits(layer))
        traffic = _TRAFFIC_COST * elements(layer.outputs[0]) / self._elements
        count = _RISK_FACTOR if any(map(precision.is_risky, layer.nodes)) else 1
        return (
            level * (count * _LAYERS_COST / self._count + traffic)
            + each_mac * layer.macs / self._macs
        )
