"""Compiling a model: run the passes, verify, quantize, and try again where that can help."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from opfit.folder.writer import write_stages
from opfit.formats.onnx.load import Model, load
from opfit.ir.graph import Graph
from opfit.pipeline.pass_manager import Build, Context
from opfit.pipeline.passes import EQUALIZATION, LEGALIZATION, NORMALIZATION
from opfit.pipeline.placement import PartitionedGraph, inflated_stages, lowered_in_vain, place
from opfit.progress import Progress, silent
from opfit.results.explanation import Attempt
from opfit.results.quantization import Quantization
from opfit.results.verification import Verification
from opfit.targets.legality import LegalityChecker

if TYPE_CHECKING:
    from opfit.quantize.driver import Quantized
    from opfit.verify.verifier import Verifier


class Job(Struct, frozen=True):
    """What stays the same from one attempt to the next."""

    model: Model
    folder: Path | None = None
    """Where the stage files go. With none, compiling ends once the nodes are placed."""
    verifier: Future[Verifier] | None = None
    unquantized: LegalityChecker | None = None
    """At the narrow float in which the device will run float stages, if it does."""
    min_sqnr: float = 20.0
    progress: Progress = silent
    part: str = ""
    """What the files are named after, where the folder has several parts."""


@dataclass(frozen=True, slots=True)
class Compiled:
    """One attempt, as far as it got."""

    context: Context
    build: Build
    placed: PartitionedGraph
    files: Sequence[Path] = ()
    verification: Verification | None = None
    approximation: Verification | None = None
    refused_as_written: str | None = None
    quantized: Quantized | None = None
    unquantized: Quantization | None = None
    blamed: tuple[str, ...] = ()
    earlier_attempts: Sequence[Attempt] = ()
    """For the explained node, where a retry then left it as written."""

    @property
    def accuracy(self) -> Quantization | None:
        return self.quantized.report if self.quantized else self.unquantized


@dataclass(frozen=True, slots=True)
class Retry:
    """What to change for the next attempt."""

    context: Context
    as_written: Mapping[str, str] = field(default_factory=dict)
    """Nodes that end on the host anyway, and so are not to be lowered, each with the reason."""
    blamed: tuple[str, ...] = ()
    earlier_attempts: Sequence[Attempt] = ()


def compile_model(job: Job, context: Context) -> Compiled:
    """Each retry skips more, pins more or uses up a single allowance, so the loop ends."""
    normalized: dict[object, Build] = {}
    outcome: Compiled | Retry = Retry(context)
    while isinstance(outcome, Retry):
        job.progress("Rewriting", 0, 0)
        context = outcome.context
        key = context.skip, *context.host, id(context.quantization)
        if key not in normalized:
            normalized = {key: Build(job.model.graph).then(NORMALIZATION, context)}
        outcome = _attempt(job, outcome, normalized[key])
    return outcome


def _attempt(job: Job, retry: Retry, normalized: Build) -> Compiled | Retry:
    context = retry.context.with_host(normalized.host).with_host(retry.as_written)
    build = normalized.then(LEGALIZATION, context)
    placed = place(build.graph, context)
    compiled = Compiled(
        context, build, placed, blamed=retry.blamed, earlier_attempts=retry.earlier_attempts
    )
    if better := _place_better(compiled, retry, normalized.graph):
        return better
    verifier = job.verifier.result() if job.verifier else None  # It may refuse the model.
    config = context.quantization
    if job.folder is None or not placed.places_work or (config and config.lacks_samples):
        return compiled

    if config and config.scheme.needs_calibration:
        build = build.then(EQUALIZATION, context)
        compiled = replace(compiled, build=build, placed=place(build.graph, context))
    job.progress("Writing", 0, 0)
    stages = compiled.placed.stages
    files = write_stages(job.folder, build.graph, stages, context.target.checker.target, job.part)
    compiled = replace(compiled, files=files)
    if verifier:
        job.progress("Verifying", 0, 0)
        compiled = verified(compiled, verifier)
        if compiled.verification and not compiled.verification.passed:
            from opfit.pipeline.bisection import without_culprit  # Late: few runs get here.

            job.progress("Finding the rewrite to blame", 0, 0)
            return without_culprit(job, retry, compiled, verifier) or compiled

    if config or (verifier and job.unquantized):
        from opfit.pipeline.accuracy import more_accurately, with_accuracy

        compiled = with_accuracy(job, compiled, verifier)
        return more_accurately(job, retry, compiled, verifier) or compiled
    return compiled


def _place_better(compiled: Compiled, retry: Retry, normalized: Graph) -> Retry | None:
    placed, context = compiled.placed, retry.context
    if not placed.places_work:
        was_short = any(step.result.went_over_budget for step in compiled.build.steps)
        relaxed = replace(retry, context=replace(context, relaxed_budget=True))
        return relaxed if was_short and not context.relaxed_budget else None
    # What ends up on the host all the same should run there as the user wrote it.
    # That frees budget for other rewrites, which matter only if they add a stage.
    if retry.as_written and not inflated_stages(placed.stages, normalized):
        return None
    in_vain = lowered_in_vain(placed, normalized)
    if in_vain.keys() <= retry.as_written.keys():
        return None
    is_explained = context.explain in in_vain and context.explain not in retry.as_written
    tried = compiled.build.steps[-1].attempts if is_explained else retry.earlier_attempts
    return replace(retry, as_written={**in_vain, **retry.as_written}, earlier_attempts=tried)


def verified(compiled: Compiled, verifier: Verifier) -> Compiled:
    exact = verify_exact_passes(verifier, compiled.build, compiled.files)
    if not exact.passed:
        return replace(compiled, verification=exact)
    is_approximate = any(
        s.changed and s.run.exactness == "approximate" for s in compiled.build.steps
    )
    return replace(
        compiled,
        verification=exact,
        approximation=verifier.compare(compiled.files) if is_approximate else None,
        refused_as_written=_refused_as_written(compiled),
    )


def verify_exact_passes(
    verifier: Verifier, build: Build, stages: Sequence[Path | Graph]
) -> Verification:
    """Those before the approximate pass, and those after it."""
    for step in build.steps:
        if step.changed and step.run.exactness == "approximate":
            first = verifier.compare([step.given])
            return verifier.compare(stages, reference=step.result.graph) if first.passed else first
    return verifier.compare(stages)


def _refused_as_written(compiled: Compiled) -> str | None:
    """The same check that a user would run, on the accelerator stages as they lie on disk."""
    checker = compiled.context.target.checker
    for stage, file in zip(compiled.placed.stages, compiled.files):
        if stage.device == "accelerator":
            for node, found in checker.assess_graph(load(file).graph).items():
                if not found.is_legal:
                    return f"The target refuses node {node.name!r} ({node.op}) as it was written."
    return None
