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
from opfit.api.loading import (
    Pinning,
    images_for,
    load_pinned,
    pinned_inputs,
    samples_for,
    states_of,
)
from opfit.errors import OpfitError
from opfit.evaluation.state import States, possible_states
from opfit.formats.onnx.load import Model
from opfit.formats.onnx.pins import Pins, require_static
from opfit.formats.onnx.source import ModelLike
from opfit.ir.graph import OPAQUE, Graph, Value
from opfit.pipeline.parts import Part, Settings
from opfit.pipeline.sharing import Loan
from opfit.results.fit import FitResult
from opfit.results.plan import Plan, PlanPadding
from opfit.samples.images import ImageOptions, is_image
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
    sizes, inputs = choices(pinning), pinning.get("inputs")
    is_plain = len(sizes) == 1 and not (tokenizer and is_text(inputs))
    opened = load_pinned(model, state, **_with(pinning, sizes[0], inputs if is_plain else None))
    others = (pinned_inputs(model, **_with(pinning, each, None)) for each in sizes)
    declared = [dict(opened.graph.inputs)] if is_plain else list(others)
    given = [
        _tokenized(each, tokenizer, declared) if tokenizer and is_text(each) else each
        for each in (inputs, calibration)
    ]
    if is_plain and (
        calibration is None or all(x.static or x.dtype == OPAQUE for x in declared[0].values())
    ):
        require_static(opened.graph.inputs)
        return Blueprint(opened, [_part(opened, given, pinning, state)])

    images = images_for(opened, pinning.get("images"))
    ragged = [None if x is None else _read_any_size(x, declared, images, state) for x in given]
    shown = next((each.shapes for each in ragged if each), {})
    completed = (_with(pinning, _completed(each, shown), None) for each in declared)
    models = [load_pinned(model, state, **each) for each in completed]
    if len(models) == 1:
        return Blueprint(models[0], [_part(models[0], given, pinning, state)])
    models.sort(key=lambda each: sum(x.size for x in each.graph.inputs.values()))
    return _variants(models, given, ragged, pinning, state)


def _part(model: Model, given: Sequence[Any], pinning: Pinning, state: States | None) -> Part:
    states, images = states_of(model, state), pinning.get("images")
    samples, calibration = (
        None if each is None else samples_for(model, each, images, states.values())
        for each in given
    )
    return Part("", model, samples, calibration, states)


def _variants(
    models: Sequence[Model],
    given: Sequence[Any],
    ragged: Sequence[Samples | None],
    pinning: Pinning,
    state: States | None,
) -> Blueprint:
    """Pictures are read at each variant's size, and arrays are brought to it."""
    from opfit.specialize.padding import find_padding, has_mask  # Late: it starts onnxruntime.

    arrays = [None if x is None or any(map(is_image, x.files[:1])) else x for x in ragged]
    pictures = [None if read else each for each, read in zip(given, arrays)]
    names, is_masked = _names([model.graph for model in models]), has_mask(models[0].graph)
    parts, warnings = [], []
    for name, model in zip(names, models):
        part = _part(model, pictures, pinning, state)
        samples, calibration = (x and _at_size(x, model.graph, is_masked) for x in arrays)
        if calibration and arrays[1] and calibration.shapes != arrays[1].shapes and not is_masked:
            warnings.append(f"The samples were cut or repeated to the size of variant {name}.")
        loan = None if model is models[-1] else Loan(names[-1])
        samples, calibration = samples or part.samples, calibration or part.calibration
        parts.append(replace(part, name=name, samples=samples, calibration=calibration, loan=loan))
    return _Sizes(models[-1], parts, (), find_padding(models), warnings)


def choices(pinning: Pinning) -> list[Pins]:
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
    found = [
        Pins(
            {name: each[index % len(each)] for name, each in shapes.items()}, dict(zip(dims, sizes))
        )
        for index in range(max(counts, default=1))
        for sizes in itertools.islice(itertools.product(*dims.values()), _MOST_VARIANTS + 1)
    ]
    if not 0 < len(found) <= _MOST_VARIANTS:
        raise OpfitError(f"A folder holds 1 to {_MOST_VARIANTS} variants.", "Give fewer sizes.")
    return found


def _with(pinning: Pinning, pins: Pins, inputs: Any) -> Pinning:
    return {**pinning, "shapes": pins.shapes, "dims": pins.dims, "inputs": inputs}


def _read_any_size(
    given: Any,
    declared: Sequence[Mapping[str, Value]],
    images: ImageOptions | None,
    state: States | None,
) -> Samples:
    """Along an open first axis lie samples of one each, unless the arrays only fit as batches."""
    dims = {name: _common([each[name].dims for each in declared]) for name in declared[0]}
    ones = {
        k: (1, *x[1:]) if x and len(x) > 1 and type(x[0]) is not int else x for k, x in dims.items()
    }

    def read(shapes: Mapping[str, tuple[Any, ...] | None]) -> Samples:
        inputs = {name: Value(x.dtype, shapes[name]) for name, x in declared[0].items()}
        return read_samples(
            given, inputs, images, states=possible_states(inputs, state), ragged=True
        )

    try:
        return read(ones)
    except OpfitError:
        return read(dims)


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
