"""What `check` says: one result in detail, or many side by side."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opfit import shell
from opfit.report.document import (
    Block,
    Facts,
    Heading,
    Paragraph,
    Span,
    Stack,
    Table,
    Text,
    names,
    plain,
)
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
from opfit.report.terminal import Terminal
from opfit.report.units import counted, some
from opfit.results.check import OBSTACLES, Cause, CheckResult, Finding

_SCREEN = 22
"""What is left of a terminal's 24 lines above the next command."""
_FEWEST_CAUSES = 2
LAYERS_SHOWN = 5
_LINE = 72
"""What is left of 80 columns beside a label."""
_NARROWEST = 24


def detail(result: CheckResult, verbose: bool) -> Iterator[Block]:
    """Unless it is verbose, with as many causes as fit on one screen."""
    head: list[Block] = [
        Heading([f"{result.model} on {result.target} ({result.precision}): ", standing(result)]),
        figure_facts([*figures(result), *time_figure(result)]),
    ]
    rows = [("state", state_pairs(result, verbose))] * bool(result.states)
    rows += [("note", note) for note in (result.notes if verbose else result.notes[:1])]
    foot = [Facts(rows)] * bool(rows)
    yield from head
    if verbose:
        yield stage_table(result.placement)
        yield from time_details(result.estimate, LAYERS_SHOWN)
        yield from causes(result)
    else:
        room = _SCREEN - _height([*head, *foot, *open_shapes(result)])
        yield from _leading_causes(result, room)
    yield from foot


def state_pairs(result: CheckResult, verbose: bool) -> Text:
    pairs = [f"{output}={name}" for output, name in result.states.items()]
    return names(pairs, None if verbose else 3)


def causes(result: CheckResult) -> Iterator[Block]:
    for cause in result.causes:
        rows: list[tuple[str, Text]] = [
            ("rule", [f"{cause.rule} Seen: ", Span("; ".join(cause.seen), "strong")]),
            ("at", names([finding.node for finding in _findings(result, cause)])),
            *_cures_by_operator(result, cause),
            ("code", cause.code),
            ("from", f"{cause.source}, {cause.basis}. {cause.url or ''}"),
        ]
        yield Facts(rows, _title(result, cause, ops=None))


def comparison(results: Sequence[CheckResult], verbose: bool) -> Iterator[Block]:
    """One model on several targets."""
    first = results[0]
    judged = sum(first.verdicts.values())
    folded = f", {judged:,} once constants are folded" * (judged < first.node_count)
    yield Heading(f"{first.model}: {counted(first.node_count, 'node')}{folded}")
    header = ("target", "stages", "share", "time", "obstacles", "in the way")
    yield Table(header, "<>>>><", [_row(result, verbose) for result in results])
    legend = (
        "Before any fit. share: of the multiply-adds, on the accelerator. time: estimated on the "
        "target's chip, quantized, with its typical error."
    )
    yield Paragraph(Span(legend, "dim"))


def _leading_causes(result: CheckResult, room: int) -> list[Block]:
    """The worst that fit in so many lines. One that names no new node goes last."""
    named: set[int] = set()
    fresh, repeats = list[Cause](), list[Cause]()
    for cause in result.causes:
        (repeats if named.issuperset(cause.findings) else fresh).append(cause)
        named.update(cause.findings)
    ranked, blocks = fresh + repeats, list[Block]()
    for count in range(1, len(ranked) + 1):
        shown, rest = sorted(ranked[:count], key=result.causes.index), ranked[count:]
        groups = [_in_brief(result, cause) for cause in shown]
        if rest:
            ops = some(dict.fromkeys(op for cause in rest for op in cause.ops), 3, 40)
            more = f"{counted(len(rest), 'more cause')} ({ops}): add --verbose."
            groups.append(Facts([], Span(more, "dim")))
        if count > _FEWEST_CAUSES and _height([Stack(groups)]) >= room:
            break
        blocks = [Stack(groups)]
    return blocks


def _height(blocks: Sequence[Block]) -> int:
    return Terminal().render(blocks).count("\n")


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


def _in_brief(result: CheckResult, cause: Cause) -> Facts:
    """One node stands for all, with its own cure: the others' may be for other operators."""
    findings = _findings(result, cause)
    example = max(findings, key=lambda f: (bool(result.cures.get(f.node)), f.op == cause.ops[0]))
    place = names([example.node])
    if cause.cures and (chain := result.cures.get(example.node)):
        room = _LINE - len(plain(place)) - len("; cure: ")
        place += ["; cure: ", *names(chain, None, room)]
    elif cause.cures is not None and cause.verdict in OBSTACLES:
        place.append("; no cure known")
    seen = some(cause.seen, 3, max(_LINE - len(f"{cause.rule} Seen: "), _NARROWEST), "; ")
    rule: Text = [f"{cause.rule} Seen: ", Span(seen, "strong")]
    return Facts(
        [("rule", rule), ("at" if len(findings) == 1 else "e.g.", place)],
        _title(result, cause, ops=4),
    )


def _title(result: CheckResult, cause: Cause, ops: int | None) -> Text:
    """A node that has a worse verdict is counted under that in the totals."""
    findings = _findings(result, cause)
    worse = sum(finding.verdict != cause.verdict for finding in findings)
    count = counted(len(findings), "node") + f" ({worse:,} of them worse)" * bool(worse)
    cured = sum(bool(result.cures.get(finding.node)) for finding in findings)
    is_told = cured and len(findings) > 1 and cause.cures and cause.verdict in OBSTACLES
    fate = f"; fit cures {'all' if cured == len(findings) else f'{cured:,}'}" if is_told else ""
    width = ops and _LINE - len(f"{cause.verdict}{count}{fate}")
    return [
        Span(cause.verdict, TONES[cause.verdict]),
        f": {count}, {some(cause.ops, ops, width)}{fate}",
    ]


def _cures_by_operator(result: CheckResult, cause: Cause) -> list[tuple[str, Text]]:
    chains: dict[str, dict[str, None]] = {}
    for finding in _findings(result, cause) if cause.cures is not None else ():
        if (chain := result.cures.get(finding.node)) is not None:
            chains.setdefault(finding.op, {}).update(dict.fromkeys(chain))
    return [
        ("cure", [f"{op}: " * (len(cause.ops) > 1), *(names(chain) or ["none known"])])
        for op, chain in chains.items()
        if chain or cause.verdict in OBSTACLES
    ]


def _findings(result: CheckResult, cause: Cause) -> list[Finding]:
    return [result.findings[position] for position in cause.findings]


def fit_command(result: CheckResult, target: str, options: Sequence[str] = ()) -> str:
    """With SIZE in each shape where the user has yet to choose one."""
    words = ["opfit", "fit", result.model, "-t", target, *options]
    for name, dims in result.open_inputs.items():
        sizes = (str(dim) if isinstance(dim, int) else "SIZE" for dim in dims or [None])
        words += ["--shape", f"{name}={','.join(sizes)}"]
    return shell.join(words)


def open_shapes(result: CheckResult, verbose: bool = False) -> Iterator[Block]:
    if result.open_inputs:
        yield Paragraph(
            [
                Span("Open shapes", "caution"),
                " (",
                *names(result.open_inputs, None if verbose else 3),
                "): pin them with --shape, --dim or --inputs, for exact figures and cures.",
            ]
        )
    elif result.placement.estimated:
        yield Paragraph(
            "Some sizes depend on the data. Add --inputs, to count the work on real ones."
        )
