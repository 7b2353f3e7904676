"""The original against the stages, on the user's samples and on probes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from opfit import limits
from opfit.analysis.work import byte_count
from opfit.errors import OpfitError
from opfit.formats.onnx.load import Model, load
from opfit.formats.onnx.source import Source
from opfit.ir.graph import BFLOAT16, FLOAT16, Array, Graph, Value
from opfit.ir.schemas import MOVERS, POOLS, split_op
from opfit.results.verification import OutputCheck, Verification
from opfit.runtime.custom_ops import require_custom_shapes
from opfit.runtime.originals import Original
from opfit.runtime.runner import Runnable, Runner, Tensors
from opfit.session import RunError
from opfit.verify.baseline import Baseline
from opfit.verify.jitter import Jumps, jumps
from opfit.verify.outputs import (
    COARSE_FLOOR,
    FLOAT_FLOOR,
)
from opfit.verify.probes import Prober
from opfit.verify.references import References, gather
from opfit.verify.unrounded import has_pairs, is_within_noise, unrounded

if TYPE_CHECKING:
    from opfit.formats.tflite.imported import Imported

_QUANTIZED_MARKS = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention")
_MAX_NAMES_SHOWN = 3
_TIPPED_NOTE = (
    "An output is under {:g} dB because ties in the model's own quantizers tip the other way. The "
    "difference is within its quantization noise, and with the roundings taken out on both sides "
    "they match at {:g} dB or more."
)


class Verifier:
    """Runs the original once, so that any number of candidates can be compared with it."""

    def __init__(self, model: Model, samples: Sequence[Mapping[str, Array]] | None = None) -> None:
        graph = model.graph
        _require_small_tensors(graph)
        self.floor = _floor(graph)
        self._runner = Runner(graph)
        self._model, self._pinned = model, model.pinned_values
        self._opened: tuple[list[Tensors], list[OutputCheck]] | None = None
        self._names = [*graph.outputs, *self._runner.custom_ops.compared]
        self._notes = list(model.notes)
        self.computed: Tensors = {}
        """What the stages that were compared last made of the first feed."""
        samples = () if samples is None else samples
        runnable, self._found = self._run_original(model, samples)
        # Runs that were refused or discarded drew random numbers too.
        if self._runner.is_random and (self._found.refusals or self._found.discarded):
            self._found.outputs = self._run([runnable])
        self._graph = graph
        self._original = self._standard(runnable, graph, self._found.outputs, self.floor)
        self._notes += self._limitations(len(samples))

    @property
    def samples(self) -> int:
        """How many of `feeds` are the user's."""
        return self._found.samples

    @property
    def feeds(self) -> list[Tensors]:
        """The model's inputs, less those pinned: the user's samples first, then the probes."""
        names = self._graph.inputs
        return [{name: feed[name] for name in names} for feed in self._found.feeds]

    @property
    def references(self) -> list[Tensors]:
        """The original's outputs for each of `feeds`."""
        names = self._graph.outputs
        return [{name: outputs[name] for name in names} for outputs in self._found.outputs]

    def compare(
        self, stages: Sequence[Path | Graph], reference: Graph | None = None
    ) -> Verification:
        """Run the stages in order, against the original or else against `reference`."""
        try:
            checks, notes = self._checks(stages, reference)
        except RunError as error:
            checks, notes = [], []
            failure: str | None = f"onnxruntime cannot run the result: {error}"
        else:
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
            notes=(*self._notes, *notes, *unproven),
            failure=failure,
        )

    def _checks(
        self, stages: Sequence[Path | Graph], reference: Graph | None
    ) -> tuple[list[OutputCheck], list[str]]:
        """A check for each output, and a note if tipped quantizers explain a difference."""
        against = self._standard_of(reference, self.floor) if reference else self._original
        self.computed = {}
        results = self._run(stages, self.computed)
        checks = [against.check(name, results) for name in self._names]
        wrong = [check.name for check in checks if check.outcome == "mismatch"]
        source = self._model.source
        if wrong and not (reference or self._model.is_derived or isinstance(source, Source)):
            return self._through_the_import(source, stages, checks, results)
        if not wrong or not has_pairs(reference or self._graph):
            return checks, []
        plain = unrounded(reference or self._graph)
        smooth = self._standard_of(plain, _floor(plain, weights_count=False))
        if not all(is_within_noise(n, against.outputs, smooth.outputs, results) for n in wrong):
            return checks, []
        results = self._run(
            [unrounded(load(s).graph if isinstance(s, Path) else s) for s in stages]
        )
        if any(smooth.check(name, results).outcome != "match" for name in wrong):
            return checks, []
        tipped = "it is within the original's own quantization noise"
        checks = [
            replace(c, outcome="match", detail=tipped) if c.name in wrong else c for c in checks
        ]
        return checks, [_TIPPED_NOTE.format(self.floor, smooth.floor)]

    def _through_the_import(
        self,
        imported: Imported,
        stages: Sequence[Path | Graph],
        checks: list[OutputCheck],
        results: list[Tensors],
    ) -> tuple[list[OutputCheck], list[str]]:
        """The proof for a quantized TFLite file."""
        from opfit.runtime.tflite_original import ends
        from opfit.verify import tflite

        if not tflite.is_quantized(imported):
            return checks, []
        if self._opened is None:
            plain, original = tflite.opened(self._graph), Original(self._model, opened=True)
            try:
                smooth = self._standard(original, plain, self._run([original]), FLOAT_FLOOR)
            except RunError as error:
                return checks, [f"LiteRT cannot run the model with its quantizers opened: {error}"]
            read = self._run([plain])
            self._opened = smooth.outputs, [smooth.check(name, read) for name in self._names]
        outputs, of_import = self._opened
        of_stages, notes = self._checks(stages, self._graph)
        tensors = ends(imported, self._runner.custom_ops)[1]
        for index, parts in enumerate(zip(of_import, of_stages)):
            if checks[index].outcome == "mismatch":
                failed = sorted((c for c in parts if c.outcome != "match"), key=lambda c: c.outcome)
                sides = self._original.outputs, outputs, results
                checks[index] = (
                    failed[0] if failed else tflite.against_noise(checks[index], tensors, *sides)
                )
        return checks, [tflite.NOTE.format(FLOAT_FLOOR), *notes]

    def _run_original(
        self, model: Model, samples: Sequence[Mapping[str, Array]]
    ) -> tuple[Runnable, References]:
        runtime = "onnxruntime" if isinstance(model.source, Source) else "LiteRT"
        runnables: list[Runnable] = [] if model.is_derived else [Original(model)]
        # What was read of an ONNX file is that file's own nodes. Of a TFLite file it is not.
        runnables += [model.graph] * (model.is_derived or isinstance(model.source, Source))
        refusal = None
        for runnable in runnables:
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
        require_custom_shapes(model.graph, lambda _: True)  # A guessed shape may be the cause.
        raise OpfitError(
            f"{runtime} cannot run the original model: {refusal}",
            "If it takes only certain values, give real ones with --inputs. Otherwise mend the "
            "model, or add --no-verify.",
        )

    def _gather(
        self, model: Runnable, graph: Graph, samples: Sequence[Mapping[str, Array]]
    ) -> References:
        prober = Prober(graph, {**graph.inputs, **self._runner.custom_ops.fed})
        with self._runner.session(model) as session:
            return gather(session, graph, prober, samples, self._pinned)

    def _run(self, stages: Sequence[Runnable], first: Tensors | None = None) -> list[Tensors]:
        feeds = [feed | self._pinned for feed in self._found.feeds]
        return self._runner.run(stages, feeds, dict.fromkeys(self._names), first)

    def _standard_of(self, graph: Graph, floor: float) -> Baseline:
        return self._standard(graph, graph, self._run([graph]), floor)

    def _standard(
        self, model: Runnable, graph: Graph, outputs: list[Tensors], floor: float
    ) -> Baseline:
        def jumps_on(index: int) -> Jumps:
            feed = self._found.feeds[index] | self._pinned
            return jumps(self._runner, model, graph, feed, self._names, floor)

        is_onnx = not isinstance(model, Original) or isinstance(model.model.source, Source)
        sigmoids = [] if is_onnx else [n for n, y in graph.outputs.items() if _is_sigmoid(y)]
        return Baseline(outputs, self._found.samples, floor, jumps_on, sigmoids)

    def _limitations(self, given: int) -> Iterator[str]:
        if nodes := self._runner.custom_ops.nodes:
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


def _is_sigmoid(y: Value) -> bool:
    while node := y.made_by(*MOVERS, *POOLS, "Resize"):
        y = node.x
    return y.made_by("Sigmoid") is not None


def _floor(graph: Graph, weights_count: bool = True) -> float:
    """The lower one if the model is already quantized, or computes in half precision."""
    nodes = [node for node in graph.walk() if weights_count or not node.y.constant]
    names = {split_op(node.op)[1] for node in nodes}
    is_quantized = any(mark in name for name in names for mark in _QUANTIZED_MARKS)
    is_half = any(value.dtype in (FLOAT16, BFLOAT16) for node in nodes for value in node.outputs)
    return COARSE_FLOOR if is_quantized or is_half else FLOAT_FLOOR


def _require_small_tensors(graph: Graph) -> None:
    for value in (*graph.inputs.values(), *(v for node in graph.walk() for v in node.outputs)):
        if byte_count(value) > limits.MAX_TENSOR_BYTES:
            raise OpfitError(
                f"Tensor {value.name!r} would take {byte_count(value) // 2**30:,} GiB, and "
                f"verification computes none over {limits.MAX_TENSOR_BYTES // 2**30} GiB.",
                "Pin smaller shapes, or add --no-verify.",
            )
