"""`check`: every obstacle between a model and a target, in one run."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict, Unpack, overload

from opfit.analysis.idioms import mark_idioms
from opfit.analysis.shape_arithmetic import mark_pending
from opfit.api.diagnostics import Diagnostics
from opfit.errors import OpfitError, suggest
from opfit.formats.hub import resolve
from opfit.formats.onnx.load import Model, declared_inputs, load
from opfit.formats.onnx.pins import Pins
from opfit.formats.onnx.source import ModelLike, open_model
from opfit.ir.graph import OPAQUE, Graph
from opfit.partition.stages import Stage, partition
from opfit.partition.summary import summarize
from opfit.results.check import CheckResult
from opfit.samples.images import ImageOptions
from opfit.samples.reader import read_samples
from opfit.targets.catalog import TargetLike, builtin_names, load_target
from opfit.targets.legality import LegalityChecker
from opfit.verify.diagnosis import blaming_a_broken_model


class Pinning(TypedDict, total=False):
    """The ways to fix a model's inputs."""

    shapes: Mapping[str, Sequence[int]] | None
    dims: Mapping[str, int] | None
    values: Mapping[str, Any] | None
    inputs: Any
    """Real inputs, which fix the shapes that are still open."""
    images: ImageOptions | None


@overload
def check(
    model: ModelLike,
    target: TargetLike,
    *,
    precision: str | None = None,
    deny: Collection[str] = (),
    detailed: bool | None = None,
    **pinning: Unpack[Pinning],
) -> CheckResult: ...
@overload
def check(
    model: ModelLike,
    target: list[Any] | tuple[TargetLike, ...] | None = None,
    *,
    precision: str | None = None,
    deny: Collection[str] = (),
    detailed: bool | None = None,
    **pinning: Unpack[Pinning],
) -> list[CheckResult]: ...
def check(
    model: ModelLike,
    target: Any = None,
    *,
    precision: str | None = None,
    deny: Collection[str] = (),
    detailed: bool | None = None,
    **pinning: Unpack[Pinning],
) -> CheckResult | list[CheckResult]:
    """Judge a model's own nodes on one target, on a list of them, or on all the built-in ones.

    `detailed` results have a record of every node and, on named targets, the rewrites that cure
    each cause. They take longer, so that is the default only where targets are named.
    """
    several = target is None or isinstance(target, list | tuple)
    checkers = checkers_for(target if several else [target], precision, deny)
    detailed = target is not None if detailed is None else detailed
    cures = detailed and target is not None
    loaded = load_pinned(model, **pinning)
    graph = loaded.graph
    name = model if isinstance(model, str) else loaded.source.name
    with blaming_a_broken_model(loaded):
        mark_idioms(graph)
        mark_pending(graph)
        results = [
            _result(name, loaded.node_count, Diagnostics(graph, checker), None, detailed, cures)
            for checker in checkers
        ]
    return results if several else results[0]


def check_graph(
    name: str,
    graph: Graph,
    node_count: int,
    checker: LegalityChecker,
    stages: Sequence[Stage] | None = None,
) -> CheckResult:
    """The check of a graph with pinned shapes, without cures. `stages` replaces the partition."""
    mark_idioms(graph)
    return _result(name, node_count, Diagnostics(graph, checker), stages, records=True, cures=False)


def checkers_for(
    targets: Sequence[TargetLike] | None, precision: str | None, deny: Collection[str]
) -> list[LegalityChecker]:
    """A judge for each target given, or else for each built-in one that has the precision."""
    if targets is not None:
        return [LegalityChecker(load_target(target), precision, deny) for target in targets]
    builtins = [load_target(name) for name in builtin_names()]
    able = [t for t in builtins if precision is None or precision.lower() in t.precisions]
    if not able:
        known = [name for target in builtins for name in target.precisions]
        raise OpfitError(f"No target has {precision!r}.", suggest(str(precision), known))
    return [LegalityChecker(target, precision, deny) for target in able]


def load_pinned(model: ModelLike, **pinning: Unpack[Pinning]) -> Model:
    """Read a model, with as many of its inputs fixed as the user asked for."""
    if unknown := sorted(pinning.keys() - Pinning.__annotations__.keys()):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    source = open_model(resolve(model))
    values, sample_shapes = pinning.get("values") or {}, {}
    if (inputs := pinning.get("inputs")) is not None:
        needed = {name: v for name, v in declared_inputs(source).items() if name not in values}
        sample_shapes = dict(read_samples(inputs, needed, pinning.get("images")).shapes)
    shapes, dims = pinning.get("shapes") or {}, pinning.get("dims") or {}
    return load(source, Pins(shapes, dims, values, sample_shapes))


def _result(
    name: str,
    node_count: int,
    diagnostics: Diagnostics,
    stages: Sequence[Stage] | None,
    records: bool,
    cures: bool,
) -> CheckResult:
    graph, checker = diagnostics.graph, diagnostics.checker
    if stages is None:
        stages = partition(graph, diagnostics.refused())
    tensors = {name: value for name, value in graph.inputs.items() if value.dtype != OPAQUE}
    return CheckResult(
        model=name,
        target=checker.target.name,
        precision=checker.precision,
        node_count=node_count,
        open_inputs={name: value.dims for name, value in tensors.items() if not value.static},
        placement=summarize(stages, diagnostics.assessments, records),
        verdicts=diagnostics.verdicts(),
        causes=diagnostics.causes(cures),
        findings=diagnostics.findings(),
        notes=diagnostics.notes(),
    )
