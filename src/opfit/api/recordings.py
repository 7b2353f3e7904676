"""Calibrating a model with custom operators, which only their author can run.

The samples may hold what such an operator makes, under its output's name. Without that, no range is
known beyond it, and what follows stays in float on the host.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from opfit.api.blueprint import Blueprint
from opfit.api.loading import samples_for
from opfit.ir.graph import Graph, Node, Value
from opfit.rewrites.base import Rewrite
from opfit.runtime.custom_ops import CustomOps, port
from opfit.samples.images import ImageOptions


def with_recordings(
    blueprint: Blueprint, calibration: Any, images: ImageOptions | None, own: Sequence[Rewrite]
) -> tuple[Blueprint, dict[str, str]]:
    """The blueprint with samples that feed every stand-in, and the nodes that need the host."""
    part, *others = blueprint.variants
    if calibration is None or others:
        return blueprint, {}
    graph = part.model.graph
    custom, nodes = CustomOps(graph), unrunnable(graph, own)
    ports = {y: port(node, "output", i) for node in nodes for i, y in enumerate(node.outputs)}
    if not ports:
        return blueprint, {}
    names = {graph.names[y]: name for y, name in ports.items()}
    inputs = {**graph.inputs, **{given: custom.fed[name] for given, name in names.items()}}
    opened = replace(part.model, graph=Graph(inputs, graph.outputs))
    # Like a state, a recording is zeros where it is not given.
    samples = samples_for(opened, calibration, images, [*part.states.values(), *names])
    missing = [y for y in ports if not any(sample[graph.names[y]].any() for sample in samples)]
    fed = samples.changed(lambda sample: {names.get(name, name): x for name, x in sample.items()})
    variants = [dataclasses.replace(part, calibration=fed)]
    return dataclasses.replace(blueprint, variants=variants), _uncalibrated(graph, missing)


def unrunnable(graph: Graph, own: Sequence[Rewrite]) -> list[Node]:
    """The custom operators that none of the user's rewrites defines."""
    defined = {op for rewrite in own for op in rewrite.ops}
    return [node for node in CustomOps(graph).nodes if node.op not in defined]


def _uncalibrated(graph: Graph, missing: Sequence[Value]) -> dict[str, str]:
    """The nodes after some tensors, each with the reason."""
    sources: dict[Value, Value] = {y: y for y in missing}
    found: dict[Node, Value] = {}
    for node in graph.nodes:
        if source := next((sources[x] for x in node.operands if x in sources), None):
            found[node] = source
            sources.update(dict.fromkeys(node.outputs, source))
    return {
        node.name: f"It follows a custom operator. Add that one's output {graph.names[y]!r} to the "
        "samples to calibrate it."
        for node, y in found.items()
    }
