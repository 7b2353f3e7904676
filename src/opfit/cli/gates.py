"""The limits that a CI job sets on a result."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable, Iterator

from opfit.report.document import Block, Paragraph, Span
from opfit.report.units import counted, percent
from opfit.results.check import CheckResult


def has_gates(options: Namespace) -> bool:
    return options.max_stages is not None or options.min_share is not None


def failed_gates(result: CheckResult, options: Namespace) -> Iterator[str]:
    where, placement = f"{result.model} on {result.target}", result.placement
    if options.max_stages is not None and len(placement.stages) > options.max_stages:
        stages = counted(len(placement.stages), "stage")
        yield f"{where} has {stages}, over --max-stages {options.max_stages}."
    if options.min_share and placement.share is None:
        yield f"{where} has open sizes, so its share is not known. Pin them, or add --inputs."
    elif options.min_share and placement.share is not None and placement.share < options.min_share:
        share = f"{percent(placement.share)} of its work on the accelerator"
        yield f"{where} has {share}, under --min-share {100 * options.min_share:g}%."


def gate_blocks(failures: Iterable[str]) -> list[Block]:
    return [Paragraph([Span("Gate failed", "bad"), f": {failure}"]) for failure in failures]
