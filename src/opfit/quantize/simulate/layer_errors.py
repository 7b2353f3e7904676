"""The error of each layer, by itself and with that of all the layers before it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opfit.evaluate.metrics import decibels
from opfit.ir.graph import Array
from opfit.quantize.config import Tensors
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.simulation import Simulation
from opfit.results.quantization import LayerError

_SAMPLES = 4


def layer_errors(simulation: Simulation, samples: Sequence[Tensors]) -> dict[Layer, LayerError]:
    network = simulation.network
    powers = {
        layer: np.zeros(3)
        for layer in network.layers
        if layer.nodes and not layer.keeps_scale and layer.outputs[0] in network.sources
    }
    for feeds in samples[:_SAMPLES]:
        exact, simulated = network.inputs(feeds), network.inputs(feeds)
        for step in network.steps:
            inputs = [exact[value] for value in step.inputs]
            network.advance(step, exact, network.exact)
            network.advance(step, simulated, simulation.compute)
            if isinstance(step, Layer) and step in powers:
                y = step.outputs[0]
                tensors = (exact[y], simulation.alone(step, inputs)[0], simulated[y])
                reference, *results = (simulation.calibration.ranges.as_read(y, x) for x in tensors)
                finite = np.isfinite(reference)
                errors = (result[finite] - reference[finite] for result in results)
                powers[step] += [_power(x) for x in (reference[finite], *errors)]
    return {
        layer: LayerError(
            name=layer.name,
            op=layer.op,
            stage=layer.stage,
            tensor=network.graphs[layer.stage].names[layer.outputs[0]],
            precision=simulation.precision(layer).name,
            own_sqnr=decibels(float(signal), float(own_noise)),
            accumulated_sqnr=decibels(float(signal), float(noise)),
            macs=layer.macs,
        )
        for layer, (signal, own_noise, noise) in powers.items()
    }


def _power(x: Array) -> float:
    return float(np.square(x, dtype=np.float64).sum())
