"""Measured error: of the rewrites, of quantization, and of a board against the emulation."""

from __future__ import annotations

from collections.abc import Iterator

from opfit.report.document import Block, Facts, Heading, Paragraph, Span, Table, Text, names
from opfit.report.figures import Figure
from opfit.report.units import counted, percent
from opfit.results.fit import FitResult
from opfit.results.quantization import DumpComparison, Quantization
from opfit.results.verification import EXACT_DB, Verification

_ROWS_SHOWN = 4
_OUTCOME_TONES = {"match": Span("match", "good"), "mismatch": Span("mismatch", "bad")}


def accuracy_figures(result: FitResult) -> list[Figure]:
    found = [_verified("Signal to noise", result.verification)]
    if result.approximation:
        found.append(_verified("Approximated", result.approximation))
    if (quantized := result.quantization) and quantized.outputs:
        worst = min(output.sqnr for output in quantized.outputs)
        samples = counted(quantized.held_out_samples, "held-out sample")
        found.append(Figure("Quantized", decibels(worst), f"worst output, on {samples}"))
    return found


def verification(result: FitResult, verbose: bool) -> Iterator[Block]:
    """Each output, or only those that need a second look."""
    if not (checked := result.verification):
        return
    outputs = [output for output in checked.outputs if verbose or output.outcome != "match"]
    rows: list[tuple[Text, ...]] = [
        (
            Span(output.name, "name"),
            "" if output.sqnr is None else decibels(output.sqnr),
            "" if output.max_error is None else f"{output.max_error:.2g}",
            [
                _OUTCOME_TONES.get(output.outcome, Span(output.outcome, "caution")),
                f": {output.detail}" * bool(output.detail),
            ],
        )
        for output in outputs
    ]
    if rows:
        yield Table(("output", "ratio", "max error", "outcome"), "<>><", rows)
    if checked.notes:
        yield Facts([("Note", note) for note in checked.notes])


def quantization(report: Quantization, verbose: bool) -> Iterator[Block]:
    limit = None if verbose else _ROWS_SHOWN
    rows: list[tuple[Text, ...]] = []
    for output in sorted(report.outputs, key=lambda output: output.sqnr)[:limit]:
        ratio = Span(decibels(output.sqnr), "good" if output.passed else "bad")
        top1 = "" if output.top1 is None else percent(output.top1)
        rows.append((Span(output.name, "name"), ratio, f"{output.cosine:.5f}", top1))
        rows += [(f"  {part}", decibels(sqnr), "", "") for part, sqnr in output.parts.items()]
    if rows:
        yield Table(("quantized output", "SQNR", "cosine", "top-1"), "<>>>", rows)
    facts: list[tuple[str, Text]] = []
    if report.calibration_samples:
        weights, both = percent(report.weights_8bit_share), percent(report.activations_8bit_share)
        facts.append(("8-bit", f"weights in {weights} of the work, activations in {both}"))
    if report.metric is not None:
        facts.append(("Metric", f"{report.metric:.6g}"))
    if raised := dict.fromkeys(layer.name for layer in report.raised):
        facts.append(("Raised", names(raised, limit, None if verbose else 66)))
    facts += [("Mended", note) for note in report.notes if verbose]
    for layer in report.blamed[:limit]:
        cost = f" ({layer.op}, {layer.precision}), {percent(layer.share)} of the error: "
        facts.append(("To blame", [Span(layer.name, "name"), cost, layer.reason]))
    if facts:
        yield Facts(facts)


def dump_comparison(comparison: DumpComparison, verbose: bool) -> Iterator[Block]:
    tensors, first = comparison.tensors, comparison.first_departure
    if first:
        layer = Span(first.layer, "name")
        yield Heading(["The board first ", Span("departs", "bad"), " at ", layer, f" ({first.op})"])
    else:
        agreed = f" with the emulation on {counted(len(tensors), 'tensor')}"
        yield Heading(["The board ", Span("agrees", "good"), agreed])
    if not verbose:
        end = tensors.index(first) + 1 if first else len(tensors)
        tensors = tensors[max(end - _ROWS_SHOWN, 0) : end + 1]
    rows: list[tuple[Text, ...]] = [
        (
            Span(decibels(tensor.own_sqnr), "bad" if tensor.departs else "plain"),
            decibels(tensor.sqnr),
            f"{tensor.cosine:.5f}",
            Span(tensor.tensor, "name"),
        )
        for tensor in tensors
    ]
    yield Table(("own", "accumulated", "cosine", "tensor"), ">>><", rows)
    if comparison.unmatched:
        yield Paragraph(["Named after no tensor: ", *names(comparison.unmatched, 5)])


def decibels(ratio: float) -> str:
    return "exact" if ratio >= EXACT_DB else f"{ratio:.1f} dB"


def _verified(label: str, checked: Verification | None) -> Figure:
    if checked is None:
        return Figure(label, "unverified", "verification did not run")
    counts = ((checked.samples, "sample"), (checked.probes, "probe"))
    inputs = " and ".join(counted(count, noun) for count, noun in counts if count)
    if checked.sqnr is not None:
        return Figure(label, decibels(checked.sqnr), f"worst output, on {inputs}")
    proves = len(checked.unproven) < len(checked.outputs)
    value = "mismatch" if not checked.passed else "equal" if proves else "unproven"
    return Figure(label, value, f"on {inputs}" * bool(inputs))
