"""The fewest stages, and the range of them that each node could run in.

Stages are numbered as levels that alternate: even on the host, odd on the accelerator.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

from msgspec import Struct

from opfit.analysis.work import macs
from opfit.ir.graph import Node
from opfit.ir.schemas import RESHAPES

HOST, ACCELERATOR = 0, 1
SMALL_SHARE = 0.01

Producers = Mapping[Node, list[Node]]
"""The nodes in an order that can run, each with the nodes that it reads from."""


class Ranges(Struct, frozen=True):
    earliest: dict[Node, int]
    latest: dict[Node, int]
    bound: dict[Node, int]
    """The device, as a level's parity, of each node that has no choice of device."""
    given_up: set[Node]
    """Nodes with work that no accelerator stage was worth having for."""

    def allows_accelerator(self, node: Node) -> bool:
        return self.bound.get(node) != HOST and self.earliest[node] | 1 <= self.latest[node]


def level_ranges(producers: Producers, on_host: Collection[Node]) -> Ranges:
    """Legal nodes with work go to the accelerator; the other legal nodes never add a stage."""
    legal = [node for node in producers if node not in on_host]
    all_macs = {node: count for node in producers if (count := macs(node))}
    work = {node: count for node, count in all_macs.items() if node not in on_host}
    wanted = set(work or legal)
    if not work:
        work = {node: 1 for node in legal if node.op not in RESHAPES}
    bound = dict.fromkeys(on_host, HOST) | dict.fromkeys(work, ACCELERATOR)
    if not work:
        ground = dict.fromkeys(producers, HOST)
        return Ranges(ground, ground, bound, wanted)
    # Where all multiply-adds are refused, no count of nodes weighs up to them.
    counts_nodes = all_macs.keys().isdisjoint(work)
    total = sum(all_macs.values()) or len(producers)
    least = float("inf") if all_macs and counts_nodes else SMALL_SHARE * total
    last = _drop_small_stages(producers, bound, work, least)
    first, last = _ends(producers, bound, last)
    latest = _latest(producers, bound, last)
    earliest: dict[Node, int] = {}
    for node, sources in producers.items():
        level = max(map(earliest.__getitem__, sources), default=first)
        if node in wanted and level | 1 <= latest[node]:  # It fits a stage that exists anyway.
            bound[node] = ACCELERATOR
        earliest[node] = level + (node in bound and bound[node] != level % 2)
    return Ranges(earliest, _latest(producers, bound, last), bound, wanted - bound.keys())


def _drop_small_stages(
    producers: Producers, bound: dict[Node, int], work: Mapping[Node, int], least: float
) -> int:
    """Free the nodes of each stage with too little work. Gives the last accelerator level.

    A stage is judged by the work that can go nowhere else.
    """
    while True:
        earliest = _earliest(producers, bound, HOST)
        working = [node for node in work if node in bound]
        last = max(earliest[node] for node in working)
        if last == ACCELERATOR:
            return last
        latest = _latest(producers, bound, last + 1)
        stuck = [node for node in working if earliest[node] == latest[node]]
        loads: Counter[int] = Counter()
        for node in stuck:
            loads[earliest[node]] += work[node]
        busiest = max(loads, key=loads.__getitem__)
        small = {level for level, load in loads.items() if load < least and level != busiest}
        if not small:
            return last
        for node in stuck:
            if earliest[node] in small:
                del bound[node]


def _ends(
    producers: Producers, bound: Mapping[Node, int], last_accelerator: int
) -> tuple[int, int]:
    """The first and last level, with a host stage at either end only if it is needed."""
    without_front = max(_earliest(producers, bound, ACCELERATOR).values())
    if without_front <= last_accelerator + 1:
        return ACCELERATOR, without_front
    return HOST, max(_earliest(producers, bound, HOST).values())


def _earliest(producers: Producers, bound: Mapping[Node, int], first: int) -> dict[Node, int]:
    levels: dict[Node, int] = {}
    for node, sources in producers.items():
        level = max(map(levels.__getitem__, sources), default=first)
        levels[node] = level + (node in bound and bound[node] != level % 2)
    return levels


def _latest(producers: Producers, bound: Mapping[Node, int], last: int) -> dict[Node, int]:
    levels = dict.fromkeys(producers, last)
    for node in reversed(levels):
        level = levels[node] = levels[node] - (node in bound and bound[node] != levels[node] % 2)
        for source in producers[node]:
            if levels[source] > level:
                levels[source] = level
    return levels
