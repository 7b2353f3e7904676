"""`opfit check`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial

from opfit import shell
from opfit.api.check import check, checkers_for
from opfit.cli.batch import Outcome, check_each
from opfit.cli.console import Console
from opfit.cli.failures import problem
from opfit.cli.inputs import decoding, pinning, repeated, states
from opfit.cli.status import Status
from opfit.errors import OpfitError
from opfit.report import check_summary
from opfit.report.document import Block, Command, Paragraph, Span
from opfit.report.explanation import explanation
from opfit.report.figures import ranking
from opfit.report.gates import failed_gates, gate_blocks
from opfit.report.json import CheckReport, Unreadable
from opfit.results.check import CheckResult


def execute(options: Namespace, console: Console) -> Status:
    if options.html and options.html.suffix.lower() not in (".html", ".htm"):
        # `--html a.onnx b.onnx` would otherwise overwrite a model.
        raise OpfitError(
            f"{str(options.html)!r} is no name for a page.", "Give --html report.html."
        )
    outcomes = _outcomes(options, console)
    by_model = [outcome for outcome in outcomes if isinstance(outcome, list)]
    errors = tuple(outcome for outcome in outcomes if isinstance(outcome, Unreadable))
    results = tuple(result for results in by_model for result in results)
    gates = options.max_stages, options.min_share
    failures = tuple(failure for result in results for failure in failed_gates(result, *gates))
    if options.html and results:
        from opfit.report.html import write_report

        commands = [_fit_command(each, n, options) for each in by_model for n in range(len(each))]
        write_report(results, options.html, commands)
    console.show(CheckReport(1, results, errors, failures), _blocks(by_model, failures, options))
    if errors:
        retry = _check_command(errors[0].model, options.target or (), options)
        problems = (block for error in errors for block in problem(_cause(error), error.next_step))
        console.warn([*problems, Command("Then:", retry)])
        return Status.BAD_INPUT
    refused = options.target and any(_is_refused(result, options) for result in results)
    return Status.NO if failures or refused else Status.DONE


def _outcomes(options: Namespace, console: Console) -> list[Outcome]:
    if len(options.models) == 1:
        return [_check(options, options.models[0])]
    # A mistake here is no model's.
    checkers_for(options.target, options.precision, options.deny, options.device)
    return check_each(partial(_check, options), options.models, console.progress)


def _check(options: Namespace, model: str) -> list[CheckResult]:
    targets: list[str] | None = options.target
    return check(
        model,
        targets,
        precision=options.precision,
        device=options.device,
        deny=options.deny,
        detailed=bool(targets or options.html),
        state=states(options),
        explain=options.explain,
        **pinning(options),
        **decoding(options),
    )


def _cause(error: Unreadable) -> str:
    return error.cause if error.model in error.cause else f"{error.model}: {error.cause}"


def _is_refused(result: CheckResult, options: Namespace) -> bool:
    """Gates say how much may stay on the host. Nothing excuses a wrong result."""
    has_gates = options.max_stages is not None or options.min_share is not None
    return "wrong" in result.verdicts if has_gates else result.obstacles > 0


def _blocks(
    by_model: Sequence[list[CheckResult]], failures: Sequence[str], options: Namespace
) -> Iterator[Block]:
    for results in by_model:
        if len(results) > 1:
            yield from check_summary.comparison(results, options.verbose)
        if options.explain:
            for result in results:
                yield from explanation(result.explanation, result.target, options.verbose)
        elif options.target or len(results) == 1:
            for result in results:
                yield from check_summary.detail(result, options.verbose)
        yield from check_summary.open_shapes(results[0], options.verbose)
    yield from gate_blocks(failures)
    if by_model:
        if options.html:
            yield Paragraph(["Wrote ", Span(str(options.html), "name")])
        yield Command("Next:", _next_command(by_model, options))


def _next_command(by_model: Sequence[list[CheckResult]], options: Namespace) -> str:
    """From the comparison to the most promising target, and from there to `fit`."""
    results = max(by_model, key=lambda results: any(result.obstacles for result in results))
    best = ranking(results)[0]
    if options.target:
        return _fit_command(results, best, options)
    return _check_command(results[best].model, [results[best].target], options)


def _fit_command(results: Sequence[CheckResult], index: int, options: Namespace) -> str:
    """The target is named as it was given, which may be as a file."""
    target = options.target[index] if options.target else results[index].target
    return check_summary.fit_command(results[index], target, _repeated(options))


def _check_command(model: str, targets: Sequence[str], options: Namespace) -> str:
    flags = [word for target in targets for word in ("-t", target)]
    return shell.join(["opfit", "check", model, *flags, *_repeated(options)])


def _repeated(options: Namespace) -> list[str]:
    return [*["--config", str(options.config)] * bool(options.config), *repeated(options)]
