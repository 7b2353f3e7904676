"""Passes of the search over a whole graph, within one budget of work."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opfit.analysis.idioms import mark_idioms
from opfit.analysis.work import macs
from opfit.ir.builder import rebuild
from opfit.ir.graph import FLOATS, Graph, Node, Value
from opfit.ir.views import view_of
from opfit.legalize.pricing import is_settled, own_op, price
from opfit.legalize.search import Search
from opfit.legalize.transaction import Application
from opfit.rewrites.base import Rewrite
from opfit.targets.legality import LegalityChecker

MAX_GROWTH = 0.25
_MAX_OPTIONAL_GROWTH = 0.1  # The rest is kept for rewrites without which a node cannot be placed.
_MAX_MACS_REGARDLESS = 2**28


class _Standing(NamedTuple):
    refused: set[Node]
    cost: float
    has_doubtful_views: bool

    def beats(self, other: _Standing) -> bool:
        return (len(self.refused), self.cost) < (len(other.refused), other.cost)


@dataclass(slots=True)
class Lowering:
    checker: LegalityChecker
    rewrites: Sequence[Rewrite]
    clean_up: Callable[[Graph], Graph]
    applications: list[Application]
    ran_out_of_work: bool = False
    """Whether some chain was dropped for adding too many multiply-adds."""

    def run(self, graph: Graph, unchanged: Collection[str], lavish: bool) -> Graph:
        """Lower each node that is not taken well, but for those from the names in `unchanged`.

        The work may grow by a quarter, or with `lavish` by whatever a small model needs.
        """
        work = _work(graph)
        most = work + (_MAX_MACS_REGARDLESS if lavish or not work else MAX_GROWTH * work)
        limits = most, work * (1 + _MAX_OPTIONAL_GROWTH)

        def lowered(graph: Graph, hosted: set[Node]) -> tuple[Graph, _Standing]:
            named = (n for n in graph.nodes if any(name in unchanged for name in n.origin.nodes))
            graph = self.clean_up(self._search(graph, hosted.union(named), *limits))
            return graph, self._standing(graph)

        mark_idioms(graph)
        preamble = _preamble(graph) if work else []
        best, standing = lowered(graph, {n for n in preamble if not is_settled(n, self.checker)})
        is_changed = best.nodes != graph.nodes
        was_legal = is_changed and all(price(n, self.checker, own_op(n)) for n in graph.nodes)
        if was_legal and not standing.beats(self._standing(graph)):
            return graph
        # Layouts are chosen greedily. Where each move is a risk, another look is worth its time.
        while standing.has_doubtful_views:
            again, found = lowered(best, standing.refused)
            if not found.beats(standing):
                break
            best, standing = again, found
        return best

    def _search(self, graph: Graph, hosted: set[Node], most: float, most_optional: float) -> Graph:
        search = Search(self.checker, self.rewrites, graph.inputs.values())
        work, spent = _work(graph), search.ledger.plan

        def lower(old: Node, node: Node) -> Sequence[Value]:
            nonlocal work
            if node.y.constant:  # Quantized weights, kept as such only if the target reads them.
                plain = Value(node.y.dtype, node.y.dims, node.y.name, node.y.constant)
                return [node.y if price(node, self.checker, node.op) else plain]
            if old in hosted or not node.static:
                return search.mover.leave(node)
            macs_before, nodes_before = spent.macs, spent.device_nodes
            outputs = search.lower(node, most - work, max(most_optional - work, 0))
            if spent.device_nodes > nodes_before:
                work += spent.macs - macs_before - macs(node)
            return outputs or search.mover.leave(node)

        graph = rebuild(graph, lower)
        outputs = {name: search.mover.real(value) for name, value in graph.outputs.items()}
        self.applications += spent.applications
        self.ran_out_of_work |= search.ledger.ran_out_of_macs
        return graph.with_outputs(outputs)

    def _standing(self, graph: Graph) -> _Standing:
        prices = {node: price(node, self.checker, node.op) for node in graph.nodes}
        return _Standing(
            {node for node, found in prices.items() if found is None},
            sum(found.cost for found in prices.values() if found),
            any(found and not found.settled and view_of(node) for node, found in prices.items()),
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
