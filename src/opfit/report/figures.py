"""The headline figures and tables that every rendering of a check or a fit shares."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opfit.report.document import Block, Facts, Span, Table, Text, Tone
from opfit.report.units import byte_size, counted, duration, percent, work
from opfit.results.check import OBSTACLES, CheckResult
from opfit.results.estimate import Estimate
from opfit.results.placement import Placement, Verdict

TONES: dict[Verdict, Tone] = {
    "unsupported": "bad",
    "wrong": "bad",
    "unknown": "caution",
    "risky": "caution",
    "slow": "caution",
    "ok": "good",
}


class Figure(NamedTuple):
    label: str
    value: str
    remark: str = ""


def figures(result: CheckResult) -> list[Figure]:
    placement = result.placement
    engines = placement.share_by_engine
    by_engine = ", ".join(f"{name} {percent(share)}" for name, share in engines.items())
    amount = "the" if placement.estimated else work(placement.macs)
    whole = f"{amount} multiply-adds" if placement.macs else "the nodes"
    return [
        Figure("Stages", f"{len(placement.stages):,}", _stage_mix(placement)),
        Figure(
            "On the accelerator",
            share(placement),
            "some sizes are open"
            if placement.share is None
            else f"of {whole}" + f" ({by_engine})" * (len(engines) > 1),
        ),
        Figure("Across borders", byte_size(placement.border_bytes), "in and out, on each run"),
        Figure("Obstacles", f"{result.obstacles:,}", tally(result)),
    ]


def time_figure(result: CheckResult) -> list[Figure]:
    """Empty where there is no estimate."""
    if (estimate := result.estimate) is None:
        return []
    remark = f"on {estimate.device} in {result.precision}, {trust(estimate)}"
    return [Figure("Estimated time", time(estimate), remark)]


def time(estimate: Estimate | None) -> str:
    if estimate is None or not estimate.milliseconds:  # A bound of nothing says nothing.
        return "?"
    return "over " * (estimate.basis == "bound") + duration(estimate.milliseconds)


def time_and_error(estimate: Estimate | None) -> str:
    return time(estimate) + (f" ±{estimate.error:.0%}" if estimate and estimate.error else "")


def trust(estimate: Estimate) -> str:
    if estimate.basis == "bound":
        return "from its peak rate"
    return "error unknown" if estimate.error is None else f"typically ±{estimate.error:.0%}"


def time_details(estimate: Estimate | None, layers: int) -> Iterator[Block]:
    if estimate is None:
        return
    engines = ", ".join(f"{name} {duration(each)}" for name, each in estimate.by_engine.items())
    yield Facts([("Time", engines or "none"), ("Memory", memory(estimate))])
    rows: list[Sequence[Text]] = [
        (Span(layer.name, "name"), layer.op, layer.engine, duration(layer.milliseconds))
        for layer in estimate.layers[:layers]
    ]
    if rows:
        yield Table(("slowest layers", "operator", "engine", "estimate"), "<<<>", rows)


def memory(estimate: Estimate) -> str:
    weights, peak = map(byte_size, (estimate.weight_bytes, estimate.peak_activation_bytes))
    return f"{weights} of weights, and at most {peak} of activations"


def share(placement: Placement) -> str:
    return "?" if placement.share is None else percent(placement.share)


def tally(result: CheckResult) -> str:
    counts = (f"{count:,} {verdict}" for verdict, count in result.verdicts.items())
    return ", ".join(counts) or "no nodes"


def standing(result: CheckResult) -> Span:
    """The answer in a few words."""
    if result.obstacles:
        return Span(f"{counted(result.obstacles, 'node')} in the way", "bad")
    if unknown := result.verdicts.get("unknown"):
        return Span(f"{counted(unknown, 'node')} undecided", "caution")
    if hosted := sum(stage.nodes for stage in result.placement.stages if stage.device == "host"):
        return Span(f"{counted(hosted, 'node')} on the host", "caution")
    return Span("nothing in the way", "good")


def obstacle_ops(result: CheckResult) -> list[str]:
    """The operators in the way, the commonest first."""
    counts = Counter(finding.op for finding in result.findings if finding.verdict in OBSTACLES)
    return [op for op, _ in counts.most_common()]


def ranking(results: Sequence[CheckResult]) -> list[int]:
    """Positions, by the fewest stages that leave most of the work on the accelerator."""

    def merit(index: int) -> tuple[float, ...]:
        placement = results[index].placement
        known = 0.5 if placement.share is None else placement.share
        return known < 0.5, len(placement.stages), -known, results[index].obstacles

    return sorted(range(len(results)), key=merit)


def figure_facts(found: Sequence[Figure]) -> Facts:
    width = max(len(figure.value) for figure in found)
    return Facts(
        [
            (f.label, [Span(f.value, "strong"), " " * (width + 2 - len(f.value)), f.remark])
            for f in found
        ]
    )


def stage_table(placement: Placement) -> Table:
    rows: list[Sequence[Text]] = [
        (
            f"{index} {stage.device}",
            f"{stage.nodes:,}",
            "over " * (placement.estimated and stage.macs > 0) + work(stage.macs),
            byte_size(stage.input_bytes),
            byte_size(stage.output_bytes),
        )
        for index, stage in enumerate(placement.stages)
    ]
    return Table(("stage", "nodes", "multiply-adds", "in", "out"), "<>>>>", rows)


def _stage_mix(placement: Placement) -> str:
    on_host = len(placement.stages) - placement.accelerator_stages
    return f"{placement.accelerator_stages:,} accelerator, {on_host:,} host"
