"""A quantized stage, as a float graph with encodings and as standard ONNX."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from opfit.formats.onnx.save import save
from opfit.ir.builder import Builder
from opfit.ir.graph import FLOAT32, INT64, Graph, Node, Origin, Value
from opfit.ir.serialize import lowest_opset
from opfit.ir.types import code_of
from opfit.quantize.qdq.encoding import LEAST_SCALE, Encoding
from opfit.targets.schema import Target

_PER_AXIS_OPSET = 13


@dataclass(eq=False)
class QuantizedStage:
    graph: Graph
    """Float, with the constants already corrected and rounded: for tools that quantize."""
    encodings: dict[Value, Encoding] = field(default_factory=dict)
    """Of the constants and of the tensors between layers."""
    conversions: dict[tuple[Node, Value], Encoding] = field(default_factory=dict)
    """What a node converts an input to, where that has another precision."""
    precisions: dict[Node, str] = field(default_factory=dict)

    def with_rounding(self) -> tuple[Graph, dict[Node, str]]:
        """The graph with a QuantizeLinear and a DequantizeLinear, or two Casts, for each rounding,
        and the precision of each of the other nodes.

        A tensor's name goes to its rounded form, so that outputs and dumps keep theirs.
        """
        names, graph = self.graph.names, self.graph
        new: dict[Value | None, Value] = {}
        precisions: dict[Node, str] = {}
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
            precisions[copy] = self.precisions[node]
            for value, made in zip(node.outputs, copy.outputs):
                made.name = f"{names[value]}/exact" if value in self.encodings else names[value]
                add(value, made, names[value])
        outputs = {name: new.get(value, value) for name, value in graph.outputs.items()}
        return graph.with_outputs(outputs), precisions


def save_quantized(graph: Graph, path: Path, target: Target) -> None:
    """At the target's opset, unless that lacks scales by channel (13) or other widths (21)."""
    has_axis = any(node.op == "DequantizeLinear" and node.attrs for node in graph.nodes)
    least = max(target.opset, _PER_AXIS_OPSET if has_axis else 0)
    save(graph, path, lowest_opset(graph, least), target.ir_version)


def _rounded(x: Value, encoding: Encoding, name: str) -> Value:
    if encoding.dtype == INT64:  # ONNX cannot dequantize it. The floats are already rounded.
        return x
    if encoding.token_axis is not None:
        b = Builder()
        b.origin = Origin((name,))
        peaks = b.op("ReduceMax", b.op("Abs", x), axes=(encoding.token_axis,))
        scale = b.op("Max", b.div(peaks, float(encoding.steps[1])), LEAST_SCALE)
        return b.mul(b.op("Round", b.div(x, scale)), scale)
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
