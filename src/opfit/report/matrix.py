"""The report's tables of targets side by side."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from opfit.report.figures import obstacle_ops, ranking, share, time_and_error
from opfit.report.markup import Content, Html, row, table, tag
from opfit.report.units import byte_size, some
from opfit.results.check import WORST_FIRST, CheckResult
from opfit.results.placement import Verdict


def target_table(results: Sequence[CheckResult], labels: Sequence[str]) -> Html:
    """A row for each result, the most promising first. Clicking a row shows that result."""
    header = (
        "Target",
        "Precision",
        "Stages",
        "On the accelerator",
        "Borders",
        "Estimated time",
        "Nodes",
        "In the way",
    )
    alignment = "<<>>>><<"
    rows = (
        row(_cells(results[index], labels[index]), alignment, data_view=index)
        for index in ranking(results)
    )
    return table(header, alignment, rows)


def operator_table(results: Sequence[CheckResult], labels: Sequence[str]) -> Html | None:
    """For each operator with findings, how many of its nodes have the worst verdict, by target."""
    counts: defaultdict[str, defaultdict[int, Counter[Verdict]]]
    counts = defaultdict(lambda: defaultdict(Counter))
    for index, result in enumerate(results):
        for finding in result.findings:
            counts[finding.op][index][finding.verdict] += 1
    if not counts:
        return None
    order = ranking(results)
    alignment = "<" * (1 + len(results))
    rows = (
        row([op, *(_worst(counts[op].get(index, {})) for index in order)], alignment)
        for op in sorted(counts, key=lambda op: -len(counts[op]))
    )
    header = ["Operator", *(labels[index] for index in order)]
    return tag("div.grid-of-operators", table(header, alignment, rows))


def _cells(result: CheckResult, label: str) -> list[Content]:
    placement = result.placement
    meter = tag("span.meter", tag("i", style=f"width:{placement.share or 0:.1%}"))
    device = result.estimate.device if result.estimate else ""
    verdicts = {v: count for v, count in result.verdicts.items() if v != "ok"}
    badges = [(tag(f"span.badge.{v}", f"{count:,} {v}"), " ") for v, count in verdicts.items()]
    return [
        tag("button", tag("b", label)),
        result.precision,
        f"{len(placement.stages):,}",
        (share(placement), meter),
        byte_size(placement.border_bytes),
        (time_and_error(result.estimate), " ", tag("span.dim", device)),
        badges or tag("span.badge.ok", "all ok"),
        tag("span.dim", some(obstacle_ops(result), 3, width=30)),
    ]


def _worst(verdicts: Mapping[Verdict, int]) -> Html:
    if not verdicts:
        return tag("span.dim", "·", title="ok")
    worst = min(verdicts, key=WORST_FIRST.index)
    return tag(f"span.badge.{worst}", f"{verdicts[worst]:,}", title=worst)
