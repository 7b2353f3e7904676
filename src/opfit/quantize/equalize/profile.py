"""What equalization needs to know of each tensor, from one run of the samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from opfit.ir.graph import Array, Graph, Value
from opfit.quantize.calibrate.observers import Channels, Hessian
from opfit.quantize.equalize.channel_scales import gate_floors, unscaled_name
from opfit.quantize.equalize.regions import Region, find_regions
from opfit.quantize.equalize.rotation import find_bottlenecks
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.network import Gradients
from opfit.quantize.simulate.simulator import Simulator
from opfit.runtime.gradients import Tape


@dataclass(frozen=True)
class Profile:
    """By tensor name, so it also serves a graph that has gained channel scales of one."""

    channels: dict[str, dict[int, Channels]] = field(default_factory=lambda: defaultdict(dict))
    correlations: dict[str, Hessian] = field(default_factory=dict)
    floors: dict[str, Array] = field(default_factory=dict)

    def of(self, x: Value, axis: int) -> Channels:
        return self.channels[unscaled_name(x)][axis]

    def covers(self, region: Region) -> bool:
        return all(axis in self.channels[unscaled_name(x)] for x, axis in _needed(region))


def _needed(region: Region) -> list[tuple[Value, int]]:
    """Its tensors, and those at the other ends of its sources and sinks, with their axes."""
    forms = (*region.sources, *region.sinks)
    ends = ((x, form.channel_axis) for form in forms for x in (form.x, form.node.y))
    return [*region.axes.items(), *ends]


def measure_profile(simulator: Simulator, graphs: Iterable[Graph]) -> Profile:
    """For the regions of some graphs that differ from the simulator's only by channel scales."""
    profile, network = Profile(), simulator.network
    for graph in graphs:
        profile.floors.update((x.name, floor) for x, floor in gate_floors(graph).items())
        for region in find_regions(graph, simulator.config.scheme):
            for x, axis in _needed(region):
                profile.channels[unscaled_name(x)][axis] = Channels(axis, x.shape[axis])
    for graph in network.graphs.values():
        for found in find_bottlenecks(graph, network.layers):
            profile.correlations[found.sink.x.name] = Hessian(found.sink)

    def watch(layer: Layer, tensors: Mapping[Value, Array]) -> None:
        for y in layer.made:
            x = tensors[y]
            if y.name in profile.correlations:
                profile.correlations[y.name].add(x)
            x = np.maximum(x, profile.floors[y.name]) if y.name in profile.floors else x
            for channels in profile.channels.get(y.name, {}).values():
                channels.add(x)

    def weigh(layer: Layer, tape: Tape, gradients: Gradients) -> None:
        for y, gradient in gradients.items():
            if layer.nodes and layer.nodes[-1].op == "Relu":  # Zeros are held exactly.
                gradient = gradient * (tape[y] > 0)
            for each in layer.made if len(layer.outputs) == 1 else [y]:
                for channels in profile.channels.get(each.name, {}).values():
                    if each.dims == y.dims:
                        channels.weigh(gradient)

    if profile.channels or profile.correlations:
        simulator.observe("Measuring channels", watch, weigh)
    return profile
