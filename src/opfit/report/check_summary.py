"""What `check` says: one result in detail, or many side by side."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opfit.report.document import Block, Facts, Heading, Paragraph, Span, Table, Text, names
from opfit.report.figures import (
    TONES,
    figure_facts,
    figures,
    obstacle_ops,
    share,
    stage_table,
    standing,
    time_and_error,
    time_details,
    time_figure,
)
from opfit.report.units import counted, some
from opfit.results.check import OBSTACLES, Cause, CheckResult

_CAUSES_SHOWN = 4
_STAGES_SHOWN = 4
_NOTES_SHOWN = 1
LAYERS_SHOWN = 5
_LINE = 72
"""What is left of 80 columns beside a label."""


def detail(result: CheckResult, verbose: bool) -> Iterator[Block]:
    yield Heading([f"{result.model} on {result.target} ({result.precision}): ", standing(result)])
    yield figure_facts([*figures(result), *time_figure(result)])
    if verbose or (len(result.placement.stages) > 1 and not result.open_inputs):
        yield stage_table(result.placement, None if verbose else _STAGES_SHOWN)
    if verbose:
        yield from time_details(result.estimate, LAYERS_SHOWN)
    yield from causes(result, verbose)
    if result.states:
        yield Facts([("state", state_pairs(result))])
    if notes := result.notes if verbose else result.notes[:_NOTES_SHOWN]:
        yield Facts([("note", note) for note in notes])


def state_pairs(result: CheckResult) -> Text:
    return names([f"{output}={name}" for output, name in result.states.items()], 3)


def causes(result: CheckResult, verbose: bool) -> Iterator[Block]:
    shown = result.causes if verbose else _leading(result.causes)
    yield from (_cause(result, cause, verbose) for cause in shown)
    if len(shown) < len(result.causes):
        rest = [cause for cause in result.causes if cause not in shown]
        ops = dict.fromkeys(op for cause in rest for op in cause.ops)
        more = f"{counted(len(rest), 'more cause')} ({some(ops, 3)}): add --verbose."
        yield Paragraph(Span(more, "dim"))


def comparison(results: Sequence[CheckResult], verbose: bool) -> Iterator[Block]:
    """One model on several targets."""
    first = results[0]
    yield Heading(f"{first.model}: {counted(first.node_count, 'node')}")
    header = ("target", "stages", "share", "time", "obstacles", "in the way")
    yield Table(header, "<>>>><", [_row(result, verbose) for result in results])
    legend = (
        "Before any fit. share: of the multiply-adds, on the accelerator. time: estimated on the "
        "target's chip, quantized, with its typical error."
    )
    yield Paragraph(Span(legend, "dim"))


def _leading(all_causes: Sequence[Cause]) -> list[Cause]:
    """The first few causes, passing over those that name no new node if there are too many."""
    if len(all_causes) <= _CAUSES_SHOWN:
        return list(all_causes)
    shown: list[Cause] = []
    named: set[int] = set()
    for cause in all_causes:
        if len(shown) < _CAUSES_SHOWN and not named.issuperset(cause.findings):
            shown.append(cause)
            named.update(cause.findings)
    return shown


def _row(result: CheckResult, verbose: bool) -> Sequence[Text]:
    placement = result.placement
    return (
        result.target,
        f"{len(placement.stages):,}",
        share(placement),
        time_and_error(result.estimate),
        Span(f"{result.obstacles:,}", standing(result).tone),
        some(obstacle_ops(result), None if verbose else 3, width=None if verbose else 22),
    )


def _cause(result: CheckResult, cause: Cause, verbose: bool) -> Facts:
    nodes = [result.findings[position].node for position in cause.findings]
    limit, width = (None, None) if verbose else (3, _LINE)
    seen = some(cause.seen, limit, width, separator="; ")
    rows: list[tuple[str, Text]] = [
        ("rule", [f"{cause.rule} Seen: ", Span(seen, "strong")]),
        ("at", names(nodes, limit, width)),
    ]
    if remedy := cure(cause, verbose):
        rows.append(("cure", remedy))
    if verbose:
        rows.append(("code", cause.code))
        rows.append(("from", f"{cause.source}, {cause.basis}. {cause.url or ''}"))
    title = f": {counted(len(nodes), 'node')}, {some(cause.ops, None if verbose else 4)}"
    return Facts(rows, [Span(cause.verdict, TONES[cause.verdict]), title])


def cure(cause: Cause, verbose: bool) -> Text:
    """The rewrites, and which operators they are known to cure, if not all. It may be empty."""
    if not cause.cures:
        return "none known" if cause.cures is not None and cause.verdict in OBSTACLES else ""
    partly = len(cause.cured_ops) < len(cause.ops)
    scope = f" for {some(cause.cured_ops, None if verbose else 2)}" if partly else ""
    return [*names(cause.cures, None, None if verbose else _LINE - len(scope)), scope]


def open_shapes(result: CheckResult) -> Iterator[Block]:
    if result.open_inputs:
        yield Paragraph(
            [
                Span("Open shapes", "caution"),
                " (",
                *names(result.open_inputs, 3),
                "): pin them with --shape, --dim or --inputs, for exact figures and cures.",
            ]
        )
    elif result.placement.estimated:
        yield Paragraph(
            "Some sizes depend on the data. Add --inputs, to count the work on real ones."
        )
