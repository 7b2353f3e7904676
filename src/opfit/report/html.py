"""report.html: one file that opens offline. Its script draws the pictures and the long lists."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path, PurePath

from msgspec.structs import replace

import opfit
from opfit.errors import OpfitError
from opfit.report import fit_summary, matrix, page_data, variants
from opfit.report.check_summary import fit_command, open_shapes
from opfit.report.document import Block, Command, Text
from opfit.report.figures import standing
from opfit.report.gates import gate_blocks
from opfit.report.markup import Html, block, inline, tag
from opfit.report.sections import Subject, section, workbench
from opfit.report.units import counted
from opfit.results.check import CheckResult
from opfit.results.fit import FitResult
from opfit.results.placement import FOR_WEIGHTS

_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = (
    *("dom.js", "address.js", "view.js", "lists.js"),
    *("map.js", "findings.js", "timing.js", "layers.js", "inspector.js", "page.js"),
)
_GENERATOR = '<meta name="generator" content="opfit">'
_HEAD = Html(
    f'<meta charset="utf-8">{_GENERATOR}'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; img-src data:; '
    "style-src 'unsafe-inline'; script-src 'unsafe-inline'\"><link rel=icon href=data:,>"
)


def write_report(
    result: FitResult | CheckResult | Sequence[CheckResult],
    path: str | PathLike[str],
    next_commands: Sequence[str] = (),
) -> None:
    """Write the report of a fit, or of detailed checks, with the command that fits each one."""
    if isinstance(result, FitResult):
        title, body = f"{result.model} on {result.target}", _fit(result)
    else:
        results = [result] if isinstance(result, CheckResult) else result
        if not results or any(each.verdicts and not each.placement.nodes for each in results):
            raise OpfitError("A report needs a record of each node.", "Check with detailed=True.")
        commands = next_commands or [fit_command(each, each.target) for each in results]
        title, body = results[0].model, _checks(results, commands)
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
    lead = [fit_summary.explanation(result), *fit_summary.caveats(result, verbose=True)]
    lead += variants.blocks(replace(result, variants={}))  # Their table follows, to choose from.
    lead += [*gate_blocks(result.failed_gates), fit_summary.next_step(result)]
    yield _header(f"fit · {result.model} · {fit_summary.arithmetic(result)}", heading, lead)
    fits = result.variants if len(result.variants) > 1 else {result.target: result}
    afters = [each.after for each in fits.values()]
    if len(fits) > 1:
        rows = matrix.summary_table("Variant", [*fits], afters, range(len(fits)))
        yield section("Variants", rows)
    shared = {"sha256": result.sha256, "directory": result.directory}
    subjects = [Subject(name, replace(each, **shared)) for name, each in fits.items()]
    yield from _explored(subjects, afters.index(result.after) if result.after in afters else 0)


def _checks(results: Sequence[CheckResult], commands: Sequence[str]) -> Iterator[Html]:
    first, order = results[0], matrix.fastest_first(results)
    models = dict.fromkeys(result.model for result in results)
    leads = [
        [*open_shapes(result, verbose=True), Command("Next:", command)]
        for result, command in zip(results, commands)
    ]
    context, labels = f"check · {', '.join(models)}", _labels(results)
    if len(results) == 1:
        heading: Text = [f"{_short(first.model)} on {first.target}: ", standing(first)]
        yield _header(f"{context} · {first.precision}", heading, leads[0])
        yield from _explored([Subject(labels[0], first)], first=0)
        return
    clear = sum(standing(result).tone == "good" for result in results)
    subject = counted(len(models), "model") if len(models) > 1 else _short(first.model)
    total = counted(len(results), "check" if len(models) > 1 else "target")
    yield _header(context, f"{subject}: nothing in the way on {clear} of {total}", [])
    yield section("Targets", matrix.summary_table("Target", labels, results, order))
    yield from _explored(list(map(Subject, labels, results, leads)), order[0])
    if operators := list(matrix.operator_table(labels, results, order)):
        yield section("Operators", operators)


def _explored(subjects: Sequence[Subject], first: int) -> Iterator[Html]:
    yield workbench(subjects)
    rewrites = page_data.rewrite_summaries(each.result for each in subjects)
    labels = [each.label for each in subjects]
    shared = {"subjects": labels, "first": first, "rewrites": rewrites, "for_weights": FOR_WEIGHTS}
    yield page_data.embedded("page", shared)
    for index, each in enumerate(subjects):
        yield page_data.embedded(f"subject-{index}", page_data.subject(each.label, each.result))


def _labels(results: Sequence[CheckResult]) -> list[str]:
    """As short as tells them apart, since the address names one by its label."""
    if len({result.model for result in results}) == 1:
        labels = [result.target for result in results]
    else:
        labels = [f"{_short(result.model)} on {result.target}" for result in results]
    return [f"{x} ({n + 1})" if labels.count(x) > 1 else x for n, x in enumerate(labels)]


def _header(context: str, heading: Text, blocks: Sequence[Block]) -> Html:
    brand = tag("p.brand", "opfit", tag("span", context))
    return tag("header", brand, tag("h1", inline(heading)), map(block, blocks))


def _short(model: str) -> str:
    """The file's name, and its folder's where the name says nothing."""
    path = PurePath(model)
    return "/".join(path.parts[-2:]) if path.stem == "model" else path.name


def _asset(name: str) -> Html:
    return Html((_ASSETS / name).read_text("utf-8"))
