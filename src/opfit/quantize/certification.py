"""Measuring the files that were written, on samples that took no part in any choice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from opfit.errors import OpfitError
from opfit.evaluation.measures import OwnMetric
from opfit.evaluation.state import feed_back
from opfit.evaluation.task_report import measure_task, require_classifier
from opfit.quantize.config import Tensors
from opfit.quantize.simulate.simulator import Simulator
from opfit.results.quantization import Quantization
from opfit.runtime.runner import Runner
from opfit.samples.reader import Samples


def require_measurable(simulator: Simulator) -> None:
    """Refuse labels or a floor that do not suit the model, before the long work starts."""
    config = simulator.config
    if config.labels:
        evaluator = simulator.evaluator
        require_classifier(evaluator.task, evaluator.references[0], config.labels)
    if config.min_agreement is not None and simulator.task is None:
        raise OpfitError(
            "The outputs are no classes, detections, masks, embeddings or next tokens, so "
            "--min-agreement has nothing to measure.",
            "Give --min-sqnr instead, or in Python a metric of your own.",
        )


def certify(simulator: Simulator, files: Sequence[Path], twins: Mapping[int, Path]) -> Quantization:
    config = simulator.config
    config.progress("Measuring", 0, 0)
    held_out = config.split.certification
    feeds = simulator.stream(held_out)
    delivered = [twins.get(index, file) for index, file in enumerate(files)]
    references, results = (_run(simulator, each, feeds) for each in (files, delivered))
    evaluator = simulator.evaluator.on(feeds, references)
    outputs, runs = evaluator.accuracies(results, config.min_sqnr), evaluator.runs(results)
    classes = None
    if config.labels and isinstance(held_out, Samples):
        classes = np.resize(config.labels.classes[list(held_out.indices)], len(feeds)).tolist()
    is_own = isinstance(simulator.task, OwnMetric)
    task = measure_task(
        simulator.task,
        runs,
        config.min_agreement,
        None if is_own else classes,
        simulator.more_references,
    )
    own = OwnMetric(simulator.outputs, config.metric).agreement(runs) if config.metric else None
    # A state is there to be fed back. What it costs shows in the other outputs, if there are any.
    read = [output for output in outputs if output.name not in config.states] or outputs
    passed = all(output.passed for output in read)
    poor_states = [output.name for output in outputs if passed and not output.passed]
    constant = sorted(simulator.watched.keys() - {output.name for output in outputs})
    return Quantization(
        passed=passed and (task.passed if task else config.min_agreement is None),
        precision=config.checker.precision,
        min_sqnr=config.min_sqnr,
        calibration_samples=len(config.split.calibration),
        held_out_samples=len(held_out),
        outputs=tuple(outputs),
        metric=own.measured if own else None,
        notes=(
            *(
                f"The error was measured where it enters {node.name!r} ({node.op}), not through it."
                for node in simulator.custom_ops.nodes
            ),
            *(f"{name!r} was not measured: no held-out sample varied it." for name in constant),
            *(f"State {x!r} misses the floor, though the outputs meet it." for x in poor_states),
        ),
        on_probes=not config.samples,
        streamed_steps=len(feeds) * bool(config.states),
        task=task,
    )


def _run(simulator: Simulator, files: Sequence[Path], feeds: Sequence[Tensors]) -> list[Tensors]:
    runner, states = Runner(simulator.whole), simulator.config.states
    wanted = dict.fromkeys((*simulator.outputs, *simulator.watched))

    with runner.chain(files, wanted) as run:
        return [outputs for _, outputs in feed_back(run, feeds, states)]
