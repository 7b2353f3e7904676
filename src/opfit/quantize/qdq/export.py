"""From a simulation to the stages that it simulates."""

from __future__ import annotations

from collections.abc import Sequence

from opfit.ir.builder import rebuild
from opfit.ir.graph import Node, Value
from opfit.quantize.qdq.encoding import Encoding
from opfit.quantize.qdq.stage import QuantizedStage
from opfit.quantize.simulate.simulation import Simulation


def freeze(simulation: Simulation, index: int) -> QuantizedStage:
    """One stage of a simulation."""
    graph = simulation.network.graphs[index]
    layers = [layer for layer in simulation.network.layers if layer.stage == index]
    layer_of = {node: layer for layer in layers for node in layer.nodes}
    stage = QuantizedStage(graph)

    def note(value: Value, encoding: Encoding | None) -> Value:
        if encoding:
            stage.encodings[value] = encoding
        return value

    def replace(old: Node, node: Node) -> Sequence[Value] | None:
        if not (layer := layer_of.get(old)):  # The DequantizeLinear of a weight that is replaced.
            stage.precisions[node] = simulation.precisions[0].name
            return None
        constants = {
            value: note(Value.of(stored.data, value.name), stored.encoding)
            for value, stored in simulation.stored(layer).items()
            if value in node.inputs
        }
        node = node.with_inputs([value and constants.get(value, value) for value in node.inputs])
        stage.precisions[node] = simulation.precision(layer).name
        for before, after in zip(old.operands, node.operands):
            if before in layer.inputs and (encoding := simulation.conversion(layer, before)):
                stage.conversions[node, after] = encoding
        for before, after in zip(old.outputs, node.outputs):
            note(after, simulation.encoding(layer, before) if before in layer.outputs else None)
        return node.outputs

    for layer in layers:
        if not layer.nodes:
            note(layer.outputs[0], simulation.encoding(layer, layer.outputs[0]))
    stage.graph = rebuild(graph, replace)
    return stage
