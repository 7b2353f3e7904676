"""Cutting a graph into host and accelerator stages."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias

from opfit.ir.builder import rebuild
from opfit.ir.graph import OPAQUE, Graph, Node, Value
from opfit.partition.borders import assign_levels
from opfit.partition.levels import ACCELERATOR, HOST, Ranges, level_ranges
from opfit.results.placement import Device

Reason: TypeAlias = Literal[
    "refused", "open shape", "dependency", "small stage", "fewer bytes", "slow engine"
]
IN_WORDS: Mapping[Reason, str] = {
    "refused": "The target refuses it.",
    "open shape": "It works on something that has no fixed shape.",
    "dependency": "It lies between host nodes, or at the host's end of the model.",
    "small stage": "Its accelerator stage would have had under 1% of the work.",
    "fewer bytes": "Fewer bytes cross the border with it on the host.",
    "slow engine": "The host stage beside it runs it faster than the device's slow engine would.",
}


@dataclass(frozen=True, eq=False)
class _Part(Graph):
    """A part of a graph, in which tensors have the names that they have in the whole."""

    whole: Graph = field(kw_only=True)

    @cached_property
    def names(self) -> Mapping[Value, str]:
        names = self.whole.names
        return {value: names[value] for value in (*self.consumers, *self.outputs.values())}


@dataclass(eq=False)
class Stage:
    """Nodes that run together. `partition` fills it in; nothing changes it afterwards."""

    device: Device
    whole: Graph
    nodes: list[Node] = field(default_factory=list)
    """Producers first. A DequantizeLinear of weights is in every stage that reads it."""
    inputs: dict[Value, None] = field(default_factory=dict)
    outputs: dict[Value, None] = field(default_factory=dict)
    """What later stages read, and the model's outputs that are computed here."""
    aliases: dict[str, Value] = field(default_factory=dict)
    """The model's outputs that only repeat an input, a constant or another output."""
    reasons: dict[Node, Reason] = field(default_factory=dict)
    """Why each node of a host stage is there."""

    @cached_property
    def graph(self) -> Graph:
        names = self.whole.names
        return _Part(
            {names[value]: value for value in self.inputs},
            {names[value]: value for value in self.outputs} | self.aliases,
            self.whole.domains,
            whole=self.whole,
        )


def partition(
    graph: Graph, on_host: Collection[Node], savings: Mapping[Node, int] | None = None
) -> list[Stage]:
    """The stages in the order that they run. All of `on_host` is in host stages.

    `savings` has the nodes that the host runs faster, each with the bytes that this is worth.
    """
    savings = savings or {}
    producers = {
        node: [v.producer for v in node.inputs if v and v.producer and not v.constant]
        for node in graph.nodes
        if not node.y.constant
    }
    reasons: dict[Node, Reason] = dict.fromkeys(_of_open_shape(graph, producers), "open shape")
    reasons.update((node, "refused") for node in on_host if node in producers)
    levels = dict.fromkeys(producers, ACCELERATOR)
    if reasons:
        ranges = level_ranges(producers, reasons)
        levels = assign_levels(graph, producers, ranges, savings)
        for node, level in levels.items():
            if level % 2 == HOST and node not in reasons:
                reasons[node] = _reason(node, ranges, node in savings)
    by_level = {
        level: Stage("accelerator" if level % 2 else "host", graph)
        for level in sorted(set(levels.values()))
    }
    homes = {node: by_level[levels[node]] for node in producers}
    for node, stage in homes.items():
        for value in node.operands:
            _supply(stage, value, homes)
        stage.nodes.append(node)
        if node in reasons:
            stage.reasons[node] = reasons[node]
    stages = list(by_level.values())
    _deliver_outputs(graph, stages, homes)
    for stage in stages:
        stage.nodes = sorted(set(stage.nodes), key=lambda node: node.serial)
    return stages


def joined(stages: Sequence[Stage], accelerated: Mapping[int, Graph]) -> tuple[Graph, set[Node]]:
    """The whole model with other graphs for some of its stages, and the nodes of the rest."""
    whole = stages[0].whole
    known, others = dict(whole.inputs), set[Node]()
    for index, stage in enumerate(stages):
        part = accelerated.get(index, stage.graph)
        linked = rebuild(part, lambda *_: None, {v: known[name] for name, v in part.inputs.items()})
        known |= linked.outputs
        others.update(() if index in accelerated else linked.nodes)
    return whole.with_outputs({name: known[name] for name in whole.outputs}), others


def _of_open_shape(graph: Graph, nodes: Collection[Node]) -> list[Node]:
    """Nodes on what is no tensor, or has a shape that pinning the inputs would not fix."""
    if all(value.static or value.dtype == OPAQUE for value in graph.inputs.values()):
        return [node for node in nodes if not node.static]
    return [n for n in nodes if any(v.dtype == OPAQUE for v in (*n.operands, *n.outputs))]


def _reason(node: Node, ranges: Ranges, is_slow: bool) -> Reason:
    if node in ranges.given_up:
        return "small stage"
    if not ranges.allows_accelerator(node):
        return "dependency"
    return "slow engine" if is_slow else "fewer bytes"


def _supply(stage: Stage, value: Value, homes: Mapping[Node, Stage]) -> None:
    """Make a value available in a stage."""
    maker = value.producer
    if value.constant:
        if maker:
            stage.nodes.append(maker)
            for operand in maker.operands:
                _supply(stage, operand, homes)
    elif not maker:
        stage.inputs[value] = None
    elif homes[maker] is not stage:
        stage.inputs[value] = homes[maker].outputs[value] = None


def _deliver_outputs(graph: Graph, stages: list[Stage], homes: Mapping[Node, Stage]) -> None:
    """Give each of the model's outputs a stage. Mere copying is the host's job where it can be."""
    host = next((stage for stage in reversed(stages) if stage.device == "host"), None)
    own_names = {value: name for name, value in graph.outputs.items()}
    for name, value in graph.outputs.items():
        stage = homes.get(value.producer) if value.producer else None
        if stage and own_names[value] == name:
            stage.outputs[value] = None
            continue
        if not stage and not host:
            stages.append(host := Stage("host", graph))
        if not stage or stages[-1] is host:
            stage = host
        assert stage
        _supply(stage, value, homes)
        stage.aliases[name] = value
