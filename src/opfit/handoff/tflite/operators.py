"""The TFLite operator for each ONNX one. A conversion declines the forms that TFLite lacks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tflite import MirrorPadMode, TensorType

from opfit.formats.tflite.model import Tensor
from opfit.handoff.tflite import layers
from opfit.handoff.tflite.emitter import indices, tensor
from opfit.handoff.tflite.exporter import NHWC, Conversion, Exporter
from opfit.ir import params
from opfit.ir.graph import INT32, Node, Value
from opfit.rewrites.base import Declined, require
from opfit.rewrites.decompose.resize import picks_alike


def _names(pairs: str) -> dict[str, str]:
    """ONNX's name, and after a colon TFLite's if that is not the same in capitals."""
    return {
        onnx: ours or onnx.upper() for onnx, _, ours in (x.partition(":") for x in pairs.split())
    }


_ELEMENTWISE = _names(
    "Abs Add And:LOGICAL_AND Cast Ceil Cos Div Elu Equal Exp Floor Gelu Greater "
    "GreaterOrEqual:GREATER_EQUAL HardSwish:HARD_SWISH LeakyRelu:LEAKY_RELU Less "
    "LessOrEqual:LESS_EQUAL Log Mul Neg Not:LOGICAL_NOT Or:LOGICAL_OR Pow PRelu Relu Round "
    "Sigmoid:LOGISTIC Sin Sqrt Sub Tanh Where:SELECT_V2"
)
_REDUCTIONS = _names(
    "ArgMax:ARG_MAX ArgMin:ARG_MIN GlobalAveragePool:MEAN GlobalMaxPool:REDUCE_MAX "
    "ReduceMax:REDUCE_MAX ReduceMean:MEAN ReduceMin:REDUCE_MIN ReduceProd:REDUCE_PROD ReduceSum:SUM"
)
_ALONG_LAST_AXIS = _names("LogSoftmax:LOG_SOFTMAX LpNormalization:L2_NORMALIZATION Softmax")
_JOINS = _names("Concat:CONCATENATION Max:MAXIMUM Min:MINIMUM")
_RESIZES = {
    "RESIZE_NEAREST_NEIGHBOR": ("nearest", "floor", "round_prefer_ceil", "round_prefer_ceil"),
    "RESIZE_BILINEAR": ("linear", "floor", "floor", "floor"),
}
_COORDINATES = ("asymmetric", "half_pixel", "align_corners")


def _aligned(e: Exporter, node: Node) -> tuple[list[Value], list[int]]:
    """The operands at the node's own rank, and the order in which the largest is stored."""

    def align(x: Value) -> Value:
        if x.constant and x.size == 1 and not x.rank:
            return x
        shape = (1,) * (node.y.rank - x.rank) + x.shape
        aligned = Value.of(x.data.reshape(shape)) if x.constant else e.reshape(x, shape)
        if x in e.encodings:
            e.encodings = {aligned: e.encodings[x], **e.encodings}
        return aligned

    operands = [*map(align, node.operands)]
    return operands, e.order_of(max(operands, key=lambda x: 0 if x.constant else x.size))


def elementwise(e: Exporter, node: Node) -> None:
    require(node.op != "Elu" or node["alpha"] == 1, "TFLite's Elu has no alpha")
    options: dict[str, Any] = {}
    match node.op:
        case "Add" | "Sub":
            options["pot_scale_int16"] = False
        case "Gelu":
            options["approximate"] = node["approximate"] == "tanh"
        case "LeakyRelu":
            options["alpha"] = node["alpha"]
    _pointwise(e, _ELEMENTWISE[node.op], node, **options)


def _pointwise(e: Exporter, op: str, node: Node, **options: Any) -> None:
    """In the shape that its inputs are stored in, if they share one.

    Acuity puts two Transposes around a Reshape between images, so that is worth avoiding.
    """
    held = {e.storage(x) for x in node.activations}
    constants = [x for x in node.operands if x.constant]
    if len(held) > 1 or any(x.rank for x in constants) or max(len(s) for s, _ in held) > 4:
        return e.compute(op, node.y, *_aligned(e, node), **options)
    ((shape, view),) = held
    *forms, result = e.forms(op, *node.operands, node.y)
    inputs = [e.read_stored(x, form) for x, form in zip(node.operands, forms)]
    return e.hold_view(node.y, e.emitter.emit(op, inputs, tensor(shape, result), **options), view)


