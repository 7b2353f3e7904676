"""The limits that a CI job sets on a result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from opfit.report.document import Block, Paragraph, Span
from opfit.report.units import counted, percent
from opfit.results.check import CheckResult


def failed_gates(
    result: CheckResult, max_stages: int | None, min_share: float | None
) -> Iterator[str]:
    where, placement = f"{result.model} on {result.target}", result.placement
    if max_stages is not None and len(placement.stages) > max_stages:
        stages = counted(len(placement.stages), "stage")
        yield f"{where} has {stages}, over --max-stages {max_stages}."
    if min_share and placement.share is None:
        yield f"{where} has open sizes, so its share is not known. Pin them, or add --inputs."
    elif min_share and placement.share is not None and placement.share < min_share:
        share = f"{percent(placement.share)} of its work on the accelerator"
        yield f"{where} has {share}, under --min-share {100 * min_share:g}%."


def gate_blocks(failures: Iterable[str]) -> list[Block]:
    return [Paragraph([Span("Gate failed", "bad"), f": {failure}"]) for failure in failures]
