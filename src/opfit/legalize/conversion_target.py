"""What the legalizer may leave in an accelerator stage, and what each such node costs."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from opfit.analysis.idioms import NO_ROLE, IdiomRole, idiom_roles
from opfit.analysis.own_scales import reads_codes
from opfit.analysis.work import macs
from opfit.cost.model import RISK_FACTOR, CostModel
from opfit.ir.graph import Graph, Node
from opfit.ir.opsets import NotInOpset, export_node
from opfit.targets.legality import Assessment, LegalityChecker

_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_LEAST_TIME = 1.0  # Of two chains that take as long, the one of fewer nodes wins.


class Quote(NamedTuple):
    time: float
    macs: int
    settled: bool
    """Nothing is to be gained by rewriting the node."""


@dataclass(frozen=True)
class ConversionTarget:
    checker: LegalityChecker
    users_ops: Collection[str] = ()
    """An operator that only the vendor's importer knows may stay, but is never brought in."""
    _like_nodes: dict[Hashable, Quote | None] = field(default_factory=dict, init=False)

    @cached_property
    def costs(self) -> CostModel:
        return CostModel.for_search(self.checker)

    def quote(self, node: Node, role: IdiomRole = NO_ROLE, is_new: bool = False) -> Quote | None:
        """None if no accelerator stage may hold the node."""
        if (signature := self.checker.signature(node, role)) is None:
            return self._quote(node, role, is_new) if node.static else None
        # The work of a sum depends on the product before it, which no signature holds.
        key = signature, is_new, macs(node)
        if key not in self._like_nodes:
            self._like_nodes[key] = self._quote(node, role, is_new)
        return self._like_nodes[key]

    def quote_graph(self, graph: Graph) -> dict[Node, Quote | None]:
        roles = idiom_roles(graph)
        return {node: self.quote(node, roles.get(node, NO_ROLE)) for node in graph.nodes}

    def accepts(self, node: Node, role: IdiomRole = NO_ROLE) -> bool:
        """Whether the target takes a node with no reservation."""
        quote = self.quote(node, role)
        return quote is not None and quote.settled

    def accepts_in(self, graph: Graph, node: Node) -> bool:
        return self.accepts(node, idiom_roles(graph).get(node, NO_ROLE))

    def refusal(self, node: Node, assessment: Assessment) -> str | None:
        """Why the target does not take a node, or None if it does."""
        if not assessment.is_legal:
            return next(v.rule for v in assessment.violations if v.verdict == assessment.verdict)
        lacking = self._lacking_in_opset(node)
        return lacking and f"It cannot be written for the target: {lacking}."

    def _quote(self, node: Node, role: IdiomRole, is_new: bool) -> Quote | None:
        found = self.checker.assess(node, role)
        if not found.is_legal or self._lacking_in_opset(node):
            return None
        if found.translated and (is_new or node.op not in (*self.users_ops, *_QUANTIZERS)):
            return None
        work = macs(node)
        is_flagged = found.verdict != "ok" and not found.leave
        misses_engine = work > 0 and found.slowdown > 1 and not found.leave
        # A slow engine's time is in its slowdown. Any other flag is a risk on top of the time.
        is_risky = found.verdict == "risky" or (is_flagged and found.slowdown == 1)
        time = self.costs.time(node, found.engine) * (RISK_FACTOR if is_risky else 1)
        is_settled = not (is_flagged or misses_engine or self.costs.takes_detour(node))
        # Whatever replaced a slow layer of a quantized model would have no scales and run in float.
        is_settled |= reads_codes(node) and not is_new and not is_risky
        return Quote(max(time, _LEAST_TIME), work, is_settled)

    def _lacking_in_opset(self, node: Node) -> str | None:
        opset = self.checker.target.max_opset
        try:
            export_node(node.op, node.explicit_inputs, node.attrs, len(node.outputs), opset)
        except NotInOpset as error:
            return str(error)
        for inner in (each for body in node.bodies for each in body.graph.nodes):
            lacking = self._lacking_in_opset(inner) if inner.static else "a shape in it is open"
            if lacking:
                return lacking
        return None
