"""A minimum cut, by push and relabel: unlike augmenting paths, it is linear on long chains."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

SOURCE, SINK = 0, 1


def sink_side(count: int, edges: Iterable[tuple[int, int, int]]) -> set[int]:
    """The smallest sink side among the minimum cuts. An edge is (tail, head, capacity)."""
    network = _Network(count, edges)
    network.flood()
    while True:
        reaching = network.label_from_sink()
        if not any(network.excess[vertex] for vertex in reaching[1:]):
            return set(reaching)
        network.discharge(deque(reversed(reaching[1:])))


class _Network:
    """A preflow. Arc `a ^ 1` is the reverse of arc `a`."""

    def __init__(self, count: int, edges: Iterable[tuple[int, int, int]]) -> None:
        self.excess = [0] * count
        self._arcs: list[list[int]] = [[] for _ in range(count)]
        self._heads: list[int] = []
        self._room: list[int] = []
        self._labels: list[int] = []
        for tail, head, capacity in edges:
            if tail == SOURCE:  # Saturated from the start. Flow never has to return.
                self.excess[head] += capacity
            elif head != SOURCE and tail != SINK:
                self._arcs[tail].append(len(self._heads))
                self._arcs[head].append(len(self._heads) + 1)
                self._heads += head, tail
                self._room += capacity, 0

    def label_from_sink(self) -> list[int]:
        """Label each vertex with its distance. Gives those that reach the sink, nearest first."""
        cut_off = len(self._arcs)
        labels = self._labels = [cut_off] * cut_off
        labels[SINK] = 0
        reaching = [SINK]
        for vertex in reaching:
            for arc in self._arcs[vertex]:
                other = self._heads[arc]
                if labels[other] == cut_off and self._room[arc ^ 1]:
                    labels[other] = labels[vertex] + 1
                    reaching.append(other)
        return reaching

    def flood(self) -> None:
        """Carry excess depth first, and bring back what finds no outlet.

        One such pass settles a long path with many small outlets, where labels would have to be
        raised along all of it for each outlet.
        """
        excess, heads, room = self.excess, self._heads, self._room
        seen = {SINK}
        for start in [vertex for vertex, amount in enumerate(excess) if amount]:
            path = [] if start in seen else [(start, iter(self._arcs[start]), 0, 0)]
            seen.add(start)
            while path:
                vertex, arcs, entry, brought = path[-1]
                arc = next(arcs, None) if excess[vertex] else None
                if arc is None:
                    path.pop()
                    if returned := min(brought, excess[vertex]):
                        self._push(entry ^ 1, returned)
                elif room[arc] and ((other := heads[arc]) == SINK or other not in seen):
                    self._push(arc, amount := min(excess[vertex], room[arc]))
                    if other != SINK:
                        seen.add(other)
                        path.append((other, iter(self._arcs[other]), arc, amount))

    def discharge(self, queue: deque[int]) -> None:
        """Push excess downhill until none is left, or it is time for exact labels again."""
        labels, excess, heads, room = self._labels, self.excess, self._heads, self._room
        cut_off = len(labels)
        queued, next_arcs = {SINK, *queue}, [0] * cut_off
        budget = len(heads) // 8 + 1
        while queue and budget > 0:
            vertex = queue.popleft()
            queued.remove(vertex)
            arcs = self._arcs[vertex]
            while excess[vertex] and labels[vertex] < cut_off:
                if next_arcs[vertex] == len(arcs):
                    lowest = min((labels[heads[arc]] for arc in arcs if room[arc]), default=cut_off)
                    labels[vertex], next_arcs[vertex] = min(lowest + 1, cut_off), 0
                    budget -= len(arcs)
                    continue
                arc = arcs[next_arcs[vertex]]
                if not room[arc] or labels[other := heads[arc]] >= labels[vertex]:
                    next_arcs[vertex] += 1
                    continue
                self._push(arc, min(excess[vertex], room[arc]))
                if other not in queued:
                    queued.add(other)
                    queue.append(other)

    def _push(self, arc: int, amount: int) -> None:
        self._room[arc] -= amount
        self._room[arc ^ 1] += amount
        self.excess[self._heads[arc ^ 1]] -= amount
        self.excess[self._heads[arc]] += amount
