"""A result in one line, and as a notebook shows it."""

from __future__ import annotations

from collections.abc import Iterable

from opfit.report import check_summary, diff_summary, fit_summary
from opfit.report.accuracy import accuracy_figures
from opfit.report.document import Block, printable
from opfit.report.figures import share, standing, time
from opfit.report.markup import block, tag
from opfit.report.units import counted
from opfit.results.check import CheckResult
from opfit.results.diff import FitDiff
from opfit.results.fit import FitResult


def one_line(result: CheckResult | FitResult | FitDiff) -> str:
    if isinstance(result, FitDiff):
        return printable(f"{result.old} to {result.new}: {diff_summary.outcome(result).text}")
    if isinstance(result, CheckResult):
        precision, facts = result.precision, [standing(result).text, _placed(result)]
    else:
        measured = (f"{each.label.lower()} {each.value}" for each in accuracy_figures(result))
        precision = fit_summary.arithmetic(result)
        facts = [fit_summary.outcome(result).text, _placed(result.after), ", ".join(measured)]
        facts.append(result.failure or f"in {result.directory}")
    return printable(f"{result.model} on {result.target} ({precision}): {'; '.join(facts)}")


def as_html(result: CheckResult | FitResult | FitDiff) -> str:
    blocks: Iterable[Block]
    if isinstance(result, FitDiff):
        blocks = diff_summary.summary(result, False)
    elif isinstance(result, CheckResult):
        blocks = [*check_summary.detail(result, False), *check_summary.open_shapes(result)]
    else:
        blocks = [*fit_summary.summary(result, False), fit_summary.next_step(result)]
    return tag("div", map(block, blocks))


def _placed(result: CheckResult) -> str:
    stages = counted(len(result.placement.stages), "stage")
    estimate = f", {time(result.estimate)}" if result.estimate else ""
    return f"{stages}, {share(result.placement)} on the accelerator{estimate}"
