"""MediaPipe's custom layers. Their options are the bytes of a C struct of TFLite's."""

from __future__ import annotations

import itertools
import struct

import numpy as np

from opfit.formats.tflite.importer import Importer, converts, require
from opfit.formats.tflite.operators.layers import NCHW, transposed_convolution
from opfit.formats.tflite.source import Operator
from opfit.ir.graph import FLOAT32
from opfit.ir.shape_inference import ShapeError

LAYERS = ("Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D")
_FIELDS = ("padding", "stride_w", "stride_h", "filter_width", "filter_height")


def _options(op: Operator, count: int) -> dict[str, int]:
    layout = struct.Struct(f"<{count}i")
    if len(op.custom_options) < layout.size:
        raise ShapeError("its options are cut short")
    options = dict(zip(_FIELDS, layout.unpack_from(op.custom_options)))
    return options | {"padding": options["padding"] - 1}  # In C, 0 is an unknown padding.


def _tiles(op: Operator) -> tuple[int, int]:
    options = _options(op, 5)
    kernel = options["filter_height"], options["filter_width"]
    require(kernel == (options["stride_h"], options["stride_w"]), "its windows overlap")
    require(0 < min(kernel) <= max(kernel) <= 8, "its windows are too large")
    return kernel


@converts(LAYERS[0], layout="image")
def _transposed_convolution(g: Importer, op: Operator) -> None:
    x, weights, bias = op.operands
    g.write(
        op.y, transposed_convolution(g, x, weights, bias, _options(op, 3), op.y.shape[1:3]), NCHW
    )


@converts(LAYERS[1], layout="image")
def _pool_with_argmax(g: Importer, op: Operator) -> None:
    """The index, within its window, is the count of the cells before the first largest one."""
    b, x, kernel = g.b, g.read(op.x, NCHW), _tiles(op)
    require(not any(size % k for size, k in zip(x.shape[2:], kernel)), "it pads")
    largest = b.op("MaxPool", x, kernel_shape=kernel, strides=kernel)
    cells = (
        b.op("Slice", x, starts=starts, ends=x.shape[2:], axes=(2, 3), steps=kernel)
        for starts in list(np.ndindex(kernel))[:-1]
    )
    is_less = (b.cast(b.op("Less", cell, largest), FLOAT32) for cell in cells)
    *_, index = itertools.accumulate(itertools.accumulate(is_less, b.mul), b.add)
    g.write(op.y, largest, NCHW)
    g.write(op.outputs[1], b.cast(index, op.outputs[1].dtype), NCHW)


@converts(LAYERS[2], layout="image")
def _unpool(g: Importer, op: Operator) -> None:
    b, kernel = g.b, _tiles(op)
    x, index = (b.cast(g.read(tensor, NCHW), FLOAT32) for tensor in op.operands)
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    sizes = (*x.shape[:2], x.shape[2] * kernel[0], x.shape[3] * kernel[1])
    spread, wanted = (b.op("Resize", value, sizes=sizes, **nearest) for value in (x, index))
    window = np.arange(kernel[0] * kernel[1], dtype=FLOAT32).reshape(kernel)
    is_chosen = b.op("Equal", wanted, b.op("Tile", window, repeats=x.shape[2:]))
    g.write(op.y, b.mul(spread, b.cast(is_chosen, FLOAT32)), NCHW)
