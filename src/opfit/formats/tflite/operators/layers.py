"""Convolutions, products, pools and resizing."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from opfit.formats.tflite.importer import Importer, converts, require
from opfit.formats.tflite.layout import channels_first
from opfit.formats.tflite.operators.elementwise import ACTIVATION
from opfit.formats.tflite.source import Operator, Tensor
from opfit.ir.graph import Value
from opfit.ir.params import Window
from opfit.ir.shape_inference import ShapeError
from opfit.ir.views import Digit, View

NCHW = channels_first(4)
_SAME = 0
_WEIGHTS = {"CONV_2D": NCHW, "DEPTHWISE_CONV_2D": (3, 0, 1, 2), "CONV_3D": (4, 3, 0, 1, 2)}
"""The order that gives ONNX's output channels, input channels and kernel."""
_POOLS = {"AVERAGE_POOL_2D": "AveragePool", "MAX_POOL_2D": "MaxPool"}


def window(options: Mapping[str, Any], sizes: Sequence[int], kernel: Sequence[int]) -> Window:
    """Over an image of these spatial sizes. SAME puts an odd cell of padding at the end."""
    axes = "dhw"[-len(kernel) :]
    strides = tuple(options[f"stride_{axis}"] for axis in axes)
    dilations = tuple(options.get(f"dilation_{axis}_factor", 1) for axis in axes)
    if min(*strides, *dilations, *kernel) < 1:
        raise ShapeError("a stride, a dilation or the kernel is under 1")
    totals = [
        max((math.ceil(size / stride) - 1) * stride + (k - 1) * dilation + 1 - size, 0)
        if options["padding"] == _SAME
        else 0
        for size, k, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True)
    ]
    pads = (*(total // 2 for total in totals), *(total - total // 2 for total in totals))
    return Window(tuple(kernel), strides, dilations, pads)


@converts(*_WEIGHTS, layout="image")
def _convolution(g: Importer, op: Operator) -> None:
    filters = g.shape(op.operands[1])
    kernel = [filters[axis] for axis in _WEIGHTS[op.op][2:]]
    y = convolution(g, op, op.x, window(op.options, g.shape(op.x)[1:-1], kernel))
    g.write(op.y, y, channels_first(y.rank), op.options[ACTIVATION])


def convolution(g: Importer, op: Operator, image: Tensor, over: Window) -> Value:
    weights = g.read(op.operands[1], _WEIGHTS[op.op])
    x, bias = g.read(image, channels_first(weights.rank)), g.optional(op.input(2))
    groups = x.shape[1] // weights.shape[1]
    return g.b.op("Conv", x, weights, bias, group=groups, **over.attributes())


@converts("TRANSPOSE_CONV", layout="image")
def _transposed_convolution(g: Importer, op: Operator) -> None:
    shape, weights, x = op.operands[:3]
    y = transposed_convolution(g, x, weights, op.input(3), op.options, g.ints(shape)[1:3])
    g.write(op.y, y, NCHW, op.options[ACTIVATION])


def transposed_convolution(
    g: Importer,
    image: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    options: Mapping[str, Any],
    sizes: Sequence[int],
) -> Value:
    """It begins where the convolution of a result of these `sizes` would, and is cut to them."""
    x, weights = g.read(image, NCHW), g.read(kernel, (3, 0, 1, 2))
    forward = window(options, sizes, weights.shape[2:])
    spans = zip(x.shape[2:], forward.strides, forward.kernel, forward.pads, sizes)
    ends = [(n - 1) * stride + k - begin - size for n, stride, k, begin, size in spans]
    extra = [max(-end, 0) for end in ends]
    return g.b.op(
        "ConvTranspose",
        x,
        weights,
        g.optional(bias),
        kernel_shape=forward.kernel,
        strides=forward.strides,
        pads=(*forward.pads[:2], *(max(end, 0) for end in ends)),
        output_padding=extra if any(extra) else None,
    )


@converts(*_POOLS, "L2_POOL_2D", layout="image")
def _pool(g: Importer, op: Operator) -> None:
    b, x = g.b, g.read(op.x, NCHW)
    kernel = op.options["filter_height"], op.options["filter_width"]
    attrs = window(op.options, x.shape[2:], kernel).attributes() | {"dilations": None}
    if op.op in _POOLS:
        y = b.op(_POOLS[op.op], x, **attrs)
    else:
        y = b.op("Sqrt", b.op("AveragePool", b.mul(x, x), **attrs))
    g.write(op.y, y, NCHW, op.options[ACTIVATION])


@converts("FULLY_CONNECTED")
def _fully_connected(g: Importer, op: Operator) -> None:
    require(not op.options["weights_format"], "its weights are shuffled")
    shape, matrix, bias = g.shape(op.x), op.operands[1], g.optional(op.input(2))
    outputs, inputs = g.shape(matrix)
    rows = math.prod(shape) // inputs
    result = (*shape[:-1], outputs) if op.options["keep_num_dims"] else (rows, outputs)
    held = g.viewed(g.held(op.x), View.contiguous((rows, inputs)), op.x)
    assert held.view
    groups, order = held.view.grouped((rows, inputs)), g.order(op, op.x)
    if rows > 1 and len(shape) > 2 and shape[-1] == inputs and order[1] == len(shape) - 1:
        # On each cell of an image that is stored with its channels first.
        kernel = (1,) * (len(shape) - 2)
        weights = g.read_as(matrix, View.contiguous((outputs, inputs, *kernel)))
        y = g.b.op("Conv", g.read(op.x, order), weights, bias, kernel_shape=kernel)
        g.write(op.y, y, order, op.options[ACTIVATION], result)
        return
    columns = View.contiguous((inputs,))
    if groups and groups[0] in ([], [Digit(rows, inputs)]) and g.held(matrix).value.constant:
        # A flattened image is read as it is stored, and the columns are reordered to match.
        columns = View.of(groups[1], (inputs,)).inverse((inputs,))
        held = held._replace(view=View.contiguous((rows, inputs)))
    weights = g.read_as(
        matrix, View.of([Digit(outputs, inputs), *columns.digits], (outputs, inputs))
    )
    y = g.b.op("Gemm", g.value_of(held, op.x), weights, bias, transB=1)
    g.write(op.y, y, (), op.options[ACTIVATION], result)


@converts("BATCH_MATMUL")
def _batch_matmul(g: Importer, op: Operator) -> None:
    def operand(tensor: Tensor, is_adjoint: bool) -> Value:
        *batch, rows, columns = range(len(g.shape(tensor)))
        return g.read(tensor, (*batch, columns, rows) if is_adjoint else ())

    adjoint = op.options["adj_x"], op.options["adj_y"]
    g.write(op.y, g.b.op("MatMul", *map(operand, op.operands, adjoint)))


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", layout="image")
def _resize(g: Importer, op: Operator) -> None:
    x, sizes = g.read(op.x, NCHW), g.ints(op.input(1))
    if min(sizes) < 1:
        raise ShapeError("a size is under 1")
    is_whole = not any(size % old for size, old in zip(sizes, x.shape[2:], strict=True))
    is_nearest, coordinates = op.op != "RESIZE_BILINEAR", "asymmetric"
    if op.options["align_corners"]:
        require(not op.options["half_pixel_centers"], "it aligns both corners and centres")
        coordinates = "align_corners"
    elif op.options["half_pixel_centers"] and not (is_nearest and is_whole):
        coordinates = "half_pixel"
    rounding = "floor" if coordinates == "asymmetric" else "round_prefer_ceil"
    y = g.b.op(
        "Resize",
        x,
        sizes=(*x.shape[:2], *sizes),
        mode="nearest" if is_nearest else "linear",
        nearest_mode=rounding if is_nearest else None,
        coordinate_transformation_mode=coordinates,
    )
    g.write(op.y, y, NCHW)


@converts("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", layout="image")
def _move_blocks(g: Importer, op: Operator) -> None:
    kind, size = op.op.title().replace("_", ""), op.options["block_size"]
    g.write(op.y, g.b.op(kind, g.read(op.x, NCHW), blocksize=size), NCHW)


@converts("LOCAL_RESPONSE_NORMALIZATION", layout="image")
def _local_response_normalization(g: Importer, op: Operator) -> None:
    size = 2 * op.options["radius"] + 1
    alpha, beta, bias = (float(op.options[name]) for name in ("alpha", "beta", "bias"))
    y = g.b.op("LRN", g.read(op.x, NCHW), size=size, alpha=alpha * size, beta=beta, bias=bias)
    g.write(op.y, y, NCHW)
