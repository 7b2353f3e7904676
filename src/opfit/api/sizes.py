"""A model at one size or at several, each with its samples."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from opfit.analysis.input_roles import role_of
from opfit.api.blueprint import Blueprint
from opfit.api.check import Pinning, images_for, load_pinned, samples_for, states_of
from opfit.errors import OpfitError
from opfit.evaluate.state import States, possible_states
from opfit.formats.onnx.load import Model
from opfit.formats.onnx.pins import Pins, pin, require_static
from opfit.formats.onnx.source import ModelLike
from opfit.ir.graph import Graph, Value
from opfit.pipeline.parts import Part, Settings
from opfit.pipeline.sharing import Loan
from opfit.results.fit import FitResult
from opfit.results.plan import Plan, PlanPadding
from opfit.samples.images import is_image
from opfit.samples.reader import Sample, Samples, read_samples
from opfit.samples.text import Tokenizer, is_text, text_samples, tokens_input
from opfit.samples.windows import resized

_MOST_VARIANTS = 16


@dataclass(frozen=True)
class _Sizes(Blueprint):
    padding: PlanPadding | None = None
    warnings: Sequence[str] = ()

    def described(self, plan: Plan) -> Plan:
        by_name = [
            zip(*(getattr(v, side) for v in plan.variants)) for side in ("inputs", "outputs")
        ]
        inputs, outputs = (
            tuple(structs.replace(all_[0], shape=_common([x.shape for x in all_])) for all_ in side)
            for side in by_name
        )
        return structs.replace(plan, inputs=inputs, outputs=outputs, padding=self.padding)

    def checked(self, result: FitResult, folder: Path, plan: Plan, settings: Settings) -> FitResult:
        return structs.replace(result, warnings=(*result.warnings, *self.warnings))


def sized(
    model: ModelLike,
    pinning: Pinning,
    calibration: Any,
    tokenizer: Tokenizer | None,
    state: States | None,
) -> Blueprint:
    choices, given = _choices(pinning), [pinning.get("inputs"), calibration]
    if len(choices) == 1 and not (tokenizer and any(map(is_text, given))):
        showing = next((each for each in given if each is not None), None)
        loaded = _load(model, pinning, choices[0], state, showing)
        states = states_of(loaded, state)
        samples = [_read(loaded, each, pinning, states) for each in given]
        return Blueprint(loaded, [Part("", loaded, samples[0], samples[1], states)])

    opened = load_pinned(model, **_with(pinning, Pins(), None))
    declared = [pin(opened.graph.inputs, choice) for choice in choices]
    if tokenizer:
        given = [_tokenized(x, tokenizer, declared) if is_text(x) else x for x in given]
    ragged = [None if x is None else _read_any_size(opened, x, pinning, state) for x in given]
    shown = next((each.shapes for each in ragged if each), {})
    models = [_load(model, pinning, _completed(each, shown), state, None) for each in declared]
    models.sort(key=lambda each: sum(x.size for x in each.graph.inputs.values()))
    names, parts, warnings = _names([each.graph for each in models]), [], []
    from opfit.specialize.padding import find_padding, has_mask  # Late: it starts onnxruntime.

    is_masked = has_mask(models[0].graph)
    for name, loaded in zip(names, models):
        states, graph = states_of(loaded, state), loaded.graph
        samples = [
            _read(loaded, x, pinning, states)
            if any_size and any(map(is_image, any_size.files[:1]))
            else any_size and _at_size(any_size, graph, is_masked)
            for x, any_size in zip(given, ragged)
        ]
        is_changed = any(a and b and a.shapes != b.shapes for a, b in zip(ragged, samples))
        if (
            is_changed
            and not is_masked
            and not any(map(is_image, (*filter(None, samples),)[0].files))
        ):
            warnings.append(f"The samples were cut or repeated to the size of variant {name}.")
        loan = None if loaded is models[-1] else Loan(names[-1])
        parts.append(Part(name, loaded, samples[0], samples[1], states, loan=loan))
    if len(models) == 1:
        return Blueprint(models[0], [replace(parts[0], name="")])
    return _Sizes(models[-1], parts, (), find_padding(models), warnings)


def _choices(pinning: Pinning) -> list[Pins]:
    """Every combination of the dimensions' sizes. Repeated shapes go together in their order."""
    dims: dict[str, list[Any]] = {
        name: [*dict.fromkeys(sizes)] if isinstance(sizes, Sequence) else [sizes]
        for name, sizes in (pinning.get("dims") or {}).items()
    }
    shapes: dict[str, list[Any]] = {
        name: [*given] if any(map(np.ndim, given)) else [given]
        for name, given in (pinning.get("shapes") or {}).items()
    }
    counts = {len(each) for each in shapes.values()} - {1}
    if len(counts) > 1:
        raise OpfitError(
            f"--shape gives one input {min(counts)} shapes and another {max(counts)}.",
            "Give each input one shape, or one for each variant.",
        )
    choices = [
        Pins(
            {name: each[index % len(each)] for name, each in shapes.items()}, dict(zip(dims, sizes))
        )
        for index in range(max(counts, default=1))
        for sizes in itertools.islice(itertools.product(*dims.values()), _MOST_VARIANTS + 1)
    ]
    if not 0 < len(choices) <= _MOST_VARIANTS:
        raise OpfitError(f"A folder holds 1 to {_MOST_VARIANTS} variants.", "Give fewer sizes.")
    return choices


