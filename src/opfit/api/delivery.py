"""Writing what was compiled: the rest of the output folder, and the graph after each pass."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from opfit.api.assembly import Variant
from opfit.errors import OpfitError
from opfit.folder.plan import plan_of, plan_stages, recorded_images, write_plan
from opfit.folder.weights import share_weights
from opfit.folder.writer import STAGES
from opfit.formats.onnx.save import save
from opfit.handoff.package import Package
from opfit.handoff.variants import write_overview
from opfit.handoff.writer import write_handoff
from opfit.ir.graph import Graph
from opfit.ir.opsets import FLATTENS
from opfit.ir.serialize import COMMON_OPSET, lowest_opset
from opfit.pipeline.driver import Compiled
from opfit.pipeline.parts import Built
from opfit.pipeline.passes import PASSES
from opfit.results.fit import FitResult
from opfit.results.plan import CHAIN_FORMAT, FORMAT, Plan, PlanStage, PlanTiles, PlanVariant
from opfit.samples.images import ImageOptions
from opfit.samples.text import Tokenizer

_IMPORTED, _TOKENIZER = "import", "tokenizer.json"
_CACHED_SAMPLES = 2
_LAST_FLATTENING_OPSET = 12


def joint_plan(
    path: Path,
    variants: Sequence[Variant],
    images: ImageOptions | None,
    tokenizer: Tokenizer | None,
) -> Plan:
    """One plan for all the parts. The tokenizer that it names is copied into the folder."""
    stages: list[PlanStage] = []
    listed, tiles = [], []
    for variant in variants:
        first, checker = len(stages), variant.compiled.context.target.checker
        for part, _, compiled in variant.parts:
            twins = compiled.quantized.files if compiled.quantized else {}
            own = plan_stages(path, compiled.placed.stages, compiled.files, checker, twins)
            if part.directions:
                places = range(len(stages), len(stages) + len(own))
                tiles.append(PlanTiles(tuple(places), part.directions))
            stages += own
        plan = plan_of(variant.whole.model, checker, stages)
        places = range(first, len(stages))
        listed.append(PlanVariant(variant.whole.name, plan.inputs, plan.outputs, tuple(places)))
    if tokenizer:
        shutil.copyfile(tokenizer.path, path / _TOKENIZER)
    are_named = bool(variant.whole.name)
    return replace(
        plan,
        format=FORMAT if are_named or tiles else CHAIN_FORMAT,
        arithmetic=variant.result.arithmetic,
        images=recorded_images(images) if images else None,
        states=dict(variant.whole.states),
        tokenizer=_TOKENIZER if tokenizer else None,
        variants=tuple(listed) if are_named else (),
        tiles=tuple(tiles),
    )


def write_folder(
    path: Path,
    variants: Sequence[Variant],
    plan: Plan,
    result: FitResult,
    images: ImageOptions | None,
) -> FitResult:
    """All but the stage files, which compiling has written. The result gains any warnings."""
    write_plan(path, plan)
    vendor, parts = path / "vendor", [part for variant in variants for part in variant.parts]
    handed = [built for built in parts if built.compiled.placed.places_work]
    is_whole = all(len(variant.parts) == 1 for variant in variants)
    warnings = [
        w for built in handed for w in _hand_off(vendor, built, images if is_whole else None)
    ]
    write_overview(vendor, plan, [built.part.name for built in handed if built.part.name])
    if len(variants) > 1 and parts[0].compiled.context.target.checker.target.external_data:
        share_weights(sorted([*path.glob(f"{STAGES}/*.onnx"), *path.glob("*.onnx")]), path / STAGES)
        share_weights(sorted(vendor.glob("*.onnx")), vendor)
    return replace(result, warnings=tuple(dict.fromkeys((*result.warnings, *warnings))))


def _hand_off(vendor: Path, built: Built, images: ImageOptions | None) -> Sequence[str]:
    part, job, compiled = built
    config, inputs = compiled.context.quantization, part.model.graph.inputs.values()
    verifier = job.verifier.result() if job.verifier else None
    samples = (config.samples if config else None) or ()
    reference = samples[-1] if samples else verifier.feeds[0] if verifier else None
    if part.caches and samples:  # Each holds a whole cache, and the scales are given anyway.
        samples = samples[:: -(-len(samples) // _CACHED_SAMPLES)]
    package = Package(
        folder=vendor / part.name,
        stages=compiled.placed.stages,
        files=compiled.files,
        checker=compiled.context.target.checker,
        quantized=compiled.quantized,
        calibration=samples,
        reference=reference,
        images=images if len(inputs) == 1 else None,
        name=part.name,
    )
    return write_handoff(package, verifier.computed if verifier and not samples else {})


def require_dump_folder(folder: Path, output: Path) -> None:
    if folder.resolve().is_relative_to(output.resolve()):
        raise OpfitError(
            f"{str(folder)!r} lies within the output folder.", "Name another with --dump-passes."
        )
    if folder.exists() and not (folder.is_dir() and all(map(_is_dump, folder.iterdir()))):
        raise OpfitError(
            f"{str(folder)!r} holds other files than an earlier dump.",
            "Name a new folder with --dump-passes.",
        )


def write_passes(folder: Path, imported: Graph, compiled: Compiled) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in filter(_is_dump, list(folder.iterdir())):
        earlier.unlink()
    steps = [(step.run.name, step.result.graph) for step in compiled.build.steps]
    for number, (name, graph) in enumerate([(_IMPORTED, imported), *steps]):
        is_old = any(FLATTENS in node.attrs for node in graph.nodes)
        opset = lowest_opset(graph, _LAST_FLATTENING_OPSET if is_old else COMMON_OPSET)
        save(graph, folder / f"{number:02}-{name}.onnx", opset)


def _is_dump(path: Path) -> bool:
    named = re.fullmatch(r"\d\d-(.+)\.onnx(\.data)?", path.name)
    return named is not None and named[1] in (_IMPORTED, *(each.name for each in PASSES))
