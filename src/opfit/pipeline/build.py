"""From a loaded graph to stages, in memory: normalize, condition, legalize, partition."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from opfit.analysis.idioms import mark_idioms
from opfit.ir.graph import Graph, Node
from opfit.ir.views import view_of
from opfit.legalize.legalizer import Legalizer
from opfit.legalize.pricing import TAKEN, obstacle
from opfit.legalize.transaction import Application
from opfit.partition.stages import Stage, partition
from opfit.rewrites.base import Rewrite
from opfit.targets.legality import LegalityChecker

Conditioner = Callable[[Graph], tuple[Graph, Mapping[str, str]]]
"""Readies a graph for quantization, and names the nodes that the host should then keep."""


@dataclass(frozen=True, slots=True)
class Arrangement:
    graph: Graph
    stages: list[Stage]
    refusals: dict[Node, str]
    """Why each of the nodes that force a host stage does so."""
    applications: list[Application]
    approximated: tuple[Graph, Graph] | None
    """The graph just before and just after the approximate rewrites, if any applied."""

    @property
    def is_placed(self) -> bool:
        return any(stage.device == "accelerator" for stage in self.stages)


def arrange(
    graph: Graph,
    checker: LegalityChecker,
    rewrites: Sequence[Rewrite],
    pinned: Mapping[str, str],
    condition: Conditioner,
) -> Arrangement:
    legalizer = Legalizer(checker, rewrites, pinned)
    exact = legalizer.open(graph)
    approximate = legalizer.approximate(exact)
    graph, kept = condition(legalizer.normalize(approximate))
    pinned = {**kept, **pinned}

    def attempt(unchanged: set[str], lavish: bool) -> Arrangement:
        legal = legalizer.legalize(graph, unchanged, lavish)
        mark_idioms(legal)
        refusals = {node: why for node in legal.nodes if (why := _refusal(node, checker, pinned))}
        approximated = None if approximate is exact else (exact, approximate)
        stages = partition(legal, refusals)
        return Arrangement(legal, stages, refusals, legalizer.applications, approximated)

    found = attempt(set(kept), lavish := False)
    if not found.is_placed and legalizer.lowering.ran_out_of_work:
        found = attempt(set(kept), lavish := True)
    # What ends up on the host all the same should run there as the user wrote it.
    if found.is_placed and (in_vain := _lowered_in_vain(found, graph)):
        again = attempt(in_vain.union(kept), lavish)
        if again.is_placed and len(again.stages) <= len(found.stages):
            return _with_reasons_of(found, again, in_vain)
    return found


def _refusal(node: Node, checker: LegalityChecker, pinned: Mapping[str, str]) -> str | None:
    for name in node.origin.nodes if pinned else ():
        if name in pinned:
            return pinned[name]
    if not node.static:
        return "A shape depends on the data."
    assessment = checker.assess(node)
    if assessment.verdict not in TAKEN:
        return next(
            violation.rule for violation in assessment.violations if violation.verdict not in TAKEN
        )
    why = obstacle(node, checker)
    return why and f"It cannot be written for the target: {why}."


def _lowered_in_vain(found: Arrangement, normal: Graph) -> set[str]:
    """The user's nodes that were rewritten for the device, of which nothing went there."""
    before = {node.name: set(node.origin.rewrites) for node in normal.nodes}
    rewritten: set[str] = set()
    placed: set[str] = set()
    for stage in found.stages:
        for node in stage.nodes:
            if stage.device == "accelerator":
                placed.update(() if view_of(node) else node.origin.nodes)
            elif not view_of(node) and set(node.origin.rewrites) - before.get(node.name, set()):
                rewritten.update(node.origin.nodes)
    return rewritten - placed


def _with_reasons_of(first: Arrangement, second: Arrangement, names: set[str]) -> Arrangement:
    """A node that was left alone only because it was bound for the host is no cause of that."""
    causes = {node.name for node in first.refusals if not view_of(node)}
    reasons = {node.name: why for stage in first.stages for node, why in stage.reasons.items()}
    for stage in second.stages:
        for node in stage.reasons:
            if node.name in names - causes and reasons.get(node.name, "refused") != "refused":
                stage.reasons[node] = reasons[node.name]
    return second
