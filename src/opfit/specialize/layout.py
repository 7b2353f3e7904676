"""The size of a region's tiles, and the window of each tensor that one tile computes.

Windows shrink from layer to layer as the overlap is used up, so that late layers repeat little.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

from opfit.analysis.work import Sizes, macs
from opfit.ir.graph import Graph, Node, Value
from opfit.specialize.regions import Region
from opfit.specialize.slides import Span

_LEAST_UNITS, _MOST_UNITS = 32, 4096
"""In positions of the region's shortest tensor. Small tiles waste little on a last, partial one."""
_OVERLAP = 0.12
"""The share of work that tiles may repeat."""
_WORTH_A_STAGE = 0.03


@dataclass(frozen=True)
class Layout:
    graph: Graph
    region: Region
    rates: Mapping[Value, tuple[int, ...]]
    """Each tensor's positions for one unit, in each direction."""
    units: tuple[int, ...]
    """By which one tile follows another."""

    def steps(self, value: Value) -> list[int]:
        return [rate * count for rate, count in zip(self.rates[value], self.units)]

    @cached_property
    def outputs(self) -> list[Value]:
        inside, graph = self.region.motions, self.graph
        return [
            y
            for node in inside
            for y in node.outputs
            if y in graph.output_values or any(n not in inside for n in graph.consumers[y])
        ]

    @cached_property
    def windows(self) -> dict[Value, list[Span]]:
        """For the first tile."""
        found = {y: [(0, step) for step in self.steps(y)] for y in self.outputs}
        for node, each in reversed(list(self.region.motions.items())):
            made = hull([found[y] for y in node.outputs if y in found])
            found |= dict.fromkeys(node.outputs, made)
            needed = [slide.needs(span) for slide, span in zip(each.slides, made)]
            found |= {x: hull([needed, found.get(x, needed)]) for x in each.operands}
        return found

    @cached_property
    def work(self) -> tuple[int, int]:
        """The multiply-adds of one tile, and of its own share of the whole."""
        done = owed = 0
        for node, each in self.region.motions.items():
            counted = node.x if node.op == "ConvTranspose" else node.y
            fixed = math.prod(d for a in each.axes if type(d := (counted.dims or ())[a]) is int)
            done += macs(node) // fixed * math.prod(b - a for a, b in self.windows[counted])
            owed += macs(node) // fixed * math.prod(self.steps(counted))
        return done, owed


def hull(windows: Sequence[Sequence[Span]]) -> list[Span]:
    return [(min(a for a, _ in spans), max(b for _, b in spans)) for spans in zip(*windows)]


def lay_out(graph: Graph, region: Region, sizes: Sizes) -> list[Layout]:
    """The region's tiles, in several parts if its receptive field is long. Empty if none serve."""
    if (rates := _rates(region)) is None:
        return []
    directions = len(next(iter(rates.values())))
    whole = Layout(graph, region, rates, (_LEAST_UNITS,) * directions)
    if region.limits:
        return _within_limits(whole, region.limits)
    parts = [whole]
    while _overlap(parts) > _OVERLAP:
        better = min(_splits(parts), key=_overlap, default=parts)
        if _overlap(parts) - _overlap(better) < _WORTH_A_STAGE:
            break
        parts = better
    while _overlap(parts) > _OVERLAP and (count := parts[0].units[0]) < _MOST_UNITS:
        count += 2 ** (count.bit_length() - 3)
        parts = [replace(part, units=(count,) * directions) for part in parts]
    return [replace(part, units=_evened(whole, parts[0].units, sizes)) for part in parts]


def _evened(layout: Layout, units: Sequence[int], sizes: Sizes) -> tuple[int, ...]:
    """A little larger, if the sample would otherwise leave most of its last tile empty."""
    y = layout.outputs[0]
    if not (seen := sizes.value(y)).static:
        return tuple(units)
    lengths = (-(-seen.shape[a] // rate) for a, rate in zip(layout.region.axes[y], layout.rates[y]))
    return tuple(max(n, -(-length // max(length // n, 1))) for n, length in zip(units, lengths))


def _overlap(parts: Sequence[Layout]) -> float:
    done, owed = map(sum, zip(*(part.work for part in parts)))
    return float(done / owed - 1)


def _splits(parts: Sequence[Layout]) -> Iterator[list[Layout]]:
    """With one part cut in two, where a single tensor crosses. The overlap starts afresh there."""
    for index, part in enumerate(parts):
        motions = list(part.region.motions.items())
        last_read = {x: place for place, (_, each) in enumerate(motions) for x in each.operands}
        live = set[Value]()
        for place, (node, _) in enumerate(motions[:-1]):
            live = {x for x in (*live, *node.outputs) if last_read.get(x, 0) > place}
            halves = dict(motions[: place + 1]), dict(motions[place + 1 :])
            if len(live) == 1 and all(any(map(macs, half)) for half in halves):
                two = [replace(part, region=Region(half, None)) for half in halves]
                yield [*parts[:index], *two, *parts[index + 1 :]]


def _within_limits(layout: Layout, limits: Sequence[int]) -> list[Layout]:
    """The fewest equal tiles in which no tensor is larger than the device was seen to take."""
    axes = layout.region.axes
    for direction, limit in enumerate(limits):
        total = max(-(-y.shape[axes[y][direction]] // layout.rates[y][direction]) for y in axes)
        for count in range(1, total + 1):
            units = (*layout.units[:direction], -(-total // count), *layout.units[direction + 1 :])
            layout = replace(layout, units=units)
            if all(b - a <= limit for a, b in (w[direction] for w in layout.windows.values())):
                break
        else:
            return []
    return [layout]


def _rates(region: Region) -> dict[Value, tuple[int, ...]] | None:
    """None if two paths disagree, as they can where the whole is cropped or broadcast."""
    first = next(iter(region.motions))
    found = {first.y: (Fraction(1),) * len(region.motions[first].axes)}
    pending: list[Node] = list(region.motions)
    while pending:
        waiting = []
        for node in pending:
            each = region.motions[node]
            ratios = [slide.ratio for slide in each.slides]
            scales = dict.fromkeys(node.outputs, [Fraction(1)] * len(ratios))
            scales |= dict.fromkeys(each.operands, ratios)
            made = {
                tuple(map(Fraction.__mul__, found[x], s)) for x, s in scales.items() if x in found
            }
            if len(made) > 1:
                return None
            waiting += [node] * (not made)
            for rates in made:
                found |= {x: tuple(map(Fraction.__truediv__, rates, s)) for x, s in scales.items()}
        pending = waiting
    whole = [math.lcm(*(rate.denominator for rate in rates)) for rates in zip(*found.values())]
    return {x: tuple(int(r * n) for r, n in zip(rates, whole)) for x, rates in found.items()}
