"""The part of the report that explores one check or fit, and the frame that its script fills."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from opfit import shell
from opfit.report import accuracy, fit_summary, timing
from opfit.report.document import Block, Command, Facts, Span, Text
from opfit.report.figures import Figure, figures, memory, standing, time, time_figure, trust
from opfit.report.markup import Content, Html, block, inline, tag
from opfit.report.page_data import SIDES, checks_of
from opfit.results.check import CheckResult
from opfit.results.fit import FitResult

_HINTS = {
    "Targets": "Before any fit, the fastest first. Choose one to explore it below.",
    "Variants": "After the fit. Choose one to explore it below.",
    "The model": "From inputs to outputs. Click a node, or drag to zoom.",
    "Accuracy": "Which layers hurt?",
    "Findings": "What does the target object to?",
    "On the host": "Why does it end up there?",
    "Time": "What takes the time?",
    "Operators": "How many nodes have each operator's worst verdict. Choose a cell to list them.",
}
_ERRORS = (
    "Own is a layer's signal to noise when it is given exact inputs: what its own rounding costs. "
    "Accumulated adds the error of every layer before it. The error share is how much of the "
    "outputs' error comes from the layer, which is what counts."
)


class Subject(NamedTuple):
    label: str
    result: CheckResult | FitResult
    lead: Sequence[Block] = ()


def workbench(subjects: Sequence[Subject]) -> Html:
    """What only one subject shows is written for each, and the script hides the others'."""

    def each(content: Callable[[Subject], Content]) -> list[Html]:
        return [tag("div.own-part", content(s), data_of=n) for n, s in enumerate(subjects)]

    def titled(title: str, content: Callable[[Subject], list[Html]]) -> list[Html]:
        return each(lambda subject: section(title, found) if (found := content(subject)) else "")

    results = [subject.result for subject in subjects]
    fits = [result for result in results if isinstance(result, FitResult)]
    sides = tag("div.tabs", (tag("button", side, data_side=n) for n, side in enumerate(SIDES)))
    layers = tag("div", _slot("plot"), tag("p.hint", _ERRORS), _slot("layers"), id="by-layer")
    is_quantized = any(fit.quantization for fit in fits)
    is_measured = is_quantized or any(fit.unquantized for fit in fits)
    is_timed = any(check.estimate for result in results for check in checks_of(result))
    measured = section("Accuracy", each(_accuracy), layers, shown=is_measured)
    placed = [
        section("Findings", _slot("findings"), controls=sides if fits else ""),
        section("On the host", _slot("hosted")),
        section("Time", each(_time), _slot("times"), shown=is_timed),
    ]
    sections = [
        section("The model", _slot("maps")),
        [measured, placed] if is_quantized else [placed, measured],
        section("Stages", _slot("stages")),
        titled("Rewrites", _rewrites),
        titled("Verification", _verification),
        titled("Notes", _notes),
    ]
    inspector = tag(
        "aside", id="inspector", tabindex=0, aria_label="The chosen node", aria_live="polite"
    )
    headings = each(_heading) if len(subjects) > 1 else ""
    panes = tag("div.panes", tag("main", sections), inspector)
    return tag("div", headings, each(_tiles), _toolbar(subjects), panes, id="subject")


def section(title: str, *content: Content, controls: str = "", shown: bool = True) -> Html:
    head = tag("div.title", tag("h2", title), tag("span.hint", _HINTS.get(title, "")), controls)
    return tag("section", head, content, data_name=title, **({} if shown else {"hidden": ""}))


def _slot(name: str) -> Html:
    return tag("div", id=name, tabindex=-1)


def _toolbar(subjects: Sequence[Subject]) -> Html:
    options = (tag("option", each.label) for each in subjects)
    chooser = tag("select", options, id="subjects", aria_label="Show") if len(subjects) > 1 else ""
    prompt = "Search nodes, operators and rules"
    search = Html(f'<input id="search" type="search" placeholder="{prompt}" aria-label="{prompt}">')
    return tag("div.toolbar", chooser, search, tag("nav", id="contents"))


def _heading(subject: Subject) -> Html:
    result = subject.result
    outcome = fit_summary.outcome(result) if isinstance(result, FitResult) else standing(result)
    title = tag("h2", inline([f"{subject.label}: ", outcome]))
    return tag("header", title, map(block, subject.lead))


def _tiles(subject: Subject) -> Html:
    *earlier, last = checks_of(subject.result)
    values = {figure.label: figure.value for each in earlier for figure in figures(each)}
    values |= {f.label: time(each.estimate) for each in earlier for f in time_figure(last)}
    found = [*figures(last), *time_figure(last)]
    if isinstance(subject.result, FitResult):
        found += accuracy.accuracy_figures(subject.result)
    return tag("div.tiles", (_tile(figure, values.get(figure.label)) for figure in found))


def _tile(figure: Figure, before: str | None) -> Html:
    earlier = tag("span.before", f"{before} →") if before not in (None, figure.value) else ""
    value = tag("dd", earlier, " ", tag("b", figure.value))
    return tag("dl.tile", tag("dt", figure.label), value, tag("dd.hint", figure.remark))


def _time(subject: Subject) -> Iterator[Html]:
    checks = checks_of(subject.result)
    if not (estimate := checks[-1].estimate):
        why = "some sizes are open" if checks[-1].placement.estimated else "this target has no chip"
        yield tag("p.empty", f"There is no estimate: {why}.")
        return
    yield timing.engine_bars(SIDES if len(checks) > 1 else ["In all"], checks)
    basis = f"Estimated for {estimate.device}, {trust(estimate)}. It needs {memory(estimate)}."
    yield tag("p.hint", basis)


def _accuracy(subject: Subject) -> list[Html]:
    fit = subject.result
    report = (fit.quantization or fit.unquantized) if isinstance(fit, FitResult) else None
    return (
        [block(_without_layers(b)) for b in accuracy.quantization(report, True)] if report else []
    )


def _without_layers(given: Block) -> Block:
    """The table of layers says the same, and can be sorted."""
    if not isinstance(given, Facts):
        return given
    return given._replace(rows=[row for row in given.rows if row[0] != "Promoted"])


def _rewrites(subject: Subject) -> list[Html]:
    fit = subject.result
    return [*map(block, fit_summary.rewrites(fit, True))] if isinstance(fit, FitResult) else []


def _verification(subject: Subject) -> list[Html]:
    fit = subject.result
    return [*map(block, accuracy.verification(fit, True))] if isinstance(fit, FitResult) else []


def _notes(subject: Subject) -> list[Html]:
    result = subject.result
    rows: list[tuple[str, Text]] = [("Note", note) for note in checks_of(result)[-1].notes]
    again: list[Block] = []
    if isinstance(result, FitResult):
        rows += [("SHA-256", [Span(sha, "name"), f" {n}"]) for n, sha in result.sha256.items()]
        if result.directory:
            again = [
                Command(
                    "To fit it again:", shell.join(["opfit", "fit", "--config", result.directory])
                )
            ]
    return [*map(block, [Facts(rows)] * bool(rows) + again)]
