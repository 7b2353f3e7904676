"""Decoding boxes and suppressing those that overlap. Results are filled up with zeros."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opfit.formats.tflite.foreign import custom_options
from opfit.formats.tflite.importer import Importer, converts, require
from opfit.formats.tflite.source import Operator
from opfit.ir.builder import Builder
from opfit.ir.graph import FLOAT32, INT64, Value
from opfit.ir.shape_inference import ShapeError
from opfit.ir.views import View

POST_PROCESS = "TFLite_Detection_PostProcess"
_DETECTIONS_PER_CLASS = 100
_NEEDED = ("max_detections", "num_classes", "nms_iou_threshold", "nms_score_threshold")
_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")


def _suppressed(
    b: Builder, boxes: Value, scores: Value, most: int, overlap: Any, least: Any
) -> tuple[Value, Value, Value]:
    """For boxes [1, N, 4] and scores [1, C, N]: the class and the box of each pick, class by class
    and best first, and 1 where there is a pick at all. Each has C * `most` elements."""
    limits = (
        np.array([x], kind) for x, kind in ((most, INT64), (overlap, FLOAT32), (least, FLOAT32))
    )
    picks = b.op("NonMaxSuppression", boxes, scores, *limits)
    room = scores.shape[1] * most
    filled = b.concat([picks, b.op("Expand", b.constant(1, INT64), shape=(room, 3))], 0)
    rows = b.op("Gather", filled, b.op("Range", *(b.constant(n, INT64) for n in (0, room, 1))))
    # The first column is the batch, which is 0 in a pick and 1 in the filling.
    unused, classes, indices = (
        b.op("Gather", rows, b.constant(n, INT64), axis=1) for n in range(3)
    )
    is_used = b.sub(1, unused)
    return b.mul(classes, is_used), b.mul(indices, is_used), is_used


def _decoded(b: Builder, encoded: Value, anchors: Value, options: Mapping[str, Any]) -> Value:
    """From offsets against each anchor's centre and size to two corners."""
    scales = np.array([options[name] for name in _SCALES], FLOAT32)
    offsets = b.div(b.slice(encoded, 2, 0, 4), scales)
    centres, sizes = b.slice(anchors, 1, 0, 2), b.slice(anchors, 1, 2, 4)
    centre = b.add(b.mul(b.slice(offsets, 2, 0, 2), sizes), centres)
    half = b.mul(b.op("Exp", b.slice(offsets, 2, 2, 4)), b.mul(sizes, 0.5))
    return b.concat([b.sub(centre, half), b.add(centre, half)], 2)


def classes_per_box(op: Operator) -> int:
    return int(custom_options(op).get("max_classes_per_detection", 1))


@converts(POST_PROCESS)
def _post_process(g: Importer, op: Operator) -> None:
    b, options = g.b, custom_options(op)
    if missing := [name for name in (*_NEEDED, *_SCALES) if name not in options]:
        raise ShapeError(f"it lacks the option {missing[0]}")
    most, count, overlap, threshold = (options[name] for name in _NEEDED)
    per_box = classes_per_box(op)
    encoded, scores, anchors = map(g.read, op.operands)
    _, box_count, columns = g.shape(op.operands[1])
    if min(most, count, per_box) < 1 or not 0 <= columns - count <= 1:
        raise ShapeError("its counts of detections or classes are out of range")
    boxes = _decoded(b, encoded, anchors, options)
    scores = b.slice(scores, 2, columns - count, columns)  # Less the background.
    least = np.nextafter(np.float32(threshold), -np.inf)  # ONNX drops a score that equals it.
    if options.get("use_regular_nms"):
        require(per_box == 1, "it has room for several classes of a box, which it never fills")
        per_class = min(options.get("detections_per_class", _DETECTIONS_PER_CLASS), most)
        by_class = b.transpose(scores, (0, 2, 1))
        classes, picks, is_used = _suppressed(b, boxes, by_class, per_class, overlap, least)
        best = b.op("Gather", b.reshape(by_class, [-1]), b.add(b.mul(classes, box_count), picks))
        ranked = b.op("Where", b.op("Equal", is_used, 1), best, np.finfo(FLOAT32).min.item())
        kept = b.emit("TopK", [ranked], {"k": min(most, ranked.size)}, 2)[1]
        classes, picks, is_used, best = (
            b.op("Gather", x, kept) for x in (classes, picks, is_used, best)
        )
    else:
        require(per_box <= count, "it has room for more classes of a box than there are")
        best, classes = b.emit("TopK", [b.reshape(scores, (box_count, count))], {"k": per_box}, 2)
        highest = b.reshape(b.slice(best, 1, 0, 1), (1, 1, box_count))
        _, picks, is_used = _suppressed(b, boxes, highest, most, overlap, least)
        best, classes = (b.op("Gather", x, picks) for x in (best, classes))
    corners = b.op("Gather", b.reshape(boxes, (box_count, 4)), picks)
    corners = b.op("Tile", corners, repeats=(1, per_box)) if per_box > 1 else corners
    used = b.reshape(b.cast(is_used, FLOAT32), (-1, 1))
    results = corners, b.cast(classes, FLOAT32), best
    for tensor, x, row in zip(op.outputs, results, ((4,), (), ())):
        rows = b.op("Where", b.op("Greater", used, 0.0), b.reshape(x, (used.size, -1)), 0.0)
        if used.size < most:
            rows = b.op("Pad", rows, pads=(0, 0, most - used.size, 0))
        g.write(tensor, b.reshape(rows, (1, most * per_box, *row)))
    g.write(op.outputs[3], b.op("ReduceSum", used, axes=[0], keepdims=0))


@converts("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _non_max_suppression(g: Importer, op: Operator) -> None:
    b, (count,), [most] = g.b, g.shape(op.operands[1]), g.ints(op.input(2))
    overlap, least, *softness = _numbers(g, op, range(3, len(op.inputs)))
    require(not any(softness), "it is soft")
    boxes = g.read_as(op.x, View.contiguous((1, count, 4)))
    scores = g.read_as(op.operands[1], View.contiguous((1, 1, count)))
    _, picks, is_used = _suppressed(b, boxes, scores, most, overlap, least)
    g.write(op.y, b.cast(picks, op.y.dtype))
    if softness:
        picked = b.op("Gather", g.read(op.operands[1]), picks)
        g.write(op.outputs[1], b.mul(picked, b.cast(is_used, FLOAT32)))
    g.write(op.outputs[-1], b.cast(b.op("ReduceSum", is_used, keepdims=0), op.outputs[-1].dtype))


def _numbers(g: Importer, op: Operator, positions: Sequence[int]) -> list[float | None]:
    numbers = [g.read(op.operands[position]).scalar for position in positions]
    require(None not in numbers, "a threshold is computed at run time")
    return numbers
