"""How good a candidate's outputs are on some samples, and how sure that figure is."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from opfit.evaluation.measures import Runs, Task, TopOne
from opfit.evaluation.metrics import decibels, joint_cosine
from opfit.evaluation.outputs import readout_of
from opfit.evaluation.padding import Padding
from opfit.evaluation.readout import FILLS, WHOLE, Powers, Readout
from opfit.evaluation.tasks import find_task
from opfit.ir.graph import Array, Graph, Value
from opfit.results.quantization import OutputAccuracy
from opfit.results.verification import EXACT_DB

Tensors: TypeAlias = Mapping[str, Array]
Basis: TypeAlias = Literal["samples", "few samples", "probes"]
"""Only enough real samples give an interval. Of probes the median counts: a model may answer a
made-up input chaotically, whereas a fault in its arithmetic shows on most of them."""

_THICK_PART = 8
"""With fewer numbers than this, one sample's output is small by chance, and not for being quiet."""
_QUIETEST, _SILENT = 1e-6, 1e-10  # Shares of the usual power.
_STREAM_BLOCKS = 8
_LEAST_FOR_INTERVAL = 4
_DB_PER_NEPER = 10 / math.log(10)


class Estimate(NamedTuple):
    """A signal-to-noise ratio in dB, with its standard error."""

    sqnr: float
    error: float = 0
    samples: int = 1

    @property
    def interval(self) -> tuple[float, float]:
        """At 95%."""
        reach = student_t(self.samples) * self.error
        return max(self.sqnr - reach, -EXACT_DB), min(self.sqnr + reach, EXACT_DB)


def basis_of(real_samples: int) -> Basis:
    if not real_samples:
        return "probes"
    return "samples" if real_samples >= _LEAST_FOR_INTERVAL else "few samples"


def student_t(samples: int) -> float:
    """The two-sided 95% quantile, within 1%."""
    freedom = max(samples - 1, 1)
    return {1: 12.71, 2: 4.30, 3: 3.18}.get(freedom, 1.96 + 2.4 / freedom + 3.3 / freedom**2)


