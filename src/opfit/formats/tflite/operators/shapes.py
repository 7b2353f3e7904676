"""Operators that change a shape, or make a tensor from one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opfit.formats.tflite.importer import Importer, converts, require
from opfit.formats.tflite.layout import position
from opfit.formats.tflite.source import Operator
from opfit.ir.graph import Value
from opfit.ir.shape_inference import ShapeError
from opfit.ir.views import View


@converts("RESHAPE")
def _reshape(g: Importer, op: Operator) -> None:
    given = op.input(1)
    is_vector = given and len(g.shape(given)) == 1
    shape = g.ints(given) if is_vector else list(op.options["new_shape"] or ())
    if shape == [0] and not is_vector:  # Old converters write a scalar's shape so.
        shape = []
    if -1 in shape:
        shape[shape.index(-1)] = math.prod(g.shape(op.x)) // -math.prod(shape)
    g.write_view(op, View.contiguous(sizes_of(shape)))


def sizes_of(shape: Sequence[int]) -> tuple[int, ...]:
    if min(shape, default=0) < 0:
        raise ShapeError(f"{list(shape)} is no shape")
    return tuple(shape)


@converts("SQUEEZE")
def _squeeze(g: Importer, op: Operator) -> None:
    shape = g.shape(op.x)
    axes = range(len(shape))
    dropped = [position(axes, axis) for axis in op.options["squeeze_dims"] or ()]
    dropped = dropped or [axis for axis in axes if shape[axis] == 1]
    g.write_view(op, View.contiguous(tuple(shape[axis] for axis in axes if axis not in dropped)))


@converts("EXPAND_DIMS")
def _expand_dims(g: Importer, op: Operator) -> None:
    shape, [given] = g.shape(op.x), g.ints(op.input(1))
    axis = position(range(len(shape) + 1), given)
    g.write_view(op, View.contiguous((*shape[:axis], 1, *shape[axis:])))


@converts("TRANSPOSE")
def _transpose(g: Importer, op: Operator) -> None:
    shape = g.shape(op.x)
    permutation = [position(range(len(shape)), axis) for axis in g.ints(op.input(1))]
    if sorted(permutation) != list(range(len(shape))):
        raise ShapeError(f"{permutation} is no order of its axes")
    g.write_view(op, View.transposing(shape, permutation))


@converts("SHAPE", "RANK")
def _shape(g: Importer, op: Operator) -> None:
    shape = g.shape(op.x)
    g.write(op.y, Value.of(np.array(shape if op.op == "SHAPE" else len(shape), op.y.dtype)))


@converts("BROADCAST_ARGS")
def _broadcast_args(g: Importer, op: Operator) -> None:
    g.write(op.y, Value.of(np.array(np.broadcast_shapes(*map(g.ints, op.operands)), op.y.dtype)))


@converts("BROADCAST_TO", "FILL")
def _broadcast(g: Importer, op: Operator) -> None:
    x, shape = op.operands if op.op == "BROADCAST_TO" else op.operands[::-1]
    g.write(op.y, g.b.op("Expand", g.read(x), shape=sizes_of(g.ints(shape))))


@converts("ZEROS_LIKE")
def _zeros_like(g: Importer, op: Operator) -> None:
    zero = g.b.constant(0, g.held(op.x).value.dtype)
    g.write(op.y, g.b.op("Expand", zero, shape=g.shape(op.x)))


@converts("RANGE")
def _range(g: Importer, op: Operator) -> None:
    bounds = [g.read_as(tensor, View.contiguous(())) for tensor in op.operands]
    require(all(bound.constant for bound in bounds), "its length depends on the data")
    if not bounds[2].scalar:
        raise ShapeError("its step is 0")
    g.write(op.y, g.b.op("Range", *bounds))


@converts("TILE", layout="any")
def _tile(g: Importer, op: Operator) -> None:
    order, repeats = g.order(op, op.x), sizes_of(g.ints(op.input(1)))
    y = g.b.op("Tile", g.read(op.x, order), repeats=[repeats[axis] for axis in order])
    g.write(op.y, y, order)


@converts("PAD", "PADV2", "MIRROR_PAD", layout="any")
def _pad(g: Importer, op: Operator) -> None:
    b, order, widths = g.b, g.order(op, op.x), sizes_of(g.ints(op.input(1)))
    y, fill = g.read(op.x, order), g.optional(op.input(2))
    pads = [widths[2 * axis + side] for side in (0, 1) for axis in order]
    require(fill is None or fill.scalar is not None, "its fill is computed at run time")
    if op.op != "MIRROR_PAD":
        y = b.op("Pad", y, pads=pads, constant_value=(fill and fill.scalar) or None)
    elif op.options["mode"] and max(pads) > 1:  # SYMMETRIC, which repeats the edge.
        for axis, size in enumerate(y.shape):
            before, after = pads[axis], pads[y.rank + axis]
            parts = [b.slice(y, axis, before - 1, -size - 1, -1)] if before else []
            parts += [y, *([b.slice(y, axis, -1, -after - 1, -1)] if after else [])]
            y = b.concat(parts, axis)
    else:
        y = b.op("Pad", y, pads=pads, mode="edge" if op.options["mode"] else "reflect")
    g.write(op.y, y, order)
