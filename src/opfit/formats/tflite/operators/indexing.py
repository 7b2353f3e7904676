"""Operators that join tensors, cut them, or pick from them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from opfit.formats.tflite.importer import Importer, converts, require
from opfit.formats.tflite.layout import Order, position
from opfit.formats.tflite.operators.elementwise import ACTIVATION
from opfit.formats.tflite.source import Operator
from opfit.ir.graph import INT64, Value
from opfit.ir.shape_inference import ShapeError
from opfit.ir.views import View


def _parts(g: Importer, x: Value, axis: int) -> Sequence[Value]:
    """A loop fills a list by cutting it up and joining it again. Unrolled, that is one Concat."""
    joined = x.made_by("Concat") if g.depth else None
    return joined.operands if joined and joined["axis"] == axis else [x]


def _joined(g: Importer, values: Sequence[Value], axis: int) -> Value:
    parts = [part for x in values if x.size for part in _parts(g, x, axis)]
    return g.b.concat(parts or values[:1], axis)


def _cut(g: Importer, x: Value, axis: int, start: int, end: int) -> Value:
    parts = _parts(g, x, axis)
    begins = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    taken = [
        g.b.slice(part, axis, max(start - begin, 0), min(end - begin, part.shape[axis]))
        for part, begin in zip(parts, begins)
        if max(start, begin) < min(end, begin + part.shape[axis])
    ]
    return g.b.concat(taken, axis) if taken else g.b.slice(x, axis, 0, 0)


def _taken(g: Importer, x: Value, order: Order, ranges: Sequence[range]) -> Value:
    """`ranges` has the indices to take along each of the tensor's axes."""
    cuts = {n: ranges[axis] for n, axis in enumerate(order) if ranges[axis] != range(x.shape[n])}
    if not all(ranges):
        return Value.of(np.empty([len(ranges[axis]) for axis in order], x.dtype))
    if len(cuts) == 1 and (only := next(iter(cuts.values()))).step == 1:
        return _cut(g, x, next(iter(cuts)), only.start, only.stop)
    ends = [each.stop if each.stop >= 0 else -x.shape[n] - 1 for n, each in cuts.items()]
    starts, steps = [each.start for each in cuts.values()], [each.step for each in cuts.values()]
    return g.b.op("Slice", x, starts=starts, ends=ends, axes=[*cuts], steps=steps) if cuts else x


@converts("CONCATENATION", layout="any")
def _concatenation(g: Importer, op: Operator) -> None:
    order = g.order(op, *op.operands)
    given = [x for x in op.operands if math.prod(g.shape(x))] or [op.x]
    y = _joined(g, [g.read(x, order) for x in given], position(order, op.options["axis"]))
    g.write(op.y, y, order, op.options[ACTIVATION])


@converts("PACK")
def _pack(g: Importer, op: Operator) -> None:
    shape = g.shape(op.x)
    axis = position(range(len(shape) + 1), op.options["axis"])
    view = View.contiguous((*shape[:axis], 1, *shape[axis:]))
    g.write(op.y, g.b.concat([g.read_as(x, view) for x in op.operands], axis))


