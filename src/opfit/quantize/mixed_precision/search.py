"""Choosing the layers to promote, from what each rounding costs and what each promotion does."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from opfit.cost.model import RISK_FACTOR
from opfit.ir.graph import Node
from opfit.partition.mincut import SINK, SOURCE, sink_side
from opfit.quantize.mixed_precision.sensitivity import Rounding
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.simulation import Levels, Simulation

_WIDE_WORK = 4.0
"""Widening a share of the multiply-adds counts as adding this many times that share of the time.
It takes energy and memory too, and the rates of wide products are the least certain ones."""
_UNIT, _UNBREAKABLE = 2**24, 2**80
_PRICE_OCTAVES, _BISECTIONS = (-16, 40), 10


@dataclass(frozen=True)
class PrecisionSearch:
    """Noises add up, near enough. A rounding's goes once the layers at both its ends are promoted,
    so the best trade of time for noise, at any one price, is a minimum cut."""

    start: Simulation
    noises: Mapping[Rounding, float]

    def cheapest(self, budget: float) -> Levels:
        """Levels that leave at most this much noise, or else those that remove all that can be."""
        if self.noise_left(self.start.promoted) <= budget:
            return self.start.promoted
        if self.noise_left(best := self.fullest) >= budget:
            return best
        low, high = map(float, _PRICE_OCTAVES)
        for _ in range(_BISECTIONS):
            levels = self._best_at(2 ** (middle := (low + high) / 2) / budget)
            if self.noise_left(levels) <= budget:
                best, high = levels, middle
            else:
                low = middle
        return self._without_needless(best, budget)

    @cached_property
    def fullest(self) -> Levels:
        levels = dict(self.start.promoted)
        for cure in self._cures.values():
            levels |= {layer: max(up, levels.get(layer, 0)) for layer, up in cure.items()}
        return levels

    def noise_left(self, levels: Levels) -> float:
        return sum(self.remaining(levels).values())

    def remaining(self, levels: Levels) -> dict[Rounding, float]:
        cured = {rounding for rounding, cure in self._cures.items() if _meets(cure, levels)}
        return {rounding: noise for rounding, noise in self.noises.items() if rounding not in cured}

    def _best_at(self, price: float) -> Levels:
        """`price` is the share of the model's time that a unit of noise is worth."""
        vertices, edges = self._vertices, list(self._cost_edges)
        for vertex, (rounding, cure) in enumerate(self._cures.items(), len(vertices) + 2):
            edges.append((vertex, SINK, round(self.noises[rounding] * price * _UNIT)))
            edges += ((vertices[step], vertex, _UNBREAKABLE) for step in cure.items())
        promoted = sink_side(len(vertices) + 2 + len(self._cures), edges)
        return {**self.start.promoted, **dict(s for s, v in vertices.items() if v in promoted)}

    def _without_needless(self, levels: Levels, budget: float) -> Levels:
        """A price may buy a whole region at once, where a part of it would do."""
        kept, left = dict(levels), self.noise_left(levels)
        touching = defaultdict(list)
        for rounding, cure in self._cures.items():
            for layer in cure:
                touching[layer].append(rounding)

        def held(layer: Layer) -> float:
            return sum(self.noises[r] for r in touching[layer] if _meets(self._cures[r], kept))

        new = [layer for layer, level in kept.items() if level > self.start.level(layer)]
        for layer in (
            sorted(new, key=lambda layer: held(layer) / self._cost(layer, kept[layer])) * 2
        ):
            if layer in kept and left + (added := held(layer)) <= budget:
                left += added
                del kept[layer]
        return {**self.start.promoted, **kept}

    @cached_property
    def _cures(self) -> dict[Rounding, Levels]:
        noisy = (rounding for rounding, noise in self.noises.items() if noise > 0)
        return {rounding: cure for rounding in noisy if (cure := self._cure(rounding))}

    @cached_property
    def _vertices(self) -> dict[tuple[Layer, int], int]:
        """One for each layer and level that some cure asks for, the lower levels first."""
        steps = dict.fromkeys(step for cure in self._cures.values() for step in cure.items())
        return {step: n for n, step in enumerate(sorted(steps, key=lambda step: step[1]), 2)}

    @cached_property
    def _cost_edges(self) -> list[tuple[int, int, int]]:
        edges, below, first = [], dict[Layer, int](), dict[Layer, int]()
        for (layer, level), vertex in self._vertices.items():
            before = below.get(layer, self.start.level(layer))
            added = self._cost(layer, level) - self._cost(layer, before)
            edges.append((SOURCE, vertex, max(round(added * _UNIT), 1)))
            if layer in below:
                edges.append((self._vertices[layer, before], vertex, _UNBREAKABLE))
            below[layer] = level
            first.setdefault(layer, vertex)
        for a, b, time in self._conversions():
            if a in first and b in first:
                cost = round(time / self._total_time * _UNIT)
                edges += (first[a], first[b], cost), (first[b], first[a], cost)
        return edges

    def _conversions(self) -> Iterator[tuple[Layer, Layer, float]]:
        """The time that each tensor would take if only one of its two ends were promoted."""
        for rounding in self._cures:
            if rounding.tensor and len(rounding.layers) == 2:
                a, b = rounding.layers
                if (level := self.start.level(a)) == self.start.level(b):
                    wider = self.start.precisions[level + 1].costs
                    yield a, b, wider.conversion(rounding.tensor.size)

    def _cost(self, layer: Layer, level: int) -> float:
        """What a level adds over the lowest, as a share of the model's time."""
        if (layer, level) not in self._costs:
            added = max(self._time(layer, level) - self._time(layer, 0), level) / self._total_time
            self._costs[layer, level] = added + _WIDE_WORK * bool(level) * layer.macs / self._macs
        return self._costs[layer, level]

    def _time(self, layer: Layer, level: int) -> float:
        precision, graph = self.start.precisions[level], self.start.network.graph_of(layer)
        is_risky = any(precision.is_risky(node, graph) for node in layer.nodes)
        total = sum(precision.time(node, graph) for node in self._nodes[layer])
        return total + precision.costs.least_per_node * (RISK_FACTOR * is_risky + level)

    @cached_property
    def _costs(self) -> dict[tuple[Layer, int], float]:
        return {}

    @cached_property
    def _total_time(self) -> float:
        return math.fsum(self._time(layer, 0) for layer in [*self._nodes]) or 1

    @cached_property
    def _macs(self) -> int:
        return sum(layer.macs for layer in self.start.network.layers) or 1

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
        now, then = (self.start.precisions[each].scheme for each in (level, higher))
        if not (now and then):
            return True
        form = rounding.layer.linear
        if rounding.tensor is None and form and not form.is_channel_scale:
            return now.weights != then.weights
        return now.activations != then.activations


def _meets(cure: Levels, levels: Levels) -> bool:
    return all(levels.get(layer, 0) >= up for layer, up in cure.items())
