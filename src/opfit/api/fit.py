"""`fit`: from a model to a folder of stages that a target takes, proved to compute the same."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

import msgspec

from opfit.api.check import Pinning, images_for, load_pinned, samples_for, states_of
from opfit.api.delivery import require_dump_folder, write_folder, write_passes
from opfit.api.record import checksums, write_record
from opfit.errors import OpfitError
from opfit.folder.config import as_options
from opfit.folder.staging import staged
from opfit.formats.onnx.pins import require_static
from opfit.formats.onnx.source import ModelLike
from opfit.formats.onnx.validity import require_true_kernels
from opfit.pipeline import options
from opfit.pipeline.driver import Job, compile_model
from opfit.pipeline.outcome import fit_result
from opfit.progress import Progress, silent
from opfit.report.gates import failed_gates
from opfit.results.fit import FitResult
from opfit.rewrites.base import Rewrite
from opfit.runtime.observing import measure_sizes
from opfit.samples.images import ImageOptions, is_image
from opfit.samples.labels import LabelsLike, read_labels
from opfit.targets.catalog import TargetLike, load_target
from opfit.targets.legality import LegalityChecker
from opfit.verify.diagnosis import blaming_a_broken_model, blaming_the_samples

if TYPE_CHECKING:
    from opfit.quantize.config import Metric, RangeMethod

_CALIBRATION_SAMPLES_VERIFIED = 2


def fit(
    model: ModelLike,
    target: TargetLike,
    output: str | PathLike[str] | None = None,
    *,
    precision: str | None = None,
    device: str | None = None,
    calibration: Any = None,
    labels: LabelsLike | None = None,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    ranges: str = "mse",
    metric: Metric | None = None,
    state: Mapping[str, str] | None = None,
    approximate: bool = False,
    host: Collection[str] = (),
    cut: Collection[str] = (),
    deny: Collection[str] = (),
    skip: Collection[str] = (),
    rewrites: Sequence[Rewrite] = (),
    verify: bool = True,
    explain: str | None = None,
    dump_passes: str | PathLike[str] | None = None,
    max_stages: int | None = None,
    min_share: float | None = None,
    progress: Progress = silent,
    **pinning: Unpack[Pinning],
) -> FitResult:
    """Rewrite, cut, verify and write a model for a target. docs/commands.md has the options."""
    keywords = dict(locals())  # First, while these are all the names that there are.
    min_sqnr = options.sqnr_floor(min_sqnr, min_agreement)
    checker = LegalityChecker(load_target(target), precision, _names(deny), device)
    running = options.device_precision(checker, is_calibrated=calibration is not None)
    loaded = load_pinned(model, **pinning)
    graph, images = loaded.graph, images_for(loaded, pinning.get("images"))
    require_static(graph.inputs)
    require_true_kernels(graph)
    explained = None if explain is None else options.require_node(graph, explain)
    states = states_of(loaded, state)
    context = options.first_context(graph, checker, running, rewrites)
    context = replace(
        context,
        approximate=approximate,
        skip=options.skipped(_names(skip), context.rewrites),
        host=options.pinned_nodes(graph, _names(host), _names(cut)),
        explain=explained.name if explained else None,
    )

    given = pinning.get("inputs"), calibration
    samples, calibrating = (None if x is None else samples_for(loaded, x, images) for x in given)
    if any(is_image(file) for each in (samples, calibrating) if each for file in each.files[:1]):
        images = images or ImageOptions()
    if calibrating or (precision and running is checker and checker.scheme):
        from opfit.quantize.config import QuantizationConfig, usable_samples
        from opfit.verify.probes import plain_probes

        usable = usable_samples(checker, calibrating or samples, ranges)
        repeats = len(calibrating or samples or ()) - len(usable or ())
        probes = () if checker.scheme and checker.scheme.needs_calibration else plain_probes(graph)
        method = cast("RangeMethod", ranges)
        config = QuantizationConfig(
            checker,
            usable,
            repeats,
            probes,
            states,
            min_sqnr,
            method,
            metric,
            context.skip,
            progress,
            min_agreement,
            read_labels(labels, calibrating or samples),
        )
        context = replace(context, quantization=config)
    is_measured = context.quantization and context.quantization.samples
    if not is_measured and (labels is not None or min_agreement is not None):
        raise OpfitError(
            "--labels and --min-agreement judge a quantized model.", "Add --calibration."
        )
    if calibrating and not samples:
        samples = calibrating[:_CALIBRATION_SAMPLES_VERIFIED]

    name = model if isinstance(model, str) else loaded.source.name
    directory = Path(output or f"{Path(name).stem}-{checker.target.name}")
    protected = [Path(x) for x in (loaded.source.path, *given) if isinstance(x, str | PathLike)]
    if dump_passes is not None:
        require_dump_folder(Path(dump_passes), directory)
    with (
        blaming_a_broken_model(loaded),
        blaming_the_samples() if context.quantization else nullcontext(),
        staged(directory, protected) as out,
        ThreadPoolExecutor(1) as pool,
    ):
        # onnxruntime runs the original on one core while the graph is rewritten on another.
        verifier = None
        if verify:
            from opfit.verify.verifier import Verifier

            verifier = pool.submit(Verifier, loaded, samples)
        sha256 = pool.submit(checksums, loaded)
        unquantized = running if running and running.scheme and not context.quantization else None
        job = Job(loaded, out.path, verifier, unquantized, min_sqnr, progress)
        compiled = compile_model(job, context)
        if dump_passes is not None:
            write_passes(Path(dump_passes), graph, compiled)
        sizes = measure_sizes(graph, samples)
        result = fit_result(name, directory, loaded, compiled, running, sizes, explained, states)
        result = msgspec.structs.replace(
            result,
            failed_gates=tuple(failed_gates(result.after, max_stages, min_share)),
            options=as_options(keywords, directory),
            sha256=sha256.result(),
        )
        loaded.require_unchanged()
        if not result.failure:
            result = write_folder(out.path, job, compiled, result, images)
            loaded.require_unchanged()
        result = write_record(out.path, directory, result)
        if not result.failure:
            result = msgspec.structs.replace(result, kept=out.commit())
    return result


def _names(given: Collection[str]) -> Collection[str]:
    """One name is a list of one, not of its letters."""
    return [given] if isinstance(given, str) else given
