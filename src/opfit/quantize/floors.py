"""Whether the held-out samples will certify the floors, going by the samples that steer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from opfit.evaluation.evaluator import Evaluator, student_t
from opfit.evaluation.measures import Agreement, Task
from opfit.evaluation.task_report import at_least
from opfit.quantize.config import QuantizationConfig, Tensors

_LUCK = 1.3
"""In standard errors: how much worse the held-out samples may fare, nine times in ten."""
_BLIND_STEP_DB = 6.0


def spare_db(
    config: QuantizationConfig,
    evaluator: Evaluator,
    results: Sequence[Tensors],
    task: Task | None,
    more_references: Sequence[Tensors],
) -> float:
    """By how much the noise could grow. Negative if it has to fall."""
    spare = min(_lower_ends(config, evaluator, results), default=math.inf) - config.min_sqnr
    if task is None or (floor := config.min_agreement) is None:
        return spare
    found = task.agreement(evaluator.runs(results), more_references)
    return min(spare, _spare_for_task(floor, task, found, config.extra_margin)) if found else spare


def _lower_ends(
    config: QuantizationConfig, evaluator: Evaluator, results: Sequence[Tensors]
) -> Iterator[float]:
    for parts in evaluator.estimates(results).values():
        for sqnr, error, samples in parts.values():
            count = samples if config.states else max(len(config.split.certification), 2)
            theirs = error * math.sqrt(samples / count)
            doubt = student_t(count) * theirs + _LUCK * math.hypot(error, theirs)
            yield sqnr - doubt - config.extra_margin


def _spare_for_task(floor: float, task: Task, agreement: Agreement, margin: float) -> float:
    # Counted answers keep an error even when all agree, which no promotion would shrink.
    luck = min(_LUCK * agreement.error / 2, abs(1 - agreement.expected) / 2)
    low = at_least(agreement._replace(measured=agreement.expected)) - luck
    if max(floor, low) >= 1:  # The user's own metric may have any scale.
        return math.copysign(_BLIND_STEP_DB, low - floor - margin * agreement.error)
    if min(agreement.measured, agreement.expected) >= 1:
        margin = 0  # Nothing is left to gain.
    return task.decibels_per_decade * math.log10((1 - floor) / (1 - low)) - margin
