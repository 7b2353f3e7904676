"""Building the variants of a blueprint, each whole or in tiles, and one result for them all."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from opfit.analysis.work import Sizes, macs
from opfit.api.blueprint import Blueprint
from opfit.folder.writer import remove_stages
from opfit.pipeline.driver import Compiled
from opfit.pipeline.outcome import fit_result
from opfit.pipeline.parts import Built, Part, Settings, build, build_for_host, build_like
from opfit.pipeline.sharing import Unlike
from opfit.results.fit import FitResult
from opfit.runtime.observing import measure_sizes
from opfit.specialize.regions import may_need_tiles

if TYPE_CHECKING:
    from opfit.pipeline.tiling import Cut

_MOST_RETRIES = 2
_BETWEEN_TILES = "It lies before, between or after the tiles, where there is no work to place."


class Variant(NamedTuple):
    whole: Part
    parts: Sequence[Built]
    compiled: Compiled
    """The parts as one."""
    result: FitResult


@dataclass(frozen=True)
class Assembly:
    settings: Settings
    folder: Path
    pool: Executor
    name: str
    directory: Path
    """Both as the result is to show them."""
    _built: dict[str, Compiled] = field(default_factory=dict)
    _warnings: dict[str, str] = field(default_factory=dict)

    def variants(self, blueprint: Blueprint) -> list[Variant]:
        """In the blueprint's order, or else only the first that fails."""
        for donor in blueprint.donors:
            if not self.settings.rounds:  # There is nothing to measure, and so nothing to write.
                self._built[donor.name] = build(donor, self.settings, None, self.pool).compiled
            elif (variant := self._variant(donor)).result.failure:
                return [variant]
            remove_stages(self.folder, donor.name)
        found = {}
        for whole in sorted(blueprint.variants, key=lambda part: part.loan is not None):
            found[whole] = variant = self._variant(whole)
            if variant.result.failure:
                return [variant]
        return [found[whole] for whole in blueprint.variants]

    def _variant(self, whole: Part) -> Variant:
        cut = None
        if self.settings.tiles and any(map(may_need_tiles, whole.model.graph.nodes)):
            from opfit.pipeline.tiling import cut_into_parts  # Late: few models need it.

            cut = cut_into_parts(whole, self.settings)
        if cut and cut.parts:
            return self._in_parts(whole, cut)
        built = self._build(whole)
        result = self._result(whole, built.compiled, _sizes(whole))
        if cut and cut.verification:
            self._warnings[whole.name] = (
                f"Tiles were tried, and left out. {cut.verification.failure}"
            )
        if warning := self._warnings.get(whole.name):
            result = replace(result, warnings=(*result.warnings, warning))
        return Variant(whole, [built], built.compiled, result)

    def _in_parts(self, whole: Part, cut: Cut) -> Variant:
        from opfit.pipeline.joining import joined
        from opfit.pipeline.tiling import measured_together, tilings

        parts = self._accurately(whole, cut, [self._build_or_leave(part) for part in cut.parts])
        sizes = Sizes(
            {**_sizes(whole).shapes, **measure_sizes(cut.tiled.whole, whole.verified_on).shapes}
        )
        tiles = list(tilings(cut.tiled, sizes))
        repeats = [
            tiling.count if tiling else 1
            for tiling, built in zip(tiles, parts)
            for _ in built.compiled.placed.stages
        ]
        compiled = joined([built.compiled for built in parts], cut.verification)
        if compiled.quantized and compiled.quantized.report.passed:
            report = measured_together(compiled.quantized.report, whole.model.graph, parts, cut)
            quantized = dataclasses.replace(compiled.quantized, report=report)
            compiled = dataclasses.replace(compiled, quantized=quantized)
        result = self._result(whole, compiled, sizes, repeats)
        return Variant(whole, parts, compiled, replace(result, tiles=tuple(filter(None, tiles))))

    def _accurately(self, whole: Part, cut: Cut, parts: list[Built]) -> list[Built]:
        """Later parts may magnify the error of earlier ones, which then get more margin."""
        from opfit.pipeline.tiling import end_to_end

        floor = self.settings.min_sqnr
        for _ in range(_MOST_RETRIES if cut.steering else 0):
            reports = [each.compiled.quantized.report for each in parts if each.compiled.quantized]
            if not reports or not all(report.passed for report in reports):
                break
            outputs = end_to_end(whole.model.graph, parts, cut.steering, floor)
            if (shortfall := floor + 1 - min((y.sqnr for y in outputs), default=floor + 1)) <= 0:
                break
            for index, (part, _, _) in enumerate(parts):
                if part.directions:
                    wider = dataclasses.replace(part, margin=part.margin + shortfall + 1)
                    parts[index] = self._build_or_leave(wider)
        return parts

    def _build(self, part: Part) -> Built:
        settings, donor = self.settings, part.loan and self._built.get(part.loan.donor)
        if donor and donor.placed.places_work:
            try:
                return build_like(part, settings, self.folder, self.pool, donor)
            except Unlike as why:
                self._warnings[part.name] = (
                    f"Variant {part.name} was compiled on its own, and may have weights and scales "
                    f"of its own: with the shared ones, {why}."
                )
        built = build(part, settings, self.folder, self.pool)
        self._built[part.name] = built.compiled
        return built

    def _build_or_leave(self, part: Part) -> Built:
        graph = part.model.graph
        is_static = all(value.static for value in graph.inputs.values())
        if is_static and any(macs(node) for node in graph.nodes if node.static):
            built = self._build(part)
            if built.compiled.placed.places_work:
                return built
        return build_for_host(part, self.settings, self.folder, _BETWEEN_TILES)

    def _result(
        self, whole: Part, compiled: Compiled, sizes: Sizes, repeats: Sequence[int | None] = ()
    ) -> FitResult:
        model, settings = whole.model, self.settings
        explained = next((n for n in model.graph.nodes if n.name == settings.explain), None)
        shown = self.name, self.directory
        return fit_result(
            *shown, model, compiled, settings.device, sizes, explained, whole.states, repeats
        )


def overall(variants: Sequence[Variant]) -> FitResult:
    """That of the last variant, but it fits only if they all do."""
    name, result = variants[-1].whole.name, variants[-1].result
    if not name or (result.failure and variants[-1].whole.caches):
        return result
    if result.failure:
        return replace(result, failure=f"{result.failure} That is variant {name}.")
    results = {variant.whole.name: variant.result for variant in variants}
    main = next((each for each in reversed(results.values()) if not each.fits), result)
    warnings = (warning for each in results.values() for warning in each.warnings)
    return replace(main, variants=results, warnings=tuple(dict.fromkeys(warnings)))


def _sizes(part: Part) -> Sizes:
    return measure_sizes(part.model.graph, part.verified_on)
