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
    found = [_verified("In float", result.verification)]
    if result.approximation:
        found.append(_verified("Approximated", result.approximation))
    if report := result.quantization or result.unquantized:
        figure = _rounded("Quantized" if result.quantization else f"In {report.precision}", report)
        beyond = ", beyond that approximation" * bool(result.approximation)
        found.append(figure._replace(remark=figure.remark + beyond))
    elif result.arithmetic is None and not result.failure:
        found.append(Figure(f"In {result.precision}", "not measured", "add --calibration"))
    elif result.is_rounded and not result.failure:
        found.append(Figure(f"In {result.arithmetic}", "not measured", "the device will run it so"))
    return found


def _rounded(label: str, report: Quantization) -> Figure:
    if not report.outputs:
        return Figure(label, "not measured", "no output varied")
    noun = "probe" if report.on_probes else "held-out sample" if report.layers else "sample"
    inputs = counted(report.held_out_samples, noun)
    inputs += f", streamed for {report.streamed_steps:,} steps" * bool(report.streamed_steps)
    worst = min(output.sqnr for output in report.outputs)
    least = "at least, " * any(output.sqnr < output.interval[1] for output in report.outputs)
    return Figure(label, decibels(worst), f"{least}on {inputs}")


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
        high = decibels(output.interval[1])
        rows.append((Span(output.name, "name"), ratio, high, f"{output.cosine:.5f}", top1))
        parts = sorted(output.parts.items(), key=lambda part: part[1])[:limit]
        rows += [(f"  {part}", decibels(sqnr), "", "", "") for part, sqnr in parts]
    if rows:
        header = (f"output in {report.precision}", "SQNR from", "to", "cosine", "top-1")
        yield Table(header, "<>>>>", rows)
    facts: list[tuple[str, Text]] = []
    if report.calibration_samples:
        weights, both = percent(report.weights_8bit_share), percent(report.activations_8bit_share)
        facts.append(("8-bit", f"weights in {weights} of the work, activations in {both}"))
    if report.metric is not None:
        facts.append(("Metric", f"{report.metric:.6g}"))
    if raised := dict.fromkeys(layer.name for layer in report.raised):
        facts.append(("Promoted", names(raised, limit, None if verbose else 66)))
    facts += [("Warning", note) for note in report.notes]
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
