"""What changed between two fits."""

from __future__ import annotations

from typing import Literal, TypeAlias

from msgspec import Struct

from opfit.results.display import Rendered

Topic: TypeAlias = Literal["outcome", "placement", "estimate", "accuracy", "model", "options"]
Unit: TypeAlias = Literal["text", "count", "share", "bytes", "ms", "dB"]
Trend: TypeAlias = Literal["same", "better", "worse", "changed"]
Amount: TypeAlias = float | str | None


class Comparison(Struct, frozen=True):
    """One figure or setting of both fits. None stands for one that a fit does not have."""

    topic: Topic
    name: str
    unit: Unit
    old: Amount
    new: Amount
    trend: Trend
    variant: str | None = None


class FitDiff(Rendered, frozen=True):
    """What `opfit diff --format json` prints."""

    format: Literal[1]
    old: str
    new: str
    comparisons: tuple[Comparison, ...]
    to_host: dict[str, str]
    """The nodes that only the new fit leaves on the host, each with the reason."""
    from_host: tuple[str, ...]
    """Those that only the old one did."""
    notes: tuple[str, ...]
    failed_gates: tuple[str, ...]

    @property
    def changes(self) -> tuple[Comparison, ...]:
        return tuple(each for each in self.comparisons if each.trend != "same")
