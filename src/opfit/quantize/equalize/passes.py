"""From the stages to a calibrated network, with the channels equalized on the way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from opfit.ir.graph import Array, Graph, Value
from opfit.progress import Progress
from opfit.quantize.calibrate.calibration import Calibration
from opfit.quantize.calibrate.observers import Channels, Hessian
from opfit.quantize.calibrate.ranges import RangeMargin, RangeMethod
from opfit.quantize.equalize.channel_scales import (
    ChannelScale,
    fold_gates,
    gate_floors,
    insert_scales,
)
from opfit.quantize.equalize.equalization import EQUALIZE, Equalization, Observed
from opfit.quantize.equalize.regions import Region, find_regions, is_excited
from opfit.quantize.equalize.rotation import find_bottlenecks, mix_channels
from opfit.quantize.qdq.encoding import Encoding
from opfit.quantize.simulate.layers import Layer, find_layers
from opfit.quantize.simulate.network import Feeds, Network
from opfit.quantize.simulate.precision_levels import PrecisionLevel
from opfit.runtime.interpreter import Interpreter
from opfit.session import Session
from opfit.targets.schemes import Scheme

# Equalizing takes away the room that small channels had for the unforeseen, so it has to pay.
_LEAST_BENEFIT, _LEAST_BENEFIT_IN_NEED = 4.0, 1.5
# A channel's extremes are trusted after this many values. Short of that its range is stretched.
_TRUSTED_COUNT = 2e5
# By what power of the shortfall. A sum over many channels has light tails, a gate makes them
# heavier, and a depthwise filter passes on those of its one channel.
_DENSE_TAILS, _GATED_TAILS, _DEPTHWISE_TAILS = 0.05, 0.09, 0.13


@dataclass(frozen=True)
class Preparation:
    stages: Mapping[int, Graph | Session]
    """Every value of the graphs has a name of its own."""
    base: PrecisionLevel
    imported: dict[Value, Encoding]
    samples: Sequence[Feeds]
    method: RangeMethod
    skip: Collection[str]
    progress: Progress
    interpreter: Interpreter = field(default_factory=Interpreter)

    @property
    def scheme(self) -> Scheme:
        assert self.base.scheme
        return self.base.scheme

    def network(self, stages: Mapping[int, Graph | Session]) -> Network:
        return Network(stages, self.scheme, self.imported, self.interpreter)

    @property
    def _graphs(self) -> dict[int, Graph]:
        return {index: part for index, part in self.stages.items() if isinstance(part, Graph)}

    @property
    def equalizes(self) -> bool:
        """Scales that the model carries would no longer fit, and floats have no need."""
        nodes = (node for graph in self._graphs.values() for node in graph.nodes)
        is_quantized = self.imported or any(node.op == "DequantizeLinear" for node in nodes)
        return self.scheme.needs_calibration and not is_quantized and EQUALIZE not in self.skip

    def calibrate(self, scales: Collection[ChannelScale] = ()) -> Calibration:
        """With those of the gains that turn out to be of use."""
        stages, margins = dict(self.stages), dict[str, RangeMargin]()
        if self.equalizes:
            trials = {i: self._with(scales, g) for i, g in self._graphs.items()}
            observed = self._observe(self.network(stages | trials))
            for index, graph in trials.items():
                equalization = self._equalize(graph, observed, scales)
                used = {form.weight.name for form in equalization.scaled}
                if len(useful := [scale for scale in scales if scale.name in used]) < len(scales):
                    graph = self._with(useful, self._graphs[index])
                    equalization = self._equalize(graph, observed, scales)
                stages[index] = equalization.apply(graph)
                margins |= self._margins(graph, equalization.factors)
            stages |= self._mixed(self.network(stages))
        self.interpreter.forget_constants()
        calibration = Calibration(self.network(stages), self.method, self.skip, margins)
        self._each_sample("Calibrating", calibration.observe)
        return calibration

    def _with(self, scales: Collection[ChannelScale], graph: Graph) -> Graph:
        return insert_scales(fold_gates(graph, self.base.takes), scales, self.base.takes)

    def regions(self, graph: Graph) -> list[Region]:
        return find_regions(graph, find_layers(graph, 0, self.scheme, ()))

    def _equalize(
        self, graph: Graph, observed: Observed, scales: Collection[ChannelScale]
    ) -> Equalization:
        names = {scale.name for scale in scales}
        least = _LEAST_BENEFIT_IN_NEED if scales else _LEAST_BENEFIT
        return Equalization(self.regions(graph), observed, self.scheme, names, least)

    def _observe(self, network: Network) -> Observed:
        watchers: dict[Value, dict[int, Channels]] = defaultdict(dict)
        floors: dict[Value, Array] = {}
        for graph in network.graphs.values():
            floors |= gate_floors(graph)
            for region in self.regions(graph):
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
            self._each_sample("Measuring channels", lambda feeds: network.run(feeds, watch))
        return {(v.name, axis): c for v, axes in watchers.items() for axis, c in axes.items()}

    def _mixed(self, network: Network) -> dict[int, Graph]:
        observed = {
            index: {found: Hessian(found.sink) for found in find_bottlenecks(graph, network.layers)}
            for index, graph in network.graphs.items()
        }
        watchers = {b.sink: hessian for each in observed.values() for b, hessian in each.items()}

        def watch(layer: Layer, inputs: list[Array]) -> list[Array]:
            if layer.linear in watchers:
                watchers[layer.linear].add(inputs[0])
            return network.exact(layer, inputs)

        if watchers:
            self._each_sample("Measuring correlations", lambda feeds: network.run(feeds, watch))
        return {
            index: mix_channels(network.graphs[index], each) for index, each in observed.items()
        }

    def _margins(self, graph: Graph, regions: Collection[Region]) -> dict[str, RangeMargin]:
        """Every channel now reaches the end of the range, so any new extreme would be clipped."""
        margins, gated = {}, gate_floors(graph).keys()
        for region in regions:
            is_gated = not gated.isdisjoint(region.axes)
            is_depthwise = any(
                form.groups > 1 and not form.is_channel_scale for form in region.sources
            )
            power = _DENSE_TAILS
            if is_depthwise:
                power = _DEPTHWISE_TAILS
            elif is_gated or any(
                is_excited(form.x) for form in region.sources if form.is_channel_scale
            ):
                power = _GATED_TAILS
            for value in region.rounded:
                scarcity = max(1, _TRUSTED_COUNT * region.channels / len(self.samples) / value.size)
                stretch = scarcity**power
                overshoot = stretch**1.5 if is_depthwise or is_gated else 1
                margins[value.name] = RangeMargin(1 if is_gated else stretch, stretch, overshoot)
        return margins

    def _each_sample(self, task: str, run: Callable[[Feeds], object]) -> None:
        for done, feeds in enumerate(self.samples, start=1):
            run(feeds)
            self.progress(task, done, len(self.samples))
