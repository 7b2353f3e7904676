"""`check`: every obstacle between a model and a target, in one run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

from msgspec.structs import replace

from opfit.analysis.finite import guarded_inputs
from opfit.analysis.work import NO_SIZES, is_counted
from opfit.errors import OpfitError, suggest
from opfit.evaluate.state import States, find_states, possible_states
from opfit.formats.hub import resolve
from opfit.formats.onnx.load import Model, declared_inputs, load
from opfit.formats.onnx.pins import Pins, pin, require_static
from opfit.formats.onnx.source import ModelLike, is_tflite, open_model
from opfit.formats.onnx.validity import misstates_its_kernel
from opfit.ir.graph import OPAQUE, Value
from opfit.pipeline.diagnostics import Cures, Diagnostics
from opfit.pipeline.own_scales import at_own_precision
from opfit.results.check import CheckResult
from opfit.results.explanation import Explanation
from opfit.samples.frames import Frames, for_input, is_in_colour
from opfit.samples.images import ImageOptions
from opfit.samples.reader import Samples, read_samples
from opfit.targets.catalog import TargetLike, builtin_names, load_target
from opfit.targets.legality import LegalityChecker
from opfit.targets.schema import Target
from opfit.verify.diagnosis import blaming_a_broken_model

_MISSTATED = "Its kernel_shape contradicts its weights."


class Pinning(TypedDict, total=False):
    """The ways to fix a model's inputs."""

    shapes: Mapping[str, Sequence[int]] | None
    dims: Mapping[str, int] | None
    values: Mapping[str, Any] | None
    inputs: Any
    """Real inputs, which fix the shapes that are still open."""
    images: ImageOptions | None
    input_format: str | None
    """With "uint8-nhwc" the image input takes raw frames, and `images` moves into the model."""
    signature: str | None
    """Which of a TFLite file's signatures to read."""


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


def states_of(model: Model, given: States | None) -> States:
    """A file's own variables are state, whatever else is."""
    return {**find_states(model.graph, given), **model.states}


def images_for(model: Model, given: ImageOptions | None) -> ImageOptions | None:
    """How a picture becomes the input of the model as it was loaded."""
    options, inputs = given or ImageOptions(), model.graph.inputs
    if model.preprocessing:
        return ImageOptions(options.resize, layout="nhwc")
    fed = [x for name, x in inputs.items() if name not in model.states.values()]
    own = for_input(model.graph, fed[0], options) if len(fed) == 1 else options
    is_meant = given or (own is not options and is_in_colour(fed[0], options))
    return own if is_meant else None


def samples_for(
    model: Model, given: Any, images: ImageOptions | None, states: Collection[str] = ()
) -> Samples:
    guarded = guarded_inputs(model.graph)
    names = [name for name, value in model.graph.inputs.items() if value in guarded]
    images, states = images_for(model, images or ImageOptions()), [*states, *model.states.values()]
    return read_samples(given, model.graph.inputs, images, may_hold_nan=names, states=states)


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


def load_pinned(model: ModelLike, state: States | None = None, **pinning: Unpack[Pinning]) -> Model:
    """Read a model, with as many of its inputs fixed as the user asked for."""
    opened = _Opened(model, pinning)
    if (inputs := pinning.get("inputs")) is not None:
        needed, frames = opened.fed(opened.declared), opened.frames
        images = ImageOptions(layout="nhwc") if frames else pinning.get("images")
        shapes = read_samples(inputs, needed, images, states=possible_states(needed, state)).shapes
        opened.pins = replace(
            opened.pins, sample_shapes=frames.own_shapes(shapes) if frames else shapes
        )
    loaded = opened.load(opened.pins)
    return opened.frames.taken_by(loaded) if opened.frames else loaded


def pinned_inputs(model: ModelLike, **pinning: Unpack[Pinning]) -> dict[str, Value]:
    """The inputs that the user must feed, as the options fix them, without reading the nodes."""
    opened = _Opened(model, pinning)
    return opened.fed(opened.pin(opened.pins))


class _Opened:
    """A model of either format, with the user's pins in terms of its own inputs."""

    def __init__(self, model: ModelLike, pinning: Pinning) -> None:
        if unknown := sorted(pinning.keys() - Pinning.__annotations__.keys()):
            raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
        shapes, values = pinning.get("shapes") or {}, pinning.get("values") or {}
        self.pins = Pins(shapes, pinning.get("dims") or {}, values)
        self.frames: Frames | None = None
        self.load: Callable[[Pins], Model]
        self.pin: Callable[[Pins], dict[str, Value]]
        model, signature = resolve(model), pinning.get("signature")
        if is_tflite(model):
            from opfit.formats.tflite import load as tflite  # Late: ONNX needs none of it.

            entry = tflite.open_entry(Path(model), signature)
            self.declared = tflite.declared_inputs(entry, self.pins)
            self.load, self.pin = partial(tflite.load, entry), partial(tflite.pinned_inputs, entry)
        else:
            self.declared = declared_inputs(source := open_model(model))
            self.load, self.pin = partial(load, source), partial(pin, self.declared)
            if signature is not None:
                raise OpfitError("Only a TFLite model has signatures.", "Leave out --signature.")
        if (input_format := pinning.get("input_format")) is not None:
            self.frames = Frames(input_format, self.fed(self.declared), pinning.get("images"))
            self.pins = replace(self.pins, shapes=self.frames.own_shapes(shapes))

    def fed(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        needed = {k: x for k, x in inputs.items() if k not in self.pins.values and not x.constant}
        return self.frames.declared(needed) if self.frames else needed
