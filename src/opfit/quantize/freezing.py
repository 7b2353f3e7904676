"""From an emulation to the stages that it emulates."""

from __future__ import annotations

from collections.abc import Sequence

from opfit.graph.builder import rebuild
from opfit.graph.ir import Node, Value
from opfit.quantize.emulation import Emulation
from opfit.quantize.encoding import Encoding
from opfit.quantize.stage import QuantizedStage


def freeze(emulation: Emulation, index: int) -> QuantizedStage:
    """One stage of an emulation."""
    graph = emulation.network.graphs[index]
    layers = [layer for layer in emulation.network.layers if layer.stage == index]
    layer_of = {node: layer for layer in layers for node in layer.nodes}
    stage = QuantizedStage(graph)

    def note(value: Value, encoding: Encoding | None) -> Value:
        if encoding:
            stage.encodings[value] = encoding
        return value

    def replace(old: Node, node: Node) -> Sequence[Value] | None:
        if not (layer := layer_of.get(old)):  # The DequantizeLinear of a weight that is replaced.
            stage.precisions[node] = emulation.ladder[0].precision
            return None
        constants = {
            value: note(Value.of(stored.data, value.name), stored.encoding)
            for value, stored in emulation.stored(layer).items()
            if value in node.inputs
        }
        node = node.with_inputs([value and constants.get(value, value) for value in node.inputs])
        stage.precisions[node] = emulation.rung(layer).precision
        for before, after in zip(old.operands, node.operands):
            if before in layer.inputs and (encoding := emulation.conversion(layer, before)):
                stage.conversions[node, after] = encoding
        for before, after in zip(old.outputs, node.outputs):
            note(after, emulation.encoding(layer, before) if before in layer.outputs else None)
        return node.outputs

    for layer in layers:
        if not layer.nodes:
            note(layer.outputs[0], emulation.encoding(layer, layer.outputs[0]))
    stage.graph = rebuild(graph, replace)
    return stage
