"""Measuring the stages in the device's arithmetic, and what to try when they miss the floor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from opfit.analysis.work import macs
from opfit.evaluation.outputs import light_tail
from opfit.evaluation.state import States
from opfit.ir.graph import Graph
from opfit.pipeline.driver import Compiled, Job, Retry
from opfit.pipeline.estimate import estimate
from opfit.pipeline.passes import EQUALIZATION, add_channel_scales
from opfit.pipeline.placement import place
from opfit.quantize.config import Tensors
from opfit.quantize.narrow_floats import measure_unquantized, overflowing
from opfit.results.quantization import Quantization
from opfit.samples.splitting import MOST_CERTIFYING
from opfit.session import RunError
from opfit.shell import quote
from opfit.verify.outputs import has_nan
from opfit.verify.probes import plain_probes
from opfit.verify.verifier import Verifier

if TYPE_CHECKING:
    from opfit.quantize.driver import Quantized

_UNQUANTIZED_SAMPLES = 4
_MOST_MARGIN_DB = 4
_LEAST_NARROW_SHARE = 0.1
_TAIL_REASON = "It ends an output that misses the accuracy floor in the device's floats."
_STATE_REASON = "It updates a state that drifts in the device's precision."


def with_accuracy(job: Job, compiled: Compiled, verifier: Verifier | None) -> Compiled:
    stages, config = compiled.placed.stages, compiled.context.quantization
    if config:
        from opfit.quantize.driver import quantize  # Late: a float run never loads the quantizer.

        quantized = quantize(stages, compiled.files, config)
        added = _added_milliseconds(compiled, quantized)
        report = msgspec.structs.replace(quantized.report, added_milliseconds=added)
        return replace(compiled, quantized=replace(quantized, report=report))
    assert verifier and job.unquantized
    if not (steps := _sound_steps(verifier)):
        return compiled
    job.progress(f"Measuring in {job.unquantized.precision}", 0, 0)
    if compiled.approximation:  # The original's outputs are then not those of the float stages.
        steps = [(feeds, {}) for feeds, _ in steps]
    measure = partial(measure_unquantized, stages, compiled.files, job.unquantized, job.min_sqnr)
    try:
        report = measure(steps, on_probes=not verifier.samples)
        if report.on_probes and not report.passed:  # One probe is too little to fail on.
            report = measure([(x, {}) for x in plain_probes(job.model.graph)], on_probes=True)
        return replace(compiled, unquantized=report)
    except RunError:  # onnxruntime lacks an operator. The summary says "not measured".
        return compiled


def more_accurately(
    job: Job, retry: Retry, compiled: Compiled, verifier: Verifier | None
) -> Retry | None:
    report, context = compiled.accuracy, retry.context
    if _has_idle_gains(compiled):
        return replace(
            retry, context=replace(retry.context, skip=context.skip | {add_channel_scales.name})
        )
    if report is None or report.passed:
        return None
    config, remedies = context.quantization, dict[str, str]()
    if context.arithmetic.is_half:
        steps = _sound_steps(verifier) if verifier else []
        samples = config.split.steering if config else [feeds for feeds, _ in steps]
        remedies = overflowing(compiled.placed.stages, samples[:_UNQUANTIZED_SAMPLES])
        layers = (node for node in job.model.graph.nodes if macs(node))
        if report.on_probes and any(node.name in remedies for node in layers):
            return None  # Made-up inputs are no ground for giving up real work.
    if not config and not remedies:
        remedies = _last_steps(job.model.graph, report)
    if config and compiled.quantized and compiled.quantized.is_exhausted:
        remedies |= _state_updates(job.model.graph, config.states)
    if remedies.keys() - context.host.keys():
        return replace(retry, context=context.with_host(remedies), as_written={})
    if config is None or not config.has_next_fold:
        return None
    if compiled.quantized and compiled.quantized.is_exhausted:
        return None
    # The search was too hopeful. It starts afresh with more margin, and other samples certify it.
    shortfall = config.min_sqnr - min(output.sqnr for output in report.outputs)
    # One odd sample may be the whole cause, so the first retry adds only half of what was missing.
    missing = min(max(shortfall, 1), _MOST_MARGIN_DB)
    margin = config.extra_margin + (missing + 1 if config.fold else missing / 2)
    config = replace(config, fold=config.fold + 1, extra_margin=margin)
    return replace(retry, context=replace(context, quantization=config))


def _has_idle_gains(compiled: Compiled) -> bool:
    """Gains are there to keep products in 8 bits. Otherwise they only add time and roundings."""
    config, quantized = compiled.context.quantization, compiled.quantized
    if not (config and quantized and config.scheme.activations.bits == 8):
        return False
    has_gains = any(
        step.run is add_channel_scales and step.changed for step in compiled.build.steps
    )
    return has_gains and quantized.report.activations_8bit_share < _LEAST_NARROW_SHARE


def under_the_floor(report: Quantization, is_quantized: bool) -> tuple[str, str]:
    """The cause of the failure, and the next step."""
    count, task = report.held_out_samples, report.task
    inputs = (
        "generated inputs" if report.on_probes else f"{count} held-out sample{'s' * (count > 1)}"
    )
    worst = min(report.outputs, key=lambda output: output.sqnr)
    if worst.passed and task is None:
        return (
            f"Nothing was found in {inputs} to agree on.",
            "Give samples that the model finds something in.",
        )
    if worst.passed and task and task.floor is not None:
        cause = (
            f"The measure, {task.name}, is {task.agreement:.3g} and at least {task.at_least:.3g}"
        )
        floor, option, may_pass = f"{task.floor:g}", "--min-agreement", task.agreement >= task.floor
    else:
        low, high = worst.interval
        reach = " to ".join(dict.fromkeys((f"{low:.1f}", f"{high:.1f}")))
        cause, floor = f"Output {worst.name!r} reaches {reach} dB", f"{report.min_sqnr:g} dB"
        option, may_pass = "--min-sqnr", (low + high) / 2 >= report.min_sqnr
    cause += f" in {report.precision} on {inputs}"
    if may_pass and count < MOST_CERTIFYING:
        samples = "--calibration" if report.calibration_samples else "--inputs"
        return (
            f"{cause}: too few to be sure of the floor of {floor}.",
            f"Run again with more {samples} samples.",
        )
    remedies = [f"--host {quote(layer.name)}" for layer in report.blamed[:1]]
    remedies += ["real --inputs"] * report.on_probes + ["--calibration"] * (not is_quantized)
    return (
        f"{cause}, under the floor of {floor}.",
        f"Run again with {', or '.join([*remedies, f'a lower {option}'])}.",
    )


def _added_milliseconds(compiled: Compiled, quantized: Quantized) -> float | None:
    context, steps = compiled.context, compiled.build.steps
    checker = context.target.checker
    plain = next((step.given for step in steps if step.run in EQUALIZATION and step.changed), None)
    stages = compiled.placed.stages
    before = estimate(place(plain, context).stages if plain else stages, checker, records=False)
    after = estimate(stages, checker, records=False, promoted=quantized.promoted)
    if before and after and after.basis == "fitted":
        return max(after.milliseconds - before.milliseconds, 0)
    return None


def _sound_steps(verifier: Verifier) -> Sequence[tuple[Tensors, Tensors]]:
    """A few of the user's samples, or else the mildest probe, with the original's outputs."""
    steps = [step for step in zip(verifier.feeds, verifier.references) if not has_nan(step[1])]
    return steps[: min(verifier.samples, _UNQUANTIZED_SAMPLES) or 1]


def _last_steps(graph: Graph, report: Quantization) -> dict[str, str]:
    """The light nodes that end each poor output. They may add an offset that drowns the rest."""
    poor = [
        graph.outputs[y.name] for y in report.outputs if not y.passed and y.name in graph.outputs
    ]
    tail = light_tail(poor) if any(map(macs, graph.nodes)) else []
    return dict.fromkeys((node.name for node in tail), _TAIL_REASON)


def _state_updates(graph: Graph, states: States) -> dict[str, str]:
    """The light nodes that lead from a state to the next, where errors pile up."""
    reached, found = {graph.inputs[name] for name in states.values()}, {}
    for node in reversed(light_tail([graph.outputs[name] for name in states])):
        if not reached.isdisjoint(node.operands):
            reached.update(node.outputs)
            found[node.name] = _STATE_REASON
    return found if any(map(macs, graph.nodes)) else {}
