"""Writing and reading plan.json."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import onnx
from msgspec.structs import asdict, replace

from opfit.analysis.finite import guarded_inputs
from opfit.errors import OpfitError
from opfit.folder.writer import stage_file
from opfit.formats.onnx.load import Model
from opfit.ir.graph import OPAQUE, Value
from opfit.ir.types import dtype_of, type_name
from opfit.partition.stages import Stage
from opfit.results.plan import FORMAT, Plan, PlanImages, PlanStage, PlanTensor
from opfit.samples.images import ImageOptions
from opfit.samples.reader import Samples, SamplesLike, read_samples

if TYPE_CHECKING:
    from opfit.targets.legality import LegalityChecker

NAME = "plan.json"
_FIT_AGAIN = "Give a folder that `opfit fit` wrote, or fit the model again."


class _Header(msgspec.Struct):
    format: int


def write_plan(
    path: Path,
    model: Model,
    stages: Sequence[Stage],
    checker: LegalityChecker,
    quantized: Mapping[int, Path] | None = None,
    arithmetic: str | None = None,
    images: ImageOptions | None = None,
) -> Plan:
    """`quantized` has the quantized twin of each stage that has one, by the stage's position."""
    twins = {index: file.relative_to(path).as_posix() for index, file in (quantized or {}).items()}
    graph, guarded = model.graph, guarded_inputs(model.graph)
    plan = Plan(
        format=FORMAT,
        target=checker.target.name,
        precision=checker.precision,
        arithmetic=arithmetic,
        images=_recorded(images) if images else None,
        inputs=tuple(
            replace(tensor, may_hold_nan=graph.inputs[tensor.name] in guarded)
            for tensor in _describe(graph.inputs)
        ),
        outputs=_describe(graph.outputs),
        pinned_values={name: data.tolist() for name, data in model.pinned_values.items()},
        stages=tuple(
            PlanStage(
                file=stage_file(index, stage),
                device=stage.device,
                inputs=_describe(stage.graph.inputs),
                outputs=_describe(stage.graph.outputs, checker if stage.device != "host" else None),
                quantized=twins.get(index),
            )
            for index, stage in enumerate(stages)
        ),
    )
    (path / NAME).write_bytes(msgspec.json.format(msgspec.json.encode(plan)) + b"\n")
    return plan


def read_plan(directory: Path) -> Plan:
    """A plan whose files all exist and lie within the folder."""
    shown = repr(str(directory / NAME))
    try:
        text = (directory / NAME).read_bytes()
        if (found := msgspec.json.decode(text, type=_Header).format) != FORMAT:
            raise OpfitError(
                f"{shown} has format {found}; this opfit reads format {FORMAT}.",
                "Upgrade opfit, or fit the model again.",
            )
        plan = msgspec.json.decode(text, type=Plan)
    except OSError as error:
        raise OpfitError(f"Cannot read {shown}: {error.strerror}.", _FIT_AGAIN) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise OpfitError(f"{shown} is damaged: {error}.", _FIT_AGAIN) from None
    for name in (name for stage in plan.stages for name in (stage.file, stage.quantized)):
        if name is None:
            continue
        if "\0" in name or not (directory / name).resolve().is_relative_to(directory.resolve()):
            raise OpfitError(f"{shown} names {name!r}, which lies outside its folder.", _FIT_AGAIN)
        if not (directory / name).is_file():
            raise OpfitError(f"{shown} names {name!r}, which is missing.", _FIT_AGAIN)
    return plan


def samples_for_plan(plan: Plan, given: SamplesLike, images: ImageOptions | None) -> Samples:
    """Images are read as the fit read them, unless `images` says otherwise."""
    dtypes = {type_name(d): d for d in map(dtype_of, onnx.helper.get_all_tensor_dtypes())}
    declared = {t.name: Value(dtypes.get(t.type, OPAQUE), t.shape, t.name) for t in plan.inputs}
    guarded = [tensor.name for tensor in plan.inputs if tensor.may_hold_nan]
    return read_samples(given, declared, images or images_of(plan), may_hold_nan=guarded)


def images_of(plan: Plan) -> ImageOptions:
    return ImageOptions(**asdict(plan.images)) if plan.images else ImageOptions()


def _recorded(images: ImageOptions) -> PlanImages:
    mean, scale = (
        None if given is None else tuple(np.ravel(given).astype(float).tolist())
        for given in (images.mean, images.scale)
    )
    return PlanImages(images.resize, mean or (), scale, images.channels, images.layout)


def _describe(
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
