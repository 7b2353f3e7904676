"""`opfit run`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct

from opfit.api.run import run
from opfit.cli.console import Console
from opfit.cli.inputs import images
from opfit.cli.status import Status
from opfit.errors import OpfitError
from opfit.folder.plan import images_of, read_plan, samples_for_plan
from opfit.report.accuracy import dump_comparison
from opfit.report.document import Block, Heading, Paragraph, Span, Table
from opfit.report.units import counted
from opfit.results.plan import CHAIN_FORMAT
from opfit.results.run import RunResult


class _Output(Struct, frozen=True):
    """An output in brief. The numbers themselves go to the .npz file."""

    name: str
    type: str
    shape: tuple[int, ...]
    min: float | None = None
    max: float | None = None


def execute(options: Namespace, console: Console) -> Status:
    if options.compare:
        return _compare(options, console)
    result = run(
        options.directory,
        options.inputs,
        options.output,
        images=images(options, images_of(read_plan(options.directory))),
        quantized=not options.float,
        progress=console.progress,
    )
    outputs = [_describe(name, value) for name, value in result.items()]
    data = {
        "format": 1,
        "target": result.target,
        "precision": result.precision,
        "quantized": result.quantized,
        "files": result.files,
        "samples": result.samples,
        "fed_back": result.fed_back,
        "outputs": outputs,
        "saved": str(options.output) if options.output else None,
    }
    console.show(data, _blocks(result, outputs, options))
    return Status.DONE


def _compare(options: Namespace, console: Console) -> Status:
    from opfit.quantize.board_dump import compare_dump

    if options.output or options.float:
        raise OpfitError("--compare only compares.", "Leave out -o and --float.")
    plan = read_plan(options.directory)
    if plan.format != CHAIN_FORMAT:
        raise OpfitError(
            "A dump is of one run of each stage, but this folder has variants or tiles.",
            "Compare with the files in vendor/NAME/reference/, or fit one size alone.",
        )
    given = images(options, images_of(plan))
    samples = samples_for_plan(plan, options.inputs, given, options.directory)
    if len(samples) != 1:
        raise OpfitError(
            f"A dump is of one run, but --inputs has {len(samples)} samples.",
            "Give only the sample that the board ran.",
        )
    comparison = compare_dump(options.directory, options.compare, samples[0])
    console.show(comparison, dump_comparison(comparison, options.verbose))
    return Status.NO if comparison.first_departure else Status.DONE


def _describe(name: str, value: Any) -> _Output:
    if not isinstance(value, np.ndarray):
        return _Output(name, "list", (len(value),))
    has_range = value.size and value.dtype.kind in "fiub"
    extremes = (float(value.min()), float(value.max())) if has_range else ()
    return _Output(name, value.dtype.name, value.shape, *extremes)


def _blocks(result: RunResult, outputs: list[_Output], options: Namespace) -> Iterator[Block]:
    arithmetic = f"{result.target} {result.precision}, emulated" if result.quantized else "float"
    stages, samples = counted(len(result.files), "stage"), counted(result.samples, "sample")
    yield Heading(f"Ran {stages} on {samples} ({arithmetic})")
    if result.fed_back:
        yield Paragraph(f"The state was fed back {counted(result.fed_back, 'time')}.")
    rows = [
        (
            Span(output.name, "name"),
            output.type,
            str(list(output.shape)),
            "" if output.min is None else f"{output.min:.4g} to {output.max:.4g}",
        )
        for output in outputs
    ]
    yield Table(("output", "type", "shape", "range"), "<<<<", rows)
    if options.output:
        yield Paragraph(["Wrote ", Span(str(options.output), "name")])
    else:
        yield Paragraph(Span("To save them, add -o outputs.npz.", "dim"))
