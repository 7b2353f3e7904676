"""The passes that ready accelerator stages for per-tensor scales. Float values do not change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from opfit.ir.builder import Builder
from opfit.ir.graph import FLOAT32, Array, Graph, Value
from opfit.partition.stages import Stage
from opfit.quantize.calibrate.observers import Channels, Hessian
from opfit.quantize.config import QuantizationConfig
from opfit.quantize.equalize.channel_scales import (
    ChannelScale,
    fold_gates,
    gate_floors,
    gate_scales,
    insert_scales,
    scale_names,
)
from opfit.quantize.equalize.equalization import Equalization, Observed
from opfit.quantize.equalize.margins import range_margins
from opfit.quantize.equalize.regions import Region, find_regions, is_excited
from opfit.quantize.equalize.rotation import find_bottlenecks, mix_channels
from opfit.quantize.mixed_precision.tuning import GOOD_DB, Tuner
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.network import Network
from opfit.quantize.simulate.precision_levels import PrecisionLevel
from opfit.quantize.simulate.simulation import Simulation
from opfit.quantize.simulate.simulator import Simulator

Graphs = Mapping[int, Graph]

# Equalizing takes away the room that small channels had for the unforeseen, so it has to pay.
_LEAST_BENEFIT, _LEAST_BENEFIT_IN_NEED = 4.0, 1.5
_WORTH_THE_RISK_DB = 2.0
_TELLING_DB = 15.0  # Below this, errors no longer add up, and a trial says little.
_TRIAL_SAMPLES, _ROUGH_SAMPLES = 16, 2
_WIDE_WEIGHTS_SHARE = 0.1
"""If more of the work than this would lose its narrow weights, channel scales are tried first."""
_SCALE_WORTHY = 0.005
"""The share of the permitted noise from which a rounding is worth a channel scale."""


def fold_hard_sigmoids(stages: Sequence[Stage], config: QuantizationConfig) -> Graphs:
    level = PrecisionLevel(config.checker, config.scheme)
    gated = (
        (index, stage.graph)
        for index, stage in enumerate(stages)
        if stage.device == "accelerator" and any(n.op == "HardSigmoid" for n in stage.nodes)
    )
    folded = {index: (graph, fold_gates(graph, level.takes)) for index, graph in gated}
    return {index: new for index, (old, new) in folded.items() if new.nodes != old.nodes}


def add_channel_scales(stages: Sequence[Stage], config: QuantizationConfig) -> Graphs:
    """Multiplications by one, where a rough trial shows that equalization gains by them."""
    if _multiplies_slowly(config):
        return {}
    simulator = Simulator(stages, config, _TRIAL_SAMPLES)
    tuner, scales = Tuner(simulator), list[ChannelScale]()
    simulation, _ = _trial(simulator, scales)
    reached = tuner.reached(simulation)
    gates = [scale for graph in simulator.graphs.values() for scale in gate_scales(graph)]
    if gates and reached < max(config.min_sqnr, GOOD_DB):
        gated, useful = _trial(simulator, gates)
        if (plain := _sqnr(simulator, simulation)) < _TELLING_DB or _sqnr(
            simulator, gated
        ) > plain + 1:
            simulation, reached, scales = gated, tuner.reached(gated), useful
        del gated
    if reached < config.min_sqnr and (more := [*_border_scales(tuner, simulation)]):
        del simulation  # Before the next step takes as much memory.
        scales = _useful(simulator, scales + more)[1]
    return _with_scales(simulator, scales) if scales else {}


def equalize_channels(stages: Sequence[Stage], config: QuantizationConfig) -> Graphs:
    simulator = Simulator(stages, config)
    equalized = _rotated(simulator, _equalized(simulator, simulator.graphs)[0])
    changed = {
        i: graph for i, graph in equalized.items() if graph.nodes != simulator.graphs[i].nodes
    }
    if changed and not any(map(scale_names, simulator.graphs.values())):
        rough = Simulator(stages, config, _TRIAL_SAMPLES)
        plain = _sqnr(rough, _calibrated(rough, simulator.graphs))
        needed = plain + _WORTH_THE_RISK_DB
        if plain > _TELLING_DB and _sqnr(rough, _calibrated(rough, equalized)) < needed:
            return {}
    return changed


def _multiplies_slowly(config: QuantizationConfig) -> bool:
    """Then a layer with a channel scale takes longer than the same layer promoted."""
    product = Builder().mul(Value(FLOAT32, (1, 2, 2, 2)), np.ones((2, 1, 1), FLOAT32)).producer
    return product is not None and config.checker.assess(product).slowdown > 1


def _sqnr(simulator: Simulator, simulation: Simulation) -> float:
    return min((estimate.sqnr for estimate in simulator.estimates(simulation)), default=0)


def _calibrated(simulator: Simulator, graphs: Graphs) -> Simulation:
    margins = range_margins(graphs.values(), simulator.config.scheme, len(simulator.samples))
    return simulator.calibrate(graphs, margins)


def _trial(
    simulator: Simulator, scales: Collection[ChannelScale]
) -> tuple[Simulation, list[ChannelScale]]:
    graphs, useful = _useful(simulator, scales)
    return _calibrated(simulator, _rotated(simulator, graphs)), useful


def _useful(
    simulator: Simulator, scales: Collection[ChannelScale]
) -> tuple[Graphs, list[ChannelScale]]:
    """The stages equalized with some channel scales, and those of the scales that it moved."""
    graphs, scaled = _equalized(simulator, _with_scales(simulator, scales))
    return graphs, [scale for scale in scales if scale.name in scaled]


def _with_scales(simulator: Simulator, scales: Collection[ChannelScale]) -> Graphs:
    takes = simulator.precisions[0].takes
    return {index: insert_scales(graph, scales, takes) for index, graph in simulator.graphs.items()}


def _equalized(simulator: Simulator, graphs: Graphs) -> tuple[Graphs, set[str]]:
    """The new graphs, and the names of the weights that were scaled."""
    scheme = simulator.config.scheme
    regions = {index: find_regions(graph, scheme) for index, graph in graphs.items()}
    observed = _observe(simulator, simulator.network(graphs), regions)
    equalized, scaled = {}, set[str]()
    for index, graph in graphs.items():
        names = scale_names(graph)
        least = _LEAST_BENEFIT_IN_NEED if names else _LEAST_BENEFIT
        equalization = Equalization(regions[index], observed, scheme, names, least)
        equalized[index] = equalization.apply(graph)
        scaled.update(form.weight.name for form in equalization.scaled)
    return equalized, scaled


def _observe(
    simulator: Simulator, network: Network, regions: Mapping[int, Sequence[Region]]
) -> Observed:
    watchers: dict[Value, dict[int, Channels]] = defaultdict(dict)
    floors: dict[Value, Array] = {}
    for index, graph in network.graphs.items():
        floors |= gate_floors(graph)
        for region in regions[index]:
            inputs = [(form.x, form.channel_axis) for form in region.sources]
            for value, axis in (*region.axes.items(), *inputs):
                watchers[value][axis] = Channels(axis, value.shape[axis])

    def watch(layer: Layer, inputs: list[Array]) -> list[Array]:
        outputs = network.exact(layer, inputs)
        for value, y in zip(layer.outputs, outputs):
            for channels in watchers.get(value, {}).values():
                channels.add(np.maximum(y, floors[value]) if value in floors else y)
        return outputs

    if watchers:
        simulator.each_sample("Measuring channels", lambda feeds: network.run(feeds, watch))
    return {(v.name, axis): c for v, axes in watchers.items() for axis, c in axes.items()}


def _rotated(simulator: Simulator, graphs: Graphs) -> Graphs:
    network = simulator.network(graphs)
    observed = {
        index: {found: Hessian(found.sink) for found in find_bottlenecks(graph, network.layers)}
        for index, graph in graphs.items()
    }
    watchers = {b.sink: hessian for each in observed.values() for b, hessian in each.items()}

    def watch(layer: Layer, inputs: list[Array]) -> list[Array]:
        if layer.linear in watchers:
            watchers[layer.linear].add(inputs[0])
        return network.exact(layer, inputs)

    if watchers:
        simulator.each_sample("Measuring correlations", lambda feeds: network.run(feeds, watch))
    return {index: mix_channels(graphs[index], each) for index, each in observed.items()}


def _border_scales(tuner: Tuner, simulation: Simulation) -> Iterator[ChannelScale]:
    """Around the products that are noisy where equalization could not reach, if that is costly."""
    sensitivity = tuner.sensitivity(simulation, _ROUGH_SAMPLES)
    if tuner.expected(sensitivity).narrow_shares()[0] >= 1 - _WIDE_WEIGHTS_SHARE:
        return
    network, scheme = simulation.network, tuner.simulator.config.scheme
    noise: dict[Value, float] = defaultdict(float)
    for rounding, amount in sensitivity.noises.items():
        if rounding.tensor:
            noise[network.sources[rounding.tensor][1]] += amount
        elif not scheme.weights.per_channel:
            noise[rounding.layer.outputs[0]] += amount
    regions = (
        region for graph in network.graphs.values() for region in find_regions(graph, scheme)
    )
    reached = {value for region in regions for value in region.axes if not is_excited(value)}
    worthy = _SCALE_WORTHY * tuner.permitted_noise
    for layer in network.layers:
        if (form := layer.linear) and not form.is_channel_scale:
            x, y = form.x, layer.outputs[0]
            if x not in reached and noise[network.sources[x][1]] > worthy:
                yield ChannelScale("before", x.name, form.channel_axis)
            if y not in reached and noise[y] > worthy:
                yield ChannelScale("after", y.name, form.channel_axis)
