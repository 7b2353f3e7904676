"""The passes that ready accelerator stages for per-tensor scales. Float values do not change."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from opfit.analysis.work import has_weights, macs
from opfit.ir.graph import Graph
from opfit.partition.stages import Stage
from opfit.quantize.config import QuantizationConfig
from opfit.quantize.equalize.channel_scales import (
    ADD_SCALES,
    ChannelScale,
    fold_gates,
    gate_scales,
    insert_scales,
    unscaled_name,
)
from opfit.quantize.equalize.equalization import Equalization
from opfit.quantize.equalize.profile import Profile, measure_profile
from opfit.quantize.equalize.regions import find_regions, is_excited
from opfit.quantize.equalize.residuals import find_streams, rotate
from opfit.quantize.equalize.rotation import find_bottlenecks, mix_channels
from opfit.quantize.heuristics import HEURISTICS
from opfit.quantize.simulate.layers import find_layers
from opfit.quantize.simulate.precision_levels import PrecisionLevel
from opfit.quantize.simulate.simulator import Simulator

Graphs = Mapping[int, Graph]

_GOOD_NOISE = 10**-2.6
"""Whatever the floor, noise is worth lowering this far by means that cost the device little."""
_LEAST_WORK, _LEAST_FAN = 0.002, 16
"""A product with a smaller share of the multiply-adds, or fewer of them for each element, is
promoted sooner than given a scale."""


def fold_hard_sigmoids(stages: Sequence[Stage], config: QuantizationConfig) -> Graphs:
    level = PrecisionLevel(config.checker, config.scheme)
    gated = (
        (index, stage.graph)
        for index, stage in enumerate(stages)
        if stage.device == "accelerator" and any(n.op == "HardSigmoid" for n in stage.nodes)
    )
    folded = {index: (graph, fold_gates(graph, level.takes)) for index, graph in gated}
    return {index: new for index, (old, new) in folded.items() if new.nodes != old.nodes}


def rotate_residuals(stages: Sequence[Stage], config: QuantizationConfig) -> Graphs:
    changed = {}
    for index, stage in enumerate(stages):
        graph, done = stage.graph, 0
        while stage.device == "accelerator" and (
            streams := [*find_streams(graph, config.scheme)][done:]
        ):
            changed[index] = graph = rotate(graph, streams[0])
            done += 1
    return changed


def add_channel_scales(stages: Sequence[Stage], config: QuantizationConfig) -> Graphs:
    """Multiplications by one, where equalization would then save much noise."""
    simulator = Simulator(stages, config)
    gates = [scale for graph in simulator.graphs.values() for scale in gate_scales(graph)]
    gated = _with_scales(simulator, gates)
    borders = [scale for graph in gated.values() for scale in _border_scales(graph, config)]
    full = _with_scales(simulator, gates + borders)
    profile = _profile(simulator, [*gated.values(), *full.values()])
    useful, names, noise = set[str](), {scale.name for scale in borders}, 0.0
    for graph in full.values():
        equalization = _equalization(graph, profile, config)
        equalization.sweep(HEURISTICS.worth_a_gain * min(config.noise_budget, _GOOD_NOISE))
        useful.update(form.weight.name for form in equalization.scaled)

        for region, (before, after) in equalization.noises.items():
            is_border = any(form.weight.name in names for form in (*region.sources, *region.sinks))
            noise += before if is_border else after
    # A scale at a product's border helps only once the layers beyond it are promoted.
    wanted = gates + borders * (noise > config.noise_budget)
    scales = [scale for scale in wanted if scale.name in useful]
    return _with_scales(simulator, scales) if scales else {}


def equalize_channels(stages: Sequence[Stage], config: QuantizationConfig) -> Graphs:
    simulator, changed = Simulator(stages, config), {}
    profile = _profile(simulator)
    for index, graph in simulator.graphs.items():
        equalization = _equalization(graph, profile, config)
        for _ in range(2):
            equalization.sweep(HEURISTICS.worth_factors * min(config.noise_budget, _GOOD_NOISE))
        scaled = equalization.apply()
        found = find_bottlenecks(scaled, find_layers(scaled, index, config.scheme, ()))
        known = ((each, profile.correlations.get(each.sink.x.name)) for each in found)
        mixed = mix_channels(scaled, {each: seen for each, seen in known if seen})
        if mixed.nodes != graph.nodes:
            changed[index] = mixed
    return changed


def _profile(simulator: Simulator, more: Collection[Graph] = ()) -> Profile:
    """Measured once for stages that differ only by channel scales."""
    graphs = simulator.graphs.values()
    layers = (node for graph in graphs for node in graph.nodes if has_weights(node))
    own = [node for node in layers if ADD_SCALES not in node.origin.rewrites]
    key = ("profile", *((unscaled_name(x), x.dims, n.origin) for n in own for x in (n.x, n.y)))
    return simulator.config.remembered(key, lambda: measure_profile(simulator, [*graphs, *more]))


def _equalization(graph: Graph, profile: Profile, config: QuantizationConfig) -> Equalization:
    """Of all regions but those that get another basis instead."""
    regions = find_regions(graph, config.scheme)
    scaled = [
        region
        for region in regions
        if profile.covers(region) and not any(y.name in profile.correlations for y in region.axes)
    ]
    return Equalization(graph, scaled, profile, config.scheme)


def _with_scales(simulator: Simulator, scales: Collection[ChannelScale]) -> Graphs:
    """But for those that would run on a slow engine, where a gain costs more than it spares."""
    takes = simulator.precisions[0].takes_well
    return {index: insert_scales(graph, scales, takes) for index, graph in simulator.graphs.items()}


def _border_scales(graph: Graph, config: QuantizationConfig) -> Iterator[ChannelScale]:
    """Around the products, where equalization cannot reach."""
    regions = find_regions(graph, config.scheme)
    reached = {value for region in regions for value in region.axes if not is_excited(value)}
    least = _LEAST_WORK * sum(map(macs, graph.nodes))
    for layer in find_layers(graph, 0, config.scheme, ()):
        if (form := layer.linear) and not form.is_channel_scale and layer.macs >= least:
            if form.x not in reached and layer.macs >= _LEAST_FAN * form.x.size:
                yield ChannelScale("before", form.x.name, form.channel_axis)
            if layer.outputs[0] not in reached and layer.macs >= _LEAST_FAN * form.node.y.size:
                yield ChannelScale("after", layer.outputs[0].name, form.channel_axis)
