"""The parts of a folder, each a graph that is compiled on its own, and the options for them all.

A plain model is one variant of one part. Several sizes, or a decoder's steps, are several variants.
Tiles cut a variant into several parts.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from opfit.evaluation.state import States
from opfit.folder.writer import write_stages
from opfit.formats.onnx.load import Model
from opfit.pipeline import options
from opfit.pipeline.driver import Compiled, Job, compile_model
from opfit.pipeline.pass_manager import Context
from opfit.pipeline.sharing import Loan, compile_like
from opfit.progress import Progress
from opfit.results.plan import PlanDirection
from opfit.rewrites.base import Rewrite
from opfit.samples.labels import Labels
from opfit.samples.reader import Samples
from opfit.targets.legality import LegalityChecker

if TYPE_CHECKING:
    from opfit.quantize.config import Metric, QuantizationConfig, RangeMethod

TILES = "tiles"
"""What `skip` turns tiling off by."""
_CALIBRATION_SAMPLES_VERIFIED = 2


@dataclass(frozen=True, eq=False)
class Part:
    name: str
    """It starts the names of the part's files. Empty if the folder has no other."""
    model: Model
    samples: Samples | None = None
    calibration: Samples | None = None
    states: States = field(default_factory=dict)
    caches: States = field(default_factory=dict)
    host: Mapping[str, str] = field(default_factory=dict)
    """Nodes that belong on the host, by name, each with the reason."""
    loan: Loan | None = None
    directions: tuple[PlanDirection, ...] = ()
    """How it is tiled, if it is."""
    margin: float = 0
    """In dB above the accuracy floor, for the error that other parts or steps add."""
    is_inner: bool = False
    """Its outputs only feed other parts, so the user's labels and measures do not apply."""

    @property
    def verified_on(self) -> Samples | None:
        return self.samples or (
            self.calibration and self.calibration[:_CALIBRATION_SAMPLES_VERIFIED]
        )


@dataclass(frozen=True)
class Settings:
    checker: LegalityChecker
    device: LegalityChecker | None
    """At the precision that the device will compute in, where that is known."""
    rounds: bool
    """Whether quantized twins are to be written."""
    rewrites: Sequence[Rewrite]
    approximate: bool
    skip: Collection[str]
    tiles: bool
    host: Mapping[str, str]
    explain: str | None
    verify: bool
    min_sqnr: float
    min_agreement: float | None
    labels: Labels | None
    ranges: str
    metric: Metric | None
    progress: Progress

    def context(self, part: Part) -> Context:
        context = options.first_context(part.model.graph, self.checker, self.device, self.rewrites)
        return replace(
            context,
            approximate=self.approximate,
            skip=options.skipped(self.skip, context.rewrites),
            host={**part.host, **self.host},
            explain=self.explain,
        )

    def quantization(self, part: Part) -> QuantizationConfig | None:
        if not self.rounds:
            return None
        from opfit.quantize.config import QuantizationConfig, usable_samples  # Late: it is large.
        from opfit.verify.probes import plain_probes

        given, scheme = part.calibration or part.samples, self.checker.scheme
        usable = usable_samples(self.checker, given, self.ranges)
        config = QuantizationConfig(
            self.checker,
            usable,
            repeats=len(given or ()) - len(usable or ()),
            probes=() if scheme and scheme.needs_calibration else plain_probes(part.model.graph),
            states=part.states,
            min_sqnr=self.min_sqnr,
            ranges=cast("RangeMethod", self.ranges),
            metric=self.metric,
            skip=frozenset(self.skip),
            progress=self.progress,
            min_agreement=self.min_agreement,
            labels=self.labels,
            caches=part.caches,
            extra_margin=part.margin,
        )
        if not part.is_inner:
            return config
        floor = self.min_sqnr if self.min_agreement is None else options.sqnr_floor(None, None)
        return replace(config, min_sqnr=floor, min_agreement=None, labels=None, metric=None)


class Built(NamedTuple):
    part: Part
    job: Job
    compiled: Compiled


def build(part: Part, settings: Settings, folder: Path | None, pool: Executor) -> Built:
    """Compile a part, and write its stages if there is a folder."""
    context = replace(settings.context(part), quantization=settings.quantization(part))
    job = _job(part, settings, folder, pool if settings.verify and folder else None)
    return Built(part, job, compile_model(job, context))


def build_like(
    part: Part, settings: Settings, folder: Path, pool: Executor, donor: Compiled
) -> Built:
    """From the donor's stages. Raises `Unlike`."""
    assert part.loan
    job, config = _job(part, settings, folder, pool), donor.context.quantization
    if config:  # The samples keep their roles, so those that certify took no part in any choice.
        from opfit.verify.probes import plain_probes

        given = part.calibration or part.samples
        samples = given and config.samples and given.picked(config.samples.indices)
        probes = config.probes and plain_probes(part.model.graph)
        config = replace(config, samples=samples, probes=probes)
    context = replace(donor.context, quantization=config)
    return Built(part, job, compile_like(job, context, donor, part.loan))


def _job(part: Part, settings: Settings, folder: Path | None, pool: Executor | None) -> Job:
    verifier, device = None, settings.device
    if pool:
        from opfit.verify.verifier import Verifier

        # onnxruntime runs the original on one core while the graph is rewritten on another.
        verifier = pool.submit(Verifier, part.model, part.verified_on)
    is_narrow_float = device and device.scheme and not device.scheme.needs_calibration
    unquantized = device if is_narrow_float and not settings.rounds else None
    floor, progress = settings.min_sqnr, settings.progress
    return Job(part.model, folder, verifier, unquantized, floor, progress, part.name)


def build_for_host(part: Part, settings: Settings, folder: Path, why: str) -> Built:
    """A part that the accelerator has no share in. Its nodes stay as they are, where they can."""
    reasons = {name: why for node in part.model.graph.nodes for name in node.origin.nodes}
    job, context = Job(part.model), settings.context(part).with_host(reasons)
    compiled = compile_model(job, replace(context, scheme=None))
    graph, target = compiled.build.graph, settings.checker.target
    files = write_stages(folder, graph, compiled.placed.stages, target, part.name)
    return Built(part, job, replace(compiled, files=files))
