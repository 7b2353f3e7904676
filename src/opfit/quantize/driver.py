"""Quantizing the accelerator stages of a model, and certifying the files that were written."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from opfit.partition.stages import Stage
from opfit.quantize.certification import certify, require_measurable
from opfit.quantize.config import QuantizationConfig
from opfit.quantize.mixed_precision.tuning import Tuned, tune
from opfit.quantize.qdq.export import freeze
from opfit.quantize.qdq.stage import QuantizedStage, save_quantized
from opfit.quantize.simulate.layer_errors import layer_errors
from opfit.quantize.simulate.simulator import Simulator
from opfit.quantize.warnings import blame, warnings
from opfit.results.quantization import Quantization
from opfit.runtime.threads import one_blas_thread


@dataclass(frozen=True)
class Quantized:
    report: Quantization
    files: dict[int, Path]
    stages: dict[int, QuantizedStage]
    """Both by the stage's place in the plan."""
    is_exhausted: bool
    """Every layer that could be promoted has been."""

    @property
    def promoted(self) -> dict[str, str]:
        """The precision of each node that has a higher one than the rest, by its output's name."""
        return {
            node.y.name: precision
            for stage in self.stages.values()
            for node, precision in stage.precisions.items()
            if precision != self.report.precision
        }


def quantize(
    stages: Sequence[Stage], files: Sequence[Path], config: QuantizationConfig
) -> Quantized:
    """Write a quantized twin beside each accelerator stage's file."""
    with one_blas_thread():
        simulator = Simulator(stages, config)
        require_measurable(simulator)
        tuned = tune(simulator, simulator.calibrate())
        config.progress("Writing the quantized stages", 0, 0)
        frozen = {index: freeze(tuned.simulation, index) for index in simulator.graphs}
        twins = {index: files[index].with_suffix(".q.onnx") for index in frozen}
        for index, stage in frozen.items():
            save_quantized(stage.with_rounding()[0], twins[index], config.checker.target)
        with_layers, is_exhausted = _layer_report(tuned, config), tuned.is_exhausted
        del tuned  # Its statistics take as much memory as the weights.
        report = with_layers(certify(simulator, files, twins))
    return Quantized(report, twins, frozen, is_exhausted)


def measure(
    stages: Sequence[Stage],
    files: Sequence[Path],
    twins: Mapping[int, Path],
    config: QuantizationConfig,
) -> Quantization:
    """Certify twins that were made some other way."""
    return certify(Simulator(stages, config), files, twins)


def _layer_report(
    tuned: Tuned, config: QuantizationConfig
) -> Callable[[Quantization], Quantization]:
    """A function that adds what is known of the layers to a certificate."""
    simulation, held_out = tuned.simulation, config.split.certification
    errors = layer_errors(simulation, held_out if config.samples else held_out[:1], tuned.shares)
    raised = tuple(error for layer, error in errors.items() if simulation.level(layer))
    blamed = tuple(blame(tuned)) if tuned.is_exhausted else ()
    notes, (weights, activations) = [*warnings(simulation, errors)], simulation.narrow_shares()
    return lambda report: replace(
        report,
        layers=tuple(errors.values()),
        raised=raised,
        blamed=() if report.passed else blamed,
        weights_8bit_share=weights,
        activations_8bit_share=activations,
        notes=(*report.notes, *notes),
    )