@converts("SPLIT", "SPLIT_V", "UNPACK", layout="any")
def _split(g: Importer, op: Operator) -> None:
    tensor, count = op.operands[op.op == "SPLIT"], len(op.outputs)
    [given] = (
        [op.options["axis"]] if op.op == "UNPACK" else g.ints(op.input(2 * (op.op != "SPLIT")))
    )
    order = g.order(op, tensor)
    x, axis = g.read(tensor, order), position(order, given)
    sizes = g.ints(op.input(1)) if op.op == "SPLIT_V" else [x.shape[axis] // count] * count
    sizes = [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    kept = [size for n, size in enumerate(g.shape(tensor)) if n != order[axis]]
    parts = g.b.emit("Split", [x], {"axis": axis, "split": sizes}, count) if count > 1 else [x]
    for output, part in zip(op.outputs, parts):
        g.write(output, part, order, shape=kept if op.op == "UNPACK" else None)


@converts("SLICE", layout="any")
def _slice(g: Importer, op: Operator) -> None:
    order, sizes, begin = g.order(op, op.x), g.ints(op.input(2)), g.read(op.operands[1])
    y, shape = g.read(op.x, order), g.shape(op.x)
    if begin.constant:
        bounds = list(zip(g.ints(op.input(1)), sizes, shape, strict=True))
        if any(start < 0 or size < -1 or start + max(size, 0) > n for start, size, n in bounds):
            raise ShapeError("the slice lies outside the tensor")
        ranges = [range(start, n if size == -1 else start + size) for start, size, n in bounds]
        y = _taken(g, y, order, ranges)
    else:
        require(-1 not in sizes, "its size depends on the data")
        for stored, axis in enumerate(order):
            if sizes[axis] < shape[axis]:
                steps = np.arange(sizes[axis], dtype=begin.dtype)
                indices = g.b.add(g.b.slice(begin, 0, axis, axis + 1), steps)
                y = g.b.op("Gather", y, indices, axis=stored)
    g.write(op.y, y, order)


@converts("STRIDED_SLICE", layout="any")
def _strided_slice(g: Importer, op: Operator) -> None:
    shape, order = g.shape(op.x), g.order(op, op.x)
    begins, ends, strides = (g.ints(op.input(index)) for index in (1, 2, 3))

    def has(mask: str, index: int) -> bool:
        return bool(op.options[f"{mask}_mask"] >> index & 1)

    ranges, result = list[range](), list[int]()
    named = sum(not (has("new_axis", n) or has("ellipsis", n)) for n in range(len(begins)))
    for index, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        if has("ellipsis", index):
            skipped = shape[len(ranges) : len(ranges) + len(shape) - named]
            ranges += map(range, skipped)
            result += skipped
        elif has("new_axis", index):
            result.append(1)
        else:
            whole = range(shape[len(ranges)])
            start = None if has("begin", index) else begin
            if has("shrink_axis", index):
                ranges.append(range(whole[start or 0], whole[start or 0] + 1))
                continue
            stop = None if has("end", index) else end + begin * bool(op.options["offset"])
            ranges.append(whole[start:stop:stride])
            result.append(len(ranges[-1]))
    result += shape[len(ranges) :]
    ranges += map(range, shape[len(ranges) :])
    g.write(op.y, _taken(g, g.read(op.x, order), order, ranges), order, shape=result)


@converts("REVERSE_V2", layout="any")
def _reverse(g: Importer, op: Operator) -> None:
    shape, order = g.shape(op.x), g.order(op, op.x)
    axes = [position(range(len(shape)), axis) for axis in g.ints(op.input(1))]
    ranges = [range(size)[:: -1 if axis in axes else 1] for axis, size in enumerate(shape)]
    g.write(op.y, _taken(g, g.read(op.x, order), order, ranges), order)


@converts("DYNAMIC_UPDATE_SLICE")
def _dynamic_update_slice(g: Importer, op: Operator) -> None:
    b, (x, update, begin) = g.b, map(g.read, op.operands)
    room = [size - part for size, part in zip(g.shape(op.x), g.shape(op.operands[1]), strict=True)]
    axes = [axis for axis, spare in enumerate(room) if spare] or [0]
    require(len(axes) == 1, "it updates a part of several axes")
    [axis] = axes
    length = update.shape[axis]
    if begin.constant:
        start = min(max(g.ints(op.input(2))[axis], 0), room[axis])
        around = _cut(g, x, axis, 0, start), _cut(g, x, axis, start + length, x.shape[axis])
        g.write(op.y, _joined(g, [around[0], update, around[1]], axis))
        return
    first = b.clip(b.slice(begin, 0, axis, axis + 1), 0, room[axis])
    steps = b.add(first, b.op("Range", *(b.constant(n, first.dtype) for n in (0, length, 1))))
    indices = b.op("Expand", b.reshape(steps, [-1, *[1] * (x.rank - 1 - axis)]), shape=update.shape)
    g.write(op.y, b.op("ScatterElements", x, indices, update, axis=axis))


@converts("GATHER", "EMBEDDING_LOOKUP")
def _gather(g: Importer, op: Operator) -> None:
    table, picks = op.operands if op.op == "GATHER" else op.operands[::-1]
    shape, picked = g.shape(table), g.shape(picks)
    axis = position(range(len(shape)), op.options["axis"])
    batch = op.options["batch_dims"] + len(picked) * (op.options["batch_dims"] < 0)
    if math.prod(shape[:batch]) > 1:
        require(axis == batch, "it has a batch, and another axis before the one that it picks on")
        indices = g.b.cast(g.read_as(picks, View.contiguous((*picked, 1))), INT64)
        g.write(op.y, g.b.op("GatherND", g.read(table), indices, batch_dims=batch))
        return
    order, count = g.order(op, table), math.prod(picked)
    x, stored = g.read(table, order), position(order, axis)
    indices = g.read_as(picks, View.contiguous((count,)))
    if indices.scalar is not None and 0 <= indices.scalar < shape[axis]:
        y = _cut(g, x, stored, int(indices.scalar), int(indices.scalar) + 1)
    elif list(order) == sorted(order):
        y = g.b.op("Gather", x, g.read(picks), axis=axis)
    else:
        y = g.b.op("Gather", x, indices, axis=stored)
    g.write(op.y, y, order, shape=(*shape[:axis], *picked[batch:], *shape[axis + 1 :]))


@converts("GATHER_ND")
def _gather_nd(g: Importer, op: Operator) -> None:
    x, indices = map(g.read, op.operands)
    g.write(op.y, g.b.op("GatherND", x, g.b.cast(indices, INT64)))


@converts("SCATTER_ND")
def _scatter_nd(g: Importer, op: Operator) -> None:
    b, (indices, updates) = g.b, map(g.read, op.operands[:2])
    zeros = b.op("Expand", b.constant(0, updates.dtype), shape=g.ints(op.input(2)))
    g.write(op.y, b.op("ScatterND", zeros, b.cast(indices, INT64), updates, reduction="add"))


@converts("ONE_HOT")
def _one_hot(g: Importer, op: Operator) -> None:
    b, shape, [depth] = g.b, g.shape(op.x), g.ints(op.input(1))
    axis = position(range(len(shape) + 1), op.options["axis"])
    indices = g.read_as(op.x, View.contiguous((*shape[:axis], 1, *shape[axis:])))
    classes = b.op("Range", *(b.constant(n, indices.dtype) for n in (0, depth, 1)))
    is_hot = b.op("Equal", indices, b.reshape(classes, [depth, *[1] * (len(shape) - axis)]))
    g.write(op.y, b.op("Where", is_hot, *map(g.read, op.operands[2:])))
