"""How far a candidate's answers agree with the float model's, in the terms of each task."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from opfit.evaluation.metrics import cosine
from opfit.evaluation.padding import Padding
from opfit.ir.graph import Array
from opfit.results.quantization import Pair

Tensors: TypeAlias = Mapping[str, Array]
_RIVALS, _FEW_SAMPLES, _MOST_ROWS, _NEIGHBOURS = 8, 128, 512, 5


class Runs(NamedTuple):
    """For each sample: its inputs, and the float and the candidate's outputs."""

    feeds: Sequence[Tensors]
    references: Sequence[Tensors]
    results: Sequence[Tensors]


class Agreement(NamedTuple):
    measured: float
    expected: float
    """On other samples."""
    error: float
    """The standard error of that."""
    samples: int


@dataclass(frozen=True)
class Task(ABC):
    name: ClassVar[str]
    decibels_per_decade: ClassVar[int] = 20
    """By how much the noise must fall, for a tenth of the disagreement."""
    outputs: tuple[str, ...]

    @abstractmethod
    def score(self, feeds: Tensors, reference: Tensors, result: Tensors) -> tuple[float, float]:
        """Of one sample: how much agrees, and out of how much."""

    def agreement(self, runs: Runs, others: Sequence[Tensors] = ()) -> Agreement | None:
        """None if the samples held nothing to agree on. `others` are more float outputs."""
        agreeing, totals = np.array([self.score(*each) for each in zip(*runs)]).T
        if not totals.any():
            return None
        mean, count = float(agreeing.sum() / totals.sum()), len(totals)
        scatter = np.square(agreeing - mean * totals).sum() * count / max(count - 1, 1)
        error = math.sqrt(scatter + self._least_scatter) / float(totals.sum())
        return Agreement(mean, mean, error, count)

    @property
    def _least_scatter(self) -> float:
        """Answers that are counted may all agree by chance."""
        return 1

    def neighbours(self, runs: Runs) -> float | None:
        return None

    def perplexity(self, runs: Runs) -> Pair | None:
        return None


@dataclass(frozen=True)
class TopOne(Task):
    name = "top-1"
    classes: int
    padding: Padding | None = None

    def score(self, feeds: Tensors, reference: Tensors, result: Tensors) -> tuple[float, float]:
        a, b = (self.answers(feeds, each) for each in (reference, result))
        return float((a == b).sum()), len(a)

    def answers(self, feeds: Tensors, outputs: Tensors) -> Array:
        return np.asarray(self._rows(feeds, outputs).argmax(1))

    def agreement(self, runs: Runs, others: Sequence[Tensors] = ()) -> Agreement | None:
        """A few samples show few changed answers. They show the size of the errors well, though,
        so each sample's errors are also tried on the leading classes of all the others."""
        if not (counted := super().agreement(runs)) or self.padding:
            return counted
        exact, rounded, more = (
            np.concatenate([self._rows({}, each) for each in side])
            for side in (runs.references, runs.results, [*runs.references, *others])
        )
        if len(exact) != counted.samples or not 1 < len(exact) <= _FEW_SAMPLES:
            return counted
        if more.min() >= 0 and more.max() <= 1:  # Errors add to logits, and scale probabilities.
            exact, rounded, more = (np.log(np.maximum(x, 2**-9)) for x in (exact, rounded, more))
        errors = np.take_along_axis(rounded - exact, np.argsort(-exact)[:, :_RIVALS], 1)
        leading = -np.sort(-more[:_MOST_ROWS])[:, :_RIVALS]
        kept = (leading[:, None] + errors).argmax(2) == 0
        variance = sum(kept.mean(axis).var(ddof=1) / kept.shape[1 - axis] for axis in (0, 1))
        error = math.sqrt(variance + (2 * len(leading)) ** -2)
        return Agreement(counted.measured, float(kept.mean()), error, counted.samples)

    def _rows(self, feeds: Tensors, outputs: Tensors) -> Array:
        return _real_rows(outputs[self.outputs[0]], self.classes, self.padding, feeds)


@dataclass(frozen=True)
class Decisions(Task):
    """Scores, each read against a half. Of many, only those that are on count."""

    name = "decisions"

    def score(self, feeds: Tensors, reference: Tensors, result: Tensors) -> tuple[float, float]:
        a, b = (each[self.outputs[0]] > 0.5 for each in (reference, result))
        return (
            (float((a == b).item()), 1)
            if a.size == 1
            else (float((a & b).sum()), float((a | b).sum()))
        )


