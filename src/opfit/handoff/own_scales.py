"""A stage's own quantizers, in the forms in which vendors' tools want to be told of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opfit.analysis.own_scales import own_code_type, reads_an_input
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import FLOAT32, Graph, Node, Value
from opfit.ir.schemas import MOVERS
from opfit.ir.views import View, trace, view_of
from opfit.quantize.qdq.encoding import Encoding
from opfit.quantize.qdq.imported import encoding_of
from opfit.quantize.qdq.stage import QuantizedStage

_NCHW = (0, 3, 1, 2)


class Normalization(NamedTuple):
    """`(pixel - mean) * scale`."""

    mean: list[float]
    scale: float


def with_own_scales(stage: QuantizedStage) -> QuantizedStage:
    """A quantized stage with all its quantizers as encodings. Its borders are then floats.

    A float stage stays as it is.
    """
    graph = stage.graph
    if not stage.encodings and own_code_type(graph) is None:
        return stage
    if not any(node.op == "DequantizeLinear" for node in graph.nodes):
        return stage
    return _Opener(stage).run()


class _Opener:
    def __init__(self, stage: QuantizedStage) -> None:
        self._old, self._new, self._b = stage, QuantizedStage(stage.graph), Builder()
        self._inputs: dict[Value, Value] = {}

    def run(self) -> QuantizedStage:
        graph, stage, values = self._old.graph, self._new, dict[Value, Value]()
        outputs = rebuild(graph, self._replace, values).outputs
        inputs = {name: self._inputs.get(x, x) for name, x in graph.inputs.items()}
        stage.graph = Graph(inputs, outputs, graph.domains)
        stage.encodings |= {values.get(x, x): each for x, each in self._old.encodings.items()}
        for node in stage.graph.nodes:
            self._fill_in(node)
        return stage

    def _replace(self, old: Node, node: Node) -> Sequence[Value] | None:
        self._b.origin = node.origin
        if (encoding := encoding_of(old)) and old.y.constant:
            return [
                self._encoded(self._b.derive(old.y.shape, FLOAT32, np.asarray, old.y), encoding)
            ]
        if encoding and encoding.axis is None and reads_an_input(old):
            x = self._inputs.setdefault(old.x, Value(FLOAT32, old.x.dims, old.x.name))
            self._encoded(x, encoding)
            return [self._encoded(x, self._old.encodings.get(old.y, encoding))]
        if old.op == "DequantizeLinear" and node.x.dtype == FLOAT32:
            return [node.x]
        if view_of(old) and node.x.dtype != old.x.dtype:
            return [self._encoded(self._b.like(old, node.x)[0], self._new.encodings[node.x])]
        if old.op == "QuantizeLinear" and (encoding := self._encoding_given_by(old)):
            clamp = node.x.made_by("Clip", "Relu")
            is_idle = clamp and self._is_alone(old.x) and _is_idle(clamp, encoding)
            return [self._encoded(clamp.x if clamp and is_idle else node.x, encoding)]
        if old in self._old.precisions:
            self._new.precisions[node] = self._old.precisions[old]
        for before, after in zip(old.operands, node.operands):
            if conversion := self._old.conversions.get((old, before)):
                self._new.conversions[node, after] = conversion
            if before in self._old.encodings:
                self._new.encodings.setdefault(after, self._old.encodings[before])
        for before, after in zip(old.outputs, node.outputs):
            if before in self._old.encodings:
                self._new.encodings[after] = self._old.encodings[before]
        return None

    def _is_alone(self, clamped: Value) -> bool:
        graph, clamp = self._old.graph, clamped.producer
        return bool(clamp and graph.sole_consumer(clamped) and graph.sole_consumer(clamp.x))

    def _encoding_given_by(self, quantizer: Node) -> Encoding | None:
        """None unless its codes are only moved by views and read back, or leave the stage."""
        if quantizer["block_size"] or quantizer.operands[1].size != 1:
            return None
        undone = Builder().op("DequantizeLinear", quantizer.y, *quantizer.inputs[1:])
        encoding, codes = encoding_of(undone.producer), [quantizer.y]
        for reader in (node for x in codes for node in self._old.graph.consumers[x]):
            if view_of(reader):
                codes.append(reader.y)
            elif not (encoding and (read := encoding_of(reader)) and read.equals(encoding)):
                return None
        return encoding

    def _encoded(self, x: Value, encoding: Encoding) -> Value:
        """A tensor that has another encoding already is copied."""
        if not self._new.encodings.get(x, encoding).equals(encoding):
            x = self._b.op("Identity", x)
        self._new.encodings[x] = encoding
        return x

    def _fill_in(self, node: Node) -> None:
        """A clamp rounds as its result does, and a copy as its input."""
        encodings = self._new.encodings
        if node.op in ("Clip", "Relu") and node.y in encodings and not self._old.encodings:
            is_alone = self._new.graph.sole_consumer(node.x) is node
            if is_alone and not (node.op == "Relu" and node.x.made_by("Conv", "Gemm")):
                encodings.setdefault(node.x, encodings[node.y])
        elif node.op in MOVERS and node.activations == [node.x] and node.x in encodings:
            for y in node.outputs:
                encodings.setdefault(y, encodings[node.x])


def _is_idle(clamp: Node, encoding: Encoding) -> bool:
    """Whether a Relu or a Clip cuts off nothing that the codes after it could hold."""
    low = 0 if clamp.op == "Relu" else clamp.attrs.get("min", -np.inf)
    codes = encoding.codes(np.array([low, clamp.attrs.get("max", np.inf), -np.inf, np.inf]))
    return len(clamp.inputs) == 1 and bool((codes[:2] == codes[2:]).all())


def without_frames(graph: Graph) -> tuple[Graph, dict[str, Normalization]]:
    """A float stage that takes NCHW images for its raw frames, and what makes those of these."""
    inputs, found, images = dict(graph.inputs), {}, dict[Value, Value]()
    for name, frame in graph.inputs.items():
        reader = graph.sole_consumer(frame)
        encoding = encoding_of(reader)
        if not (reader and encoding and encoding.dtype == np.uint8 and encoding.axis is None):
            continue
        if frame.rank != 4 or frame.shape[0] != 1 or frame.shape[3] not in (1, 3):
            continue
        image, scale = reader.y, encoding.scale.item()
        while (step := graph.sole_consumer(image)) and view_of(step):
            image = step.y
        if trace(image)[1] != View.transposing(frame.shape, _NCHW):
            continue
        mean = np.full(frame.shape[3], float(encoding.zero_point))
        shift = step.operands[1] if step and step.op == "Add" else None
        if step and shift and shift.constant and shift.dims == (frame.shape[3], 1, 1):
            image, mean = step.y, mean - shift.data.ravel() / scale
        inputs[name] = images[image] = image.twin(name)
        found[name] = Normalization(mean.tolist(), scale)
    if not found:
        return graph, {}
    cut = rebuild(graph, lambda old, _: [images[old.y]] if old.y in images else None)
    return Graph(inputs, cut.outputs, graph.domains), found
