"""`check`: every obstacle between a model and a target, in one run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Unpack, overload

from msgspec.structs import replace

from opfit.analysis.work import NO_SIZES, is_counted
from opfit.api.loading import Pinning, load_pinned, samples_for, states_of
from opfit.errors import OpfitError, suggest
from opfit.formats.onnx.load import Model
from opfit.formats.onnx.pins import require_static
from opfit.formats.onnx.source import ModelLike
from opfit.formats.onnx.validity import misstates_its_kernel
from opfit.ir.graph import OPAQUE
from opfit.pipeline.diagnostics import Cures, Diagnostics
from opfit.pipeline.own_scales import at_own_precision
from opfit.results.check import CheckResult
from opfit.results.explanation import Explanation
from opfit.targets.catalog import TargetLike, builtin_names, load_target
from opfit.targets.legality import LegalityChecker
from opfit.targets.schema import Target
from opfit.verify.diagnosis import blaming_a_broken_model

_MISSTATED = "Its kernel_shape contradicts its weights."


@overload
def check(
    model: ModelLike,
    target: TargetLike,
    *,
    precision: str | None = None,
    device: str | None = None,
    deny: Collection[str] = (),
    detailed: bool | None = None,
    state: Mapping[str, str] | None = None,
    context: int | None = None,
    prefill: int | None = None,
    explain: str | None = None,
    **pinning: Unpack[Pinning],
) -> CheckResult: ...
@overload
def check(
    model: ModelLike,
    target: list[Any] | tuple[TargetLike, ...] | None = None,
    *,
    precision: str | None = None,
    device: str | None = None,
    deny: Collection[str] = (),
    detailed: bool | None = None,
    state: Mapping[str, str] | None = None,
    context: int | None = None,
    prefill: int | None = None,
    explain: str | None = None,
    **pinning: Unpack[Pinning],
) -> list[CheckResult]: ...
def check(
    model: ModelLike,
    target: Any = None,
    *,
    precision: str | None = None,
    device: str | None = None,
    deny: Collection[str] = (),
    detailed: bool | None = None,
    state: Mapping[str, str] | None = None,
    context: int | None = None,
    prefill: int | None = None,
    explain: str | None = None,
    **pinning: Unpack[Pinning],
) -> CheckResult | list[CheckResult]:
    """Check a model's own nodes on one target, on a list of them, or on all the built-in ones.

    `detailed` results have a record of every node, and the rewrites that cure each cause. They
    take longer, so that is the default only where targets are named.
    """
    several = target is None or isinstance(target, list | tuple)
    checkers = checkers_for(target if several else [target], precision, deny, device)
    detailed = target is not None if detailed is None else detailed
    if context is None and prefill is None:
        loaded = load_pinned(model, state, **pinning)
    else:
        from opfit.api.language import prefill_model  # Late: few models are decoders.

        loaded = prefill_model(model, context, prefill, pinning)
    graph = loaded.graph
    if precision is None:
        checkers = [at_own_precision(checker, graph) or checker for checker in checkers]
    name = model if isinstance(model, str) else loaded.source.name
    states = dict(states_of(loaded, state))
    if explain is not None:
        require_static(graph.inputs)
    is_pinned = all(value.static or value.dtype == OPAQUE for value in graph.inputs.values())
    results = []
    with blaming_a_broken_model(loaded):
        sizes = NO_SIZES
        if pinning.get("inputs") is not None and not all(map(is_counted, graph.nodes)):
            from opfit.runtime.observing import measure_sizes  # Late: it starts onnxruntime.

            sizes = measure_sizes(
                graph,
                samples_for(loaded, pinning["inputs"], pinning.get("images"), states.values()),
            )
        for checker in checkers:
            diagnostics, cures, explanation = Diagnostics(graph, checker), None, None
            wants_cures = detailed and is_pinned and diagnostics.has_findings
            if wants_cures or explain is not None:
                cures, explanation = _dry_run(loaded, checker, explain)
            result = diagnostics.result(name, loaded.node_count, None, sizes, detailed, cures)
            notes = (*loaded.notes, *result.notes)
            results.append(replace(result, states=states, explanation=explanation, notes=notes))
    loaded.require_unchanged()
    return results if several else results[0]


def _dry_run(
    model: Model, checker: LegalityChecker, explain: str | None
) -> tuple[Cures, Explanation | None]:
    """The passes of `fit` itself, so that no cure is named that it would not apply."""
    from opfit.pipeline import driver, options, summary  # Late: they bring in every rewrite.

    graph = model.graph
    node = None if explain is None else options.require_node(graph, explain)
    context = options.first_context(graph, checker, options.device_precision(checker, False))
    misstated = dict.fromkeys((n.name for n in graph.nodes if misstates_its_kernel(n)), _MISSTATED)
    context = dataclasses.replace(context, explain=node.name if node else None, host=misstated)
    compiled = driver.compile_model(driver.Job(model), context)
    return summary.cures(compiled, graph), summary.explanation(compiled, node) if node else None


def checkers_for(
    targets: Sequence[TargetLike] | None,
    precision: str | None,
    deny: Collection[str],
    device: str | None,
) -> list[LegalityChecker]:
    """For each target given, or else for each built-in one with the precision and the device."""
    able = [*map(load_target, builtin_names() if targets is None else targets)]
    if targets is None:
        able = _having(able, precision, lambda target: target.precisions)
        able = _having(able, device, lambda target: target.devices)
    return [LegalityChecker(target, precision, deny, device) for target in able]


def _having(
    targets: list[Target], wanted: str | None, names: Callable[[Target], Collection[str]]
) -> list[Target]:
    if wanted is None:
        return targets
    able = [each for each in targets if wanted.casefold() in map(str.casefold, names(each))]
    if not able:
        known = [name for target in targets for name in names(target)]
        raise OpfitError(f"No target has {wanted!r}.", suggest(wanted, known))
    return able
