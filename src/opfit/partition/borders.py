"""Where, within their ranges, the nodes go: a minimum cut for each border in turn.

Costs are in bytes across the border, which as whole numbers keep the cut exact.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from opfit.analysis.idioms import idiom_roles
from opfit.analysis.work import byte_count
from opfit.ir.graph import OPAQUE, Graph, Node, Value
from opfit.partition.levels import ACCELERATOR, Producers, Ranges
from opfit.partition.mincut import SINK, SOURCE, sink_side

_LAST_RESORT = 2**128
_NEVER = 2**256


def assign_levels(
    graph: Graph, producers: Producers, ranges: Ranges, savings: Mapping[Node, int]
) -> dict[Node, int]:
    """The level of each node. Where the costs tie, the accelerator gets the node."""
    earliest, latest = ranges.earliest, ranges.latest
    levels = {node: earliest[node] for node in producers if earliest[node] == latest[node]}
    waiting = [node for node in producers if node not in levels]
    level = min(earliest.values())
    while waiting:
        undecided: dict[Node, None] = {}
        for node in waiting:
            if latest[node] == level:
                levels[node] = level
            elif (
                earliest[node] <= level
                and ranges.bound.get(node, level % 2) == level % 2
                and all(p in undecided or levels.get(p, _NEVER) <= level for p in producers[node])
            ):
                undecided[node] = None
        staying = _Border(graph, ranges, levels, level, list(undecided)).near_side(savings)
        levels.update(dict.fromkeys(staying, level))
        waiting = [node for node in waiting if node not in levels]
        level += 1
    return levels


class _Border:
    """The border after one level, as a flow network whose source is that level."""

    def __init__(
        self, graph: Graph, ranges: Ranges, levels: dict[Node, int], level: int, nodes: list[Node]
    ) -> None:
        self._graph = graph
        self._ranges = ranges
        self._levels = levels
        self._level = level
        self._leaves_accelerator = level % 2 == ACCELERATOR
        self._vertices = {node: vertex for vertex, node in enumerate(nodes, start=SINK + 1)}
        self._count = len(nodes) + 2

    def near_side(self, savings: Mapping[Node, int]) -> list[Node]:
        """The undecided nodes that run before the border."""
        values = dict.fromkeys(v for n in self._vertices for v in (*n.activations, *n.outputs))
        edges = [edge for value in values for edge in self._edges(value)]
        for node, vertex in self._vertices.items():
            if saving := savings.get(node):
                ends = (vertex, SINK) if self._leaves_accelerator else (SOURCE, vertex)
                edges.append((*ends, saving))
        if self._leaves_accelerator:
            far = sink_side(self._count, edges)
            return [node for node, vertex in self._vertices.items() if vertex not in far]
        # Ties go to the source, so the accelerator must be the source here too.
        swap = {SOURCE: SINK, SINK: SOURCE}
        near = sink_side(self._count, ((swap.get(h, h), swap.get(t, t), c) for t, h, c in edges))
        return [node for node, vertex in self._vertices.items() if vertex in near]

    def _edges(self, value: Value) -> Iterator[tuple[int, int, int]]:
        """A tensor costs its bytes once, however many nodes read it beyond the border."""
        maker, readers = value.producer, self._graph.consumers[value]
        tail = self._vertex(maker) if maker else SOURCE
        if tail != SOURCE:
            yield from ((self._vertices[r], tail, _NEVER) for r in readers if r in self._vertices)
        untyped = value.dtype == OPAQUE and not value.opaque_type
        if self._leaves_accelerator:
            if not maker or self._levels.get(maker, self._level) != self._level:
                return  # The host has it already.
        elif not untyped:
            readers = [reader for reader in readers if self._ranges.allows_accelerator(reader)]
        heads = {self._vertex(reader) for reader in readers} - {SOURCE}
        if self._leaves_accelerator and value in self._graph.output_values:
            heads.add(SINK)
        inseparable = untyped or (maker and any(self._belong_together(maker, r) for r in readers))
        cost = _LAST_RESORT if inseparable else min(byte_count(value), _LAST_RESORT)
        if SINK in heads or len(heads) == 1:
            yield tail, min(heads), cost
        elif heads:
            fork, self._count = self._count, self._count + 1
            yield tail, fork, cost
            yield from ((fork, head, _NEVER) for head in heads)

    def _vertex(self, node: Node) -> int:
        if node in self._vertices:
            return self._vertices[node]
        return SOURCE if self._levels.get(node, _NEVER) <= self._level else SINK

    def _belong_together(self, maker: Node, reader: Node) -> bool:
        """Toolchains know a quantizer pair or an idiom only as a whole."""
        if maker.op == "QuantizeLinear":
            return reader.op == "DequantizeLinear"
        roles = idiom_roles(self._graph)
        first, second = (
            roles[node].member_of if node in roles else None for node in (maker, reader)
        )
        return first is not None and first == second
