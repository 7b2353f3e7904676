"""Cutting a legalized graph into stages, with the true reason for each node on the host."""

from __future__ import annotations

from collections import Counter

from msgspec import Struct

from opfit.analysis.work import is_counted, macs
from opfit.formats.onnx.shape_arithmetic import sizes_by_data
from opfit.ir.graph import OPAQUE, Graph, Node, Value
from opfit.ir.views import view_of
from opfit.partition.levels import SMALL_SHARE
from opfit.partition.stages import IN_WORDS, Stage, partition
from opfit.pipeline.pass_manager import Context

LEAST_SHARE = 0.01
_ADAPTER = "It adapts a tensor at the border to a layout that the target takes."


class PartitionedGraph(Struct, frozen=True):
    graph: Graph
    stages: list[Stage]
    reasons: dict[Node, str]
    """Why each host node is there, those that force a host stage first."""

    @property
    def places_work(self) -> bool:
        """Whether the accelerator has any work to speak of, as far as sizes are known."""
        placed = [node for s in self.stages if s.device == "accelerator" for node in s.nodes]
        total = sum(macs(node) for node in self.graph.nodes if is_counted(node))
        return bool(placed) and sum(map(macs, placed)) >= LEAST_SHARE * total


def place(graph: Graph, context: Context) -> PartitionedGraph:
    assessments, open_shapes = context.target.checker.assess_graph(graph), dict[Value, str]()
    refusals = {}
    for node in graph.nodes:
        found = assessments[node]
        why = next((context.host[name] for name in node.origin.nodes if name in context.host), None)
        if not node.static:
            shape = _why_open(node, open_shapes)
            # Where its own inputs are fine, an operator that the target lacks is the first cause.
            is_own_fault = found.verdict != "unknown" and all(x.static for x in node.operands)
            why = why or (context.target.refusal(node, found) if is_own_fault else None) or shape
        elif not why and (why := context.target.refusal(node, found)):
            why = _ADAPTER if view_of(node) and node.origin.rewrites else why
        if why:
            refusals[node] = why
        if node.y.dtype.kind == "i" and (cause := _inherited(node, open_shapes)):
            open_shapes[node.y] = cause  # Sizes that are read from an open shape, and used later.
    costs, slow = context.target.costs, (n for n in graph.nodes if assessments[n].verdict == "slow")
    savings = {n: costs.saving_on_host(n, assessments[n].engine) for n in slow} if refusals else {}
    stages = partition(graph, refusals, {node: gain for node, gain in savings.items() if gain})
    hosted = {node: reason for stage in stages for node, reason in stage.reasons.items()}
    reasons = {node: why for node, why in refusals.items() if node in hosted}
    reasons |= {node: IN_WORDS[why] for node, why in hosted.items() if node not in refusals}
    return PartitionedGraph(graph, stages, reasons)


def lowered_in_vain(placed: PartitionedGraph, before: Graph) -> dict[str, str]:
    """The user's nodes that were rewritten for the device, of which nothing belongs there."""
    earlier = {node.name: set(node.origin.rewrites) for node in before.nodes}
    small = (node for stage in inflated_stages(placed.stages, before) for node in stage.nodes)
    hosted = placed.reasons | dict.fromkeys(small, IN_WORDS["small stage"])
    rewritten: dict[str, str] = {}
    for node, why in hosted.items():
        if not view_of(node) and set(node.origin.rewrites) - earlier.get(node.name, set()):
            rewritten = dict.fromkeys(node.origin.nodes, why) | rewritten
    on_device = (n for n in placed.graph.nodes if n not in hosted and not view_of(n))
    reached = {name for node in on_device for name in node.origin.nodes}
    return {name: why for name, why in rewritten.items() if name not in reached}


def inflated_stages(stages: list[Stage], before: Graph) -> list[Stage]:
    """Accelerator stages that would be too small to keep, but for the work that rewrites added."""
    accelerated = [stage for stage in stages if stage.device == "accelerator"]
    if len(accelerated) < 2:
        return []
    work = Counter[str]()
    for node in before.nodes:
        work[node.name] += macs(node)
    own = [
        sum(work[name] for name in {name for node in stage.nodes for name in node.origin.nodes})
        for stage in accelerated
    ]
    least = min(SMALL_SHARE * work.total(), max(own))
    return [stage for stage, had in zip(accelerated, own) if had < least]


def _inherited(node: Node, known: dict[Value, str]) -> str | None:
    return next((known[x] for x in node.operands if x in known), None)


def _why_open(node: Node, known: dict[Value, str]) -> str:
    """Names the node at which a shape was lost. `known` keeps the answers for later nodes."""
    if inherited := _inherited(node, known):
        why = inherited
    elif any(x.dtype == OPAQUE and x.opaque_type for x in (*node.operands, *node.outputs)):
        why = "It works on a sequence or a map, or on what comes from one."
    elif sizes_by_data(node) or node.op == "If":
        why = f"A shape depends on the data, from {node.name!r} ({node.op}) on."
    else:
        why = f"The file does not give the shape of what {node.name!r} ({node.op}) makes."
    known.update((y, why) for y in node.outputs if not y.static)
    return why
