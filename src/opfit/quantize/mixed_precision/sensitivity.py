"""How much each rounding, alone, costs at the model's outputs: all from one backward pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opfit.ir.graph import Array, Value
from opfit.quantize.calibrate.observers import channel_dots
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.network import Gradients
from opfit.quantize.simulate.simulation import Simulation
from opfit.quantize.simulate.simulator import Simulator
from opfit.runtime.gradients import Tape

_RUIN = 1e3
_SAMPLES_PER_LOOK = 3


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
                    source, origin = network.sources[value]
                    yield Rounding(layer, value, network.tied.get(origin, (source,))[0])
    for graph in network.graphs.values():
        for value in graph.outputs.values():
            if value in network.sources:
                yield Rounding(network.sources[value][0], value)


@np.errstate(all="ignore")
def rounding_noises(simulator: Simulator, simulation: Simulation) -> dict[Rounding, float]:
    """As shares of the outputs' signal, to first order."""
    network, by_layer = simulation.network, defaultdict[Layer, list[Rounding]](list)
    noises = {rounding: list[float]() for rounding in find_roundings(simulation)}
    for rounding in noises:
        by_layer[rounding.layer].append(rounding)
    for index, (tape, seeds) in enumerate(simulator.taped("Ranking layers")):
        for layer, given, passed in network.backward(tape, seeds):
            for rounding in by_layer[layer]:
                # Weights err alike on every sample, and each look at them costs a whole run.
                if rounding.tensor or index % _SAMPLES_PER_LOOK == 0:
                    errors = _errors(simulation, rounding, tape, given, passed)
                    found = (_noise(g, error, network.channel_axis(x)) for x, g, error in errors)
                    noises[rounding].append(sum(found))
        del tape  # Before the next one is made.
    return {rounding: sum(each) / max(len(each), 1) for rounding, each in noises.items()}


def _errors(
    simulation: Simulation, rounding: Rounding, tape: Tape, given: Gradients, passed: Gradients
) -> Iterator[tuple[Value, Array, Array]]:
    """The tensors in which a rounding shows, each with its gradient and its error."""
    network, layer, x = simulation.network, rounding.layer, rounding.tensor
    inputs = {value: tape[value] for value in layer.inputs}
    if x is None:
        inputs |= {value: stored.data for value, stored in simulation.stored(layer).items()}
    elif network.sources[x][1] in network.imported:
        return
    else:
        coarsest = min(rounding.layers or [layer], key=simulation.level)
        inputs[x] = simulation.rounded(tape[x], simulation.encoding(coarsest, x))
        if (conversion := simulation.conversion(layer, x)) and conversion.token_axis is not None:
            inputs[x] = conversion.rounded(inputs[x])
        # Any other layer is run again, since a slope says little of an input that is clipped.
        if rounding.source is None or layer.macs or layer.op == "Add":
            if x in (gradients := given if rounding.source is None else passed):
                yield x, gradients[x], inputs[x] - tape[x]
            return
    outputs = network.interpreter.run(layer.nodes, inputs)
    yield from ((y, gradient, outputs[y] - tape[y]) for y, gradient in given.items())


def _noise(gradient: Array, error: Array, axis: int) -> float:
    """Errors within a channel may add up, as in a flat part of an image. Those of different
    channels do not, and leaving out their products makes a few samples enough."""
    noise = np.square(channel_dots(*np.atleast_1d(gradient, error), axis), dtype=np.float64).sum()
    return float(noise) if noise < _RUIN else _RUIN
