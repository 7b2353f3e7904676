"""From the stages to a calibrated network, with the channels equalized on the way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from opfit.graph.ir import Array, Graph, Value
from opfit.graph.runtime import Session
from opfit.progress import Progress
from opfit.quantize.calibration import Calibration
from opfit.quantize.encoding import Encoding
from opfit.quantize.equalization import EQUALIZE, Equalization, Observed
from opfit.quantize.gains import Gain, fold_gates, gate_floors, insert_gains
from opfit.quantize.kernels import Kernels
from opfit.quantize.ladder import Rung
from opfit.quantize.layers import Layer, find_layers
from opfit.quantize.mixing import find_bottlenecks, mix_channels
from opfit.quantize.network import Feeds, Network
from opfit.quantize.observers import Channels, Moments
from opfit.quantize.ranges import Doubt, RangeMethod
from opfit.quantize.regions import Region, find_regions, is_excited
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
    base: Rung
    carried: dict[Value, Encoding]
    samples: Sequence[Feeds]
    method: RangeMethod
    skip: Collection[str]
    progress: Progress
    kernels: Kernels = field(default_factory=Kernels)

    @property
    def scheme(self) -> Scheme:
        assert self.base.scheme
        return self.base.scheme

    def network(self, stages: Mapping[int, Graph | Session]) -> Network:
        return Network(stages, self.scheme, self.carried, self.kernels)

    @property
    def _graphs(self) -> dict[int, Graph]:
        return {index: part for index, part in self.stages.items() if isinstance(part, Graph)}

    @property
    def equalizes(self) -> bool:
        """Scales that the model carries would no longer fit, and floats have no need."""
        nodes = (node for graph in self._graphs.values() for node in graph.nodes)
        is_quantized = self.carried or any(node.op == "DequantizeLinear" for node in nodes)
        return self.scheme.needs_calibration and not is_quantized and EQUALIZE not in self.skip

    def calibrate(self, gains: Collection[Gain] = ()) -> Calibration:
        """With those of the gains that turn out to be of use."""
        stages, doubts = dict(self.stages), dict[str, Doubt]()
        if self.equalizes:
            trials = {i: self._with(gains, g) for i, g in self._graphs.items()}
            observed = self._observe(self.network(stages | trials))
            for index, graph in trials.items():
                equalization = self._equalize(graph, observed, gains)
                used = {form.weight.name for form in equalization.scaled}
                if len(useful := [gain for gain in gains if gain.name in used]) < len(gains):
                    graph = self._with(useful, self._graphs[index])
                    equalization = self._equalize(graph, observed, gains)
                stages[index] = equalization.apply(graph)
                doubts |= self._doubts(graph, equalization.factors)
            stages |= self._mixed(self.network(stages))
        self.kernels.forget_constants()
        calibration = Calibration(self.network(stages), self.method, self.skip, doubts)
        self._each_sample("Calibrating", calibration.observe)
        return calibration

    def _with(self, gains: Collection[Gain], graph: Graph) -> Graph:
        return insert_gains(fold_gates(graph, self.base.takes), gains, self.base.takes)

    def regions(self, graph: Graph) -> list[Region]:
        return find_regions(graph, find_layers(graph, 0, self.scheme, ()))

    def _equalize(self, graph: Graph, observed: Observed, gains: Collection[Gain]) -> Equalization:
        names = {gain.name for gain in gains}
        least = _LEAST_BENEFIT_IN_NEED if gains else _LEAST_BENEFIT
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
            index: {found: Moments(found.sink) for found in find_bottlenecks(graph, network.layers)}
            for index, graph in network.graphs.items()
        }
        watchers = {b.sink: moments for each in observed.values() for b, moments in each.items()}

        def watch(layer: Layer, inputs: list[Array]) -> list[Array]:
            if layer.weighted in watchers:
                watchers[layer.weighted].add(inputs[0])
            return network.exact(layer, inputs)

        if watchers:
            self._each_sample("Measuring correlations", lambda feeds: network.run(feeds, watch))
        return {
            index: mix_channels(network.graphs[index], each) for index, each in observed.items()
        }

    def _doubts(self, graph: Graph, regions: Collection[Region]) -> dict[str, Doubt]:
        """Every channel now reaches the end of the range, so any new extreme would be clipped."""
        doubts, gated = {}, gate_floors(graph).keys()
        for region in regions:
            is_gated = not gated.isdisjoint(region.axes)
            is_depthwise = any(form.groups > 1 and not form.is_gain for form in region.sources)
            power = _DENSE_TAILS
            if is_depthwise:
                power = _DEPTHWISE_TAILS
            elif is_gated or any(is_excited(form.x) for form in region.sources if form.is_gain):
                power = _GATED_TAILS
            for value in region.rounded:
                scarcity = max(1, _TRUSTED_COUNT * region.channels / len(self.samples) / value.size)
                stretch = scarcity**power
                overshoot = stretch**1.5 if is_depthwise or is_gated else 1
                doubts[value.name] = Doubt(1 if is_gated else stretch, stretch, overshoot)
        return doubts

    def _each_sample(self, task: str, run: Callable[[Feeds], object]) -> None:
        for done, feeds in enumerate(self.samples, start=1):
            run(feeds)
            self.progress(task, done, len(self.samples))
