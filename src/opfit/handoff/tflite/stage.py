"""A whole stage, layer by layer, with the roundings that were simulated."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from opfit.formats.tflite.model import Model, Tensor
from opfit.handoff.forms import with_batch
from opfit.handoff.tflite import layers
from opfit.handoff.tflite.emitter import indices, tensor
from opfit.handoff.tflite.exporter import NHWC, Exporter
from opfit.handoff.tflite.kernels import probabilities
from opfit.handoff.tflite.operators import CONVERSIONS
from opfit.ir.graph import FLOAT32, FLOATS, Graph, Node, Value
from opfit.ir.schemas import ELEMENTWISE, POOLS
from opfit.ir.views import View
from opfit.quantize.qdq.stage import QuantizedStage
from opfit.quantize.simulate.layers import Layer, find_layers
from opfit.rewrites.base import require
from opfit.targets.schemes import Scheme

_READ_IMAGES = POOLS | {"Conv", "ConvTranspose", "DepthToSpace", "Resize", "SpaceToDepth"}
_KEEP_AXES = ELEMENTWISE | {"Concat", "InstanceNormalization", "Pad", "Slice", "Split"}


class Exported(NamedTuple):
    model: Model
    channels_last: list[str]
    """The inputs and outputs that are NCHW in the stage and NHWC in the model."""


def to_tflite(stage: QuantizedStage, scheme: Scheme, npu_only: bool = False) -> Exported:
    """Raises `Declined` for a stage that TFLite cannot hold.

    A convolution in 16 bits is written in float, unless the model is for the NPU only.
    """
    graph, e = stage.graph, Exporter(CONVERSIONS, npu_only)
    floats = {value.dtype for value in graph.names if value.dtype in FLOATS}
    require(floats <= {FLOAT32}, "it computes on floats other than float32")
    live = (node for node in graph.nodes if node.activations)
    require(not any("Linear" in node.op for node in live), "it has integer operators of its own")
    encodings = {value: each for value, each in stage.encodings.items() if not each.is_float}
    inputs, images, channels_last = [], _images(graph), []
    for name, x in graph.inputs.items():
        order = NHWC if x in images else range(x.rank)
        channels_last += [name] * (x in images)
        shape = tuple(x.shape[axis] for axis in order)
        inputs.append(replace(tensor(with_batch(shape), encodings.get(x, x.dtype)), name=name))
        e.hold(x, e.emitter.moved(inputs[-1], View.contiguous(shape)), order)
    for layer in find_layers(graph, 0, scheme, stage.encodings):
        values = (value for node in layer.nodes for value in (*node.operands, *node.outputs))
        e.encodings = {value: encodings[value] for value in values if value in encodings} | {
            x: conversion
            for node in layer.nodes
            for x in layer.inputs
            if (conversion := stage.conversions.get((node, x))) and not conversion.is_float
        }
        _convert(e, layer)
        # A float does as well as 16-bit codes, so those are made only where a kernel reads them.
        for y in layer.outputs:
            if y in encodings and encodings[y].dtype.itemsize == 1:
                e.round(y, encodings[y])
    outputs: list[Tensor] = []
    for name, y in graph.outputs.items():
        is_image = tuple(e.order_of(y)) == NHWC
        channels_last += [name] * is_image
        made = e.read(y, NHWC if is_image else range(y.rank), encodings.get(y, y.dtype))
        if made.name or made.data is not None:  # Each output needs a tensor of its own.
            copy = replace(made, data=None)
            made = e.emitter.emit("RESHAPE", [made, indices(made.shape)], copy)
        made.name = name
        outputs.append(made)
    return Exported(e.emitter.model(inputs, outputs), channels_last)


def _images(graph: Graph) -> set[Value]:
    """The tensors that reach a convolution or a pool with their axes as they are."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.op in _READ_IMAGES or (node.op in _KEEP_AXES and found.intersection(node.outputs)):
            found.update(x for x in node.activations if x.rank == 4)
    return found


def _convert(e: Exporter, layer: Layer) -> None:
    first, last = layer.nodes[0], layer.nodes[-1]
    (y, *_), result = layer.outputs, e.encodings.get(layer.outputs[0])
    if layer.idiom == "Gelu":
        gelu = Node("Gelu", layer.inputs, {}, [y.twin()], last.origin)
        if result:
            e.encodings = {**e.encodings, gelu.y: result}
        e.alias(y, e.place(gelu)[0])
    elif layer.linear and last.op == "Relu":
        if result:
            e.encodings = {**e.encodings, first.y: result}
        (layers.convolution if first.op == "Conv" else layers.product)(e, first, relu=True)
        e.alias(y, first.y)
    else:
        if layer.idiom == "Swish" and result and result.dtype.itemsize == 1:
            e.encodings = {**e.encodings, first.y: probabilities(result)}
        for node in layer.nodes:
            e.convert(node)
