"""The passes from a loaded graph to one that a target takes, as far as any rewrite can get it."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import partial

from opfit.analysis.idioms import Idiom
from opfit.ir.builder import Builder
from opfit.ir.graph import FLOAT32, Graph, Node, Value
from opfit.ir.shape_inference import frozen
from opfit.legalize.greedy import Editor
from opfit.legalize.lowering import Lowering
from opfit.legalize.pricing import is_settled, price
from opfit.legalize.search import Search
from opfit.legalize.transaction import Application
from opfit.rewrites.base import Phase, Rewrite
from opfit.rewrites.decompose.matmul import product_as_sum
from opfit.rewrites.layout.slice_hoisting import product_for_each_head
from opfit.rewrites.passes import splitting
from opfit.rewrites.passes.float_types import NARROW_FLOATS, WIDEN_FLOATS, widen_floats
from opfit.rewrites.passes.idioms import RAISE_IDIOMS, SPLIT_PROJECTIONS
from opfit.rewrites.passes.masks import FINITE_MASKS, finite_masks
from opfit.targets.legality import LegalityChecker


class Legalizer:
    """Applies a set of rewrites for one target. Nodes from the `pinned` names are left alone."""

    def __init__(
        self, checker: LegalityChecker, rewrites: Sequence[Rewrite], pinned: Collection[str] = ()
    ) -> None:
        self.applications: list[Application] = []
        self._checker = checker
        self._pinned = frozenset(pinned)
        self._rewrites = [r for r in rewrites if r.exactness != "approximate"]
        self._approximations = [r for r in rewrites if r.exactness == "approximate"]
        self._probed: dict[Hashable, bool] = {}
        clean_up = partial(self._edit, rewrites=self._of_phase("tidy", "fuse"), keep_legal=True)
        searched = self._of_phase("tidy", "layout", "lower", "fallback")
        self.lowering = Lowering(checker, searched, clean_up, self.applications)

    def open(self, graph: Graph) -> Graph:
        """The graph without no-ops and duplicates, and with refused composites spelled out."""
        return self._edit(graph, self._of_phase("tidy", "open"))

    def normalize(self, graph: Graph) -> Graph:
        """One form for each computation of an opened graph, whatever the exporter."""
        if WIDEN_FLOATS in self._rewrites and self._needs_one_float_type(graph):
            graph = widen_floats(graph, set(filter(self._kept, graph.nodes)))
        if RAISE_IDIOMS in self._rewrites:
            # In a quantized model, the least change of rounding tips codes, and that cascades.
            is_touchy = any(node.op.endswith("QuantizeLinear") for node in graph.nodes)
            graph = splitting.raise_idioms(graph, partial(self._worth_raising, is_touchy))
        if FINITE_MASKS in self._rewrites:
            graph = finite_masks(graph, lambda node: not (self._kept(node) or self.accepts(node)))
        return self._edit(graph, self._of_phase("tidy", "fuse"))

    def approximate(self, graph: Graph) -> Graph:
        """The graph with approximate rewrites applied where the target needs them, or itself."""
        if not self._approximations:
            return graph
        before = len(self.applications)
        edited = self._edit(graph, self._approximations)
        return edited if len(self.applications) > before else graph

    def legalize(
        self, graph: Graph, unchanged: Collection[str] = (), lavish: bool = False
    ) -> Graph:
        """Split the regions that need it, then lower node by node, as `Lowering.run` says."""
        kept = {n for n in graph.nodes if self._kept(n) or n.name in unchanged}
        if product_for_each_head in self._rewrites:
            graph = splitting.split_heads(graph, self._needs_matrices, kept)
        if SPLIT_PROJECTIONS in self._rewrites:
            graph = splitting.split_projections(graph, self.accepts, kept)
        return self.lowering.run(graph, self._pinned.union(unchanged), lavish)

    def accepts(self, node: Node) -> bool:
        """Whether the target takes a node with no reservation."""
        return is_settled(node, self._checker)

    def can_lower(self, node: Node, without: Collection[Rewrite] = ()) -> bool:
        """Whether the search can place a node like this one, given inputs in any layout."""
        if not node.static:
            return False
        types = ((x.dtype, x.dims, bool(x.constant)) for x in node.operands)
        key = node.op, frozen(node.attrs), len(without), *types
        if key not in self._probed:
            probe = node.with_inputs([x and (x if x.constant else x.twin()) for x in node.inputs])
            rewrites = [rewrite for rewrite in self.lowering.rewrites if rewrite not in without]
            search = Search(self._checker, rewrites, probe.activations, any_chain=True)
            self._probed[key] = search.lower(probe, math.inf, 0) is not None
        return self._probed[key]

    def _of_phase(self, *phases: Phase) -> list[Rewrite]:
        return [r for phase in phases for r in self._rewrites if r.phase == phase]

    def _edit(self, graph: Graph, rewrites: Iterable[Rewrite], keep_legal: bool = False) -> Graph:
        def accepts(node: Node) -> bool:
            return price(node, self._checker) is not None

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
        if all(price(member, self._checker, member.op) for member in idiom.nodes):
            return not is_touchy and price(fused, self._checker) is not None
        return self.can_lower(fused)

    def _needs_one_float_type(self, graph: Graph) -> bool:
        """Whether there are 16-bit nodes to mend, on a target that cannot convert around them."""
        narrow = [n for n in graph.nodes if any(x.dtype in NARROW_FLOATS for x in n.activations)]
        if not narrow or all(price(node, self._checker, node.op) for node in narrow):
            return False
        cast = Builder().cast(Value(NARROW_FLOATS[0], (1, 2, 3, 4)), FLOAT32).producer
        return cast is not None and price(cast, self._checker) is None

    def _needs_matrices(self, node: Node) -> bool:
        if not node.static or node.y.rank < 3 or node.operands[1].rank < 3 or self.accepts(node):
            return False
        return not self.can_lower(node, without=(product_for_each_head, product_as_sum))
