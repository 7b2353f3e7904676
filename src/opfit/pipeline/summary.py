"""What was done to a model: the rewrites applied, and why each host node is where it is."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from opfit.ir.graph import Graph, Node, Value
from opfit.ir.views import view_of
from opfit.pipeline.diagnostics import Cures
from opfit.pipeline.driver import Compiled
from opfit.pipeline.pass_manager import Build
from opfit.pipeline.passes import PASSES, rewrites_and_passes
from opfit.results.explanation import Attempt, DeadEnd, Explanation
from opfit.results.fit import AppliedRewrite, HostNodes
from opfit.results.placement import FOR_WEIGHTS
from opfit.rewrites.layout.propagation import lay_out_views

_NOTABLE_GROWTH, _NOTABLE_BYTES = 1.5, 2**10
_PASS_NAMES = frozenset(each.name for each in PASSES)


def applied_names(build: Build) -> dict[str, list[str]]:
    """The user's nodes that each rewrite or pass changed, in the order of first use."""
    nodes: dict[str, dict[str, None]] = {}
    for application in build.applications:
        if application.rewrite.phase in ("canonicalize", "fuse"):  # These may leave no node behind.
            nodes.setdefault(application.rewrite.name, {})[application.node.name] = None
    counted = set(nodes)
    for node in build.graph.nodes:
        for name in node.origin.rewrites:
            if name not in counted:
                nodes.setdefault(name, {})[node.name] = None
    for step in build.steps:
        for name in step.result.host:
            nodes.setdefault(step.run.name, {})[name] = None
    return {name: list(changed) for name, changed in nodes.items()}


def applied_rewrites(compiled: Compiled) -> tuple[AppliedRewrite, ...]:
    known = rewrites_and_passes(compiled.context.rewrites)
    return tuple(
        AppliedRewrite(name, each.summary, each.exactness, each.condition, tuple(nodes))
        for name, nodes in applied_names(compiled.build).items()
        if (each := known[name])
    )


def host_nodes(compiled: Compiled) -> tuple[HostNodes, ...]:
    groups: dict[str, list[Node]] = {}
    for node, why in compiled.placed.reasons.items():
        groups.setdefault(why, []).append(node)
    for stage in compiled.placed.stages:
        if stage.device == "host" and (rest := [n for n in stage.nodes if n not in stage.reasons]):
            groups.setdefault(FOR_WEIGHTS, []).extend(rest)
    return tuple(
        HostNodes(
            why, tuple({node.written_op: None for node in nodes}), tuple(n.name for n in nodes)
        )
        for why, nodes in groups.items()
    )


def cures(compiled: Compiled, original: Graph) -> Cures:
    """The rewrites that each of the user's nodes went through, unless it is left to the host."""
    found = _lowerings(compiled.build)
    lowered = set(found)
    for rewrite, names in applied_names(compiled.build).items():
        for name in set(names) - lowered:
            found.setdefault(name, {})[rewrite] = None
    for node in compiled.placed.graph.nodes:
        for name in node.origin.nodes if node.origin.rewrites else ():
            found.setdefault(name, dict.fromkeys(node.origin.rewrites))
    views = {node.name for node in original.nodes if view_of(node)}
    for name, step in _removed(compiled.build).items():  # These leave no node to tell of it.
        found.setdefault(name, {lay_out_views.name if name in views else step: None})
    # A view or a Cast at the border leaves the node's own work on the device.
    hosted = (n for n in compiled.placed.reasons if not (n.origin.rewrites and _only_adapts(n)))
    left = {name for node in hosted for name in node.origin.nodes}
    chains = {name: () if name in left else tuple(chain) for name, chain in found.items()}
    return Cures(chains, _dead_ends(compiled.build, left))


def _lowerings(build: Build) -> dict[str, dict[str, None]]:
    """The rewrites that replaced each node, outermost first, and the passes before them.

    Not those in the origins of the final nodes, which fusion mixes with their neighbours'.
    """
    found: dict[str, dict[str, None]] = {}
    lowering = (a for a in build.applications if a.rewrite.phase not in ("canonicalize", "fuse"))
    for each in sorted(lowering, key=lambda each: len(each.node.origin.rewrites)):
        passes = (name for name in each.node.origin.rewrites if name in _PASS_NAMES)
        chain = dict.fromkeys([*passes, each.rewrite.name])
        for name in each.node.origin.nodes:
            found.setdefault(name, {}).update(chain)
    return found


def _removed(build: Build) -> dict[str, str]:
    """The user's nodes of which nothing is left, each with the pass that took the last of it."""
    changed = [step for step in build.steps if step.changed]
    graphs = [step.given for step in changed] + [build.graph]
    left = [{name for node in graph.nodes for name in node.origin.nodes} for graph in graphs]
    return {name: s.run.name for s, old, new in zip(changed, left, left[1:]) for name in old - new}


def _dead_ends(build: Build, hosted: Collection[str]) -> tuple[DeadEnd, ...]:
    alike: dict[int, tuple[list[str], list[Attempt]]] = {}
    for step in build.steps:
        for name, attempts in step.trace.refusals.items():
            if name in hosted:
                alike.setdefault(id(attempts), ([], attempts))[0].append(name)
    return tuple(DeadEnd(tuple(names), tuple(attempts)) for names, attempts in alike.values())


def explanation(compiled: Compiled, node: Node) -> Explanation:
    parts = [each for each in compiled.placed.graph.nodes if node.name in each.origin.nodes]
    reasons = compiled.placed.reasons
    applied = [
        rewrite for rewrite, names in applied_names(compiled.build).items() if node.name in names
    ]
    return Explanation(
        node.name,
        node.written_op,
        devices=tuple(
            dict.fromkeys("host" if each in reasons else "accelerator" for each in parts)
        ),
        reasons=tuple(dict.fromkeys(reasons[each] for each in parts if each in reasons)),
        rewrites=tuple(
            dict.fromkeys([*applied, *(r for each in parts for r in each.origin.rewrites)])
        ),
        attempts=(
            *compiled.earlier_attempts,
            *(a for s in compiled.build.steps for a in s.attempts),
        ),
    )


def warnings(compiled: Compiled, original: Graph) -> Iterator[str]:
    before, after = (_weight_bytes(graph) for graph in (original, compiled.placed.graph))
    if (
        after > _NOTABLE_GROWTH * before
        and after - before > _NOTABLE_BYTES
        and not compiled.quantized
    ):
        packed = {x for node in original.nodes for x in node.operands if _is_packed(x)}
        readers = sorted(
            {node.op for node in original.nodes if not packed.isdisjoint(node.operands)}
        )
        if sum(x.nbytes for x in packed) > before / 4:
            yield (
                f"The weights grew {after / before:.1f} times: the target does not take those of "
                f"{', '.join(readers)} as they are, so they are now float32. Add --calibration to "
                "quantize them again."
            )
    for step in compiled.build.steps:
        for name, fault in step.faults.items():
            yield f"The rewrite {name} has a fault, and was passed over: {fault}."


def _only_adapts(node: Node) -> bool:
    return node.op == "Cast" or view_of(node) is not None


def _is_packed(value: Value) -> bool:
    return bool(value.constant) and value.dtype.itemsize == 1 and value.dtype.kind != "b"


def _weight_bytes(graph: Graph) -> int:
    return sum(x.nbytes for x in graph.consumers if x.constant and not x.producer)