def clip(e: Exporter, node: Node) -> None:
    """An end that the output's range holds anyway needs no operator."""
    require(len(node.inputs) == 1, "a bound is computed at run time")
    low, high = node.attrs.get("min", -math.inf), node.attrs.get("max", math.inf)
    if (low, high) == (0, 6):
        return e.compute("RELU6", node.y, [node.x], e.order_of(node.x))
    encoding = e.encodings.get(node.y)
    if encoding and encoding.dtype.itemsize == 1:
        codes = encoding.codes(np.array([low, high, -math.inf, math.inf]))
        low = -math.inf if codes[0] == codes[2] and low else low
        high = math.inf if codes[1] == codes[3] else high
    if (low, high) == (0, math.inf):
        return e.compute("RELU", node.y, [node.x], e.order_of(node.x))
    y = node.x if low == -math.inf else e.op("Max", node.x, low) if low else e.op("Relu", node.x)
    return e.alias(node.y, y if high == math.inf else e.op("Min", y, high))


def join(e: Exporter, node: Node) -> None:
    """These kernels compare or copy codes, so each input first gets the output's scale."""
    op, options = _JOINS[node.op], {}
    require(node.op == "Concat" or len(node.inputs) == 2, "it has more than two inputs")
    operands, order = _aligned(e, node)
    if node.op == "Concat":
        options["axis"] = order.index(params.axis(node))
    (form,) = e.forms(op, node.y)
    inputs = [e.read(x, order if x.rank else (), form) for x in operands]
    e.write(op, inputs, node.y, order, form, **options)


def reduction(e: Exporter, node: Node) -> None:
    require(len(node.inputs) == 1 and not node.get("select_last_index"), "TFLite lacks this form")
    x, op, order = node.x, _REDUCTIONS[node.op], e.order_of(node.x)
    axes = range(2, x.rank) if node.op.startswith("Global") else params.reduced_axes(node)
    places = sorted(map(order.index, axes))
    y = Value(node.y.dtype, [1 if axis in axes else size for axis, size in enumerate(x.shape)])
    if op.startswith("ARG_"):
        inputs = [e.read(x, order, e.selecting("REDUCE_MAX", x)), indices(places[0])]
        kept = [axis for axis in order if axis not in axes]
        y = Value(y.dtype, [size for axis, size in enumerate(x.shape) if axis not in axes])
        order = [sorted(kept).index(axis) for axis in kept]
        e.write(op, inputs, y, order, INT32, output_type=TensorType.INT32)
    else:
        forms = e.forms(op, x, node.y) if op in ("MEAN", "SUM") else [e.selecting(op, x)] * 2
        e.write(
            op, [e.read(x, order, forms[0]), indices(places)], y, order, forms[1], keep_dims=True
        )
    e.alias(node.y, e.reshape(y, node.y.shape))


def along_last_axis(e: Exporter, node: Node) -> None:
    is_norm, last = node.op == "LpNormalization", params.axis(node)
    require(not is_norm or (node["p"] == 2 and node.x.rank <= 4), "TFLite lacks this form")
    order = [*(axis for axis in e.order_of(node.x) if axis != last), last]
    options = {"beta": 1.0} if node.op == "Softmax" else {}
    e.compute(_ALONG_LAST_AXIS[node.op], node.y, [node.x], order, **options)


def _select(
    e: Exporter, op: str, x: Value, y: Value, order: Sequence[int], *more: Tensor, **options: Any
) -> None:
    form = e.selecting(op, x)
    e.write(op, [e.read(x, order, form), *more], y, order, form, **options)


def _take(e: Exporter, x: Value, y: Value, taken: dict[int, range]) -> None:
    require(y.size, "TFLite has no empty tensors")
    order = e.order_of(x)
    ranges = [taken.get(axis, range(x.shape[axis])) for axis in order]
    starts = indices([each.start for each in ranges])
    if all(each.step == 1 for each in ranges):
        return _select(e, "SLICE", x, y, order, starts, indices([*map(len, ranges)]))
    to_the_start = sum(1 << place for place, each in enumerate(ranges) if each.stop < 0)
    stops, steps = indices([max(r.stop, 0) for r in ranges]), indices([r.step for r in ranges])
    return _select(e, "STRIDED_SLICE", x, y, order, starts, stops, steps, end_mask=to_the_start)


