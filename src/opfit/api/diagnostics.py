"""From a judge's word on each node to findings, and from findings to their causes."""

from __future__ import annotations

from collections import Counter
from typing import TypeAlias

from opfit.analysis.shape_arithmetic import would_vanish
from opfit.ir.graph import Graph, Node
from opfit.results.check import OBSTACLES, WORST_FIRST, BrokenRule, Cause, Finding
from opfit.results.placement import Verdict
from opfit.targets.legality import Assessment, LegalityChecker, Violation

_Cures: TypeAlias = dict[Node, tuple[str, ...]]
_EXAMPLES_TO_CURE = 4
"""For each cause. They are of different operators, since those need different rewrites."""
_FOLDS_ONCE_PINNED = Violation(
    "Shape arithmetic must fold to constants, as it will once the shapes are pinned.",
    "an open shape",
    "unknown",
    "opfit",
    "inferred",
)
_VANISHING = Assessment("unknown", (_FOLDS_ONCE_PINNED,))


class Diagnostics:
    """The verdict on every node of a graph, in its subgraphs too."""

    def __init__(self, graph: Graph, checker: LegalityChecker) -> None:
        self.graph, self.checker = graph, checker
        self.assessments = {node: self._assess(node) for node in graph.walk()}
        self._flagged = [node for node, found in self.assessments.items() if found.verdict != "ok"]
        self._urls = {str(source): source.url for source in checker.target.sources.values()}
        self._owners = {
            inner: node
            for node in graph.nodes
            for body in node.bodies
            for inner in body.graph.walk()
        }

    def refused(self) -> list[Node]:
        return [node for node in self._flagged if self.assessments[node].verdict in OBSTACLES]

    def verdicts(self) -> dict[Verdict, int]:
        counts = Counter(found.verdict for found in self.assessments.values())
        return {verdict: counts[verdict] for verdict in WORST_FIRST if verdict in counts}

    def notes(self) -> tuple[str, ...]:
        return tuple({note: None for found in self.assessments.values() for note in found.notes})

    def findings(self) -> tuple[Finding, ...]:
        return tuple(map(self._finding, self._flagged))

    def causes(self, with_cures: bool) -> tuple[Cause, ...]:
        groups: dict[tuple[Verdict, str], list[tuple[int, Violation]]] = {}
        for position, node in enumerate(self._flagged):
            for violation in self.assessments[node].violations:
                groups.setdefault((violation.verdict, violation.rule), []).append(
                    (position, violation)
                )
        order = sorted(groups, key=lambda key: (WORST_FIRST.index(key[0]), -len(groups[key])))
        examples = {key: self._examples(groups[key]) if with_cures else [] for key in order}
        cures = self._cures(list({node: None for nodes in examples.values() for node in nodes}))
        return tuple(
            self._cause(groups[key], {node: cures[node] for node in examples[key]}) for key in order
        )

    def _assess(self, node: Node) -> Assessment:
        found = self.checker.assess(node)
        return _VANISHING if found.verdict != "ok" and would_vanish(node) else found

    def _finding(self, node: Node) -> Finding:
        found, owner = self.assessments[node], self._owners.get(node)
        rules = [BrokenRule(b.rule, b.seen, b.verdict, b.source, b.basis) for b in found.violations]
        return Finding(
            node=node.name,
            op=_written_op(node),
            verdict=found.verdict,
            reason=" ".join(f"{broken.rule} Seen: {broken.seen}." for broken in rules),
            rules=tuple(rules),
            vendor_op=found.vendor_op,
            engine=found.engine,
            inside=owner.name if owner else None,
        )

    def _cause(self, group: list[tuple[int, Violation]], cures: _Cures) -> Cause:
        first = group[0][1]
        positions = dict(group)
        ops = Counter(_written_op(self._flagged[position]) for position in positions)
        return Cause(
            rule=first.rule,
            verdict=first.verdict,
            source=first.source,
            url=self._urls.get(first.source) or None,
            basis=first.basis,
            ops=tuple(op for op, _ in ops.most_common()),
            seen=tuple(dict.fromkeys(violation.seen for _, violation in group)),
            findings=tuple(positions),
            cures=tuple({name: None for chain in cures.values() for name in chain})
            if cures
            else None,
            cured_ops=tuple(_written_op(node) for node, chain in cures.items() if chain),
        )

    def _examples(self, group: list[tuple[int, Violation]]) -> list[Node]:
        """Nodes that a rewrite could be tried on: it needs their shapes, and leaves subgraphs."""
        by_op: dict[str, list[Node]] = {}
        for position, violation in group:
            node = self._flagged[position]
            curable = violation.verdict != "unknown" and not violation.leave
            if curable and node.static and node not in self._owners:
                by_op.setdefault(node.op, []).append(node)
        commonest = sorted(by_op.values(), key=len, reverse=True)[:_EXAMPLES_TO_CURE]
        return [nodes[0] for nodes in commonest]

    def _cures(self, nodes: list[Node]) -> _Cures:
        if not nodes:
            return {}
        from opfit.legalize.cures import cures  # Late: it brings in every rewrite.

        return cures(self.checker, nodes)


def _written_op(node: Node) -> str:
    return node.written_as[0] if node.written_as else node.op
