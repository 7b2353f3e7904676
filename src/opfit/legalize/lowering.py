"""Lowering a whole graph: rounds of the search over its nodes, within one budget of work."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opfit.analysis.finite import non_finite_readers
from opfit.analysis.idioms import NO_ROLE, idiom_roles
from opfit.analysis.work import macs
from opfit.cost.layers import layer_work
from opfit.ir.builder import rebuild
from opfit.ir.graph import FLOATS, Graph, Node, Value
from opfit.ir.shape_inference import frozen
from opfit.ir.views import BORDER, view_of
from opfit.legalize.conversion_target import ConversionTarget
from opfit.legalize.search import Root, Search
from opfit.legalize.trace import Trace
from opfit.legalize.transaction import Application
from opfit.rewrites.base import Arithmetic, Rewrite

MAX_GROWTH = 0.25
_MAX_OPTIONAL_GROWTH = 0.1  # The rest is kept for rewrites without which a node cannot be placed.
_RELAXED_BUDGET = 2**28


class Lowered(NamedTuple):
    graph: Graph
    applications: list[Application]
    went_over_budget: bool = False
    """Whether some chain was pruned for adding too many multiply-adds."""


class _Standing(NamedTuple):
    refused: set[Node]
    time: float
    has_unsettled_views: bool

    def beats(self, other: _Standing) -> bool:
        return (len(self.refused), self.time) < (len(other.refused), other.time)


@dataclass(frozen=True)
class Lowering:
    target: ConversionTarget
    rewrites: Sequence[Rewrite]
    arithmetic: Arithmetic
    _probed: dict[Hashable, bool] = field(default_factory=dict, init=False)

    def run(
        self,
        graph: Graph,
        clean_up: Callable[[Graph], tuple[Graph, list[Application]]],
        pinned: Collection[str],
        trace: Trace,
        relaxed_budget: bool = False,
    ) -> Lowered:
        """Lower each node that is not taken well, but for those from the names in `pinned`.

        The work may grow by a quarter, or with `relaxed_budget` by whatever a small model needs.
        """
        work = _work(graph)
        most = work + (_RELAXED_BUDGET if relaxed_budget or not work else MAX_GROWTH * work)
        budget = most, work * (1 + _MAX_OPTIONAL_GROWTH)

        def one_round(last: Lowered, hosted: set[Node], trace: Trace) -> tuple[Lowered, _Standing]:
            named = (n for n in last.graph.nodes if any(name in pinned for name in n.origin.nodes))
            found = self._search(last.graph, hosted.union(named), *budget, trace)
            cleaned, edits = clean_up(found.graph)
            applications = [*last.applications, *found.applications, *edits]
            over_budget = last.went_over_budget or found.went_over_budget
            return Lowered(cleaned, applications, over_budget), self._standing(cleaned)

        given = Lowered(graph, [])
        preamble = _preamble(graph) if work else []
        hosted = {node for node in preamble if not self.target.accepts_in(graph, node)}
        best, standing = one_round(given, hosted, trace)
        was_legal = best.graph.nodes != graph.nodes and self._is_legal(graph)
        if was_legal and not standing.beats(self._standing(graph)):
            return given
        # Layouts are chosen greedily. Where each move is a risk, another look is worth its time.
        while standing.has_unsettled_views:
            again, found = one_round(best, standing.refused, Trace(faults=trace.faults))
            if not found.beats(standing):
                break
            best, standing = again, found
        return best

    def can_lower(self, node: Node) -> bool:
        """Whether the search can place a node like this one, given inputs in any layout."""
        if not node.static:
            return False
        key = (
            node.op,
            frozen(node.attrs),
            *((x.dtype, x.dims, not x.constant) for x in node.operands),
        )
        if key not in self._probed:
            probe = node.with_inputs([x and (x if x.constant else x.twin()) for x in node.inputs])
            setting = self.target, self.rewrites, probe.activations, self.arithmetic
            search = Search(*setting, Trace(), any_chain=True)
            self._probed[key] = search.lower(Root(probe)) is not None
        return self._probed[key]

    def _search(
        self, graph: Graph, hosted: set[Node], most: float, most_optional: float, trace: Trace
    ) -> Lowered:
        search = Search(self.target, self.rewrites, graph.inputs.values(), self.arithmetic, trace)
        work, spent = _work(graph), search.transaction.plan
        roles, unsafe = idiom_roles(graph), non_finite_readers(graph)

        def lower(old: Node, node: Node) -> Sequence[Value]:
            nonlocal work
            if node.y.constant:  # Quantized weights, kept as such only if the target reads them.
                plain = Value(node.y.dtype, node.y.dims, node.y.name, node.y.constant)
                return [node.y if self.target.quote(node) else plain]
            if old in hosted or not node.static:
                return search.mover.leave(node)
            macs_before, nodes_before = spent.macs, spent.device_nodes
            spare = most - work, max(most_optional - work, 0)
            outputs = search.lower(Root(node, roles.get(old, NO_ROLE), old not in unsafe, *spare))
            if spent.device_nodes > nodes_before:
                work += spent.macs - macs_before - macs(node)
            return outputs or search.mover.leave(node)

        graph = rebuild(graph, lower)
        graph = graph.with_outputs({k: search.mover.real(y) for k, y in graph.outputs.items()})
        if any(node.op == BORDER for node in graph.nodes):
            graph = rebuild(graph, lambda _, node: [node.x] if node.op == BORDER else None)
        return Lowered(graph, spent.applications, search.transaction.went_over_budget)

    def _is_legal(self, graph: Graph) -> bool:
        roles = idiom_roles(graph)
        return all(self.target.quote(node, roles.get(node, NO_ROLE)) for node in graph.nodes)

    def _standing(self, graph: Graph) -> _Standing:
        quotes = self.target.quote_graph(graph)
        unfused = layer_work(graph, self.target.checker.scheme, self.target.costs.device)
        return _Standing(
            {node for node, quote in quotes.items() if quote is None},
            sum(quote.time for node, quote in quotes.items() if quote and node in unfused),
            any(quote and not quote.settled and view_of(node) for node, quote in quotes.items()),
        )


def _work(graph: Graph) -> int:
    return sum(map(macs, graph.nodes))


def _preamble(graph: Graph) -> list[Node]:
    """The light nodes that prepare integer inputs: masks, positions and embedding look-ups.

    What the target refuses of these is best done by the host, first, and exactly.
    """
    values = {value for value in graph.inputs.values() if value.dtype not in FLOATS}
    nodes = []
    for node in graph.nodes:
        if values.issuperset(node.activations) and not macs(node):
            nodes.append(node)
            values.update(node.outputs)
    return nodes