class Evaluator:
    """Holds the float outputs on some samples. With `is_stream`, those are consecutive steps."""

    def __init__(
        self,
        readouts: Mapping[str, Readout],
        feeds: Sequence[Tensors],
        references: Sequence[Tensors],
        is_stream: bool = False,
        basis: Basis = "samples",
        task: Task | None = None,
    ) -> None:
        self.task = task
        self.feeds, self._readouts, self.references = feeds, readouts, references
        self._is_stream, self._basis = is_stream, basis
        self._loudness = np.array([_loudness(each) for each in feeds])
        self._means, self._usual = {}, {}
        for name in readouts:
            exact = self._powers(name, references)
            self._means[name] = exact.total.sum(0) / np.maximum(exact.size.sum(0), 1)
            self._usual[name] = exact.signal(self._means[name]).mean(0)

    def on(self, feeds: Sequence[Tensors], references: Sequence[Tensors]) -> Evaluator:
        """One that reads the outputs in the same way, on other samples."""
        return Evaluator(self._readouts, feeds, references, self._is_stream, self._basis, self.task)

    def runs(self, results: Sequence[Tensors]) -> Runs:
        return Runs(self.feeds, self.references, results)

    def estimates(self, results: Sequence[Tensors]) -> dict[str, dict[str, Estimate]]:
        """For each output, by part. A part that never varies proves nothing, and is left out."""
        return {name: dict(self._by_part(name, results)) for name in self._readouts}

    def accuracies(self, results: Sequence[Tensors], floor: float) -> list[OutputAccuracy]:
        found = []
        for name, parts in self.estimates(results).items():
            if not parts:
                continue
            low, high = min(estimate.interval for estimate in parts.values())

            top1 = None
            if isinstance(self.task, TopOne) and name in self.task.outputs:
                agreement = self.task.agreement(self.runs(results))
                top1 = agreement.measured if agreement else None
            pairs = ((a[name], b[name]) for a, b in zip(self.references, results))
            similarity = float(np.nan_to_num(joint_cosine(pairs)))
            lows = {label: each.interval[0] for label, each in parts.items() if label != WHOLE}
            found.append(
                OutputAccuracy(name, low, (low, high), similarity, top1, low >= floor, lows)
            )
        return found

    def error_weights(self, name: str, feeds: Tensors, reference: Array) -> Array:
        """For any one sample: the factors that make the squared errors of a part add up to their
        share of its signal."""
        readout = self._readouts[name]
        powers = readout.powers(reference, reference, feeds)
        signal = np.where(powers.size >= _THICK_PART, self._signal(name, powers), self._usual[name])
        weights = np.where(self._usual[name] > 0, signal, np.inf) ** -0.5
        return readout.spread(weights, reference, feeds)

    def _powers(self, name: str, results: Sequence[Tensors]) -> Powers:
        """Each field as [samples, parts]."""
        measure = self._readouts[name].powers
        each = (
            measure(a[name], b[name], x) for a, b, x in zip(self.references, results, self.feeds)
        )
        return Powers(*map(np.array, zip(*each)))

    def _signal(self, name: str, powers: Powers) -> Array:
        """What a sample's noise is held against: its own signal, unless it has next to none."""
        usual = self._usual[name]
        is_probability = np.array([part.is_probability for part in self._readouts[name].parts])
        about_mean = powers.signal(self._means[name])
        # A quiet sample lies near zero, however far that is from the mean of the loud ones.
        own = np.minimum(about_mean, powers.squares)
        has_own = (own > _SILENT * usual) & ~is_probability
        return np.asarray(np.where(has_own, np.maximum(own, _QUIETEST * usual), usual))

    def _by_part(self, name: str, results: Sequence[Tensors]) -> Iterator[tuple[str, Estimate]]:
        powers = self._powers(name, results)
        own, about_mean = self._signal(name, powers), powers.signal(self._means[name])
        for index, part in enumerate(self._readouts[name].parts):
            count, noise = powers.size[:, index], powers.noise[:, index]
            if not self._usual[name][index] > 0:
                if not np.isfinite(noise).all():
                    yield part.label, Estimate(-EXACT_DB)
                continue
            is_fixed_scale = part.is_probability or part.label == FILLS
            signal, loudness = own[:, index], own[:, index] / np.maximum(count, 1)
            if is_fixed_scale:  # A score is read against a threshold, however quiet its sample.
                signal = about_mean[:, index]
            elif count.mean() >= _THICK_PART:  # Every sample weighs the same, be it loud or quiet.
                signal, noise = np.ones_like(signal), noise / signal
            else:
                loudness = self._loudness
                signal = _thin_signal(about_mean[:, index], powers.squares[:, index], loudness)
            loudness = np.ones_like(loudness) if is_fixed_scale else loudness
            if self._is_stream:  # Neighbouring steps err alike, so only blocks count as samples.
                starts = np.unique(np.arange(_STREAM_BLOCKS) * len(noise) // _STREAM_BLOCKS)
                signal, noise, loudness, count = (
                    np.add.reduceat(x, starts) for x in (signal, noise, loudness, count)
                )
            has_values = count > 0
            signal, noise, loudness = (x[has_values] for x in (signal, noise, loudness))
            found = _worst_band(signal, noise, loudness)
            if self._basis == "probes" and signal.all() and np.isfinite(noise).all():
                found = Estimate(decibels(1, float(np.median(noise / signal))))
            yield part.label, found if self._basis == "samples" else Estimate(found.sqnr)


def evaluator_for(
    graph: Graph,
    watched: Mapping[str, Value],
    feeds: Sequence[Tensors],
    references: Sequence[Tensors],
    padding: Mapping[str, Padding],
    is_stream: bool = False,
    basis: Basis = "samples",
) -> Evaluator:
    """One that learns from these float outputs how to read them, and what the task is."""
    readouts = {
        name: readout_of(value, [each[name] for each in references], feeds, padding.get(name))
        for name, value in watched.items()
    }
    task = None if basis == "probes" else find_task(graph, watched, references, padding)
    return Evaluator(readouts, feeds, references, is_stream, basis, task)


def _loudness(feeds: Tensors) -> float:
    floats = (x[np.isfinite(x)] for x in feeds.values() if x.dtype.kind == "f")
    return math.prod(float(x.var(dtype=np.float64)) or 1 for x in floats if x.size >= _THICK_PART)


def _bands(loudness: Array) -> Array:
    """A number for each sample, which those within a factor of ten in amplitude share."""
    return np.asarray(np.log10(loudness.max() / np.maximum(loudness, 1e-300)) // 2)


def _thin_signal(about_mean: Array, about_zero: Array, loudness: Array) -> Array:
    """For each band of loudness, whichever of the two is the smaller over the band."""
    signal, bands = about_mean.copy(), _bands(loudness)
    for band in (bands == number for number in np.unique(bands)):
        if about_zero[band].sum() < about_mean[band].sum():
            signal[band] = about_zero[band]
    return np.asarray(np.maximum(signal, _QUIETEST * about_mean.mean()))


def _worst_band(signal: Array, noise: Array, loudness: Array) -> Estimate:
    """The ratio of two sums in each band of loudness, with its error by the delta method."""
    if not np.isfinite(noise).all():
        return Estimate(-EXACT_DB)
    numbers = _bands(loudness)
    bands = [numbers == number for number in np.unique(numbers)]
    bands = [band for band in bands if noise[band].any() and signal[band].any()]
    if not bands:
        return Estimate(EXACT_DB)
    # A band may have too few samples to show its own scatter, so all share one.
    residuals = [
        noise[band] / noise[band].mean() - signal[band] / signal[band].mean() for band in bands
    ]
    freedom = sum(len(each) - 1 for each in residuals)
    scatter = math.sqrt(sum(float(each @ each) for each in residuals) / max(freedom, 1))
    estimates = (
        Estimate(
            decibels(float(signal[band].sum()), float(noise[band].sum())),
            _DB_PER_NEPER * scatter / math.sqrt(band.sum()),
            freedom + 1,
        )
        for band in bands
    )
    return min(estimates, key=lambda estimate: estimate.interval)
