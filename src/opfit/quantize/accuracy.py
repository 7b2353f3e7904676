"""Measuring a quantized model against the float one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from opfit.evaluate.metrics import cosine, decibels, slice_groups, sqnr
from opfit.ir.graph import FLOATS, Array, Graph, Value
from opfit.ir.schemas import RESHAPES
from opfit.partition.stages import Stage
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.network import Compute, Feeds, Network
from opfit.quantize.simulate.simulation import Simulation
from opfit.results.quantization import LayerError, OutputAccuracy
from opfit.targets.schemes import Scheme

Metric: TypeAlias = Callable[[Mapping[str, Array], Mapping[str, Array]], float]
"""The user's own measure of one sample, from the float outputs and the quantized ones."""

_MAX_HELD_OUT = 32
_LAYER_SAMPLES = 4


def split_samples(
    samples: Sequence[Feeds], scheme: Scheme
) -> tuple[Sequence[Feeds], Sequence[Feeds]]:
    """Those to calibrate on, and those to measure on: the last quarter."""
    if not scheme.needs_calibration:
        return (), samples[:_MAX_HELD_OUT]
    count = len(samples) - min(len(samples) // 4, _MAX_HELD_OUT)
    return samples[:count], samples[count:]


def _is_measurable(value: Value) -> bool:
    return value.dtype in FLOATS and value.static and value.size > 0


def watched_tensors(graph: Graph, stages: Sequence[Stage]) -> dict[str, Value]:
    """The outputs. For indices, or a list of varying length, the last floats that lead there."""
    watched = {name: value for name, value in graph.outputs.items() if _is_measurable(value)}
    on_host = {node for stage in stages if stage.device == "host" for node in stage.nodes}
    pending = [value for name, value in graph.outputs.items() if name not in watched]
    seen = set(pending)
    while pending:
        node = pending.pop().producer
        for value in node.activations if node else ():
            if _is_measurable(value) and value.producer and value.producer not in on_host:
                watched[graph.names[value]] = value
            elif value not in seen:
                seen.add(value)
                pending.append(value)
    return watched


def joining_concat(value: Value) -> Value | None:
    """The result of the Concat that a tensor is a rearrangement of."""
    while view := value.made_by(*RESHAPES, "Transpose", "Cast"):
        value = view.x
    return value if value.made_by("Concat") else None


class Yardstick:
    """The float model's outputs on the held-out samples."""

    def __init__(
        self, network: Network, watched: Mapping[str, Value], samples: Sequence[Feeds]
    ) -> None:
        self.samples = samples
        self._names = list(watched)
        self._references = self.stack([self.run(network, network.exact, x) for x in samples])
        self._parts: dict[str, dict[str, Any]] = {
            name: dict(_parts(self._references[name])) if joining_concat(value) else {}
            for name, value in watched.items()
        }

    def run(self, network: Network, compute: Compute, feeds: Feeds) -> dict[str, Array]:
        values = [network.named[name] for name in self._names]
        tensors = network.run(feeds, compute, set(values))
        return {name: tensors[value] for name, value in zip(self._names, values)}

    def stack(self, results: Sequence[Feeds]) -> dict[str, Array]:
        return {name: np.stack([result[name] for result in results]) for name in self._names}

    def completed(self, outputs: Sequence[Feeds], simulation: Simulation) -> Sequence[Feeds]:
        """A run's outputs, with those of the watched tensors that only an emulation shows."""
        if all(name in each for each in outputs for name in self._names):
            return outputs
        runs = (self.run(simulation.network, simulation.compute, x) for x in self.samples)
        return [{**emulated, **given} for emulated, given in zip(runs, outputs)]

    def worst(self, simulation: Simulation) -> float:
        """The lowest ratio of any output or part."""
        results = [self.run(simulation.network, simulation.compute, x) for x in self.samples]
        return min((output.sqnr for output in self.outputs(results, 0)), default=np.inf)

    def outputs(self, results: Sequence[Feeds], floor: float) -> list[OutputAccuracy]:
        found = []
        for name, result in self.stack(results).items():
            reference, result = _comparable(self._references[name], result)
            parts = {
                label: sqnr(reference[at], result[at]) for label, at in self._parts[name].items()
            }
            worst = min(parts.values(), default=sqnr(reference, result))
            top1 = None
            if sum(size > 1 for size in reference.shape[2:]) == 1:
                scores = [x.reshape(*x.shape[:2], -1).argmax(axis=2) for x in (reference, result)]
                top1 = float(np.mean(scores[0] == scores[1]))
            similarity = float(np.nan_to_num(cosine(reference, result)))
            found.append(OutputAccuracy(name, worst, similarity, top1, worst >= floor, parts))
        return found

    def noise(
        self, network: Network, exact: Mapping[Value, Array], other: Mapping[Value, Array]
    ) -> float:
        """One sample's error as a share of the usual signal, summed over outputs and parts."""
        total = 0.0
        for name, reference in self._references.items():
            value = network.named[name]
            if other[value] is not exact[value]:
                error = np.subtract(*_comparable(exact[value], other[value]))[None]
                for at in self._parts[name].values() or [...]:
                    signal = _power(reference[at]) / len(reference)
                    total += 10 ** (-decibels(signal, _power(error[at])) / 10) if signal else 0
        return total


def _comparable(reference: Array, result: Array) -> tuple[Array, Array]:
    """Both with zeros where the float model itself gives no number."""
    finite = np.isfinite(reference)
    return np.where(finite, reference, 0), np.where(finite, result, 0)


def _power(x: Array) -> float:
    return float(np.square(x, dtype=np.float64).sum())


def _parts(stacked: Array) -> Iterator[tuple[str, Any]]:
    """The groups of slices that a wide gap in range sets apart, with an index for each."""
    squares = np.square(np.nan_to_num(stacked, posinf=0, neginf=0), dtype=np.float64)
    for axis in range(1, stacked.ndim):
        amplitudes = np.sqrt(squares.mean(tuple(a for a in range(stacked.ndim) if a != axis)))
        shape = [-1 if other == axis else 1 for other in range(1, stacked.ndim)]
        for group in slice_groups(amplitudes.reshape(shape)):
            if amplitudes[group.indices].any():
                yield str(group), (*[slice(None)] * axis, group.indices)


def layer_errors(simulation: Simulation, samples: Sequence[Feeds]) -> dict[Layer, LayerError]:
    """Each layer's own error and its accumulated error, on a few samples."""
    network = simulation.network
    powers = {
        layer: np.zeros(3)
        for layer in network.layers
        if layer.nodes and not layer.keeps_scale and layer.outputs[0] in network.sources
    }
    for feeds in samples[:_LAYER_SAMPLES]:
        exact, emulated = network.inputs(feeds), network.inputs(feeds)
        for step in network.steps:
            inputs = [exact[value] for value in step.inputs]
            network.advance(step, exact, network.exact)
            network.advance(step, emulated, simulation.compute)
            if isinstance(step, Layer) and step in powers:
                y = step.outputs[0]
                tensors = (exact[y], simulation.alone(step, inputs)[0], emulated[y])
                reference, *results = (simulation.calibration.ranges.as_read(y, x) for x in tensors)
                errors = [np.subtract(*_comparable(reference, result)) for result in results]
                powers[step] += [_power(x) for x in (reference[np.isfinite(reference)], *errors)]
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
        if samples
    }
