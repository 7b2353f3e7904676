"""From the checker's verdict on each node to findings, and from findings to their causes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from opfit.analysis.work import NO_SIZES, Sizes
from opfit.formats.onnx.shape_arithmetic import would_vanish
from opfit.ir.graph import OPAQUE, Graph, Node
from opfit.partition.stages import Stage, partition
from opfit.partition.summary import summarize
from opfit.pipeline.estimate import estimate
from opfit.results.check import OBSTACLES, WORST_FIRST, BrokenRule, Cause, CheckResult, Finding
from opfit.results.explanation import DeadEnd
from opfit.targets.checks import Violation
from opfit.targets.legality import Assessment, LegalityChecker

_FOLDS_ONCE_PINNED = Violation(
    "shape_arithmetic",
    None,
    "Shape arithmetic must fold to constants, as it will once the shapes are pinned.",
    "an open shape",
    "unknown",
    "opfit",
    "inferred",
)
_VANISHING = Assessment("unknown", (_FOLDS_ONCE_PINNED,))


class Cures(NamedTuple):
    """What the passes of `fit` make of the user's nodes."""

    chains: Mapping[str, tuple[str, ...]]
    """By a node's name: the rewrites that get it onto the device. Empty if none do."""
    dead_ends: tuple[DeadEnd, ...]


class Diagnostics:
    """The verdict on every node of a graph, in its subgraphs too."""

    def __init__(self, graph: Graph, checker: LegalityChecker) -> None:
        self._graph, self._checker = graph, checker
        self._assessments = {
            node: _VANISHING if found.verdict != "ok" and would_vanish(node) else found
            for node, found in checker.assess_graph(graph).items()
        }
        self._flagged = [node for node, found in self._assessments.items() if found.verdict != "ok"]
        self._urls = {str(source): source.url for source in checker.target.sources.values()}
        self._owners = {
            inner: node
            for node in graph.nodes
            for body in node.bodies
            for inner in body.graph.walk()
        }

    @property
    def has_findings(self) -> bool:
        return bool(self._flagged)

    def result(
        self,
        name: str,
        node_count: int,
        stages: Sequence[Stage] | None = None,
        sizes: Sizes = NO_SIZES,
        records: bool = True,
        cures: Cures | None = None,
        promoted: Mapping[str, str] | None = None,
        host_reasons: Mapping[Node, str] | None = None,
    ) -> CheckResult:
        """`stages` replaces the partition that the verdicts alone would give."""
        assessments = self._assessments
        if stages is None:
            refused = [node for node in self._flagged if assessments[node].verdict in OBSTACLES]
            stages = partition(self._graph, refused)
        counts = Counter(found.verdict for found in assessments.values())
        inputs = self._graph.inputs.items()
        curable = (node for node in self._flagged if node.static and node not in self._owners)
        chains = {node: cures.chains.get(node.name, ()) for node in curable} if cures else {}
        return CheckResult(
            model=name,
            target=self._checker.target.name,
            precision=self._checker.precision,
            node_count=node_count,
            open_inputs={key: x.dims for key, x in inputs if x.dtype != OPAQUE and not x.static},
            placement=summarize(stages, assessments, records, sizes, host_reasons),
            verdicts={verdict: counts[verdict] for verdict in WORST_FIRST if verdict in counts},
            causes=self._causes(chains),
            findings=tuple(map(self._finding, self._flagged)),
            notes=tuple({note: None for found in assessments.values() for note in found.notes}),
            estimate=estimate(stages, self._checker, sizes, records, promoted),
            cures={node.name: chain for node, chain in chains.items()},
            dead_ends=cures.dead_ends if cures else (),
        )

    def _finding(self, node: Node) -> Finding:
        found, owner = self._assessments[node], self._owners.get(node)
        rules = [
            BrokenRule(v.code, v.rule, v.seen, v.verdict, v.source, v.basis)
            for v in found.violations
        ]
        return Finding(
            node=node.name,
            op=node.written_op,
            verdict=found.verdict,
            reason=" ".join(f"{broken.rule} Seen: {broken.seen}." for broken in rules),
            rules=tuple(rules),
            vendor_op=found.vendor_op,
            engine=found.engine,
            inside=owner.name if owner else None,
        )

    def _causes(self, cures: Mapping[Node, tuple[str, ...]]) -> tuple[Cause, ...]:
        groups: dict[Hashable, list[tuple[int, Violation]]] = {}
        for position, node in enumerate(self._flagged):
            for each in self._assessments[node].violations:
                groups.setdefault((each.verdict, each.code, each.limit), []).append(
                    (position, each)
                )
        ordered = sorted(
            groups.values(), key=lambda g: (WORST_FIRST.index(g[0][1].verdict), -len(g))
        )
        return tuple(self._cause(group, cures) for group in ordered)

    def _cause(
        self, group: list[tuple[int, Violation]], cures: Mapping[Node, tuple[str, ...]]
    ) -> Cause:
        first, positions = group[0][1], dict(group)
        nodes = [self._flagged[position] for position in positions]
        sought = nodes if first.verdict != "unknown" and not first.leave else []
        chains = {node: cures[node] for node in sought if node in cures}
        commonest = Counter(name for chain in chains.values() for name in chain)
        return Cause(
            code=first.code,
            rule=first.rule,
            verdict=first.verdict,
            source=first.source,
            url=self._urls.get(first.source) or None,
            basis=first.basis,
            ops=tuple(op for op, _ in Counter(node.written_op for node in nodes).most_common()),
            seen=tuple(dict.fromkeys(violation.seen for _, violation in group)),
            findings=tuple(positions),
            cures=tuple(name for name, _ in commonest.most_common()) if chains else None,
            cured_ops=tuple({n.written_op: None for n, chain in chains.items() if chain}),
        )
