"""The parts of a tiled variant as one compiled model, to report on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING

from msgspec import structs

from opfit.ir.graph import Graph
from opfit.pipeline.driver import Compiled
from opfit.pipeline.pass_manager import Build
from opfit.pipeline.placement import PartitionedGraph
from opfit.results.quantization import Quantization
from opfit.results.verification import Verification

if TYPE_CHECKING:
    from opfit.quantize.driver import Quantized


def joined(parts: Sequence[Compiled], cutting: Verification | None) -> Compiled:
    """Its graph has the parts side by side. `cutting` compared their sequence with the original."""
    graphs = list(enumerate(part.placed.graph for part in parts))
    graph = Graph(
        {f"{i}/{name}": x for i, each in graphs for name, x in each.inputs.items()},
        {f"{i}/{name}": y for i, each in graphs for name, y in each.outputs.items()},
        graphs[0][1].domains,
    )
    stages = [replace(stage, whole=graph) for part in parts for stage in part.placed.stages]
    reasons = {node: why for part in parts for node, why in part.placed.reasons.items()}
    firsts = [0, *accumulate(len(part.placed.stages) for part in parts)]
    configs = [config for part in parts if (config := part.context.quantization)]
    config = next((each for each in configs if each.lacks_samples), next(iter(configs), None))
    unquantized = [(at, part.unquantized) for at, part in zip(firsts, parts) if part.unquantized]
    return Compiled(
        replace(parts[0].context, quantization=config),
        Build(graph, tuple(step for part in parts for step in part.build.steps)),
        PartitionedGraph(graph, stages, reasons),
        files=[file for part in parts for file in part.files],
        verification=together([cutting, *(part.verification for part in parts)]),
        approximation=together([part.approximation for part in parts]),
        refused_as_written=next(filter(None, (p.refused_as_written for p in parts)), None),
        quantized=_quantized([(at, p.quantized) for at, p in zip(firsts, parts) if p.quantized]),
        unquantized=_report(unquantized) if unquantized else None,
        blamed=tuple(dict.fromkeys(name for part in parts for name in part.blamed)),
    )


def together(verifications: Sequence[Verification | None]) -> Verification | None:
    """The first says on how many inputs."""
    if not (given := list(filter(None, verifications))):
        return None
    return structs.replace(
        given[0],
        passed=all(each.passed for each in given),
        outputs=tuple(output for each in given for output in each.outputs),
        notes=tuple(dict.fromkeys(note for each in given for note in each.notes)),
        failure=next(filter(None, (each.failure for each in given)), None),
    )


def _quantized(parts: Sequence[tuple[int, Quantized]]) -> Quantized | None:
    """Each part comes with the place of its first stage."""
    if not parts:
        return None
    return replace(
        parts[-1][1],
        report=_report([(first, each.report) for first, each in parts]),
        files={first + i: file for first, each in parts for i, file in each.files.items()},
        stages={first + i: stage for first, each in parts for i, stage in each.stages.items()},
    )


def _report(parts: Sequence[tuple[int, Quantization]]) -> Quantization:
    reports = [report for _, report in parts]
    layers, raised = (
        tuple(
            structs.replace(layer, stage=first + layer.stage)
            for first, report in parts
            for layer in getattr(report, field)
        )
        for field in ("layers", "raised")
    )
    work = [sum(layer.macs for layer in report.layers) for report in reports]
    weights, activations = (
        sum(getattr(report, field) * macs for report, macs in zip(reports, work)) / (sum(work) or 1)
        for field in ("weights_8bit_share", "activations_8bit_share")
    )
    return structs.replace(
        reports[-1],
        passed=all(report.passed for report in reports),
        outputs=tuple(output for report in reports for output in report.outputs),
        layers=layers,
        raised=raised,
        blamed=tuple(blame for report in reports for blame in report.blamed),
        weights_8bit_share=weights,
        activations_8bit_share=activations,
        notes=tuple(dict.fromkeys(note for report in reports for note in report.notes)),
    )
