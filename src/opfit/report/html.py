"""report.html: one file that opens offline. Tables are made here, and pictures by its script."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path, PurePath

import opfit
from opfit.errors import OpfitError
from opfit.report import accuracy, fit_summary, matrix, page_data
from opfit.report.check_summary import open_shapes
from opfit.report.document import Block, Facts, Text
from opfit.report.figures import (
    Figure,
    figures,
    ranking,
    stage_table,
    standing,
    time,
    time_details,
    time_figure,
)
from opfit.report.markup import Content, Html, block, inline, tag
from opfit.report.units import counted
from opfit.results.check import CheckResult
from opfit.results.fit import FitResult

_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = ("dom.js", "view.js", "map.js", "findings.js", "inspector.js", "plot.js", "page.js")
_STAGES_SHOWN, _LAYERS_SHOWN = 200, 12
_GENERATOR = '<meta name="generator" content="opfit">'
_HEAD = Html(
    f'<meta charset="utf-8">{_GENERATOR}'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; img-src data:; '
    "style-src 'unsafe-inline'; script-src 'unsafe-inline'\"><link rel=icon href=data:,>"
)


def write_report(
    result: FitResult | CheckResult | Sequence[CheckResult], path: str | PathLike[str]
) -> None:
    """Write the report of a fit, or of detailed checks."""
    if isinstance(result, FitResult):
        title, body = f"{result.model} on {result.target}", _fit(result)
    else:
        results = [result] if isinstance(result, CheckResult) else result
        if any(each.verdicts and not each.placement.nodes for each in results):
            raise OpfitError("A report needs a record of each node.", "Check with detailed=True.")
        title, body = results[0].model, _checks(results)
    script = '"use strict";\n' + "\n".join(map(_asset, _SCRIPTS))
    page = tag(
        "html",
        tag("head", _HEAD, tag("title", f"{title} · opfit"), tag("style", _asset("style.css"))),
        tag(
            "body",
            body,
            tag("footer", f"opfit {opfit.__version__}. Verdicts come from the vendors' tables."),
            tag("div", id="tip", hidden=""),
            tag("script", Html(script)),
        ),
        lang="en",
    )
    Path(path).write_text(f"<!doctype html>\n{page}\n", "utf-8")


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _GENERATOR.encode() in file.read(200)


def _fit(result: FitResult) -> Iterator[Html]:
    heading: Text = [f"{_short(result.model)} on {result.target}: ", fit_summary.outcome(result)]
    context = f"fit · {result.model} · {fit_summary.arithmetic(result)}"
    lead = [fit_summary.explanation(result), *fit_summary.caveats(result, verbose=True)]
    yield _header(context, heading, [*lead, fit_summary.next_step(result)])
    timed = (_tile(f, Figure("", time(result.before.estimate))) for f in time_figure(result.after))
    changed = [*map(_tile, figures(result.after), figures(result.before)), *timed]
    yield tag("div.tiles", changed, map(_tile, accuracy.accuracy_figures(result)))
    labels = ("As given", "After fit")
    yield from _explorer(labels)
    errors = None
    if report := result.quantization or result.unquantized:
        errors = page_data.layer_errors(report) if report.layers else None
        tables = map(block, accuracy.quantization(report, verbose=True))
        yield _section(
            "Quantization" if result.quantization else "Accuracy",
            tag("div", id="plot") if errors else "",
            tables,
        )
    placed = [
        stage_table(result.after.placement, _STAGES_SHOWN),
        *fit_summary.host_nodes(result, True, examples=2),
    ]
    yield from _blocks("Stages", placed)
    yield from _blocks("Time and memory", time_details(result.after.estimate, _LAYERS_SHOWN))
    yield from _blocks("Rewrites", fit_summary.rewrites(result, verbose=True))
    yield from _blocks("Verification", accuracy.verification(result, verbose=True))
    yield from _data(labels, (result.before, result.after), paired=True, errors=errors)


def _checks(results: Sequence[CheckResult]) -> Iterator[Html]:
    first = results[0]
    models = dict.fromkeys(result.model for result in results)
    labels = [f"{r.model} on {r.target}" if len(models) > 1 else r.target for r in results]
    subject = counted(len(models), "model") if len(models) > 1 else _short(first.model)
    context = f"check · {', '.join(models)}"
    if len(results) == 1:
        heading: Text = [f"{subject} on {first.target}: ", standing(first)]
        yield _header(f"{context} · {first.precision}", heading, open_shapes(first))
        yield tag("div.tiles", map(_tile, [*figures(first), *time_figure(first)]))
        yield from _explorer(labels)
        yield from _blocks("Stages", [stage_table(first.placement, _STAGES_SHOWN)])
        yield from _blocks("Time and memory", time_details(first.estimate, _LAYERS_SHOWN))
        yield from _blocks("Notes", [Facts([("Note", note)]) for note in first.notes])
    else:
        clear = sum(standing(result).tone == "good" for result in results)
        total = counted(len(results), "check" if len(models) > 1 else "target")
        heading = f"{subject}: nothing in the way on {clear} of {total}"
        yield _header(context, heading, open_shapes(first))
        hint = "Before any rewriting. Choose a row to explore it below."
        yield _section("Targets", matrix.target_table(results, labels), hint=hint)
        yield from _explorer(labels if len(models) == 1 else ())
        if operators := matrix.operator_table(results, labels):
            yield _section("Operators", operators, hint="Nodes with the worst verdict on each.")
    yield from _data(labels, results, first=ranking(results)[0])


def _header(context: str, heading: Text, blocks: Iterable[Block]) -> Html:
    brand = tag("p.brand", "opfit", tag("span", context))
    return tag("header", brand, tag("h1", inline(heading)), map(block, blocks))


def _tile(figure: Figure, before: Figure | None = None) -> Html:
    changed = before and before.value != figure.value
    earlier = tag("span.before", f"{before.value} → ") if before and changed else ""
    value = tag("dd", earlier, tag("b", figure.value))
    return tag("dl.tile", tag("dt", figure.label), value, tag("dd.hint", figure.remark))


def _explorer(labels: Sequence[str]) -> Iterator[Html]:
    hint = "From inputs to outputs. Click a node, or drag to zoom."
    yield _section("The model", tag("div", id="maps"), hint=hint)
    tabs = [tag("button", label, data_view=index) for index, label in enumerate(labels)]
    panes = tag("div.explorer", tag("div", id="findings"), tag("aside", id="inspector"))
    yield _section("Findings", panes, controls=tag("div.tabs", tabs) if len(tabs) > 1 else "")


def _section(title: str, *content: Content, hint: str = "", controls: str = "") -> Html:
    head = tag("div.title", tag("h2", title), tag("span.hint", hint), controls)
    return tag("section", head, content)


def _blocks(title: str, blocks: Iterable[Block]) -> Iterator[Html]:
    """A section, unless it would be empty."""
    if content := list(map(block, blocks)):
        yield _section(title, content)


def _data(
    labels: Sequence[str],
    results: Sequence[CheckResult],
    paired: bool = False,
    first: int = 0,
    errors: object = None,
) -> Iterator[Html]:
    yield page_data.embedded("page", {"paired": paired, "first": first, "errors": errors})
    for index, (label, result) in enumerate(zip(labels, results)):
        view = page_data.view(label, result, fitted=paired and index == 1)
        yield page_data.embedded(f"view-{index}", view)


def _short(model: str) -> str:
    """The file's name, and its folder's where the name says nothing."""
    path = PurePath(model)
    return "/".join(path.parts[-2:]) if path.stem == "model" else path.name


def _asset(name: str) -> Html:
    return Html((_ASSETS / name).read_text("utf-8"))
