"""SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND, between which TensorFlow dilates a convolution."""

from __future__ import annotations

import math

from opfit.formats.tflite.importer import Held, Importer, converts
from opfit.formats.tflite.layout import channels_first
from opfit.formats.tflite.operators.elementwise import ACTIVATION
from opfit.formats.tflite.operators.layers import NCHW, convolution
from opfit.formats.tflite.operators.shapes import sizes_of
from opfit.formats.tflite.source import Operator
from opfit.ir.graph import Origin, Value
from opfit.ir.params import Window
from opfit.ir.views import View


@converts("SPACE_TO_BATCH_ND", layout="image")
def _space_to_batch(g: Importer, op: Operator) -> None:
    blocks, pads = g.ints(op.input(1)), g.ints(op.input(2))
    order, count = channels_first(len(blocks) + 2), len(blocks)
    x = g.b.op("Pad", g.read(op.x, order), pads=(0, 0, *pads[::2], 0, 0, *pads[1::2]))
    sizes = [size // block for size, block in zip(x.shape[2:], sizes_of(blocks))]
    tiled = (*x.shape[:2], *(n for pair in zip(sizes, blocks) for n in pair))
    view = View.transposing(tiled, (*range(3, 2 * count + 2, 2), 0, 1, *range(2, 2 * count + 2, 2)))
    shape = x.shape[0] * math.prod(blocks), x.shape[1], *sizes
    held = g.viewed(Held(g.rounded(op.x, x)), View(view.digits, shape))
    g.write(op.y, g.value_of(held, op.x), order)


@converts("BATCH_TO_SPACE_ND", layout="image")
def _batch_to_space(g: Importer, op: Operator) -> None:
    if dilated := _dilated_convolution(g, op):
        g.write(op.y, dilated, NCHW)
        return
    blocks, crops = sizes_of(g.ints(op.input(1))), sizes_of(g.ints(op.input(2)))
    order, count = channels_first(len(blocks) + 2), len(blocks)
    x = g.read(op.x, order)
    batch = x.shape[0] // math.prod(blocks)
    pairs = (axis for block in range(count) for axis in (count + 2 + block, block))
    view = View.transposing((*blocks, batch, *x.shape[1:]), (count, count + 1, *pairs))
    shape = batch, x.shape[1], *(size * block for size, block in zip(x.shape[2:], blocks))
    y = g.value_of(g.viewed(Held(x), View(view.digits, shape)), op.x)
    for axis, (begin, end) in enumerate(zip(crops[::2], crops[1::2]), start=2):
        y = g.b.slice(y, axis, begin, y.shape[axis] - end)
    g.write(op.y, y, order)


def _dilated_convolution(g: Importer, last: Operator) -> Value | None:
    """The one node that does all three operators, if `last` ends such a run."""
    layer = g.producer(last.x)
    first = g.producer(layer.x) if layer and layer.op.endswith("CONV_2D") else None
    if not (layer and first and first.op == "SPACE_TO_BATCH_ND"):
        return None
    blocks, kernel = g.ints(last.input(1)), g.shape(layer.operands[1])[1:3]
    shrunk = [size - k + 1 for size, k in zip(g.shape(layer.x)[1:3], kernel)]
    steps = (n for name, n in layer.options.items() if name.startswith(("stride", "dilation")))
    is_plain = set(steps) == {1} and shrunk == list(g.shape(layer.y)[1:3])
    pads = [added - cut for added, cut in zip(g.ints(first.input(2)), g.ints(last.input(2)))]
    if not is_plain or blocks != g.ints(first.input(1)) or min(pads) < 0:
        return None
    window = Window(kernel, (1, 1), tuple(blocks), (*pads[::2], *pads[1::2]))
    g.b.origin = Origin((layer.y.name,), op=layer.op)
    return g.activated(convolution(g, layer, first.x, window), layer.options[ACTIVATION])
