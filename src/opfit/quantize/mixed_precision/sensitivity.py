"""How much each rounding, alone, costs at the model's outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from opfit.ir.graph import Array, Value
from opfit.quantize.config import Tensors
from opfit.quantize.qdq.encoding import Encoding
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.simulation import Simulation, rounded
from opfit.quantize.simulate.simulator import Simulator

Values: TypeAlias = Mapping[Value, Array]
_WORK_BUDGET = 2e11  # Multiply-adds: some seconds on a laptop.
_NARROWINGS = 2 ** -np.array([0, 0.25, 0.5, 1, 1.5, 2, 3, 4])
_CLIP_SAMPLES = 48  # Clipping shows only in the few samples with the largest values.
_HOPELESS, _CAUTION = 3.0, 1.0


@dataclass(frozen=True, slots=True)
class Rounding:
    """Of a layer's constants, or of a tensor on its way to a layer or out of the stage."""

    layer: Layer
    tensor: Value | None = None
    """None for the constants."""
    source: Layer | None = None
    """The layer that rounds the tensor first. None if the tensor is `layer`'s own output."""

    @property
    def layers(self) -> list[Layer]:
        """Those that must all be promoted to make it finer."""
        return [layer for layer in (self.source, self.layer) if layer and layer.nodes]


def find_roundings(simulation: Simulation) -> Iterator[Rounding]:
    network = simulation.network
    for layer in network.layers:
        if layer.nodes and not layer.keeps_scale:
            if layer.constants:
                yield Rounding(layer)
            for value in layer.inputs:
                if value in network.sources:
                    yield Rounding(layer, value, network.sources[value][0])
    for graph in network.graphs.values():
        for value in graph.outputs.values():
            if value in network.sources:
                yield Rounding(network.sources[value][0], value)


class Sensitivity:
    """For each rounding, the noise between an exact run and one with that rounding alone."""

    def __init__(
        self,
        simulator: Simulator,
        simulation: Simulation,
        samples: Sequence[Tensors],
        most_samples: int,
    ) -> None:
        self.simulation, self._network = simulation, simulation.network
        self._simulator, self._samples = simulator, samples
        self.noises = dict.fromkeys(find_roundings(simulation), 0.0)
        for exact, cost in self._exact_runs("Ranking layers", len(self.noises), most_samples):
            for rounding in self.noises:
                self.noises[rounding] += cost(self._disturb(rounding, exact))

    def narrow_ranges(self, tensors: Sequence[Value]) -> None:
        """Narrow each tensor's range for as long as the outputs gain by it.

        A tensor's own error is no guide where its largest values do not matter, as with the
        outliers that a normalization follows.
        """
        calibration, scheme = self.simulation.calibration, self.simulation.precisions[0].scheme
        assert scheme
        noises = {tensor: np.zeros(len(_NARROWINGS)) for tensor in tensors}
        for exact, cost in self._exact_runs("Narrowing ranges", 3 * len(tensors), _CLIP_SAMPLES):
            for tensor, totals in noises.items():
                for index, factor in enumerate(_NARROWINGS):
                    if index and totals[index - 1] > _HOPELESS * totals[:index].min():
                        totals[index:] = np.inf
                        break
                    encoding = calibration.encode(tensor, scheme, factor)
                    totals[index] += cost({tensor: self._at_worst(tensor, exact[tensor], encoding)})
        scales = {}
        for tensor, totals in noises.items():
            # Each step must pay well, since it also leaves less room for inputs unlike these.
            best = int(np.argmin(totals * _NARROWINGS**-_CAUTION))
            if best:
                calibration.narrow(tensor, float(_NARROWINGS[best]))
                scales[tensor] = totals[best] / totals[0]
        for rounding in self.noises:
            if rounding.tensor:
                self.noises[rounding] *= scales.get(self._network.sources[rounding.tensor][1], 1)

    def _exact_runs(
        self, task: str, trials: int, most: int
    ) -> Iterator[tuple[Values, Callable[[Values], float]]]:
        """All the tensors of as many samples as the budget allows, and what changing some costs."""
        network = self._network
        work = trials * sum(layer.macs for layer in network.layers) / 2
        count = min(len(self._samples), most, max(1, int(_WORK_BUDGET / (work + 1))))
        everything = {value for step in network.steps for value in (*step.inputs, *step.outputs)}
        for done, index in enumerate(np.linspace(0, len(self._samples) - 1, count).tolist()):
            self._simulator.config.progress(task, done, count)
            feeds = self._samples[int(index)]
            exact = network.run(feeds, network.exact, everything)
            yield exact, partial(self._cost, feeds, exact, 1 / count)

    def _at_worst(self, tensor: Value, x: Array, encoding: Encoding | None) -> Array:
        """Rounded, and clipped as inputs unlike the samples would be."""
        margin = self.simulation.calibration.ranges.margin(self._network.sources[tensor][1])
        if encoding and encoding.dtype.itemsize == 1 and margin.overshoot > 1:
            x = x.clip(max=float(encoding.steps[1] * encoding.scale) / margin.overshoot)
        return rounded(x, encoding)

    def _cost(self, feeds: Tensors, exact: Values, weight: float, changes: Values) -> float:
        changed, noise = (
            self._network.rerun(exact, changes),
            self._simulator.evaluator.relative_noise,
        )
        watched = {name: self._network.named[name] for name in self._simulator.watched}
        touched = ((name, y) for name, y in watched.items() if changed[y] is not exact[y])
        return weight * max(
            (noise(name, feeds, exact[y], changed[y]) for name, y in touched), default=0
        )

    def _disturb(self, rounding: Rounding, exact: Values) -> Values:
        simulation, layer, tensor = self.simulation, rounding.layer, rounding.tensor
        inputs, constants = {value: exact[value] for value in layer.inputs}, {}
        if tensor is None:
            constants = {value: stored.data for value, stored in simulation.stored(layer).items()}
        else:
            coarsest = min(rounding.layers or [layer], key=simulation.level)
            changed = {
                tensor: self._at_worst(tensor, exact[tensor], simulation.encoding(coarsest, tensor))
            }
            if rounding.source is None:
                return changed
            inputs.update(changed)
        return dict(zip(layer.outputs, self._network.exact(layer, [*inputs.values()], constants)))
