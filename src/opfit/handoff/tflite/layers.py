"""Convolutions, products, pools and normalizations in TFLite's terms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tflite import ActivationFunctionType, Padding

from opfit.formats.tflite.model import Tensor
from opfit.handoff.tflite.emitter import constant, form_of, indices, tensor
from opfit.handoff.tflite.exporter import NHWC, Exporter, Order
from opfit.ir import params
from opfit.ir.graph import FLOAT32, INT32, INT64, Array, DType, Node, Value
from opfit.quantize.qdq.encoding import Encoding
from opfit.rewrites.base import known, require

_NCHW = (0, 3, 1, 2)
_POINTWISE = params.Window((1, 1), (1, 1), (1, 1), (0, 0, 0, 0))


def convolution(e: Exporter, node: Node, relu: bool = False) -> None:
    x, weights, y = node.x, node.operands[1], node.y
    if x.rank == 3:
        x, y = _as_image(e, x), Value(y.dtype, (*y.shape[:2], 1, y.shape[2]))
    require(x.rank == 4, "TFLite's convolutions are 2-D")
    window, kernel = (
        _window_2d(node),
        known(weights).reshape(*weights.shape[:2], -1, weights.shape[-1]),
    )
    is_depthwise = node.op == "Conv" and kernel.shape[1] == 1 and node["group"] > 1
    op = "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D"
    op = "TRANSPOSE_CONV" if node.op == "ConvTranspose" else op
    x_form, w_form, y_form = e.forms(op, x, weights, node.y)
    if op == "TRANSPOSE_CONV":
        kernel = _dense_transposed(kernel, node["group"], window)
    kernel = kernel.transpose(1, 2, 3, 0) if is_depthwise else kernel.transpose(NHWC)
    filters = _weights(kernel, w_form, 3 * is_depthwise)
    operands = [filters, _bias(node.input(2), y.shape[1], x_form, filters)]
    if op != "TRANSPOSE_CONV" and window == _POINTWISE and (stored := _stored_image(e, x)):
        x = e.transpose(e.reshape(e.transpose(x, NHWC), stored), _NCHW)
        y = Value(y.dtype, (*y.shape[:2], *x.shape[2:]))
    image, options = e.read(x, NHWC, x_form), _strides(window)
    if op == "TRANSPOSE_CONV":
        result = _transposed(e, image, operands, window, y, y_form)
        result = e.emitter.emit("RELU", [result], replace(result)) if relu else result
        e.hold(y, result, NHWC)
    else:
        image, options["padding"] = _padded(e, image, window, y, 0)
        options["dilation_h_factor"], options["dilation_w_factor"] = window.dilations
        options["depth_multiplier"] = y.shape[1] // x.shape[1] if is_depthwise else None
        e.write(op, [image, *operands], y, NHWC, y_form, **options, **_activation(relu))
    e.alias(node.y, e.reshape(y, node.y.shape))


def product(e: Exporter, node: Node, relu: bool = False) -> None:
    (left, right), is_gemm = node.operands[:2], node.op == "Gemm"
    if not (right.constant and right.rank == 2):
        require(not is_gemm and min(left.rank, right.rank) >= 2, "it is no plain MatMul")
        return _batched_product(e, node)
    require(not is_gemm or (node["alpha"], node["beta"], node["transA"]) == (1, 1, 0), "it scales")
    kernel = right.data if is_gemm and node["transB"] else right.data.T
    bias, order = node.input(2), e.order_of(left)
    require(not bias or bias.size == bias.shape[-1:][0] == len(kernel), "the bias is no vector")
    x_form, w_form, y_form = e.forms("FULLY_CONNECTED", left, right, node.y)
    order = [*(axis for axis in order if axis != left.rank - 1), left.rank - 1]
    rows = e.reshape(e.transpose(left, order), (-1, kernel.shape[1]))
    filters = _weights(kernel, w_form, 0)
    inputs = [e.read(rows, (0, 1), x_form), filters, _bias(bias, len(kernel), x_form, filters)]
    y = Value(node.y.dtype, (rows.shape[0], len(kernel)))
    e.write("FULLY_CONNECTED", inputs, y, (0, 1), y_form, **_activation(relu))
    stored = e.reshape(y, [node.y.shape[axis] for axis in order])
    return e.alias(node.y, e.transpose(stored, np.argsort(order).tolist()))


def pool(e: Exporter, node: Node) -> None:
    require(node.x.rank == 4 and len(node.outputs) == 1, "TFLite's pools are 2-D")
    window = params.window(node)
    require(window.dilations == (1, 1), "it is dilated")
    is_max = node.op == "MaxPool"
    op = "MAX_POOL_2D" if is_max else "AVERAGE_POOL_2D"
    form, own = e.selecting(op, node.x), e.form_of(node.x)
    if isinstance(own, Encoding) and own.dtype.itemsize == 1 and node.y in e.encodings:
        form = own if own.equals(e.encodings[node.y]) else form  # The mean's kernel keeps a scale.
    image = e.read(node.x, NHWC, form)
    # TFLite's own padding is left out of a mean, and a Pad ahead of the pool counts.
    counts_pads = bool(node.get("count_include_pad"))
    fill = np.finfo(np.float16).min if is_max else 0
    padded, padding = _padded(e, image, window, node.y, fill, may_be_same=not counts_pads)
    require(is_max or padded is image or (counts_pads and not node["ceil_mode"]), "pads differ")
    size = dict(zip(("filter_height", "filter_width"), window.kernel))
    e.write(op, [padded], node.y, NHWC, form, padding=padding, **size, **_strides(window))


def normalization(e: Exporter, node: Node) -> None:
    """In the form that Keras writes, which Acuity takes as one layer."""
    require(len(node.outputs) == 1, "the statistics are outputs too")
    x = node.x
    order: Order = NHWC
    axes: tuple[int, ...] = (1, 2)
    if node.op == "LayerNormalization":
        x = e.reshape(x, (*x.shape[: params.axis(node)], -1))
        axes = (x.rank - 1,)
        order = (*(axis for axis in e.order_of(x) if axis not in axes), *axes)
    else:  # Acuity would take a mean over one axis for a LayerNormalization, whichever it is.
        x = e.reshape(x, (*x.shape[:2], -1, x.shape[-1]))
    scale, bias = known(node.operands[1]).ravel(), node.input(2)
    shift = known(bias).ravel() if bias else np.zeros_like(scale)
    require(scale.size == shift.size == x.shape[order[-1]], "the scale or the bias is broadcast")
    stored = e.read(x, order, FLOAT32)

    few = [1 if axis in axes else size for axis, size in enumerate(stored.shape)]

    def step(op: str, *inputs: Tensor, **options: Any) -> Tensor:
        shape = few if op == "MEAN" else np.broadcast_shapes(*(each.shape for each in inputs))
        return e.emitter.emit(op, inputs, tensor(shape, FLOAT32), **options)

    mean = step("MEAN", stored, indices(axes), keep_dims=True)
    variance = step("MEAN", step("SQUARED_DIFFERENCE", stored, mean), indices(axes), keep_dims=True)
    root = step("RSQRT", step("ADD", variance, constant(np.array(node["epsilon"]), FLOAT32)))
    factor = step("MUL", root, constant(scale, FLOAT32))
    offset = step("SUB", constant(shift, FLOAT32), step("MUL", mean, factor))
    y = x.twin()
    e.hold(y, step("ADD", step("MUL", stored, factor), offset), order)
    e.alias(node.y, e.reshape(y, node.y.shape))


def padded_with(e: Exporter, x: Tensor, widths: Sequence[Sequence[int]], fill: float) -> Tensor:
    form = form_of(x)
    y = tensor([size + sum(width) for size, width in zip(x.shape, widths)], form)
    value, zero = (constant(np.array(each), form) for each in (fill, 0.0))
    if value.data == zero.data:  # A compiler can merge a plain PAD into the layer after it.
        return e.emitter.emit("PAD", [x, indices(widths)], y)
    return e.emitter.emit("PADV2", [x, indices(widths), value], y)


def _batched_product(e: Exporter, node: Node) -> None:
    *forms, result = e.forms("BATCH_MATMUL", *node.operands, node.y)
    inputs, adjoint = [], []
    for x, form in zip(node.operands, forms):
        *batch, rows, columns = range(x.rank)
        adjoint.append(min(x.shape[-2:]) > 1 and e.order_of(x) == [*batch, columns, rows])
        inputs.append(e.read(x, [*batch, columns, rows] if adjoint[-1] else range(x.rank), form))
    options = dict(zip(("adj_x", "adj_y"), adjoint))
    e.write("BATCH_MATMUL", inputs, node.y, range(node.y.rank), result, **options)


def _as_image(e: Exporter, x: Value) -> Value:
    return e.reshape(x, (*x.shape[:2], 1, x.shape[2]))


def _stored_image(e: Exporter, x: Value) -> tuple[int, ...] | None:
    """The NHWC shape that has the same pixels in other rows, if they are stored so."""
    shape, _ = e.storage(x) if not x.constant else ((), None)
    return shape if len(shape) == 4 and (shape[0], shape[3]) == x.shape[:2] else None


def _window_2d(node: Node) -> params.Window:
    w = params.window(node)
    if len(w.kernel) == 2:
        return w
    pads = (0, w.pads[0], 0, w.pads[1])
    return params.Window((1, *w.kernel), (1, *w.strides), (1, *w.dilations), pads)


def _strides(window: params.Window) -> dict[str, Any]:
    return dict(zip(("stride_h", "stride_w"), window.strides))


def _activation(relu: bool) -> dict[str, int]:
    return {"fused_activation_function": ActivationFunctionType.RELU} if relu else {}


def _weights(kernel: Array, form: Encoding | DType, axis: int) -> Tensor:
    if isinstance(form, Encoding) and form.axis is not None:
        # A ConvTranspose's groups share their scales.
        scale, zero = (np.resize(x, kernel.shape[axis]) for x in (form.scale, form.zero_point))
        form = Encoding(form.dtype, scale, zero, axis)
    return constant(kernel, form)


def _bias(bias: Value | None, channels: int, x: Encoding | DType, weights: Tensor) -> Tensor:
    data = known(bias).ravel() if bias else np.zeros(channels, FLOAT32)
    if not (isinstance(x, Encoding) and weights.quantization):
        return constant(data, FLOAT32)
    scale = np.asarray(x.scale * weights.quantization.scale)
    dtype, axis = INT32 if x.dtype.itemsize == 1 else INT64, 0 if scale.ndim else None
    return constant(data, Encoding(dtype, scale, np.zeros(scale.shape, INT64), axis))


def _padded(
    e: Exporter, image: Tensor, window: params.Window, y: Value, fill: Any, may_be_same: bool = True
) -> tuple[Tensor, int]:
    """The image, padded where neither of TFLite's two ways of padding will do, and the way."""
    widths, same = [], []
    for axis, size in enumerate(image.shape[1:3]):
        cells, stride, before = y.shape[2 + axis], window.strides[axis], window.pads[axis]
        needed = (cells - 1) * stride + window.spans[axis] - size
        widths.append((before, max(needed - before, 0)))
        same.append(cells == math.ceil(size / stride) and before == max(needed, 0) // 2)
    if not any(map(any, widths)):
        return image, Padding.VALID
    if all(same) and may_be_same:
        return image, Padding.SAME
    return padded_with(e, image, [(0, 0), *widths, (0, 0)], fill), Padding.VALID


def _dense_transposed(kernel: Array, groups: int, window: params.Window) -> Array:
    """[outputs, inputs, height, width]. TFLite has no groups or dilations, so zeros stand in."""
    inputs, outputs = kernel.shape[0] // groups, kernel.shape[1]
    dense = np.zeros((groups, outputs, groups, inputs, *window.spans), kernel.dtype)
    each, (rows, columns) = np.arange(groups), window.dilations
    parts = kernel.reshape(groups, inputs, outputs, *kernel.shape[2:]).swapaxes(1, 2)
    dense[each, :, each, :, ::rows, ::columns] = parts
    return dense.reshape(groups * outputs, groups * inputs, *window.spans)


def _transposed(
    e: Exporter,
    image: Tensor,
    operands: Sequence[Tensor],
    window: params.Window,
    y: Value,
    form: Encoding | DType,
) -> Tensor:
    """The whole result, and then the part that the padding leaves of it."""
    wanted = [y.shape[axis] for axis in NHWC]
    axes = zip(image.shape[1:3], window.strides, window.spans, window.pads, wanted[1:3])
    sizes = [max((n - 1) * stride + span, before + m) for n, stride, span, before, m in axes]
    whole = tensor([wanted[0], *sizes, wanted[3]], form)
    inputs = [indices(whole.shape), operands[0], image, operands[1]]
    e.emitter.emit("TRANSPOSE_CONV", inputs, whole, padding=Padding.VALID, **_strides(window))
    if list(whole.shape) == wanted:
        return whole
    start = indices([0, *window.pads[:2], 0])
    return e.emitter.emit("SLICE", [whole, start, indices(wanted)], tensor(wanted, form))
