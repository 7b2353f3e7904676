"""`opfit ops`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from opfit.cli.console import Console
from opfit.cli.status import Status
from opfit.errors import OpfitError, suggest
from opfit.report import tables
from opfit.report.document import Paragraph, Span
from opfit.report.units import counted
from opfit.targets.catalog import builtin_names, load_target, names, operators
from opfit.targets.schema import Target


def execute(options: Namespace, console: Console) -> Status:
    targets = [load_target(given) for given in options.target or builtin_names()]
    if options.examples:
        return _write_examples(targets, options, console)
    name, search = options.operator, options.search
    found = {target.name: operators(target, name, search) for target in targets}
    if name and not any(found.values()):
        _refuse_misspelling(name, targets)
    if search:
        blocks = tables.search_results(found, search, options.verbose)
    elif name:
        blocks = tables.one_operator(found, options.verbose)
    else:
        blocks = tables.operator_lists(found, options.verbose)
    console.show([info for infos in found.values() for info in infos], blocks)
    return Status.DONE


def _refuse_misspelling(name: str, targets: Sequence[Target]) -> None:
    """A name that some other target knows is no mistake: the answer is that these lack it."""
    everywhere = [*targets, *map(load_target, builtin_names())]
    known = {each for target in everywhere for key in target.ops for each in names(target, key)}
    if name.casefold() not in map(str.casefold, known):
        raise OpfitError(f"No target has an operator {name!r}.", suggest(name, sorted(known)))


def _write_examples(targets: Sequence[Target], options: Namespace, console: Console) -> Status:
    from opfit.examples import write_examples  # Late: it imports onnx.
    from opfit.session import RunError

    if options.operator or options.search:
        raise OpfitError("--examples covers a whole table.", "Leave out the operator and --search.")
    root: Path = options.examples
    written = {}
    for done, target in enumerate(targets):
        console.progress("Writing examples", done, len(targets))
        folder = root / Path(target.name).name if len(targets) > 1 else root
        try:
            written[str(folder)] = [str(path) for path in write_examples(target, folder)]
        except RunError as error:  # The newest operators need the newest runtime.
            cause = f"This onnxruntime cannot run an example: {error}"
            raise OpfitError(cause, "Upgrade onnxruntime, in an environment apart.") from None
    lines = (
        Paragraph([f"Wrote {counted(len(files), 'model')} to ", Span(folder, "name")])
        for folder, files in written.items()
    )
    console.show(written, lines)
    return Status.DONE
