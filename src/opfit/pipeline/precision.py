"""What `fit` does about low precision. A plain float run never imports the quantizer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from opfit.ir.graph import Array, Graph
from opfit.partition.stages import Stage
from opfit.progress import Progress
from opfit.results.fit import Exactness
from opfit.targets.legality import LegalityChecker
from opfit.targets.schemes import resolve_scheme

if TYPE_CHECKING:
    from opfit.quantize.driver import Quantized

Tensors: TypeAlias = Mapping[str, Array]
Metric: TypeAlias = Callable[[Tensors, Tensors], float]


@dataclass(frozen=True, slots=True)
class Quantizing:
    """A request to quantize. `samples` calibrate, or in a float precision only measure."""

    checker: LegalityChecker
    samples: Sequence[Tensors] | None
    min_sqnr: float
    ranges: str
    metric: Metric | None
    skip: Collection[str]

    def __post_init__(self) -> None:
        from opfit.quantize.driver import check_request

        check_request(self.checker, self.samples, self.ranges)

    @property
    def conditioning(self) -> Mapping[str, tuple[str, Exactness, str | None]]:
        from opfit.quantize.conditioning import CONDITIONING

        return CONDITIONING

    def condition(self, graph: Graph, blamed: Collection[str]) -> tuple[Graph, Mapping[str, str]]:
        from opfit.quantize.conditioning import condition

        conditioned = condition(graph, self.checker, self.samples, [*self.skip, *blamed])
        return conditioned.graph, conditioned.host

    def quantize(
        self, stages: Sequence[Stage], files: Sequence[Path], progress: Progress
    ) -> Quantized:
        from opfit.quantize.driver import quantize

        return quantize(
            stages,
            files,
            self.checker,
            self.samples,
            min_sqnr=self.min_sqnr,
            metric=self.metric,
            ranges=self.ranges,
            skip=self.skip,
            progress=progress,
        )


def rounds_without_calibration(checker: LegalityChecker) -> bool:
    """Whether the precision is a narrow float, which needs no ranges."""
    scheme = checker.target.precisions[checker.precision].scheme
    return scheme is not None and not resolve_scheme(scheme).needs_calibration


def quantizer_steps() -> list[str]:
    """The names, beside those of rewrites, that `skip` takes."""
    from opfit.quantize.conditioning import CONDITIONING
    from opfit.quantize.driver import CORRECTIONS

    return [*CONDITIONING, *CORRECTIONS]
