"""What the user picked by name: rewrites to skip, and nodes to keep on the host."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from opfit.analysis.work import macs
from opfit.errors import OpfitError, suggest
from opfit.ir.graph import Graph, Node, nodes_between
from opfit.pipeline.precision import quantizer_steps
from opfit.rewrites import catalogue
from opfit.rewrites.base import Rewrite


def chosen_rewrites(
    own: Sequence[Rewrite], skip: Collection[str], approximate: bool
) -> list[Rewrite]:
    """The user's rewrites, which win ties, then the built-in ones, less those to skip."""
    rewrites = [*own, *catalogue()]
    names = [rewrite.name for rewrite in rewrites]
    for rewrite in own:
        if names.count(rewrite.name) > 1:
            raise OpfitError(f"Two rewrites are named {rewrite.name!r}.", "Rename your function.")
    for name in skip:
        if name not in names and name not in (steps := quantizer_steps()):
            raise OpfitError(f"There is no rewrite {name!r} to skip.", suggest(name, names + steps))
    kept = (rewrite for rewrite in rewrites if rewrite.name not in skip)
    return [rewrite for rewrite in kept if approximate or rewrite.exactness != "approximate"]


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
    return any(text == pattern or fnmatchcase(text, pattern) for text in (node.name, node.op))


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
