"""`fit`: from a model to a folder of stages that a target takes, proved to compute the same."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

from opfit.check import Pinning, TargetLike, judge_model, load_pinned
from opfit.fitting import account
from opfit.fitting.arrangement import Arrangement, arrange
from opfit.fitting.proof import prove
from opfit.fitting.selection import chosen_rewrites, pinned_nodes
from opfit.folder.plan import write_plan
from opfit.folder.staging import staged
from opfit.graph.ir import Array
from opfit.graph.pins import require_static
from opfit.graph.source import ModelLike
from opfit.progress import Progress, silent
from opfit.report.html import write_report
from opfit.results.fit import FitResult
from opfit.rewrites.base import Rewrite
from opfit.samples.reader import read_samples
from opfit.targets.catalog import load_target
from opfit.targets.judge import Judge
from opfit.verify.verifier import Verifier


def fit(
    model: ModelLike,
    target: TargetLike,
    output: str | PathLike[str] | None = None,
    *,
    precision: str | None = None,
    calibration: Any = None,
    min_sqnr: float = 20.0,
    ranges: str = "mse",
    metric: Callable[[Mapping[str, Array], Mapping[str, Array]], float] | None = None,
    approximate: bool = False,
    host: Collection[str] = (),
    cut: Collection[str] = (),
    deny: Collection[str] = (),
    skip: Collection[str] = (),
    rewrites: Sequence[Rewrite] = (),
    verify: bool = True,
    progress: Progress = silent,
    **pinning: Unpack[Pinning],
) -> FitResult:
    """Rewrite, cut, verify and write a model for a target. docs/commands.md has the options."""
    judge = Judge(load_target(target), precision, deny)
    loaded = load_pinned(model, **pinning)
    graph, name = loaded.graph, loaded.source.name
    require_static(graph.inputs)
    given = pinning.get("inputs")
    samples = None if given is None else read_samples(given, graph.inputs, pinning.get("images"))
    allowed = [
        r
        for r in chosen_rewrites(rewrites, skip, ())
        if approximate or r.exactness != "approximate"
    ]
    pinned = pinned_nodes(graph, host, cut)
    directory = Path(output or f"{Path(name).stem}-{judge.target.name}")

    def arrange_without(names: Collection[str]) -> Arrangement:
        kept = [rewrite for rewrite in allowed if rewrite.name not in names]
        return arrange(graph, judge, kept, pinned, lambda graph: (graph, {}))

    with staged(directory, [loaded.source.path] if loaded.source.path else []) as out:
        before = judge_model(name, graph, loaded.node_count, judge)
        verifier = Verifier(loaded, samples) if verify else None
        proof = prove(arrange_without, verifier, judge, out.path, progress)
        found = proof.arrangement
        after = judge_model(name, found.graph, len(found.graph.nodes), judge, found.stages)
        result = FitResult(
            model=name,
            target=judge.target.name,
            precision=judge.precision,
            directory=None if proof.failure else str(directory),
            failure=proof.failure,
            next_step=f"opfit run {shlex.quote(str(directory))} --inputs SAMPLES",
            fits=not proof.failure and account.fits(before.placement, after.placement),
            before=before,
            after=after,
            work_growth=account.work_growth(before.placement, after.placement),
            rewrites=account.applied_rewrites(found, allowed, {}),
            host_nodes=account.host_nodes(found),
            blamed=proof.blamed,
            verification=proof.verification,
            approximation=proof.approximation,
            quantization=None,
        )
        if not proof.failure:
            write_plan(out.path, found.graph, found.stages, judge, None, loaded.pinned_values)
            write_report(result, out.path / "report.html")
            out.commit()
    return result