def slice_(e: Exporter, node: Node) -> None:
    require(len(node.inputs) == 1, "its bounds are computed at run time")
    _take(e, node.x, node.y, params.slices(node))


def split(e: Exporter, node: Node) -> None:
    axis, start = params.axis(node), 0
    for y in node.outputs:
        _take(e, node.x, y, {axis: range(start, start := start + y.shape[axis])})


def repeat(e: Exporter, node: Node) -> None:
    """An Expand or a Tile."""
    x = e.reshape(node.x, (1,) * (node.y.rank - node.x.rank) + node.x.shape)
    order = e.order_of(x)
    counts = [node.y.shape[axis] // x.shape[axis] for axis in order]
    _select(e, "TILE", x, node.y, order, indices(counts))


def pad(e: Exporter, node: Node) -> None:
    require(len(node.inputs) == 1 and min(node["pads"]) >= 0, "it crops")
    order, widths = e.order_of(node.x), params.pad_widths(node)
    widths = [widths[axis] for axis in order]
    if node["mode"] == "reflect":
        mode = MirrorPadMode.REFLECT
        return _select(e, "MIRROR_PAD", node.x, node.y, order, indices(widths), mode=mode)
    require(node["mode"] == "constant", "TFLite lacks this mode")
    fill = node["constant_value"] or 0
    form = e.forms("PADV2", node.y)[0] if fill else e.selecting("PAD", node.x)
    return e.hold(node.y, layers.padded_with(e, e.read(node.x, order, form), widths, fill), order)


def gather(e: Exporter, node: Node) -> None:
    (x, given), axis = node.operands, params.axis(node)
    flat = e.reshape(given, (given.size,))
    chosen = indices(flat.data % x.shape[axis]) if flat.constant else e.read(flat, (0,))
    y, order = Value(x.dtype, (*x.shape[:axis], given.size, *x.shape[axis + 1 :])), e.order_of(x)
    _select(e, "GATHER", x, y, order, chosen, axis=order.index(axis))
    e.alias(node.y, e.reshape(y, node.y.shape))


def gather_nd(e: Exporter, node: Node) -> None:
    require(not node["batch_dims"], "it has batch axes")
    (x, given), form = node.operands, e.selecting("GATHER_ND", node.x)
    if given.constant:
        given = Value.of(given.data % x.shape[: given.shape[-1]])
    inputs = [e.read(x, range(x.rank), form), e.read(given, range(given.rank))]
    e.write("GATHER_ND", inputs, node.y, range(node.y.rank), form)


def blocks(e: Exporter, node: Node) -> None:
    require(node.get("mode") != "CRD", "TFLite has the depth first")
    op = "DEPTH_TO_SPACE" if node.op == "DepthToSpace" else "SPACE_TO_DEPTH"
    _select(e, op, node.x, node.y, NHWC, block_size=node["blocksize"])


def resize(e: Exporter, node: Node) -> None:
    require(node.x.rank == 4 and node.x.shape[:2] == node.y.shape[:2], "it is no image")
    for op, (mode, *roundings) in _RESIZES.items():
        for coordinates, rounding in zip(_COORDINATES, roundings):
            if picks_alike(node, (mode, coordinates, rounding)):
                options = {
                    "half_pixel_centers": coordinates == "half_pixel",
                    "align_corners": coordinates == "align_corners",
                }
                return _select(e, op, node.x, node.y, NHWC, indices(node.y.shape[2:]), **options)
    raise Declined("TFLite lacks this mode")


CONVERSIONS: dict[str, Conversion] = {
    **dict.fromkeys(_ALONG_LAST_AXIS, along_last_axis),
    **dict.fromkeys(_ELEMENTWISE, elementwise),
    **dict.fromkeys(_JOINS, join),
    **dict.fromkeys(_REDUCTIONS, reduction),
    **dict.fromkeys(("AveragePool", "MaxPool"), layers.pool),
    **dict.fromkeys(("Conv", "ConvTranspose"), layers.convolution),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), blocks),
    **dict.fromkeys(("Expand", "Tile"), repeat),
    **dict.fromkeys(("Gemm", "MatMul"), layers.product),
    **dict.fromkeys(("InstanceNormalization", "LayerNormalization"), layers.normalization),
    "Clip": clip,
    "Gather": gather,
    "GatherND": gather_nd,
    "Pad": pad,
    "Resize": resize,
    "Slice": slice_,
    "Split": split,
}