def _with(pinning: Pinning, pins: Pins, inputs: Any) -> Pinning:
    return {**pinning, "shapes": pins.shapes, "dims": pins.dims, "inputs": inputs}


def _load(
    model: ModelLike, pinning: Pinning, pins: Pins, state: States | None, inputs: Any
) -> Model:
    loaded = load_pinned(model, state, **_with(pinning, pins, inputs))
    require_static(loaded.graph.inputs)
    return loaded


def _read(model: Model, given: Any, pinning: Pinning, states: States) -> Samples | None:
    if given is None:
        return None
    return samples_for(model, given, pinning.get("images"), states.values())


def _read_any_size(model: Model, given: Any, pinning: Pinning, state: States | None) -> Samples:
    inputs, images = model.graph.inputs, images_for(model, pinning.get("images"))
    return read_samples(given, inputs, images, states=possible_states(inputs, state), ragged=True)


def _tokenized(path: Any, tokenizer: Tokenizer, declared: Sequence[Mapping[str, Value]]) -> Any:
    name = tokens_input(declared[0])
    lengths = [size for each in declared if type(size := (each[name].dims or ())[1]) is int]
    return text_samples(path, tokenizer, declared[0], lengths)


def _completed(declared: Mapping[str, Value], shown: Mapping[str, Sequence[int]]) -> Pins:
    """The sizes that are still open are those of the samples."""
    shapes = {}
    for name, value in declared.items():
        if name in shown:
            dims = value.dims or [None] * len(shown[name])
            shapes[name] = [d if type(d) is int else size for d, size in zip(dims, shown[name])]
        elif value.static:
            shapes[name] = list(value.shape)
    require_static({name: value for name, value in declared.items() if name not in shapes})
    return Pins(shapes)


def _at_size(samples: Samples, graph: Graph, is_masked: bool) -> Samples:
    """Cut off, or else padded where a mask can say so and repeated where not."""
    roles = {name: role_of(graph, value) for name, value in graph.inputs.items()}
    longest = {
        name: role.limit - 1 for name, role in roles.items() if role.is_length and role.limit
    }

    def change(sample: Sample) -> Sample:
        sample = {k: resized(x, graph.inputs[k].shape, not is_masked) for k, x in sample.items()}
        return sample | {name: sample[name].clip(max=most) for name, most in longest.items()}

    return samples.changed(change)


def _names(graphs: Sequence[Graph]) -> list[str]:
    """By the sizes in which the variants differ."""
    sizes = [[size for x in graph.inputs.values() for size in x.shape] for graph in graphs]
    columns = dict.fromkeys(column for column in zip(*sizes) if len(set(column)) > 1)
    names = [f"size-{'x'.join(str(column[i]) for column in columns)}" for i in range(len(graphs))]
    if len(set(names)) < len(names):
        raise OpfitError("The same sizes are given twice.", "Give each variant once.")
    return names


def _common(shapes: Sequence[tuple[Any, ...] | None]) -> tuple[Any, ...] | None:
    if None in shapes or len({len(shape or ()) for shape in shapes}) > 1:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*filter(None, shapes)))
