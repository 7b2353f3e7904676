"""What was done to a model, and why each host node is where it is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opfit.ir.views import view_of
from opfit.legalize.lowering import MAX_GROWTH
from opfit.pipeline.build import Arrangement
from opfit.results.fit import AppliedRewrite, Exactness, HostNodes
from opfit.results.placement import Placement
from opfit.rewrites.base import Rewrite

_MAX_HOST_SHARE = 0.01
_REASONS = {
    "open shape": "A shape depends on the data.",
    "dependency": "It lies between host nodes, or at the host's end of the model.",
    "small stage": "Its accelerator stage would have had under 1% of the work.",
    "fewer bytes": "Fewer bytes cross the border with it on the host.",
}
_ADAPTER = "It adapts a tensor at the border to a layout that the target takes."


def applied_names(found: Arrangement) -> dict[str, list[str]]:
    """The user's nodes that each rewrite changed, in the order of the rewrites' first use."""
    nodes: dict[str, dict[str, None]] = {}
    for application in found.applications:
        if application.rewrite.phase in ("tidy", "fuse"):  # These may leave no node behind.
            nodes.setdefault(application.rewrite.name, {})[application.node.name] = None
    counted = set(nodes)
    for node in found.graph.nodes:
        for name in node.origin.rewrites:
            if name not in counted:
                nodes.setdefault(name, {})[node.name] = None
    return {name: list(changed) for name, changed in nodes.items()}


def applied_rewrites(
    found: Arrangement,
    rewrites: Sequence[Rewrite],
    conditioning: Mapping[str, tuple[str, Exactness, str | None]],
) -> tuple[AppliedRewrite, ...]:
    described = {r.name: (r.summary, r.exactness, r.condition) for r in rewrites} | dict(
        conditioning
    )
    return tuple(
        AppliedRewrite(name, *described[name], tuple(nodes))
        for name, nodes in applied_names(found).items()
    )


def host_nodes(found: Arrangement) -> tuple[HostNodes, ...]:
    """The host's nodes by reason, those that force a host stage first."""
    groups: dict[str, tuple[dict[str, None], dict[str, None]]] = {}
    placed = [pair for stage in found.stages for pair in stage.reasons.items()]
    for node, reason in sorted(placed, key=lambda pair: pair[1] != "refused"):
        why = _REASONS.get(reason) or found.refusals[node]
        if reason == "refused" and view_of(node) and node.origin.rewrites:
            why = _ADAPTER
        ops, names = groups.setdefault(why, ({}, {}))
        ops[node.op] = names[node.name] = None
    return tuple(HostNodes(why, tuple(ops), tuple(names)) for why, (ops, names) in groups.items())


def work_growth(before: Placement, after: Placement) -> float:
    return after.macs / before.macs - 1 if before.macs else 0.0


def fits(before: Placement, after: Placement) -> bool:
    on_host = sum(stage.macs for stage in after.stages if stage.device == "host")
    return (
        after.accelerator_stages == 1
        and on_host <= _MAX_HOST_SHARE * before.macs
        and work_growth(before, after) <= MAX_GROWTH
    )
