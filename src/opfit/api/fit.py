"""`fit`: from a model to a folder of stages that a target takes, proved to compute the same."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

from opfit.api.check import Pinning, load_pinned
from opfit.formats.onnx.pins import require_static
from opfit.formats.onnx.source import ModelLike
from opfit.formats.onnx.validity import require_true_kernels
from opfit.pipeline.driver import Job
from opfit.pipeline.options import chosen_rewrites, pinned_nodes
from opfit.pipeline.precision import Metric, Quantizing, rounds_without_calibration
from opfit.progress import Progress, silent
from opfit.results.fit import FitResult
from opfit.rewrites.base import Rewrite
from opfit.samples.reader import read_samples
from opfit.targets.catalog import TargetLike, load_target
from opfit.targets.legality import LegalityChecker
from opfit.verify.diagnosis import blaming_a_broken_model

_CALIBRATION_SAMPLES_VERIFIED = 2


def fit(
    model: ModelLike,
    target: TargetLike,
    output: str | PathLike[str] | None = None,
    *,
    precision: str | None = None,
    calibration: Any = None,
    min_sqnr: float = 20.0,
    ranges: str = "mse",
    metric: Metric | None = None,
    approximate: bool = False,
    host: Collection[str] = (),
    cut: Collection[str] = (),
    deny: Collection[str] = (),
    skip: Collection[str] = (),
    rewrites: Sequence[Rewrite] = (),
    verify: bool = True,
    progress: Progress = silent,
    **pinning: Unpack[Pinning],
) -> FitResult:
    """Rewrite, cut, verify and write a model for a target. docs/commands.md has the options."""
    checker = LegalityChecker(load_target(target), precision, _names(deny))
    allowed = chosen_rewrites(rewrites, _names(skip), approximate)
    loaded = load_pinned(model, **pinning)
    require_static(loaded.graph.inputs)
    require_true_kernels(loaded.graph)

    given = pinning.get("inputs"), calibration
    samples, calibrating = (
        None if x is None else read_samples(x, loaded.graph.inputs, pinning.get("images"))
        for x in given
    )
    quantizing = None
    if calibrating or (precision and rounds_without_calibration(checker)):
        measuring = calibrating or samples
        quantizing = Quantizing(checker, measuring, min_sqnr, ranges, metric, _names(skip))
    if calibrating and not samples:
        samples = calibrating[:_CALIBRATION_SAMPLES_VERIFIED]

    name = model if isinstance(model, str) else loaded.source.name
    directory = Path(output or f"{Path(name).stem}-{checker.target.name}")
    pinned = pinned_nodes(loaded.graph, _names(host), _names(cut))
    protected = [Path(x) for x in (loaded.source.path, *given) if isinstance(x, str | PathLike)]
    with blaming_a_broken_model(loaded):
        job = Job(name, loaded, checker, directory, allowed, pinned, samples, quantizing)
        return job.run(verify, protected, progress)


def _names(given: Collection[str]) -> Collection[str]:
    """One name is a list of one, not of its letters."""
    return [given] if isinstance(given, str) else given
