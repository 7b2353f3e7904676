"""Quantizing the accelerator stages of a model, and certifying the files that were written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opfit.evaluate.state import feed_back
from opfit.partition.stages import Stage
from opfit.quantize.config import QuantizationConfig, Tensors
from opfit.quantize.equalize.margins import range_margins
from opfit.quantize.mixed_precision.tuning import Tuned, Tuner
from opfit.quantize.qdq.export import freeze
from opfit.quantize.qdq.stage import QuantizedStage, save_quantized
from opfit.quantize.simulate.layer_errors import layer_errors
from opfit.quantize.simulate.simulator import Simulator
from opfit.quantize.warnings import blame, warnings
from opfit.results.quantization import Quantization
from opfit.runtime.runner import Runner


@dataclass(frozen=True)
class Quantized:
    report: Quantization
    files: dict[int, Path]
    stages: dict[int, QuantizedStage]
    """Both by the stage's place in the plan."""
    is_exhausted: bool
    """Every layer that could be promoted has been."""


def quantize(
    stages: Sequence[Stage], files: Sequence[Path], config: QuantizationConfig
) -> Quantized:
    """Write a quantized twin beside each accelerator stage's file."""
    simulator = Simulator(stages, config)
    margins = range_margins(simulator.graphs.values(), config.scheme, len(simulator.samples))
    tuned = Tuner(simulator).tune(simulator.calibrate(simulator.graphs, margins))

    config.progress("Writing the quantized stages", 0, 0)
    frozen = {index: freeze(tuned.simulation, index) for index in simulator.graphs}
    twins = {index: files[index].with_suffix(".q.onnx") for index in frozen}
    for index, stage in frozen.items():
        save_quantized(stage.with_rounding()[0], twins[index], config.checker.target)

    config.progress("Measuring", 0, 0)
    delivered = [twins.get(index, file) for index, file in enumerate(files)]
    report = _certify(simulator, tuned, files, delivered)
    return Quantized(report, twins, frozen, is_exhausted=bool(tuned.noises))


def _certify(
    simulator: Simulator, tuned: Tuned, files: Sequence[Path], delivered: Sequence[Path]
) -> Quantization:
    config, simulation = simulator.config, tuned.simulation
    held_out = config.split.certification
    feeds = list(simulator.stream(held_out))
    references, results = (_run(simulator, each, feeds) for each in (files, delivered))
    outputs = simulator.evaluator_of(feeds, references).accuracies(results, config.min_sqnr)
    # A state is there to be fed back. What it costs shows in the other outputs, if there are any.
    read = [output for output in outputs if output.name not in config.states] or outputs
    passed = all(output.passed for output in read)
    poor_states = [output.name for output in outputs if passed and not output.passed]
    constant = sorted(simulator.watched.keys() - {output.name for output in outputs})
    metric = None
    if config.metric:
        own = simulator.whole.outputs
        sides = (
            [{name: each[name] for name in own} for each in side] for side in (references, results)
        )
        metric = float(np.mean([*map(config.metric, *sides)]))
    errors = layer_errors(simulation, held_out if config.samples else held_out[:1])
    weights, activations = simulation.narrow_shares()
    return Quantization(
        passed=passed,
        precision=config.checker.precision,
        min_sqnr=config.min_sqnr,
        calibration_samples=len(config.split.calibration),
        held_out_samples=len(held_out),
        outputs=tuple(outputs),
        metric=metric,
        layers=tuple(errors.values()),
        raised=tuple(error for layer, error in errors.items() if simulation.level(layer)),
        blamed=() if passed else tuple(blame(tuned)),
        weights_8bit_share=weights,
        activations_8bit_share=activations,
        notes=(
            *(f"{name!r} was not measured: no held-out sample varied it." for name in constant),
            *(
                f"State {name!r} misses the floor, though the outputs meet it."
                for name in poor_states
            ),
            *warnings(simulation, errors),
        ),
        on_probes=not config.samples,
        streamed_steps=len(feeds) * bool(config.states),
    )


def _run(
    simulator: Simulator, files: Sequence[Path], feeds: Sequence[Tensors]
) -> Sequence[Tensors]:
    runner, states = Runner(simulator.whole), simulator.config.states
    wanted = {**simulator.whole.outputs, **simulator.watched}
    if not states:
        return runner.run(files, feeds, wanted)
    with runner.chain(files, wanted) as run:
        return [outputs for _, outputs in feed_back(run, feeds, states)]
