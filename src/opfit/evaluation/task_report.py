"""A task's measure on some samples, as it is reported."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opfit.errors import OpfitError
from opfit.evaluation.evaluator import student_t
from opfit.evaluation.measures import Agreement, Decisions, Runs, Task, Tensors, TopOne
from opfit.results.quantization import Pair, TaskMeasure
from opfit.samples.labels import Labels


def at_least(agreement: Agreement) -> float:
    """The lower end of a 95% interval, and never more than what was measured."""
    doubt = student_t(agreement.samples) * agreement.error
    return min(agreement.expected - doubt, agreement.measured)


def measure_task(
    task: Task | None,
    runs: Runs,
    floor: float | None = None,
    classes: Sequence[int] | None = None,
    others: Sequence[Tensors] = (),
) -> TaskMeasure | None:
    """`classes` are the labels of the samples."""
    if task is None or (agreement := task.agreement(runs, others)) is None:
        return None
    accuracy = None
    if classes is not None:
        sides = ([_answer(task, each) for each in side] for side in runs[1:])
        accuracy = Pair(*(float(np.mean(np.equal(side, classes))) for side in sides))
    return TaskMeasure(
        task.name,
        task.outputs,
        agreement.measured,
        at_least(agreement),
        floor,
        task.neighbours(runs),
        accuracy,
        task.perplexity(runs),
    )


def require_classifier(task: Task | None, outputs: Tensors, labels: Labels) -> None:
    """That gives one answer for each sample, among the classes that the labels have."""
    size = outputs[task.outputs[0]].size if task else 0
    if not (isinstance(task, TopOne) and size == task.classes) and not (
        isinstance(task, Decisions) and size == 1
    ):
        found = f" The measure for its outputs is {task.name}." if task else ""
        raise OpfitError(
            f"The model does not give one class for each sample, so labels do not apply.{found}",
            "Leave out --labels.",
        )
    labels.require_within(max(size, 2))


def _answer(task: Task, outputs: Tensors) -> int:
    y = outputs[task.outputs[0]]
    return int(y.argmax() if y.size > 1 else y.item() > 0.5)
