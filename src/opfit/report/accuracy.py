"""Measured error: of the rewrites, of quantization, and of a board against the emulation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from opfit.report.document import Block, Facts, Heading, Paragraph, Span, Table, Text, names
from opfit.report.figures import Figure
from opfit.report.units import counted, duration, percent
from opfit.results.evaluation import Evaluation
from opfit.results.fit import FitResult
from opfit.results.quantization import (
    DumpComparison,
    OutputAccuracy,
    Pair,
    Quantization,
    TaskMeasure,
)
from opfit.results.verification import EXACT_DB, Verification

_ROWS_SHOWN = 4
_OUTCOME_TONES = {"match": Span("match", "good"), "mismatch": Span("mismatch", "bad")}


def accuracy_figures(result: FitResult) -> list[Figure]:
    # A model that came quantized is verified in its own integers, which is all there is to measure.
    has_own_scales = (
        result.is_rounded and not result.quantization and "int" in (result.arithmetic or "")
    )
    found = [_verified("As it came" if has_own_scales else "In float", result.verification)]
    if result.approximation:
        found.append(_verified("Approximated", result.approximation))
    if report := result.quantization or result.unquantized:
        figure = _rounded("Quantized" if result.quantization else f"In {report.precision}", report)
        beyond = ", beyond that approximation" * bool(result.approximation)
        found.append(figure._replace(remark=figure.remark + beyond))
    elif result.arithmetic is None and not result.failure:
        found.append(Figure(f"In {result.precision}", "not measured", "add --calibration"))
    elif result.is_rounded and not (result.failure or has_own_scales):
        found.append(Figure(f"In {result.arithmetic}", "not measured", "the device will run it so"))
    return found


def _rounded(label: str, report: Quantization) -> Figure:
    if not report.outputs:
        return Figure(label, "not measured", "no output varied")
    noun = "probe" if report.on_probes else "held-out sample" if report.layers else "sample"
    inputs = counted(report.held_out_samples, noun)
    inputs += f", streamed for {report.streamed_steps:,} steps" * bool(report.streamed_steps)
    if (task := report.task) and task.floor is not None:
        return Figure(label, _agreement(task, task.at_least), f"{task.name} at least, on {inputs}")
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
    has_floor = report.min_sqnr > -EXACT_DB
    yield from _outputs(report.outputs, report.precision, limit, has_floor)
    facts = [*_task_facts(report.task)]
    if report.calibration_samples:
        weights, both = percent(report.weights_8bit_share), percent(report.activations_8bit_share)
        facts.append(("8-bit", f"weights in {weights} of the work, activations in {both}"))
    if report.metric is not None and not (report.task and report.task.name == "metric"):
        facts.append(("Metric", f"{report.metric:.6g}"))
    if raised := sorted(report.raised, key=lambda layer: -layer.macs):
        listed = names([layer.name for layer in raised], limit, None if verbose else 50)
        facts.append(("Promoted", [f"{len(raised)} of {len(report.layers)} layers: ", *listed]))
    if added := report.added_milliseconds:
        facts.append(("Cost", f"accuracy adds an estimated {duration(added)}"))
    facts += [("Warning", note) for note in report.notes]
    for layer in report.blamed[:limit]:
        cost = f" ({layer.op}, {layer.precision}), {percent(layer.share)} of the error: "
        facts.append(("To blame", [Span(layer.name, "name"), cost, layer.reason]))
    if facts:
        yield Facts(facts)


def evaluation(result: Evaluation, verbose: bool) -> Iterator[Block]:
    samples = counted(result.samples, "sample")
    yield Heading(f"{result.target} {result.precision}, emulated, against float on {samples}")
    yield from _outputs(result.outputs, result.precision, None if verbose else _ROWS_SHOWN, False)
    facts = [*_task_facts(result.task)]
    if result.perplexity and not result.task:
        facts.append(("Perplexity", _change(result.perplexity, "{:.2f}".format)))
    if result.unmeasured:
        facts.append(("Not measured", names(result.unmeasured, _ROWS_SHOWN)))
    if facts:
        yield Facts(facts)


def _outputs(
    outputs: Sequence[OutputAccuracy], precision: str, limit: int | None, has_floor: bool
) -> Iterator[Block]:
    rows: list[tuple[Text, ...]] = []
    for output in sorted(outputs, key=lambda output: output.sqnr)[:limit]:
        low, high = map(decibels, output.interval)
        ratio = Span(low, "good" if output.passed else "bad") if has_floor else low
        rows.append((Span(output.name, "name"), ratio, high, f"{output.cosine:.5f}"))
        parts = sorted(output.parts.items(), key=lambda part: part[1])[:limit]
        rows += [(f"  {part}", decibels(sqnr), "", "") for part, sqnr in parts]
    if rows:
        yield Table((f"output in {precision}", "SQNR from", "to", "cosine"), "<>>>", rows)


def _task_facts(task: TaskMeasure | None) -> Iterator[tuple[str, Text]]:
    if task is None:
        return
    least = f"at least {_agreement(task, task.at_least)}"
    bound = least if task.floor is None else Span(least, "good" if task.passed else "bad")
    yield "Agreement", [f"{task.name} {_agreement(task, task.agreement)}, and ", bound]
    if task.neighbours is not None:
        yield "Neighbours", f"{percent(task.neighbours)} of the five nearest are kept"
    if task.accuracy:
        yield "Accuracy", _change(task.accuracy, percent)
    if task.perplexity:
        yield "Perplexity", _change(task.perplexity, "{:.2f}".format)


def _agreement(task: TaskMeasure, value: float) -> str:
    is_share = task.name not in ("embedding cosine", "metric")
    return percent(max(value, 0)) if is_share else f"{value:.4g}"


def _change(pair: Pair, shown: Callable[[float], str]) -> str:
    return f"{shown(pair.exact)} in float, {shown(pair.quantized)} quantized"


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
