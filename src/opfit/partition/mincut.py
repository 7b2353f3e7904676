"""A minimum cut, by push and relabel: unlike augmenting paths, it is linear on long chains."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

SOURCE, SINK = 0, 1
_WORK_PER_RELABELLING = 4


def sink_side(count: int, edges: Iterable[tuple[int, int, int]]) -> set[int]:
    """The smallest sink side among the minimum cuts. An edge is (tail, head, capacity)."""
    network = _Network(count, edges)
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

    def discharge(self, queue: deque[int]) -> None:
        """Push excess downhill until none is left, or it is time for exact labels again."""
        labels, excess, heads, room = self._labels, self.excess, self._heads, self._room
        cut_off = len(labels)
        queued = {SINK, *queue}
        budget = _WORK_PER_RELABELLING * len(heads)
        while queue and budget > 0:
            vertex = queue.popleft()
            queued.remove(vertex)
            arcs = self._arcs[vertex]
            while excess[vertex] and labels[vertex] < cut_off:
                budget -= len(arcs)
                lowest = cut_off
                for arc in arcs:
                    if not room[arc]:
                        continue
                    other = heads[arc]
                    if labels[other] >= labels[vertex]:
                        lowest = min(lowest, labels[other])
                        continue
                    pushed = min(excess[vertex], room[arc])
                    room[arc] -= pushed
                    room[arc ^ 1] += pushed
                    excess[vertex] -= pushed
                    excess[other] += pushed
                    if other not in queued:
                        queued.add(other)
                        queue.append(other)
                    if not excess[vertex]:
                        break
                else:
                    labels[vertex] = min(lowest + 1, cut_off)
