"""The passes from a loaded graph to one that a target takes, as far as any rewrite can get it."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import partial

from opfit.analysis.idioms import Idiom, mark_idioms
from opfit.analysis.work import macs
from opfit.graph.builder import Builder, rebuild
from opfit.graph.infer import frozen
from opfit.graph.ir import FLOAT32, FLOATS, Graph, Node, Value
from opfit.graph.views import view_of
from opfit.legalize import structure
from opfit.legalize.editor import Editor
from opfit.legalize.ledger import Application
from opfit.legalize.pricing import own_op, price
from opfit.legalize.search import Search
from opfit.rewrites.base import Rewrite
from opfit.rewrites.masks import FINITE_MASKS, finite_masks
from opfit.rewrites.narrowing import product_for_each_head
from opfit.rewrites.products import product_as_sum
from opfit.rewrites.raising import RAISE_IDIOMS, SPLIT_PROJECTIONS
from opfit.rewrites.widening import NARROW_FLOATS, WIDEN_FLOATS, widen_floats
from opfit.targets.judge import Judge

MAX_GROWTH = 0.25
_MAX_OPTIONAL_GROWTH = 0.1  # The rest is kept for rewrites without which a node cannot be placed.
_MAX_MACS_REGARDLESS = 2**28


class Legalizer:
    """Applies a set of rewrites for one target. Nodes from the `pinned` names are left alone."""

    def __init__(
        self, judge: Judge, rewrites: Sequence[Rewrite], pinned: Collection[str] = ()
    ) -> None:
        self.applications: list[Application] = []
        self.ran_out_of_work = False
        """Whether some chain was dropped for adding too many multiply-adds."""
        self._judge = judge
        self._pinned = frozenset(pinned)
        self._rewrites = [r for r in rewrites if r.exactness != "approximate"]
        self._approximations = [r for r in rewrites if r.exactness == "approximate"]
        self._layouts = [*self._of_phase("tidy"), *self._of_phase("layout")]
        self._lowerings = [*self._layouts, *self._of_phase("lower"), *self._of_phase("fallback")]
        self._probed: dict[Hashable, bool] = {}

    def open(self, graph: Graph) -> Graph:
        """The graph without no-ops and duplicates, and with refused composites spelled out."""
        return self._edit(graph, [*self._of_phase("tidy"), *self._of_phase("open")])

    def normalize(self, graph: Graph) -> Graph:
        """One form for each computation of an opened graph, whatever the exporter."""
        if WIDEN_FLOATS in self._rewrites and self._needs_one_float_type(graph):
            graph = widen_floats(graph, set(filter(self._kept, graph.nodes)))
        if RAISE_IDIOMS in self._rewrites:
            # In a quantized model, the least change of rounding tips codes, and that cascades.
            is_touchy = any(node.op.endswith("QuantizeLinear") for node in graph.nodes)
            graph = structure.raise_idioms(graph, partial(self._worth_raising, is_touchy))
        if FINITE_MASKS in self._rewrites:
            graph = finite_masks(graph, lambda node: not (self._kept(node) or self.accepts(node)))
        return self._edit(graph, [*self._of_phase("tidy"), *self._of_phase("fuse")])

    def approximate(self, graph: Graph) -> Graph:
        """The graph with approximate rewrites applied where the target needs them, or itself."""
        before = len(self.applications)
        edited = self._edit(graph, self._approximations)
        return edited if len(self.applications) > before else graph

    def legalize(
        self, graph: Graph, unchanged: Collection[str] = (), lavish: bool = False
    ) -> Graph:
        """Lower each node that is not taken well, but for those from the names in `unchanged`.

        The work may grow by a quarter, or with `lavish` by whatever a small model needs.
        """
        kept = {n for n in graph.nodes if self._kept(n) or n.name in unchanged}
        if product_for_each_head in self._rewrites:
            graph = structure.split_heads(graph, self._needs_matrices, kept)
        if SPLIT_PROJECTIONS in self._rewrites:
            graph = structure.split_projections(graph, self.accepts, kept)
        mark_idioms(graph)
        unchanged = self._pinned.union(unchanged)
        lowered = self._search(graph, self._lowerings, unchanged, lavish)
        is_changed = lowered.nodes != graph.nodes
        if is_changed and math.inf > (cost := self._cost(graph)) and cost <= self._cost(lowered):
            lowered = graph
        lowered = self._edit(lowered, self._of_phase("fuse"), keep_legal=True)
        # Layouts are chosen greedily. Where each move is a risk, another look is worth its time.
        while self._doubtful_views(lowered):
            again = self._search(lowered, self._layouts, unchanged, lavish=False)
            if self._doubtful_views(again) >= self._doubtful_views(lowered):
                break
            lowered = self._edit(again, self._of_phase("fuse"), keep_legal=True)
        return lowered

    def accepts(self, node: Node) -> bool:
        """Whether the target takes a node with no reservation."""
        found = price(node, self._judge, own_op(node))
        return found is not None and found.settled

    def can_lower(self, node: Node, without: Collection[Rewrite] = ()) -> bool:
        """Whether the search can place a node like this one, given inputs in any layout."""
        if not node.static:
            return False
        types = ((x.dtype, x.dims, bool(x.constant)) for x in node.operands)
        key = node.op, frozen(node.attrs), len(without), *types
        if key not in self._probed:
            probe = node.with_inputs([x and (x if x.constant else x.twin()) for x in node.inputs])
            rewrites = [rewrite for rewrite in self._lowerings if rewrite not in without]
            search = Search(self._judge, rewrites, probe.activations, any_chain=True)
            self._probed[key] = search.lower(probe, math.inf, 0) is not None
        return self._probed[key]

    def _cost(self, graph: Graph) -> float:
        """Infinite if the target refuses any node."""
        total = 0.0
        for node in graph.nodes:
            found = price(node, self._judge, own_op(node))
            if found is None:
                return math.inf
            total += found.cost
        return total

    def _doubtful_views(self, graph: Graph) -> int:
        prices = (price(node, self._judge, node.op) for node in graph.nodes if view_of(node))
        return sum(found is not None and not found.settled for found in prices)

    def _search(
        self, graph: Graph, rewrites: Sequence[Rewrite], unchanged: Collection[str], lavish: bool
    ) -> Graph:
        search = Search(self._judge, rewrites, graph.inputs.values())
        total = sum(map(macs, graph.nodes))
        spare = _MAX_MACS_REGARDLESS if lavish or not total else MAX_GROWTH * total
        reserve = (MAX_GROWTH - _MAX_OPTIONAL_GROWTH) * total if total else spare
        preamble = _preamble(graph) if total else set()

        def lower(old: Node, node: Node) -> Sequence[Value]:
            nonlocal spare
            if node.y.constant:  # Quantized weights, kept as such only if the target reads them.
                plain = Value(node.y.dtype, node.y.dims, node.y.name, node.y.constant)
                return [node.y if price(node, self._judge, node.op) else plain]
            is_kept = any(name in unchanged for name in node.origin.nodes)
            if is_kept or not node.static or (old in preamble and not self.accepts(node)):
                return search.mover.leave(node)
            spent = search.ledger.plan
            macs_before, nodes_before = spent.macs, spent.device_nodes
            outputs = search.lower(node, spare, max(spare - reserve, 0))
            if spent.device_nodes > nodes_before:
                spare -= spent.macs - macs_before - macs(node)
            return outputs or search.mover.leave(node)

        lowered = rebuild(graph, lower)
        outputs = {name: search.mover.real(value) for name, value in lowered.outputs.items()}
        self.applications += search.ledger.plan.applications
        self.ran_out_of_work |= search.ledger.ran_out_of_macs
        return lowered.with_outputs(outputs)

    def _of_phase(self, phase: str) -> list[Rewrite]:
        return [rewrite for rewrite in self._rewrites if rewrite.phase == phase]

    def _edit(self, graph: Graph, rewrites: Iterable[Rewrite], keep_legal: bool = False) -> Graph:
        def accepts(node: Node) -> bool:
            return price(node, self._judge) is not None

        judged = accepts if keep_legal else self.accepts
        editor = Editor(rewrites, judged, self.can_lower, self._pinned, keep_legal)
        edited = editor.run(graph)
        self.applications += editor.applications
        return edited

    def _kept(self, node: Node) -> bool:
        return not self._pinned.isdisjoint(node.origin.nodes)

    def _worth_raising(self, is_touchy: bool, idiom: Idiom, fused: Node) -> bool:
        """A spelling that is taken stays, unless the single node is taken too."""
        if any(map(self._kept, idiom.nodes)) or not fused.static:
            return False
        for member in idiom.nodes:
            member.idiom = idiom.name
        if all(price(member, self._judge, member.op) for member in idiom.nodes):
            return not is_touchy and price(fused, self._judge) is not None
        return self.can_lower(fused)

    def _needs_one_float_type(self, graph: Graph) -> bool:
        """Whether there are 16-bit nodes to mend, on a target that cannot convert around them."""
        narrow = [n for n in graph.nodes if any(x.dtype in NARROW_FLOATS for x in n.activations)]
        if not narrow or all(price(node, self._judge, node.op) for node in narrow):
            return False
        cast = Builder().cast(Value(NARROW_FLOATS[0], (1, 2, 3, 4)), FLOAT32).producer
        return cast is not None and price(cast, self._judge) is None

    def _needs_matrices(self, node: Node) -> bool:
        if not node.static or node.y.rank < 3 or node.operands[1].rank < 3 or self.accepts(node):
            return False
        return not self.can_lower(node, without=(product_for_each_head, product_as_sum))


def _preamble(graph: Graph) -> set[Node]:
    """The light nodes that prepare integer inputs: masks, positions and embedding look-ups.

    What the target refuses of these is best done by the host, first, and exactly.
    """
    values = {value for value in graph.inputs.values() if value.dtype not in FLOATS}
    nodes = set()
    for node in graph.nodes:
        if values.issuperset(node.activations) and not macs(node):
            nodes.add(node)
            values.update(node.outputs)
    return nodes
