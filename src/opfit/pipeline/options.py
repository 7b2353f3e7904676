"""From the user's options to the context that the passes start with."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from opfit.analysis.work import macs
from opfit.errors import OpfitError, suggest
from opfit.ir.graph import Graph, Node, nodes_between
from opfit.legalize.conversion_target import ConversionTarget
from opfit.pipeline.pass_manager import Context
from opfit.pipeline.passes import rewrites_and_passes
from opfit.results.quantization import DEFAULT_SQNR
from opfit.results.verification import EXACT_DB
from opfit.rewrites import catalogue
from opfit.rewrites.base import Rewrite
from opfit.targets.legality import LegalityChecker


def sqnr_floor(min_sqnr: float | None, min_agreement: float | None) -> float:
    """A floor on the task's own measure replaces the default one."""
    if min_sqnr is None:
        return DEFAULT_SQNR if min_agreement is None else -EXACT_DB
    return min_sqnr


def device_precision(checker: LegalityChecker, is_calibrated: bool) -> LegalityChecker | None:
    """What the device will compute in. None if that is up to the vendor's own quantizer."""
    scheme, fallback = checker.scheme, checker.target.unquantized
    if scheme and (is_calibrated or not scheme.needs_calibration):
        return checker
    if fallback:
        return checker.at(fallback)
    return None if scheme else checker


def first_context(
    graph: Graph,
    checker: LegalityChecker,
    device: LegalityChecker | None,
    own: Sequence[Rewrite] = (),
) -> Context:
    """The user's own rewrites come first, and so win ties."""
    rewrites = [*own, *catalogue()]
    names = [*(each.name for each in own), *rewrites_and_passes(catalogue())]
    for rewrite in own:
        if names.count(rewrite.name) > 1:
            raise OpfitError(f"Two rewrites are named {rewrite.name!r}.", "Rename your function.")
    target = ConversionTarget(checker, frozenset(node.op for node in graph.nodes))
    return Context(target, rewrites, device.scheme if device else None)


def skipped(names: Collection[str], rewrites: Sequence[Rewrite]) -> frozenset[str]:
    known = rewrites_and_passes(rewrites)
    for name in names:
        if name not in known:
            from opfit.quantize.config import ROUNDING_STEPS  # Late: it is seldom needed.

            if name not in ROUNDING_STEPS:
                choices = [*known, *ROUNDING_STEPS]
                raise OpfitError(f"There is no rewrite {name!r} to skip.", suggest(name, choices))
    return frozenset(names)


def require_node(graph: Graph, name: str) -> Node:
    nodes = {node.name: node for node in graph.nodes}
    owners = {
        inner.name: node for node in graph.nodes for b in node.bodies for inner in b.graph.walk()
    }
    if name not in nodes and name not in owners:
        raise OpfitError(
            f"No node {name!r} is left once constants are folded.", suggest(name, nodes)
        )
    return nodes.get(name) or owners[name]


def pinned_nodes(graph: Graph, patterns: Collection[str], cuts: Collection[str]) -> dict[str, str]:
    """The names of the nodes that must stay on the host, each with the reason."""
    pinned: dict[str, str] = {}
    for pattern in patterns:
        matches = [node for node in graph.nodes if _matches(node, pattern)]
        if not matches:
            names = [*(node.name for node in graph.nodes), *(node.op for node in graph.nodes)]
            raise OpfitError(
                f"No node's name or operator matches {pattern!r}.", suggest(pattern, names)
            )
        pinned |= {node.name: f"Kept on the host by --host {pattern}." for node in matches}
    if cuts:
        pinned |= {node.name: "Beyond the border given by --cut." for node in _beyond(graph, cuts)}
    return pinned


def _matches(node: Node, pattern: str) -> bool:
    return any(
        text == pattern or fnmatchcase(text, pattern)
        for text in (node.name, node.op, node.written_op)
    )


def _beyond(graph: Graph, cuts: Collection[str]) -> list[Node]:
    """The nodes on the lighter side of some tensors."""
    by_name = {name: value for value, name in graph.names.items() if not value.constant}
    for name in cuts:
        if name not in by_name:
            raise OpfitError(f"The model computes no tensor {name!r}.", suggest(name, by_name))
    reached = {by_name[name] for name in cuts}
    before, after = nodes_between((), reached), []
    needed = set(before)
    for node in graph.nodes:
        if node not in needed and not reached.isdisjoint(node.operands):
            after.append(node)
            reached.update(node.outputs)
    return before if sum(map(macs, before)) < sum(map(macs, after)) else after
