"""What `fit` says, in sections that the terminal shortens and the HTML report shows whole."""

from __future__ import annotations

from collections.abc import Iterator

from opfit.report import check_summary, variants
from opfit.report.accuracy import accuracy_figures, quantization, verification
from opfit.report.document import (
    Block,
    Command,
    Facts,
    Heading,
    Paragraph,
    Span,
    Table,
    Text,
    joined,
    names,
)
from opfit.report.explanation import explanation as explained
from opfit.report.figures import figures, stage_table, time, time_details, time_figure
from opfit.report.units import counted, percent, some
from opfit.results.fit import FitResult

_ROWS_SHOWN = 4


def summary(result: FitResult, verbose: bool) -> Iterator[Block]:
    yield Heading([f"{result.model} on {result.target} ({arithmetic(result)}): ", outcome(result)])
    yield _before_and_after(result)
    yield from variants.blocks(result)
    if verbose:
        yield stage_table(result.after.placement)
        yield from time_details(result.after.estimate, check_summary.LAYERS_SHOWN)
        yield passes(result)
    yield from rewrites(result, verbose)
    yield from host_nodes(result, verbose)
    if verbose:
        yield from check_summary.causes(result.after)
    yield from verification(result, verbose)
    if result.quantization:
        yield from quantization(result.quantization, verbose)
    elif result.unquantized and (verbose or not result.unquantized.passed):
        yield from quantization(result.unquantized, verbose)
    yield from caveats(result, verbose)
    yield from explained(result.explanation, result.target, verbose)
    if not result.fits:
        yield explanation(result)
    if result.directory:
        yield Paragraph(["Wrote ", Span(result.directory, "name"), ", with report.html."])
    elif result.report:
        yield Paragraph(["Wrote only ", Span(result.report, "name"), ", which ranks the layers."])


def arithmetic(result: FitResult) -> str:
    if result.quantization or result.arithmetic == result.precision:
        return result.precision
    return f"{result.arithmetic or 'float'}, not quantized"


def caveats(result: FitResult, verbose: bool) -> Iterator[Block]:
    rows: list[tuple[str, Text]] = [("Warning", warning) for warning in result.warnings]
    if result.before.states:
        rows.append(("State", check_summary.state_pairs(result.before, verbose)))
    if result.kept:
        rows.append(("Kept", ["your own files: ", *names(result.kept, None if verbose else 3)]))
    if rows:
        yield Facts(rows)


def passes(result: FitResult) -> Table:
    rows: list[tuple[Text, ...]] = [
        (Span(p.name, "name"), f"{p.seconds:.3f}", f"{p.nodes:,}", "changed" * p.changed)
        for p in result.passes
    ]
    return Table(("pass", "seconds", "nodes", ""), "<>><", rows)


def next_step(result: FitResult) -> Block:
    step = result.next_step
    return Command("Next:", step) if step.startswith("opfit ") else Paragraph(f"Next: {step}")


def outcome(result: FitResult) -> Span:
    if result.failure:
        return Span("failed", "bad")
    if result.fits:
        return Span("fits", "good")
    return Span("runs, but falls short of a fit", "caution")


def explanation(result: FitResult) -> Block:
    """Why the outcome is what it is."""
    if result.failure:
        return Paragraph(Span(result.failure, "bad"))
    placement = result.after.placement
    stages = counted(placement.accelerator_stages, "accelerator stage")
    if placement.share is None:
        state = f"Part of the work runs in {stages}. Add --inputs, to count it on real sizes."
    else:
        state = f"{percent(placement.share)} of the work runs in {stages}, with {growth(result)}."
    bar = " A fit is one such stage, at most 1% on the host, and at most 25% more work."
    return Paragraph(state + bar * (not result.fits))


def growth(result: FitResult) -> str:
    change = round(result.work_growth, 3)
    amount = f"{abs(change):.1%} {'more' if change > 0 else 'fewer'}" if change else "as many"
    return f"{amount} multiply-adds {'than' if change else 'as'} before"


def rewrites(result: FitResult, verbose: bool) -> Iterator[Block]:
    applied = sorted(result.rewrites, key=lambda rewrite: -len(rewrite.nodes))
    if verbose and applied:
        rows: list[tuple[Text, ...]] = [
            (Span(r.name, "name"), f"{len(r.nodes):,}", r.exactness, r.summary) for r in applied
        ]
        yield Table(("rewrite", "nodes", "exactness", "what it does"), "<><<", rows)
    elif applied:
        listed = joined([Span(r.name, "name"), f" ({len(r.nodes):,})"] for r in applied)
        yield Facts([("Rewrites", listed)])
    caveats: list[tuple[str, Text]] = [
        ("Assumed", [Span(r.name, "name"), f": {r.condition}"]) for r in applied if r.condition
    ]
    if result.blamed:
        caught = ": verification caught it changing the outputs, so fit did without it."
        caveats += [("Dropped", [Span(name, "name"), caught]) for name in result.blamed]
    if caveats:
        yield Facts(caveats)


def host_nodes(result: FitResult, verbose: bool) -> Iterator[Block]:
    groups = result.host_nodes if verbose else result.host_nodes[:_ROWS_SHOWN]
    rows: list[tuple[str, Text]] = []
    for group in groups:
        ops = some(group.ops, None if verbose else 3)
        rows.append((counted(len(group.nodes), "node"), f"{ops}: {group.reason}"))
        if verbose:
            rows.append(("", names(dict.fromkeys(group.nodes))))
    if rest := len(result.host_nodes) - len(groups):
        rows.append(("", Span(f"{counted(rest, 'more reason')}: add --verbose.", "dim")))
    if rows:
        yield Facts(rows, "On the host")


def _before_and_after(result: FitResult) -> Table:
    remarks = {"On the accelerator": growth(result)} if round(result.work_growth, 3) else {}
    remarks = {} if result.after.placement.estimated else remarks
    rows: list[tuple[Text, ...]] = [
        (new.label, old.value, Span(new.value, "strong"), remarks.get(new.label, new.remark))
        for old, new in zip(figures(result.before), figures(result.after))
    ]
    earlier = time(result.before.estimate)
    rows += [
        (f.label, earlier, Span(f.value, "strong"), f.remark) for f in time_figure(result.after)
    ]
    rows += [(f.label, "", Span(f.value, "strong"), f.remark) for f in accuracy_figures(result)]
    return Table(("", "before", "after", ""), "<>><", rows)
