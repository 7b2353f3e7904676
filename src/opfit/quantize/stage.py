"""A quantized stage, as a float graph with encodings and as standard ONNX."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from opfit.graph.builder import rebuild
from opfit.graph.ir import FLOAT32, INT64, Graph, Node, Origin, Value
from opfit.graph.types import code_of
from opfit.quantize.emulation import Emulation
from opfit.quantize.encoding import Encoding


@dataclass(eq=False)
class QuantizedStage:
    graph: Graph
    """Float, with the constants already corrected and rounded: for tools that quantize."""
    encodings: dict[Value, Encoding] = field(default_factory=dict)
    """Of the constants and of the tensors between layers."""
    conversions: dict[tuple[Node, Value], Encoding] = field(default_factory=dict)
    """What a node converts an input to, where that has another precision."""
    precisions: dict[Node, str] = field(default_factory=dict)

    def with_rounding(self) -> Graph:
        """The graph with a QuantizeLinear and a DequantizeLinear, or two Casts, for each rounding.

        A tensor's name goes to its rounded form, so that outputs and dumps keep theirs.
        """
        names, graph = self.graph.names, self.graph
        new: dict[Value | None, Value] = {}
        converted: dict[tuple[Value, Encoding], Value] = {}

        def add(value: Value, given: Value, name: str) -> None:
            encoding = self.encodings.get(value)
            new[value] = _rounded(given, encoding, name) if encoding else given

        def operand(node: Node, value: Value) -> Value:
            if value.constant and value not in new:
                add(value, value, names[value])
            if encoding := self.conversions.get((node, value)):
                if (value, encoding) not in converted:
                    name = f"{names[value]}/{encoding.dtype.name}"
                    converted[value, encoding] = _rounded(new[value], encoding, name)
                return converted[value, encoding]
            return new[value]

        for name, value in graph.inputs.items():
            add(value, value, f"{name}/rounded")
        for node in graph.nodes:
            copy = node.with_inputs([value and operand(node, value) for value in node.inputs])
            for value, made in zip(node.outputs, copy.outputs):
                made.name = f"{names[value]}/exact" if value in self.encodings else names[value]
                add(value, made, names[value])
        return graph.with_outputs({name: new.get(v, v) for name, v in graph.outputs.items()})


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
        if not (layer := layer_of.get(old)):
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


def _rounded(x: Value, encoding: Encoding, name: str) -> Value:
    if encoding.dtype == INT64:  # ONNX cannot dequantize it. The floats are already rounded.
        return x
    if encoding.is_float:
        down, up, parameters = "Cast", "Cast", []
        down_attrs, up_attrs = {"to": code_of(encoding.dtype)}, {"to": code_of(FLOAT32)}
    else:
        down, up = "QuantizeLinear", "DequantizeLinear"
        parameters = [
            Value.of(encoding.scale, f"{name}/scale"),
            Value.of(np.asarray(encoding.zero_point, encoding.dtype), f"{name}/zero_point"),
        ]
        down_attrs = up_attrs = {} if encoding.axis is None else {"axis": encoding.axis}
    # Made directly, as a builder would fold the nodes on constants.
    stored, y = Value(encoding.dtype, x.dims, f"{name}/stored"), x.twin(name)
    if x.constant:
        stored = Value.of(encoding.codes(x.data), stored.name)
    else:
        Node(down, [x, *parameters], down_attrs, [stored], Origin((f"{stored.name}/{down}",)))
    return Node(up, [stored, *parameters], up_attrs, [y], Origin((f"{name}/{up}",))).y
