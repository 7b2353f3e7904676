"""`fit`: from a model to a folder of stages that a target takes, proved to compute the same."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import msgspec

from opfit.api.assembly import Assembly, Variant, overall
from opfit.api.blueprint import Blueprint
from opfit.api.delivery import joint_plan, require_dump_folder, write_folder, write_passes
from opfit.api.loading import Pinning, images_for
from opfit.api.record import checksums, write_record
from opfit.api.recordings import unrunnable, with_recordings
from opfit.api.sizes import sized
from opfit.errors import OpfitError
from opfit.folder.config import as_options
from opfit.folder.staging import staged
from opfit.formats.onnx.source import ModelLike
from opfit.formats.onnx.validity import require_true_kernels
from opfit.pipeline import options
from opfit.pipeline.own_scales import at_own_precision
from opfit.pipeline.parts import TILES, Settings
from opfit.progress import Progress, silent
from opfit.report.gates import failed_gates
from opfit.results.fit import FitResult
from opfit.rewrites.base import Rewrite
from opfit.runtime.custom_ops import require_custom_shapes
from opfit.samples.images import ImageOptions, is_image
from opfit.samples.labels import LabelsLike, read_labels
from opfit.samples.text import Tokenizer
from opfit.targets.catalog import TargetLike, load_target
from opfit.targets.legality import LegalityChecker
from opfit.verify.diagnosis import blaming_a_broken_model, blaming_the_samples

if TYPE_CHECKING:
    from opfit.quantize.config import Metric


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
    context: int | None = None,
    prefill: int | None = None,
    tokenizer: str | PathLike[str] | None = None,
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
    reader = None if tokenizer is None else Tokenizer(tokenizer)
    if context is None and prefill is None:
        blueprint = sized(model, pinning, calibration, reader, state)
    else:
        from opfit.api.language import language  # Late: few models are decoders.

        blueprint = language(model, context, prefill, pinning, calibration, reader, progress)
    require_custom_shapes(blueprint.variants[-1].model.graph)
    blueprint, unrecorded = with_recordings(blueprint, calibration, pinning.get("images"), rewrites)
    loaded, main = blueprint.model, blueprint.variants[-1]
    require_true_kernels(graph := main.model.graph)
    given = main.calibration or main.samples
    is_narrow = precision and running is checker and checker.scheme
    rounds = bool(main.calibration or (is_narrow and not unrunnable(graph, rewrites)))
    if not (precision and rounds) and (own := at_own_precision(checker, graph)):
        checker = running = own
    if not (rounds and given) and (labels is not None or min_agreement is not None):
        raise OpfitError(
            "--labels and --min-agreement judge a quantized model.", "Add --calibration."
        )
    settings = Settings(
        checker=checker,
        device=running,
        rounds=rounds,
        rewrites=rewrites,
        approximate=approximate,
        skip=set(_names(skip)) - {TILES},
        tiles=TILES not in _names(skip),
        host=unrecorded | options.pinned_nodes(graph, _names(host), _names(cut)),
        explain=None if explain is None else options.require_node(graph, explain).name,
        verify=verify,
        min_sqnr=min_sqnr,
        min_agreement=min_agreement,
        labels=read_labels(labels, given),
        ranges=ranges,
        metric=metric,
        progress=progress,
    )
    images = images_for(loaded, pinning.get("images"))
    if any(is_image(file) for each in (main.samples, given) if each for file in each.files[:1]):
        images = images_for(loaded, images or ImageOptions())

    name = model if isinstance(model, str) else loaded.source.name
    directory = Path(output or f"{Path(name).stem}-{checker.target.name}")
    read = loaded.source.path, pinning.get("inputs"), calibration
    if dump_passes is not None:
        require_dump_folder(Path(dump_passes), directory)
    with (
        blaming_a_broken_model(main.model),
        blaming_the_samples() if rounds else nullcontext(),
        staged(directory, [Path(x) for x in read if isinstance(x, str | PathLike)]) as out,
        ThreadPoolExecutor(1) as pool,
    ):
        sha256 = pool.submit(checksums, loaded)
        attempt: Blueprint | None = blueprint
        while attempt:
            variants: list[Variant] = []  # An earlier try's weights go before the next are made.
            variants = Assembly(settings, out.path, pool, name, directory).variants(attempt)
            if (result := overall(variants)).failure:
                break
            plan = attempt.described(joint_plan(out.path, variants, images, reader))
            result = attempt.checked(result, out.path, plan, settings)
            attempt = attempt.retried(result)
        if dump_passes is not None:
            write_passes(Path(dump_passes), variants[-1].whole.model.graph, variants[-1].compiled)
        loaded.require_unchanged()
        if not result.failure:
            result = write_folder(out.path, variants, plan, result, images)
            loaded.require_unchanged()
        checked = (each.result.after for each in variants)
        gates = (gate for after in checked for gate in failed_gates(after, max_stages, min_share))
        result = msgspec.structs.replace(
            result,
            failed_gates=tuple(dict.fromkeys(gates)),
            options=as_options(keywords, directory),
            sha256=sha256.result(),
        )
        result = write_record(out.path, directory, result)
        if not result.failure:
            result = msgspec.structs.replace(result, kept=out.commit())
    return result


def _names(given: Collection[str]) -> Collection[str]:
    """One name is a list of one, not of its letters."""
    return [given] if isinstance(given, str) else given
