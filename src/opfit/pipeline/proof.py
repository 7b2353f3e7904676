"""Writing stages that are proved to match the original, dropping any rewrite that breaks them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from opfit.analysis.idioms import mark_idioms
from opfit.folder.writer import write_stages
from opfit.formats.onnx.load import load
from opfit.ir.graph import Graph
from opfit.legalize.pricing import TAKEN
from opfit.pipeline.build import Arrangement
from opfit.pipeline.summary import applied_names
from opfit.progress import Progress
from opfit.results.verification import Verification
from opfit.targets.legality import LegalityChecker
from opfit.verify.verifier import Verifier

_MAX_BLAMED = 5


@dataclass(frozen=True, slots=True)
class Proof:
    """The last arrangement tried, its files, and how they did."""

    arrangement: Arrangement
    files: Sequence[Path] = ()
    failure: str | None = None
    verification: Verification | None = None
    approximation: Verification | None = None
    blamed: tuple[str, ...] = ()


def prove(
    arrange_without: Callable[[Collection[str]], Arrangement],
    verifying: Future[Verifier] | None,
    checker: LegalityChecker,
    folder: Path,
    progress: Progress,
    inexact: Collection[str],
) -> Proof:
    """Where no single rewrite is to blame, the last resort is to do without all of `inexact`."""
    blamed: tuple[str, ...] = ()
    dropped: Collection[str] = ()
    while True:
        progress("Rewriting", 0, 0)
        found = arrange_without([*blamed, *dropped])
        verifier = verifying.result() if verifying else None  # It may refuse the model.
        if not found.is_placed:
            return Proof(
                found, failure="Nothing could be placed on the accelerator.", blamed=blamed
            )
        progress("Writing", 0, 0)
        files = write_stages(folder, found.graph, found.stages, checker.target)
        if verifier is None:
            return Proof(found, files)
        progress("Verifying", 0, 0)
        exact = _compare(verifier, found, files)
        if exact.passed:
            approximation = verifier.compare(files) if found.approximated else None
            failure = _refused_as_written(found, files, checker)
            return Proof(found, files, failure, exact, approximation, blamed)
        progress("Finding the rewrite to blame", 0, 0)
        may_search = len(blamed) < _MAX_BLAMED and not dropped
        if may_search and (culprit := _culprit(found, arrange_without, verifier, blamed)):
            blamed = (*blamed, culprit)
        elif not dropped and (suspects := [n for n in applied_names(found) if n in inexact]):
            blamed, dropped = (*blamed, *suspects), inexact
        else:
            return Proof(found, files, exact.failure, exact, None, blamed)


def _compare(
    verifier: Verifier, found: Arrangement, stages: Sequence[Path | Graph]
) -> Verification:
    """The exact rewrites alone: those before the approximate ones, and those after."""
    if found.approximated is None:
        return verifier.compare(stages)
    before, after = found.approximated
    first = verifier.compare([before])
    return verifier.compare(stages, reference=after) if first.passed else first


def _culprit(
    found: Arrangement,
    arrange_without: Callable[[Collection[str]], Arrangement],
    verifier: Verifier,
    blamed: Collection[str],
) -> str | None:
    from opfit.pipeline.bisection import blame  # Late: few runs get here.

    def passes_without(names: Collection[str]) -> bool:
        other = arrange_without([*blamed, *names])
        return _compare(verifier, other, [other.graph]).passed

    names = [name for name in applied_names(found) if name not in blamed]
    return blame(found.applications, names, passes_without, verifier.floor)


def _refused_as_written(
    found: Arrangement, files: Sequence[Path], checker: LegalityChecker
) -> str | None:
    """The same check that a user would run, on the accelerator stages as they lie on disk."""
    for stage, file in zip(found.stages, files):
        if stage.device == "accelerator":
            graph = load(file).graph
            mark_idioms(graph)
            for node in graph.nodes:
                if checker.assess(node).verdict not in TAKEN:
                    return f"The target refuses node {node.name!r} ({node.op}) as it was written."
    return None