@dataclass(frozen=True)
class Masks(Task):
    """The intersection over the union, averaged over the classes that a sample shows."""

    name = "mask overlap"
    _least_scatter = 0
    axis: int

    def score(self, feeds: Tensors, reference: Tensors, result: Tensors) -> tuple[float, float]:
        a, b = (each[self.outputs[0]] for each in (reference, result))
        count = a.shape[self.axis]
        a, b = ((x > 0.5 if count == 1 else x.argmax(self.axis)).ravel() for x in (a, b))
        both, first, second = (np.bincount(x, minlength=count + 1) for x in (a[a == b], a, b))
        shown = np.flatnonzero(first[1:]) + 1 if count == 1 else np.flatnonzero(first)
        overlaps = both[shown] / (first + second - both)[shown]
        return (float(overlaps.mean()), 1) if shown.size else (0, 0)


@dataclass(frozen=True)
class Embedding(Task):
    """A vector, or one for each position, of which the mean is taken."""

    name = "embedding cosine"
    decibels_per_decade = 10
    _least_scatter = 0
    padding: Padding | None

    def score(self, feeds: Tensors, reference: Tensors, result: Tensors) -> tuple[float, float]:
        return float(
            np.nan_to_num(cosine(*(self._vector(feeds, x) for x in (reference, result))))
        ), 1

    def neighbours(self, runs: Runs) -> float | None:
        """The share of each sample's nearest others that stay among its nearest."""
        if len(runs.feeds) <= 3 * _NEIGHBOURS:
            return None
        nearest = []
        for side in (runs.references[:_MOST_ROWS], runs.results):
            vectors = np.array([*map(self._vector, runs.feeds, side[:_MOST_ROWS])])
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30
            similar = vectors @ vectors.T - 3 * np.eye(len(vectors))
            nearest.append(np.argsort(-similar)[:, :_NEIGHBOURS])
        return float((nearest[0][:, :, None] == nearest[1][:, None]).any(2).mean())

    def _vector(self, feeds: Tensors, outputs: Tensors) -> Array:
        y = outputs[self.outputs[0]]
        rows = _real_rows(y, next(n for n in y.shape[::-1] if n > 1), self.padding, feeds)
        return np.asarray(rows.sum(0, np.float64) / max(len(rows), 1))


@dataclass(frozen=True)
class NextToken(Task):
    """The float model's perplexity over the candidate's."""

    name = "perplexity"
    decibels_per_decade = 10
    _least_scatter = 0
    tokens: str
    padding: Padding | None

    def score(self, feeds: Tensors, reference: Tensors, result: Tensors) -> tuple[float, float]:
        """As logarithms, since a mean of ratios would lean upward."""
        exact, rounded = (self._losses(feeds, each) for each in (reference, result))
        return float((exact - rounded).sum()), len(exact)

    def agreement(self, runs: Runs, others: Sequence[Tensors] = ()) -> Agreement | None:
        if not (logs := super().agreement(runs)):
            return None
        ratio = math.exp(logs.measured)
        return Agreement(ratio, ratio, ratio * logs.error, logs.samples)

    def perplexity(self, runs: Runs) -> Pair | None:
        sides = (np.concatenate([*map(self._losses, runs.feeds, side)]) for side in runs[1:])
        return Pair(*(float(np.exp(losses.mean())) for losses in sides))

    def _losses(self, feeds: Tensors, outputs: Tensors) -> Array:
        tokens = feeds[self.tokens]
        real = self.padding.real(feeds, 2) if self.padding else np.ones(tokens.shape, bool)
        scored = real[:, :-1] & real[:, 1:]
        return token_losses(outputs[self.outputs[0]][:, :-1][scored], tokens[:, 1:][scored])


@dataclass(frozen=True)
class OwnMetric(Task):
    name = "metric"
    _least_scatter = 0
    metric: Callable[[Tensors, Tensors], float]

    def score(self, feeds: Tensors, reference: Tensors, result: Tensors) -> tuple[float, float]:
        return float(
            self.metric(*({y: x[y] for y in self.outputs} for x in (reference, result)))
        ), 1


def token_losses(logits: Array, tokens: Array) -> Array:
    """The negative log-likelihood of each row's token."""
    shifted = logits.astype(np.float32) - logits.max(-1, keepdims=True)
    chosen = np.take_along_axis(shifted, tokens[..., None], -1)[..., 0]
    return np.asarray(np.log(np.exp(shifted).sum(-1, np.float64)) - chosen)


def _real_rows(y: Array, width: int, padding: Padding | None, feeds: Tensors) -> Array:
    rows = y.reshape(-1, width)
    if padding is None or padding.axis == y.ndim - 1:
        return rows
    return np.asarray(rows[np.broadcast_to(padding.real(feeds, y.ndim), y.shape)[..., 0].ravel()])
