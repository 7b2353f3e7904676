"""Reading a model of either format, with its inputs pinned, and samples for it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack

from msgspec.structs import replace

from opfit.analysis.finite import guarded_inputs
from opfit.errors import OpfitError
from opfit.evaluation.state import States, find_states, possible_states
from opfit.formats.hub import resolve
from opfit.formats.onnx.load import Model, declared_inputs, load
from opfit.formats.onnx.pins import Pins, pin
from opfit.formats.onnx.source import ModelLike, is_tflite, open_model
from opfit.ir.graph import Value
from opfit.samples.frames import Frames, for_input, is_in_colour
from opfit.samples.images import ImageOptions
from opfit.samples.reader import Samples, read_samples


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
