"""Writing what was compiled: the rest of the output folder, and the graph after each pass."""

from __future__ import annotations

import re
from pathlib import Path

from msgspec.structs import replace

from opfit.errors import OpfitError
from opfit.folder.plan import write_plan
from opfit.formats.onnx.save import save
from opfit.handoff.package import Package
from opfit.handoff.writer import write_handoff
from opfit.ir.graph import Graph
from opfit.ir.opsets import FLATTENS
from opfit.ir.serialize import COMMON_OPSET, lowest_opset
from opfit.pipeline.driver import Compiled, Job
from opfit.pipeline.passes import PASSES
from opfit.results.fit import FitResult
from opfit.samples.images import ImageOptions

_IMPORTED = "import"
_LAST_FLATTENING_OPSET = 12


def write_folder(
    path: Path, job: Job, compiled: Compiled, result: FitResult, images: ImageOptions | None
) -> FitResult:
    """All but the stage files, which compiling has written. The result gains any warnings."""
    placed, quantized = compiled.placed, compiled.quantized
    checker, config = compiled.context.target.checker, compiled.context.quantization
    twins = quantized.files if quantized else {}
    write_plan(path, job.model, placed.stages, checker, twins, result.arithmetic, images)
    verifier = job.verifier.result() if job.verifier else None
    samples = (config.samples if config else None) or ()
    reference = samples[-1] if samples else verifier.feeds[0] if verifier else None
    is_single = sum(not x.constant for x in job.model.graph.inputs.values()) == 1
    package = Package(
        folder=path / "vendor",
        stages=placed.stages,
        files=compiled.files,
        checker=checker,
        quantized=quantized,
        calibration=samples,
        reference=reference,
        images=images if is_single else None,
    )
    warnings = write_handoff(package, verifier.computed if verifier and not samples else {})
    return replace(result, warnings=(*result.warnings, *warnings))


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
