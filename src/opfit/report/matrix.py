"""The report's tables of targets, models or variants side by side."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from opfit.report import timing
from opfit.report.figures import share, time_and_error
from opfit.report.markup import Content, Html, row, table, tag
from opfit.results.check import WORST_FIRST, CheckResult
from opfit.results.placement import Verdict

_SIGNS: dict[Verdict, str] = {
    "unsupported": "\u00d7",
    "wrong": "≠",
    "unknown": "?",
    "risky": "!",
    "slow": "↓",
    "ok": "·",
}


def fastest_first(results: Sequence[CheckResult]) -> list[int]:
    """Positions, model by model. A lower bound cannot be ranked with estimates, so it follows."""
    models = [result.model for result in results]

    def key(index: int) -> tuple[float, ...]:
        result, estimate = results[index], results[index].estimate
        time = (estimate.basis == "bound", estimate.milliseconds) if estimate else (2, math.inf)
        return models.index(result.model), *time, len(result.placement.stages), result.obstacles

    return sorted(range(len(results)), key=key)


def summary_table(
    kind: str, labels: Sequence[str], results: Sequence[CheckResult], order: Sequence[int]
) -> Iterator[Html]:
    """A row for each result, which shows that result when it is clicked."""
    header = (kind, "Chip", "Estimated time", "", "Stages", "On the accelerator", "Nodes")
    alignment = "<<><>><"
    longest = max((r.estimate.milliseconds for r in results if r.estimate), default=0)
    rows = (
        row(_cells(results[index], labels[index], longest), alignment, data_subject=index)
        for index in order
    )
    yield table(header, alignment, rows)
    if longest:
        yield timing.legend({"accelerator": "engine-0", "host": "host", "borders": "borders"})


def operator_table(
    labels: Sequence[str], results: Sequence[CheckResult], order: Sequence[int]
) -> Iterator[Html]:
    """For each operator with findings, how many of its nodes have the worst verdict, by target."""
    counts: defaultdict[str, defaultdict[int, Counter[Verdict]]]
    counts = defaultdict(lambda: defaultdict(Counter))
    for index, result in enumerate(results):
        for finding in result.findings:
            counts[finding.op][index][finding.verdict] += 1
    if not counts:
        return
    alignment = "<" * (1 + len(results))
    rows = (
        row([op, *(_worst(counts[op].get(index, {}), op, index) for index in order)], alignment)
        for op in sorted(counts, key=lambda op: -len(counts[op]))
    )
    header = ["Operator", *(labels[index] for index in order)]
    seen = {"ok", *(verdict for result in results for verdict in result.verdicts)}
    keys = (tag("span", tag(f"span.badge.{v}", _SIGNS[v]), f" {v}") for v in _SIGNS if v in seen)
    yield tag("span.legend", keys)
    yield tag("div.grid-of-operators", table(header, alignment, rows))


def _cells(result: CheckResult, label: str, longest: float) -> list[Content]:
    placement, estimate = result.placement, result.estimate
    verdicts = {v: count for v, count in result.verdicts.items() if v != "ok"}
    badges = [(tag(f"span.badge.{v}", f"{count:,} {v}"), " ") for v, count in verdicts.items()]
    return [
        tag("button", tag("b", label)),
        tag("span.dim", f"{estimate.device}, " if estimate else "", result.precision),
        time_and_error(estimate) if estimate else tag("span.dim", "none"),
        timing.device_bar(estimate, longest) if estimate and estimate.basis != "bound" else "",
        f"{len(placement.stages):,}",
        share(placement),
        badges or tag("span.badge.ok", "all ok"),
    ]


def _worst(verdicts: Mapping[Verdict, int], op: str, index: int) -> Html:
    if not verdicts:
        return tag("span.dim", _SIGNS["ok"], title="ok")
    worst = min(verdicts, key=WORST_FIRST.index)
    text, title = f"{_SIGNS[worst]} {verdicts[worst]:,}", f"{verdicts[worst]:,} {worst}"
    opens = {"data_subject": index, "data_search": op}
    return tag(f"button.badge.{worst}", text, title=title, aria_label=f"{op}: {title}", **opens)
