"""The original against the stages, on the user's samples and on probes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from opfit import limits
from opfit.analysis.work import byte_count
from opfit.errors import OpfitError
from opfit.graph.ir import BFLOAT16, FLOAT16, Array, Graph
from opfit.graph.load import Model
from opfit.graph.runtime import RunError
from opfit.graph.schemas import split_op
from opfit.results.verification import EXACT_DB, OutputCheck, Verification
from opfit.verify.execution import Runnable, Runner, Tensors
from opfit.verify.jitter import jumps
from opfit.verify.outputs import (
    COARSE_FLOOR,
    FLOAT_FLOOR,
    as_array,
    check_output,
    why_uninformative,
)
from opfit.verify.probes import Prober
from opfit.verify.references import References, gather

_QUANTIZED_MARKS = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention")
_MAX_NAMES_SHOWN = 3


@dataclass(slots=True)
class _Reference:
    """What the stages are held against."""

    model: Runnable
    graph: Graph
    outputs: list[Tensors]
    jumps: dict[int, dict[str, Array | None]] = field(default_factory=dict)
    """By feed, once a mismatch there has called for them."""


class Verifier:
    """Runs the original once, so that any number of candidates can be compared with it."""

    def __init__(self, model: Model, samples: Sequence[Mapping[str, Array]] | None = None) -> None:
        graph = model.graph
        _require_small_tensors(graph)
        self.floor = COARSE_FLOOR if _is_coarse(graph) else FLOAT_FLOOR
        self._runner = Runner(graph)
        self._pinned = model.pinned_values
        self._names = [*graph.outputs, *self._runner.stand_ins.compared]
        self._notes = list(model.notes)
        samples = () if samples is None else samples
        runnable, self._found = self._run_original(model, samples)
        self._original = _Reference(runnable, graph, self._found.outputs)
        if self._runner.is_random and self._found.refusals:  # Those runs drew numbers too.
            self._original.outputs = self._run([runnable])
        self._notes += self._limitations(len(samples))

    @property
    def feeds(self) -> list[Tensors]:
        """The model's inputs, less those pinned: the user's samples first, then the probes."""
        names = self._original.graph.inputs
        return [{name: feed[name] for name in names} for feed in self._found.feeds]

    @property
    def references(self) -> list[Tensors]:
        """The original's outputs for each of `feeds`."""
        names = self._original.graph.outputs
        return [{name: outputs[name] for name in names} for outputs in self._original.outputs]

    def compare(
        self, stages: Sequence[Path | Graph], reference: Graph | None = None
    ) -> Verification:
        """Run the stages in order, against the original or else against `reference`."""
        checks: list[OutputCheck] = []
        try:
            against = self._original
            if reference:
                against = _Reference(reference, reference, self._run([reference]))
            results = self._run(stages)
        except RunError as error:
            failure: str | None = f"onnxruntime cannot run the result: {error}"
        else:
            checks = [self._check(name, against, results) for name in self._names]
            differences = (
                f"Output {check.name!r} differs from the original's: {check.detail}."
                for check in checks
                if check.outcome == "mismatch"
            )
            failure = next(differences, None)
        unproven = [
            f"Nothing is proved of output {check.name!r}: {check.detail}."
            for check in checks
            if check.outcome == "unproven"
        ]
        return Verification(
            passed=failure is None,
            floor=self.floor,
            samples=self._found.samples,
            probes=len(self._found.feeds) - self._found.samples,
            outputs=tuple(checks),
            notes=(*self._notes, *unproven),
            failure=failure,
        )

    def _run_original(
        self, model: Model, samples: Sequence[Mapping[str, Array]]
    ) -> tuple[Runnable, References]:
        refusal = None
        for runnable in (model.source, model.graph):
            try:
                found = self._gather(runnable, model.graph, samples)
            except RunError as error:
                refusal = refusal or str(error)  # Not the error: its traceback holds the session.
                continue
            if refusal:
                self._notes.append(
                    "The reference is the model as opfit read it, since onnxruntime cannot run the "
                    f"file: {refusal}"
                )
            return runnable, found
        raise OpfitError(
            f"onnxruntime cannot run the original model: {refusal}",
            "If it takes only certain values, give real ones with --inputs. Otherwise mend the "
            "model, or add --no-verify.",
        )

    def _gather(
        self, model: Runnable, graph: Graph, samples: Sequence[Mapping[str, Array]]
    ) -> References:
        prober = Prober(graph, {**graph.inputs, **self._runner.stand_ins.fed})
        with self._runner.session(model) as session:
            return gather(session, graph, prober, samples, self._pinned)

    def _run(self, stages: Sequence[Runnable]) -> list[Tensors]:
        feeds = [feed | self._pinned for feed in self._found.feeds]
        return self._runner.run(stages, feeds, dict.fromkeys(self._names))

    def _check(self, name: str, against: _Reference, results: Sequence[Tensors]) -> OutputCheck:
        """One output on all feeds: the first mismatch, or else the weakest match."""
        checks = []
        for index, result in enumerate(results):
            check = self._check_on(index, name, against, as_array(result[name]))
            if check.outcome == "mismatch":
                samples = self._found.samples
                feed = f"sample {index}" if index < samples else f"probe {index - samples}"
                return replace(check, detail=f"on {feed}, {check.detail}")
            checks.append(check)
        matches = [check for check in checks if check.outcome == "match"]
        if not matches:
            return checks[0]
        weakest = min(matches, key=lambda check: (check.sqnr or EXACT_DB, not check.detail))
        if why := why_uninformative([as_array(outputs[name]) for outputs in against.outputs]):
            return replace(weakest, outcome="unproven", detail=why)
        return weakest

    def _check_on(self, index: int, name: str, against: _Reference, got: Array) -> OutputCheck:
        expected, found = as_array(against.outputs[index][name]), self._found
        # Rewrites need not agree on a made-up input for which the original means nothing.
        out_of_domain = (
            index >= found.samples
            and found.has_nan(index)
            and not all(map(found.has_nan, range(len(found.feeds))))
        )
        check = check_output(name, expected, got, self.floor, out_of_domain=out_of_domain)
        # The coarse floor allows for tipped roundings already.
        has_slack = self.floor == COARSE_FLOOR and expected.dtype.kind == "f"
        if check.outcome != "mismatch" or expected.dtype != got.dtype or has_slack:
            return check
        if index not in against.jumps:
            feed = found.feeds[index] | self._pinned
            try:
                measured = jumps(
                    self._runner, against.model, against.graph, feed, self._names, self.floor
                )
            except RunError:
                return check
            against.jumps[index] = measured
        noise = against.jumps[index][name]
        if noise is None:
            return OutputCheck(name, "unproven", detail="the original's shape hangs on a near-tie")
        if noise.shape != expected.shape:
            return check
        return check_output(
            name, expected, got, self.floor, out_of_domain=out_of_domain, noise=noise
        )

    def _limitations(self, given: int) -> Iterator[str]:
        if nodes := self._runner.stand_ins.nodes:
            shown = ", ".join(f"{node.name!r} ({node.op})" for node in nodes[:_MAX_NAMES_SHOWN])
            more = f" and {len(nodes) - _MAX_NAMES_SHOWN} more" * (len(nodes) > _MAX_NAMES_SHOWN)
            yield (
                f"onnxruntime cannot run {shown}{more}. What goes in was compared, and what comes "
                "out was replaced by probes."
            )
        if self._runner.is_random:
            yield "Random operators were given the same seed on both sides."
        if given > self._found.samples:
            yield f"The first {self._found.samples} of the {given} samples were used."
        if len(self._found.feeds) == self._found.samples:
            yield f"The original fails on every probe: {self._found.refusals[-1]}"


def _is_coarse(graph: Graph) -> bool:
    """Whether the model is already quantized, or computes in half precision."""
    nodes = list(graph.walk())
    names = {split_op(node.op)[1] for node in nodes}
    return any(mark in name for name in names for mark in _QUANTIZED_MARKS) or any(
        value.dtype in (FLOAT16, BFLOAT16) for node in nodes for value in node.outputs
    )


def _require_small_tensors(graph: Graph) -> None:
    for value in (*graph.inputs.values(), *(v for node in graph.walk() for v in node.outputs)):
        if byte_count(value) > limits.MAX_TENSOR_BYTES:
            raise OpfitError(
                f"Tensor {value.name!r} would take {byte_count(value) // 2**30:,} GiB, and "
                f"verification computes none over {limits.MAX_TENSOR_BYTES // 2**30} GiB.",
                "Pin smaller shapes, or add --no-verify.",
            )
