"""Quantizing the accelerator stages of a model, and measuring what was written."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast, get_args

import numpy as np

from opfit.errors import OpfitError, suggest
from opfit.formats.onnx.source import open_model
from opfit.ir.graph import Array, Graph, Value
from opfit.partition.stages import Stage
from opfit.progress import Progress, silent
from opfit.quantize.accuracy import Metric, Yardstick, layer_errors, split_samples, watched_tensors
from opfit.quantize.calibrate.calibration import COMPENSATE, CORRECT_BIAS
from opfit.quantize.calibrate.ranges import RangeMethod
from opfit.quantize.detach import detach
from opfit.quantize.equalize.channel_scales import ADD_SCALES
from opfit.quantize.equalize.equalization import EQUALIZE
from opfit.quantize.equalize.passes import Preparation
from opfit.quantize.mixed_precision.tuning import Tuned, Tuner
from opfit.quantize.qdq.encoding import Encoding
from opfit.quantize.qdq.export import freeze
from opfit.quantize.qdq.imported import strip_pairs
from opfit.quantize.qdq.stage import QuantizedStage, save_quantized
from opfit.quantize.simulate.network import Feeds
from opfit.quantize.simulate.precision_levels import precision_levels, scheme_of
from opfit.quantize.simulate.simulation import Simulation
from opfit.quantize.warnings import blame, notes
from opfit.results.fit import Exactness
from opfit.results.quantization import Quantization
from opfit.runtime.runner import Runner, session_of
from opfit.session import RunError, Session
from opfit.targets.legality import LegalityChecker
from opfit.targets.schemes import Scheme

CORRECTIONS: Mapping[str, tuple[str, Exactness, str | None]] = {
    EQUALIZE: ("Channels are scaled or mixed, so that one scale suits them all.", "rounding", None),
    ADD_SCALES: ("A Mul for each channel lets equalization reach further.", "rounding", None),
    COMPENSATE: ("Each weight's rounding error is moved onto others.", "approximate", None),
    CORRECT_BIAS: ("The bias takes out the mean error of the weights.", "approximate", None),
}
"""What `skip` can turn off. These change the quantized stage alone."""
_LEAST_SAMPLES = 4


@dataclass(frozen=True)
class Quantized:
    report: Quantization
    files: dict[int, Path]
    stages: dict[int, QuantizedStage]
    """Both by the stage's place in the plan."""


def check_request(
    checker: LegalityChecker, samples: Sequence[Feeds] | None, ranges: str = "mse"
) -> Scheme:
    """The scheme to quantize by. Raises if the precision, the samples or the method won't do."""
    scheme, count = scheme_of(checker), len(samples or ())
    if scheme is None:
        lower = [name for name, precision in checker.target.precisions.items() if precision.scheme]
        instead = f", or add --precision {lower[0]}" if lower else ""
        cause = f"There is nothing to quantize in {checker.precision}."
        raise OpfitError(cause, f"Leave out --calibration{instead}.")
    if ranges not in (methods := get_args(RangeMethod)):
        raise OpfitError(f"There is no range method {ranges!r}.", suggest(ranges, methods))
    if scheme.needs_calibration and count < _LEAST_SAMPLES:
        raise OpfitError(
            f"Too few calibration samples: {count}. It takes at least {_LEAST_SAMPLES}, since a "
            "quarter of them are held out to measure on.",
            "Give --calibration 64 or more samples like those that the model will see.",
        )
    return scheme


def quantize(
    stages: Sequence[Stage],
    files: Sequence[Path],
    checker: LegalityChecker,
    samples: Sequence[Feeds] | None,
    *,
    min_sqnr: float = 20.0,
    metric: Metric | None = None,
    ranges: str = "mse",
    skip: Collection[str] = (),
    progress: Progress = silent,
) -> Quantized:
    """Write a quantized twin beside each accelerator stage's file.

    A float precision needs no samples, and uses those that it gets only to measure.
    """
    scheme, precisions = check_request(checker, samples, ranges), precision_levels(checker)
    fitting, held_out = split_samples(samples or (), scheme)
    whole = stages[0].whole
    try:
        parts, imported = _open(stages, files, scheme, runs=bool(held_out))
        method = cast(RangeMethod, ranges)
        preparation = Preparation(parts, precisions[0], imported, fitting, method, skip, progress)
        watched = watched_tensors(whole, stages) if held_out else {}
        yardstick = Yardstick(preparation.network(parts), watched, held_out)
        tuned = Tuner(preparation, precisions, yardstick, min_sqnr).tune()

        progress("Writing the quantized stages", 0, 0)
        frozen = {
            index: freeze(tuned.simulation, index) for index in tuned.simulation.network.graphs
        }
        written = {index: files[index].with_suffix(".q.onnx") for index in frozen}
        for index, stage in frozen.items():
            save_quantized(stage.with_rounding()[0], written[index], checker.target)

        progress("Measuring", 0, 0)
        quantized_files = [written.get(index, file) for index, file in enumerate(files)]
        results = _run(whole, quantized_files, held_out)
        score = None
        if metric and held_out:
            score = float(np.mean([*map(metric, _run(whole, files, held_out), results)]))
        report = _report(tuned, yardstick, results, min_sqnr, score, len(fitting))
    except RunError as error:
        raise OpfitError(
            f"The model cannot be run on the samples: {error}",
            "Check the samples' values, or leave out --calibration and quantize with the vendor's "
            "own tool.",
        ) from None
    return Quantized(report, written, frozen)


def _open(
    stages: Sequence[Stage], files: Sequence[Path], scheme: Scheme, runs: bool
) -> tuple[dict[int, Graph | Session], dict[Value, Encoding]]:
    parts: dict[int, Graph | Session] = {}
    imported: dict[Value, Encoding] = {}
    for index, (stage, file) in enumerate(zip(stages, files)):
        if stage.device == "accelerator":
            parts[index], encodings = strip_pairs(detach(stage.graph), scheme.activations)
            imported |= encodings
        elif runs:
            parts[index] = session_of(open_model(file))
    return parts, imported


def _run(whole: Graph, files: Sequence[Path], samples: Sequence[Feeds]) -> list[dict[str, Array]]:
    return Runner(whole).run(files, samples, whole.outputs) if samples else []


def _report(
    tuned: Tuned,
    yardstick: Yardstick,
    results: Sequence[Mapping[str, Array]],
    floor: float,
    metric: float | None,
    calibrated_on: int,
) -> Quantization:
    simulation: Simulation = tuned.simulation
    outputs = yardstick.outputs(yardstick.completed(results, simulation), floor)
    passed = all(output.passed for output in outputs)
    errors = layer_errors(simulation, yardstick.samples)
    weights, activations = simulation.narrow_shares()
    unmeasured = ["Accuracy was not measured: there were no samples."] * (not yardstick.samples)
    return Quantization(
        passed=passed,
        precision=simulation.precisions[0].name,
        min_sqnr=floor,
        calibration_samples=calibrated_on,
        held_out_samples=len(yardstick.samples),
        outputs=tuple(outputs),
        metric=metric,
        layers=tuple(errors.values()),
        raised=tuple(error for layer, error in errors.items() if simulation.level(layer)),
        blamed=() if passed else tuple(blame(tuned)),
        weights_8bit_share=weights,
        activations_8bit_share=activations,
        notes=(*unmeasured, *notes(simulation, errors)),
    )
