"""One run of `fit`, with its arguments checked: the steps, and the result that they add up to."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from opfit.api.check import check_graph
from opfit.folder.plan import write_plan
from opfit.folder.staging import staged
from opfit.formats.onnx.load import Model
from opfit.handoff.writer import write_handoff
from opfit.ir.graph import Graph
from opfit.pipeline import summary as account
from opfit.pipeline.build import Arrangement, arrange
from opfit.pipeline.precision import Quantizing, Tensors
from opfit.pipeline.proof import Proof, prove
from opfit.progress import Progress
from opfit.report.html import write_report
from opfit.results.check import CheckResult
from opfit.results.fit import FitResult
from opfit.results.quantization import Quantization
from opfit.rewrites.base import Rewrite
from opfit.targets.legality import LegalityChecker
from opfit.verify.verifier import Verifier

if TYPE_CHECKING:
    from opfit.quantize.driver import Quantized


@dataclass(frozen=True, slots=True)
class Job:
    name: str
    model: Model
    checker: LegalityChecker
    directory: Path
    rewrites: Sequence[Rewrite]
    pinned: Mapping[str, str]
    samples: Sequence[Tensors] | None
    quantizing: Quantizing | None

    def run(self, verify: bool, protected: Collection[Path], progress: Progress) -> FitResult:
        """The folder is replaced only by a result that passed. `protected` must lie outside it."""
        model, checker = self.model, self.checker
        with staged(self.directory, protected) as out, ThreadPoolExecutor(1) as pool:
            # onnxruntime runs the original on one core while the graph is rewritten on another.
            verifying = pool.submit(Verifier, model, self.samples) if verify else None
            before = check_graph(self.name, model.graph, model.node_count, checker)
            inexact = [r.name for r in self.rewrites if r.exactness in ("rounding", "conditional")]
            proof = prove(self._arrange, verifying, checker, out.path, progress, inexact)
            graph, stages = proof.arrangement.graph, proof.arrangement.stages
            quantized: Quantized | None = None
            if self.quantizing and not proof.failure:
                quantized = self.quantizing.quantize(stages, proof.files, progress)
            after = check_graph(self.name, graph, len(graph.nodes), checker, stages)
            result = self._result(before, after, proof, quantized.report if quantized else None)
            if not result.failure:
                twins = quantized.files if quantized else None
                write_plan(out.path, graph, stages, checker, twins, model.pinned_values)
                samples = self.quantizing.samples if self.quantizing else None
                verifier = verifying.result() if verifying else None
                example = (verifier.feeds[0], verifier.computed) if verifier else (None, {})
                write_handoff(out.path, stages, proof.files, checker, quantized, samples, *example)
                write_report(result, out.path / "report.html")
                out.commit()
        return result

    def _arrange(self, without: Collection[str]) -> Arrangement:
        def condition(graph: Graph) -> tuple[Graph, Mapping[str, str]]:
            return self.quantizing.condition(graph, without) if self.quantizing else (graph, {})

        rewrites = [rewrite for rewrite in self.rewrites if rewrite.name not in without]
        return arrange(self.model.graph, self.checker, rewrites, self.pinned, condition)

    def _result(
        self, before: CheckResult, after: CheckResult, proof: Proof, accuracy: Quantization | None
    ) -> FitResult:
        failure, next_step = self._outcome(proof, accuracy)
        conditioning = self.quantizing.conditioning if self.quantizing else {}
        return FitResult(
            model=self.name,
            target=self.checker.target.name,
            precision=self.checker.precision,
            directory=None if failure else str(self.directory),
            failure=failure,
            next_step=next_step,
            fits=not failure and account.fits(before.placement, after.placement),
            before=before,
            after=after,
            work_growth=account.work_growth(before.placement, after.placement),
            rewrites=account.applied_rewrites(proof.arrangement, self.rewrites, conditioning),
            host_nodes=account.host_nodes(proof.arrangement),
            blamed=proof.blamed,
            verification=proof.verification,
            approximation=proof.approximation,
            quantization=accuracy,
        )

    def _outcome(self, proof: Proof, accuracy: Quantization | None) -> tuple[str | None, str]:
        """Why the answer is no, if it is, and what to do next."""
        if not proof.arrangement.is_placed:
            return proof.failure, f"opfit check {shlex.quote(self.name)}"
        if proof.failure:
            return proof.failure, (
                "Keep the nodes that compute this output on the host with --host PATTERN, or "
                "run again with real --inputs."
            )
        if accuracy and not accuracy.passed:
            worst = min(accuracy.outputs, key=lambda output: output.sqnr)
            layer = f" --host {shlex.quote(accuracy.blamed[0].name)}," if accuracy.blamed else ""
            return (
                f"Output {worst.name!r} reaches {worst.sqnr:.1f} dB in {accuracy.precision}, under "
                f"the floor of {accuracy.min_sqnr:g} dB.",
                f"Run again with{layer} more --calibration samples, or a lower --min-sqnr.",
            )
        follow = f"Follow {self.directory / 'vendor' / 'README.md'}."
        may_approximate = any(rewrite.exactness == "approximate" for rewrite in self.rewrites)
        refused = {node.op for node in proof.arrangement.refusals}
        if "DynamicQuantizeLinear" in refused and not may_approximate:
            return None, f"Add --approximate to drop the model's dynamic quantization. Or: {follow}"
        return None, follow
