"""A request to quantize, and the precisions and samples that it works with."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias, TypeVar, cast, get_args

from opfit.errors import OpfitError, suggest
from opfit.evaluation.state import States
from opfit.ir.graph import Array
from opfit.progress import Progress
from opfit.samples.labels import Labels
from opfit.samples.reader import Samples
from opfit.samples.splitting import LEAST_SAMPLES, Split, distinct, fold_count, split
from opfit.targets.legality import LegalityChecker
from opfit.targets.schemes import Scheme

Tensors: TypeAlias = Mapping[str, Array]
Metric: TypeAlias = Callable[[Tensors, Tensors], float]
"""The user's own measure of one sample, from the float outputs and the quantized ones."""
RangeMethod: TypeAlias = Literal["mse", "minmax", "percentile"]

_T = TypeVar("_T")
_STEERING_PROBES = 3
_USUAL_DOUBT_DB = 2.0
_USUAL_TASK_DB = 12.0  # Where the search starts for a floor on the task's own measure.
GPTQ, CORRECT_BIAS = "compensate-rounding", "correct-bias"
ROUNDING_STEPS = {
    GPTQ: "Each weight's rounding error is moved onto others (GPTQ).",
    CORRECT_BIAS: "The bias takes out the mean error of the weights.",
}
"""What `skip` can turn off beside passes and rewrites. These only affect rounding."""


@dataclass(frozen=True)
class QuantizationConfig:
    checker: LegalityChecker
    samples: Samples | None
    """Distinct ones. They calibrate, or in a float precision only measure."""
    repeats: int
    """How many more were given."""
    probes: Sequence[Tensors]
    """What a float precision falls back on."""
    states: States
    min_sqnr: float
    ranges: RangeMethod
    metric: Metric | None
    skip: Collection[str]
    progress: Progress
    min_agreement: float | None = None
    labels: Labels | None = None
    """Of all the samples that were given, repeats included."""
    caches: States = field(default_factory=dict)
    """The outputs that the application appends to an input. They are neither fed back nor read."""
    fold: int = 0
    """Which samples certify. Each try takes others."""
    extra_margin: float = 0
    """In dB, for what earlier tries fell short by."""

    @property
    def scheme(self) -> Scheme:
        assert self.checker.scheme
        return self.checker.scheme

    @property
    def lacks_samples(self) -> bool:
        return self.scheme.needs_calibration and len(self.samples or ()) < LEAST_SAMPLES

    @property
    def has_next_fold(self) -> bool:
        samples = self.samples if self.scheme.needs_calibration else None
        return samples is not None and self.fold + 1 < fold_count(samples)

    @property
    def noise_budget(self) -> float:
        """The share of the signal that noise may have, for the floor to be met with confidence."""
        floor = self.min_sqnr if self.min_agreement is None else max(self.min_sqnr, _USUAL_TASK_DB)
        return float(10 ** (-(floor + _USUAL_DOUBT_DB + self.extra_margin) / 10))

    def remembered(self, key: Hashable, measure: Callable[[], _T]) -> _T:
        """What the float model gives on these samples. Exact passes leave it true."""
        if key not in self._measured:
            self._measured[key] = measure()
        return cast(_T, self._measured[key])

    @cached_property
    def _measured(self) -> dict[Hashable, object]:
        return {}

    @cached_property
    def split(self) -> Split:
        samples, probes = self.samples, self.probes
        if samples and self.scheme.needs_calibration:
            return split(samples, self.fold)
        if samples and len(samples) >= 2 * LEAST_SAMPLES:
            rest, _, held_out = split(samples, self.fold)
            return Split((), rest[: len(held_out)], held_out)
        # A float precision has nothing to learn from the samples, so a few can all certify.
        return Split((), probes[:_STEERING_PROBES] or samples or (), samples or probes)


def usable_samples(checker: LegalityChecker, given: Samples | None, ranges: str) -> Samples | None:
    """The distinct samples. Raises if the precision, the samples or the range method won't do."""
    if checker.scheme is None:
        lower = [name for name, precision in checker.target.precisions.items() if precision.scheme]
        instead = f", or add --precision {lower[0]}" if lower else ""
        cause = f"There is nothing to quantize in {checker.precision}."
        raise OpfitError(cause, f"Leave out --calibration{instead}.")
    if ranges not in (methods := get_args(RangeMethod)):
        raise OpfitError(f"There is no range method {ranges!r}.", suggest(ranges, methods))
    if checker.scheme.needs_calibration and len(given or ()) < LEAST_SAMPLES:
        raise OpfitError(*too_few_samples(len(given or ())))
    return distinct(given) if given else None


def too_few_samples(count: int, repeats: int = 0) -> tuple[str, str]:
    """The cause and the next step."""
    since = f", since the other {repeats} only repeat" if repeats else ""
    return (
        f"Too few calibration samples: {count}{since}. It takes at least {LEAST_SAMPLES}, as some "
        "are held out to measure on.",
        "Give --calibration 64 or more different samples, like those that the model will see.",
    )
