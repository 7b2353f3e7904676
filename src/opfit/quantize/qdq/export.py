"""From a simulation to the stages that it simulates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import Node, Value
from opfit.quantize.qdq.encoding import Encoding
from opfit.quantize.qdq.stage import QuantizedStage
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.simulation import Simulation


def freeze(simulation: Simulation, index: int) -> QuantizedStage:
    """One stage of a simulation."""
    return _Freezer(simulation, index).run()


class _Freezer:
    def __init__(self, simulation: Simulation, index: int) -> None:
        self._simulation, self._graph = simulation, simulation.network.graphs[index]
        self._layers = [layer for layer in simulation.network.layers if layer.stage == index]
        self._layer_of = {node: layer for layer in self._layers for node in layer.nodes}
        self._stage, self._new = QuantizedStage(self._graph), dict[Value, Value]()

    def run(self) -> QuantizedStage:
        for layer in self._layers:
            if not layer.nodes:
                self._note(layer.outputs[0], self._simulation.encoding(layer, layer.outputs[0]))
        stage = self._stage
        stage.graph = graph = rebuild(self._graph, self._replace, self._new)
        stage.encodings = {x: each for x, each in stage.encodings.items() if x in graph.names}
        stage.precisions = {node: stage.precisions[node] for node in graph.nodes}
        return stage

    def _replace(self, old: Node, node: Node) -> Sequence[Value] | None:
        simulation, stage = self._simulation, self._stage
        if not (layer := self._layer_of.get(old)):  # The DequantizeLinear of a replaced weight.
            stage.precisions[node] = simulation.precisions[0].name
            return None
        if layer.op == "MatMul+Add" and simulation.precision(layer).is_integer:
            return [self._dense_layer(layer)] if old.op == "Add" else None
        constants = {
            value: self._note(Value.of(stored.data, value.name), stored.encoding)
            for value, stored in simulation.stored(layer).items()
            if value in node.inputs
        }
        node = node.with_inputs([value and constants.get(value, value) for value in node.inputs])
        stage.precisions[node] = simulation.precision(layer).name
        for before, after in zip(old.operands, node.operands):
            if before in layer.inputs and (encoding := simulation.conversion(layer, before)):
                stage.conversions[node, after] = encoding
        for before, after in zip(old.outputs, node.outputs):
            self._note(
                after, simulation.encoding(layer, before) if before in layer.outputs else None
            )
        return node.outputs

    def _dense_layer(self, layer: Layer) -> Value:
        """A Gemm between Reshapes. A back end runs a MatMul in float unless a pair follows it."""
        simulation, form, b = self._simulation, layer.linear, Builder()
        assert form and form.bias
        b.origin, (x,), (y,) = form.node.origin, layer.inputs, layer.outputs
        weights, bias = (simulation.stored(layer)[each] for each in (form.weight, form.bias))
        is_per_channel = bias.encoding and bias.encoding.axis is not None
        bias_encoding = (
            replace(bias.encoding, axis=0) if bias.encoding and is_per_channel else bias.encoding
        )
        constants = (
            self._note(Value.of(weights.data, form.weight.name), weights.encoding),
            self._note(Value.of(bias.data.ravel(), form.bias.name), bias_encoding),
        )
        given = self._new.get(x, x)
        rows = b.reshape(given, (-1, x.shape[-1]))
        product = b.op("Gemm", rows, *constants)
        result = b.reshape(product, y.shape)
        made = [value for value in dict.fromkeys((rows, product, result)) if value is not given]
        for value in made:
            assert value.producer
            self._stage.precisions[value.producer] = simulation.precision(layer).name
            self._note(value, simulation.encoding(layer, x if value is rows else y))
        if (conversion := simulation.conversion(layer, x)) and made[0].producer:
            self._stage.conversions[made[0].producer, given] = conversion
        return result

    def _note(self, value: Value, encoding: Encoding | None) -> Value:
        if encoding:
            self._stage.encodings[value] = encoding
        return value
