"""From the last attempt to the result: whether the answer is yes, and what to do next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from opfit import shell
from opfit.analysis.work import Sizes
from opfit.formats.onnx.load import Model
from opfit.formats.onnx.pins import switches
from opfit.ir.graph import Node
from opfit.legalize.lowering import MAX_GROWTH
from opfit.pipeline import summary
from opfit.pipeline.diagnostics import Diagnostics
from opfit.pipeline.driver import Compiled
from opfit.pipeline.passes import approximate
from opfit.pipeline.placement import LEAST_SHARE
from opfit.results.check import CheckResult
from opfit.results.fit import FitResult
from opfit.results.placement import Placement
from opfit.targets.legality import LegalityChecker

_MAX_HOST_SHARE = 0.01


def fit_result(
    name: str,
    directory: Path,
    model: Model,
    compiled: Compiled,
    device: LegalityChecker | None,
    sizes: Sizes,
    explained: Node | None,
    states: Mapping[str, str],
    repeats: Sequence[int | None] = (),
) -> FitResult:
    """`repeats` says how often each stage runs, where some are tiles."""
    checker, placed = compiled.context.target.checker, compiled.placed
    before = Diagnostics(model.graph, checker).result(
        name, model.node_count, None, sizes, cures=summary.cures(compiled, model.graph)
    )
    after = Diagnostics(placed.graph, checker).result(
        name,
        len(placed.graph.nodes),
        placed.stages,
        sizes,
        promoted=_promoted(compiled),
        host_reasons=placed.reasons,
    )
    if repeats:
        after = _repeated(after, compiled, sizes, repeats)
    before, after = (msgspec.structs.replace(each, states=dict(states)) for each in (before, after))
    failure = _failure(compiled, after.placement, f"opfit check {shell.quote(name)}")
    fits = not failure and _fits(before.placement, after.placement)
    return FitResult(
        model=name,
        target=checker.target.name,
        precision=checker.precision,
        arithmetic=device.precision if device else None,
        is_rounded=bool(device and device.scheme),
        directory=None if failure else str(directory),
        failure=failure[0] if failure else None,
        next_step=failure[1] if failure else _next_step(compiled, directory, fits),
        fits=fits,
        before=before,
        after=after,
        work_growth=_work_growth(before.placement, after.placement),
        rewrites=summary.applied_rewrites(compiled),
        host_nodes=summary.host_nodes(compiled),
        blamed=compiled.blamed,
        verification=compiled.verification,
        approximation=compiled.approximation,
        quantization=compiled.quantized.report if compiled.quantized else None,
        unquantized=compiled.unquantized,
        warnings=tuple(summary.warnings(compiled, model.graph)),
        passes=tuple(step.record for step in compiled.build.steps),
        explanation=summary.explanation(compiled, explained) if explained else None,
        kept=(),
    )


def _repeated(
    once: CheckResult, compiled: Compiled, sizes: Sizes, repeats: Sequence[int | None]
) -> CheckResult:
    """With the work, bytes and time of all the tiles, or as a guess if their number is open."""
    placed, changed = compiled.placed, msgspec.structs.replace
    if None in repeats:
        open_ = changed(once.placement, share=None, border_bytes=None, estimated=True)
        return changed(
            once, open_inputs={}, placement=changed(open_, share_by_engine={}), estimate=None
        )
    counts = [count or 1 for count in repeats]
    stages = [stage for stage, count in zip(placed.stages, counts) for _ in range(count)]
    diagnostics = Diagnostics(placed.graph, compiled.context.target.checker)
    total = diagnostics.result("", 0, stages, sizes, promoted=_promoted(compiled))
    placement = changed(
        total.placement,
        stages=tuple(changed(s, macs=s.macs * n) for s, n in zip(once.placement.stages, counts)),
        accelerator_stages=once.placement.accelerator_stages,
        nodes=tuple(changed(x, macs=x.macs * counts[x.stage]) for x in once.placement.nodes),
    )
    estimate = total.estimate
    if estimate and once.estimate:
        estimate = changed(estimate, weight_bytes=once.estimate.weight_bytes)
    return changed(once, open_inputs={}, placement=placement, estimate=estimate)


def _promoted(compiled: Compiled) -> dict[str, str]:
    return compiled.quantized.promoted if compiled.quantized else {}


def _work_growth(before: Placement, after: Placement) -> float:
    is_known = before.macs and not after.estimated
    return after.macs / before.macs - 1 if is_known else 0.0


def _fits(before: Placement, after: Placement) -> bool:
    on_host = sum(stage.macs for stage in after.stages if stage.device == "host")
    return (
        after.accelerator_stages == 1
        and not after.estimated
        and on_host <= _MAX_HOST_SHARE * before.macs
        and _work_growth(before, after) <= MAX_GROWTH
    )


def _failure(compiled: Compiled, after: Placement, check_command: str) -> tuple[str, str] | None:
    """Why the answer is no, if it is, and what to do next."""
    if not compiled.placed.places_work or (after.macs and (after.share or 1) < LEAST_SHARE):
        is_empty = all(stage.device == "host" for stage in compiled.placed.stages)
        amount = "Nothing" if is_empty else "Under 1% of the work"
        return f"{amount} could be placed on the accelerator.", _hint(compiled) or check_command
    if (config := compiled.context.quantization) and config.lacks_samples:
        from opfit.quantize.config import too_few_samples  # Late: a float run never loads it.

        return too_few_samples(len(config.samples or ()), config.repeats)
    if cause := compiled.refused_as_written or (
        compiled.verification and compiled.verification.failure
    ):
        return cause, (
            "Keep the nodes that compute this output on the host with --host PATTERN, or run "
            "again with real --inputs."
        )
    if (
        compiled.quantized
        and not compiled.quantized.report.outputs
        and not compiled.quantized.report.on_probes
    ):
        return (
            "No output varied over the held-out samples, so its accuracy cannot be measured.",
            "Give samples like those that the model will see.",
        )
    if compiled.accuracy and not compiled.accuracy.passed:
        from opfit.pipeline.accuracy import under_the_floor

        return under_the_floor(compiled.accuracy, is_quantized=bool(compiled.quantized))
    return None


def _next_step(compiled: Compiled, directory: Path, does_fit: bool) -> str:
    follow = f"Follow {directory / 'vendor' / 'README.md'}."
    hint = None if does_fit else _hint(compiled)
    return f"{hint} Or: {follow}" if hint else follow


def _hint(compiled: Compiled) -> str | None:
    """Whether a pinned switch, or an approximate rewrite, would free nodes from the host."""
    if names := switches(compiled.placed.graph):
        flag = shell.quote(f"{names[0]}=true")
        return f"Add --value {flag}, or false, to choose one branch of the model's If."
    if (
        compiled.context.approximate
        or approximate.name in compiled.context.skip
        or not compiled.placed.reasons
    ):
        return None
    relaxed = compiled.build.then(
        [approximate], replace(compiled.context, approximate=True, host={})
    )
    added = dict.fromkeys(each.rewrite.name for each in relaxed.steps[-1].result.applications)
    return f"Add --approximate, which allows {' and '.join(added)}." if added else None
