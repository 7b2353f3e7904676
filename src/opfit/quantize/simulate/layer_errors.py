"""The error of each layer, by itself and with that of all the layers before it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from opfit.evaluation.metrics import decibels, power
from opfit.quantize.config import Tensors
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.simulation import Simulation
from opfit.results.quantization import LayerError

_SAMPLES, _LARGE_MACS = 4, 1e8


def layer_errors(
    simulation: Simulation, samples: Sequence[Tensors], shares: Mapping[Layer, float]
) -> dict[Layer, LayerError]:
    network = simulation.network
    powers = {
        layer: np.zeros(3)
        for layer in network.layers
        if layer.nodes and not layer.keeps_scale and layer.outputs[0] in network.sources
    }
    is_large = sum(layer.macs for layer in powers) > _LARGE_MACS  # One sample then shows enough.
    for feeds in samples[: 1 if is_large else _SAMPLES]:
        exact, simulated = network.inputs(feeds), network.inputs(feeds)
        for step in network.steps:
            inputs = [exact[value] for value in step.inputs]
            network.advance(step, exact, network.exact)
            network.advance(step, simulated, simulation.compute)
            if isinstance(step, Layer) and step in powers:
                y = step.outputs[0]
                tensors = (exact[y], simulation.alone(step, inputs)[0], simulated[y])
                reference, *results = (simulation.calibration.ranges.as_read(y, x) for x in tensors)
                if not (finite := np.isfinite(reference)).all():
                    reference, results = reference[finite], [x[finite] for x in results]
                powers[step] += [power(x) for x in (reference, *(x - reference for x in results))]
    names = _unique_names(powers)
    return {
        layer: LayerError(
            name=names[layer],
            op=layer.op,
            stage=layer.stage,
            tensor=network.graphs[layer.stage].names[layer.outputs[0]],
            precision=simulation.precision(layer).name,
            own_sqnr=decibels(float(signal), float(own_noise)),
            accumulated_sqnr=decibels(float(signal), float(noise)),
            macs=layer.macs,
            nodes=tuple(dict.fromkeys(name for node in layer.nodes for name in node.origin.nodes)),
            share=shares.get(layer, 0.0) if shares else None,
        )
        for layer, (signal, own_noise, noise) in powers.items()
    }


def _unique_names(layers: Collection[Layer]) -> dict[Layer, str]:
    """Where one node became several layers, that with the most work keeps its name."""
    names, counts = {}, Counter[str]()
    for layer in sorted(layers, key=lambda layer: -layer.macs):
        counts[layer.name] += 1
        names[layer] = layer.name + f"#{counts[layer.name]}" * (counts[layer.name] > 1)
    return names
