"""Writing and reading plan.json."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import onnx
from msgspec.structs import asdict, replace

from opfit.analysis.finite import guarded_inputs
from opfit.errors import OpfitError
from opfit.formats.onnx.load import Model
from opfit.ir.graph import OPAQUE, DType, Value
from opfit.ir.types import dtype_of, type_name
from opfit.partition.stages import Stage
from opfit.results.plan import (
    CHAIN_FORMAT,
    DECODE,
    FORMAT,
    Plan,
    PlanImages,
    PlanStage,
    PlanTensor,
    PlanVariant,
)
from opfit.samples.images import ImageOptions
from opfit.samples.reader import Samples, SamplesLike, read_samples
from opfit.samples.sequences import read_sequences
from opfit.samples.text import Tokenizer, is_text, read_lines, text_samples, tokens_input

if TYPE_CHECKING:
    from opfit.targets.legality import LegalityChecker

NAME = "plan.json"
_FIT_AGAIN = "Give a folder that `opfit fit` wrote, or fit the model again."


class _Header(msgspec.Struct):
    format: int


def plan_of(model: Model, checker: LegalityChecker, stages: Sequence[PlanStage]) -> Plan:
    graph, guarded = model.graph, guarded_inputs(model.graph)
    return Plan(
        format=CHAIN_FORMAT,
        target=checker.target.name,
        precision=checker.precision,
        inputs=tuple(
            replace(tensor, may_hold_nan=graph.inputs[tensor.name] in guarded)
            for tensor in describe(graph.inputs)
        ),
        outputs=describe(graph.outputs),
        pinned_values={name: data.tolist() for name, data in model.pinned_values.items()},
        stages=tuple(stages),
    )


def plan_stages(
    path: Path,
    stages: Sequence[Stage],
    files: Sequence[Path],
    checker: LegalityChecker,
    twins: Mapping[int, Path],
) -> list[PlanStage]:
    """`twins` has the quantized files, by the stage's position."""
    return [
        PlanStage(
            file=file.relative_to(path).as_posix(),
            device=stage.device,
            inputs=describe(stage.graph.inputs),
            outputs=describe(stage.graph.outputs, checker if stage.device != "host" else None),
            quantized=twins[index].relative_to(path).as_posix() if index in twins else None,
        )
        for index, (stage, file) in enumerate(zip(stages, files))
    ]


def write_plan(path: Path, plan: Plan) -> None:
    (path / NAME).write_bytes(msgspec.json.format(msgspec.json.encode(plan)) + b"\n")


def read_plan(directory: Path) -> Plan:
    """A plan whose files all exist and lie within the folder."""
    shown = repr(str(directory / NAME))
    try:
        text = (directory / NAME).read_bytes()
        if (found := msgspec.json.decode(text, type=_Header).format) not in (CHAIN_FORMAT, FORMAT):
            raise OpfitError(
                f"{shown} has format {found}; this opfit reads formats up to {FORMAT}.",
                "Upgrade opfit, or fit the model again.",
            )
        plan = msgspec.json.decode(text, type=Plan)
    except OSError as error:
        raise OpfitError(f"Cannot read {shown}: {error.strerror}.", _FIT_AGAIN) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise OpfitError(f"{shown} is damaged: {error}.", _FIT_AGAIN) from None
    if fault := next(_faults(plan), None):
        raise OpfitError(f"{shown} is damaged: {fault}.", _FIT_AGAIN)
    files = (name for stage in plan.stages for name in (stage.file, stage.quantized))
    for name in (*files, plan.tokenizer):
        if name is None:
            continue
        if "\0" in name or not (directory / name).resolve().is_relative_to(directory.resolve()):
            raise OpfitError(f"{shown} names {name!r}, which lies outside its folder.", _FIT_AGAIN)
        if not (directory / name).is_file():
            raise OpfitError(f"{shown} names {name!r}, which is missing.", _FIT_AGAIN)
    return plan


def _faults(plan: Plan) -> Iterator[str]:
    """What the plan refers to, and does not have."""
    runs = [each.stages for each in plan.programs] + [each.stages for each in plan.tiles]
    listed = {index for stages in runs for index in stages}
    yield from (f"there is no stage {index}" for index in listed - set(range(len(plan.stages))))
    holders: list[PlanVariant | PlanStage] = [*plan.programs, *plan.stages]
    known = {tensor.name for each in holders for tensor in (*each.inputs, *each.outputs)}
    names = [*plan.states, *plan.states.values()]
    for direction in (each for tiles in plan.tiles for each in tiles.directions):
        names += [*direction.inputs, *direction.outputs]
        names += [join.length for join in direction.outputs.values()]
    if padding := plan.padding:
        names += [*padding.inputs, *padding.outputs]
    if decoder := plan.decoder:
        names += [decoder.tokens, decoder.position, decoder.logits]
        names += [name for cache in decoder.caches for name in (cache.input, cache.output)]
        if all(variant.name != DECODE for variant in plan.variants):
            yield f"there is no variant {DECODE!r}"
    yield from (f"there is no tensor {name!r}" for name in names if name not in known)


def samples_for_plan(
    plan: Plan, given: SamplesLike, images: ImageOptions | None, folder: Path | None = None
) -> Samples:
    """Images are read as the fit read them, unless `images` says otherwise. Text needs `folder`."""
    declared, guarded = as_values(plan.inputs), [t.name for t in plan.inputs if t.may_hold_nan]
    if folder and plan.tokenizer and is_text(given):
        assert isinstance(given, str | os.PathLike)
        tokenizer, name = Tokenizer(folder / plan.tokenizer), tokens_input(declared)
        if plan.decoder:
            given = [{name: np.array([tokenizer.prompt(line)])} for line in read_lines(given)]
        else:
            lengths = [as_values(each.inputs)[name].shape[1] for each in plan.programs]
            given = text_samples(given, tokenizer, declared, lengths)
    if plan.decoder:
        return read_sequences(given, declared, plan.decoder.tokens)
    options, states = images or images_of(plan), plan.states.values()
    return read_samples(given, declared, options, guarded, states, ragged=bool(plan.variants))


def as_values(tensors: Iterable[PlanTensor]) -> dict[str, Value]:
    return {t.name: Value(_dtypes().get(t.type, OPAQUE), t.shape, t.name) for t in tensors}


@cache
def _dtypes() -> dict[str, DType]:
    return {type_name(d): d for d in map(dtype_of, onnx.helper.get_all_tensor_dtypes())}


def images_of(plan: Plan) -> ImageOptions:
    return ImageOptions(**asdict(plan.images)) if plan.images else ImageOptions()


def recorded_images(images: ImageOptions) -> PlanImages:
    mean, scale = (
        None if given is None else tuple(np.ravel(given).astype(float).tolist())
        for given in (images.mean, images.scale)
    )
    return PlanImages(images.resize, mean or (), scale, images.channels, images.layout)


def describe(
    values: Mapping[str, Value], device: LegalityChecker | None = None
) -> tuple[PlanTensor, ...]:
    return tuple(
        PlanTensor(name, type_name(value.dtype), value.dims, _device_type(value, device))
        for name, value in values.items()
    )


def _device_type(value: Value, checker: LegalityChecker | None) -> str | None:
    node = value.producer
    if checker is None or node is None:
        return None
    return checker.assess(node).output_types.get(node.outputs.index(value))
