"""What `fit` is to build from a model and its options."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opfit.formats.onnx.load import Model
from opfit.pipeline.parts import Part, Settings
from opfit.results.fit import FitResult
from opfit.results.plan import Plan


@dataclass(frozen=True)
class Blueprint:
    model: Model
    """As it was read."""
    variants: Sequence[Part]
    """In the order of the plan, each still whole. The last is the main one."""
    donors: Sequence[Part] = ()
    """Parts that are compiled for their weights and scales alone."""

    def described(self, plan: Plan) -> Plan:
        """The plan with what this kind of model adds to it."""
        return plan

    def checked(self, result: FitResult, folder: Path, plan: Plan, settings: Settings) -> FitResult:
        """The result with what shows only when the variants work together."""
        return result

    def retried(self, result: FitResult) -> Blueprint | None:
        """What to build next, if `checked` has found a shortfall that another try may mend."""
        return None
