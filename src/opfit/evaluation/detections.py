"""The objects that a detector finds, and how many of them a candidate finds too."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from opfit.evaluation.measures import Task, Tensors
from opfit.ir.graph import Array

_LEAST_SCORE, _LEAST_OVERLAP = 0.25, 0.5
_LEAST_ANCHORS, _MOST_CANDIDATES = 64, 300


@dataclass(frozen=True)
class Detections(Task):
    """The F1 score of the candidate's objects against the float model's, after suppression."""

    name = "matched detections"
    has_corners: bool = False
    """Or else a box is a centre and a size."""
    has_objectness: bool = False
    are_logits: bool = False
    background: int | None = None

    @classmethod
    def among(cls, seen: Mapping[str, Array]) -> Detections | None:
        """Boxes and scores for the same anchors, in one output or in two."""
        tables = {name: _by_anchor(x) for name, x in seen.items() if x.ndim == 4}
        for names in _groups(tables):
            table = np.concatenate([tables[name] for name in names], axis=1)
            boxes, scores = table[:, :4], table[:, 4:]
            are_logits = not (scores.min() >= 0 and scores.max() <= 1)
            # Offsets from anchors, which have both signs, are no boxes yet.
            if boxes[:, 2:].min() < 0 or (len(names) == 1 and (are_logits or boxes.max() <= 1)):
                continue
            wins = np.bincount(scores.argmax(1), minlength=scores.shape[1]) / len(scores)
            is_softmax = are_logits or np.allclose(scores.sum(1), 1, atol=0.01)
            ends = (end for end in (0, len(wins) - 1) if wins[end] > 0.5 and len(wins) > 1)
            return cls(
                names,
                has_corners=bool((boxes[:, 2:] >= boxes[:, :2]).all()),
                # Beside an objectness, every anchor has a likely class.
                has_objectness=not is_softmax
                and len(wins) > 1
                and bool(np.median(scores[:, 1:].max(1)) > 0.1),
                are_logits=are_logits,
                background=next(ends, None) if is_softmax else None,
            )
        return None

    def score(self, feeds: Tensors, reference: Tensors, result: Tensors) -> tuple[float, float]:
        (boxes, classes), (others, their_classes) = map(self._objects, (reference, result))
        matches = (_overlaps(boxes, others) >= _LEAST_OVERLAP) & (classes[:, None] == their_classes)
        return float(matches.any(0).sum() + matches.any(1).sum()), len(boxes) + len(others)

    def _objects(self, outputs: Tensors) -> tuple[Array, Array]:
        table = np.concatenate([_by_anchor(outputs[name]) for name in self.outputs], axis=1)
        boxes, scores = table[:, :4], self._scores(table[:, 4:].astype(np.float64))
        best = np.argsort(-scores.max(1), kind="stable")[:_MOST_CANDIDATES]
        best = best[scores[best].max(1) >= _LEAST_SCORE]
        boxes, classes = boxes[best], scores[best].argmax(1)
        if not self.has_corners:
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        same = (_overlaps(boxes, boxes) >= _LEAST_OVERLAP) & (classes[:, None] == classes)
        kept = np.ones(len(boxes), bool)
        for index in range(len(boxes)):
            kept[index] = not (same[index, :index] & kept[:index]).any()
        return boxes[kept], classes[kept]

    def _scores(self, given: Array) -> Array:
        if self.are_logits and self.background is None:
            given = (1 + np.tanh(given / 2)) / 2
        elif self.are_logits:
            given = np.exp(given - np.logaddexp.reduce(given, axis=1, keepdims=True))
        if self.has_objectness:
            return np.asarray(given[:, :1] * given[:, 1:])
        return given if self.background is None else np.delete(given, self.background, axis=1)


def _by_anchor(x: Array) -> Array:
    """[anchors, fields]. There are more anchors than fields."""
    x = x.swapaxes(-1, -2) if x.shape[-1] > x.shape[-2] else x
    return x.reshape(-1, x.shape[-1])


def _groups(tables: Mapping[str, Array]) -> Iterator[tuple[str, ...]]:
    for boxes, scores in itertools.permutations(tables, 2):
        if tables[boxes].shape == (len(tables[scores]), 4):
            yield boxes, scores
    yield from (
        (name,) for name, x in tables.items() if x.shape[1] > 4 and len(x) >= _LEAST_ANCHORS
    )


def _overlaps(a: Array, b: Array) -> Array:
    """The intersection over the union, for each pair of boxes that are given by their corners."""
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    shared = sides.clip(min=0).prod(2)
    areas = [(x[:, 2:] - x[:, :2]).prod(1) for x in (a, b)]
    return np.asarray(shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-30))
