"""What a fit says of its variants and its tiles."""

from __future__ import annotations

from collections.abc import Iterator

from opfit.report.document import Block, Facts, Span, Table, Text
from opfit.report.figures import time
from opfit.report.units import percent
from opfit.results.fit import FitResult, Tiling


def blocks(result: FitResult) -> Iterator[Block]:
    if len(result.variants) > 1:
        rows = [_row(name, variant) for name, variant in result.variants.items()]
        yield Table(
            ("variant", "stages", "on the accelerator", "time", "worst output"), "<>>>>", rows
        )
    if result.tiles:
        yield Facts([("Tiles", _tiling(each)) for each in result.tiles])


def _row(name: str, result: FitResult) -> tuple[Text, ...]:
    placement, accuracy = result.after.placement, result.quantization or result.unquantized
    worst = min((output.sqnr for output in accuracy.outputs), default=None) if accuracy else None
    return (
        Span(name, "name"),
        str(len(placement.stages)),
        "" if placement.share is None else percent(placement.share),
        time(result.after.estimate),
        "" if worst is None else f"{worst:.1f} dB",
    )


def _tiling(tiling: Tiling) -> Text:
    count = "" if tiling.count is None else f"{tiling.count} "
    size = " x ".join(f"{each:,}" for each in tiling.size)
    return [Span(tiling.output, "name"), f": {count}of {size}, {tiling.overlap:.0%} overlap"]
