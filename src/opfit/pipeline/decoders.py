"""A decoder's steps at work: recording samples for them, and checking them together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs

from opfit.errors import OpfitError
from opfit.evaluation.evaluator import Evaluator
from opfit.evaluation.measures import NextToken
from opfit.evaluation.outputs import readout_of
from opfit.evaluation.task_report import measure_task
from opfit.folder.decoding import Cache, Decoding
from opfit.folder.execution import Executor
from opfit.folder.plan import as_values
from opfit.formats.onnx.load import Model
from opfit.ir.graph import Array, Graph, Value
from opfit.pipeline.accuracy import under_the_floor
from opfit.pipeline.joining import together
from opfit.pipeline.parts import Settings
from opfit.progress import Progress
from opfit.results.fit import FitResult
from opfit.results.plan import PREPARE, Plan, PlanDecoder
from opfit.results.verification import Verification
from opfit.runtime.runner import Runner
from opfit.samples.reader import Sample, Samples, computed
from opfit.samples.sequences import Tokens
from opfit.session import RunError
from opfit.specialize.decoder import Decoder
from opfit.specialize.reference import original_logits
from opfit.verify.outputs import check_output

_MOST_STEPS = 128
_VERIFIED_MACS, _MOST_VERIFIED = 5e9, 256


class _Recorded(NamedTuple):
    cache: Cache
    sequence: Tokens
    position: int


def recorded_steps(
    step: Graph,
    prepare: Graph | None,
    driving: PlanDecoder,
    sequences: Sequence[Tokens],
    progress: Progress,
) -> Callable[[Graph], Samples]:
    """Runs the float model on the sequences. Gives what makes samples for a step of any size."""
    length, found = step.inputs[driving.tokens].size, list[_Recorded]()
    rows = step.with_outputs({cache.output: step.outputs[cache.output] for cache in driving.caches})
    others = [sequence.others for sequence in sequences]
    try:
        made = Runner(prepare).run([prepare], others, prepare.outputs) if prepare else others
        with Runner(rows).session(rows) as session:
            for done, (sequence, more) in enumerate(zip(sequences, made)):
                progress("Filling caches", done, len(sequences))
                count = max(len(sequence.tokens) // length, 1) * length
                tokens = np.resize(sequence.tokens, count).tolist()
                cache, given = Cache(driving, step.inputs, count), sequence.others | more
                for position in range(0, count, length)[: _MOST_STEPS - len(found)]:
                    feeds = cache.feeds(step.inputs, tokens[position:], position)
                    cache.write(session.run(feeds | given), position)
                    found.append(_Recorded(cache, Tokens(tokens, given), position))
    except RunError as error:
        raise OpfitError(
            f"The model cannot be run on the samples: {error}",
            "Check that the tokenizer and the tokens are this model's.",
        ) from None

    def samples(graph: Graph) -> Samples:
        spare = length - graph.inputs[driving.tokens].size

        def read(index: int) -> Sample:
            cache, (tokens, given), start = found[index]
            position = start + index % (spare + 1)
            feeds = given | cache.feeds(graph.inputs, tokens[position:], position)
            return {name: feeds[name] for name in graph.inputs}

        return computed(read, len(found))

    return samples


def verified(
    result: FitResult,
    model: Model,
    decoder: Decoder,
    folder: Path,
    plan: Plan,
    given: Tokens | None,
) -> FitResult:
    """The float stages, driven as an application would, against the original with its own cache."""
    assert plan.decoder and result.verification
    sizes = (as_values(variant.inputs).get(decoder.tokens) for variant in plan.variants)
    step = max(tokens.size for tokens in sizes if tokens)
    affordable = min(int(_VERIFIED_MACS / (result.before.placement.macs + 1)), _MOST_VERIFIED)
    count, random = min(plan.decoder.context, max(step + 5, affordable)), np.random.default_rng(0)
    vocabulary = as_values(plan.variants[-1].outputs)[decoder.logits].shape[-1]
    tokens = np.resize(given.tokens, count) if given else random.integers(0, vocabulary, count)
    declared = as_values(x for x in plan.inputs if x.name != decoder.tokens)
    drawn = {name: random.standard_normal(x.shape).astype(x.dtype) for name, x in declared.items()}
    others, executor = given.others if given else drawn, Executor(folder, plan, quantized=False)
    try:
        expected = list(original_logits(model, decoder, tokens.tolist(), others))
    except RunError as error:
        raise OpfitError(
            f"The original cannot be run a token at a time, to compare with: {error}",
            "Check --context against the model's own limit, or add --no-verify.",
        ) from None
    got = [Decoding(executor, others).prefill(tokens[:step].tolist())]
    got += Decoding(executor, others).score(tokens.tolist(), count - 2)
    floor, wanted = result.verification.floor, np.stack([expected[step - 1], *expected[-3:]])
    check = check_output(f"{decoder.logits} over {count} tokens", wanted, np.stack(got), floor)
    failure = None
    if check.outcome == "mismatch":
        failure = f"With a static cache, the logits differ from the original's: {check.detail}."
    verification = Verification(not failure, floor, 0, 1, (check,), failure=failure)
    result = structs.replace(result, verification=together([result.verification, verification]))
    return _failed(result, failure, "Try --prefill 1, or pin the shapes without --context.")


def measured(
    result: FitResult, folder: Path, plan: Plan, text: Tokens, settings: Settings
) -> FitResult:
    """The quantized stages against the float ones, each with the cache that it wrote itself."""
    assert plan.decoder and result.quantization
    decoder, known = plan.decoder, max(len(text.tokens) // 5, 1)
    # Each sample is two tokens in a row, of which the first is to predict the second.
    pairs = list(pairwise(text.tokens[known - 1 :]))
    if not (feeds := [{decoder.tokens: np.array([pair])} for pair in pairs]):
        return result
    sides = []
    for quantized in (False, True):
        rows, decoding = list[Array](), Decoding(Executor(folder, plan, quantized), text.others)
        for logits in decoding.score(text.tokens, known):
            settings.progress("Scoring held-out text", len(rows), len(feeds))
            rows.append(logits - logits.mean())  # What all of a row's logits share is never read.
        sides.append([{decoder.logits: np.array([pair])} for pair in pairwise(rows)])
    references, results = sides
    exact = [each[decoder.logits] for each in references]
    readout = readout_of(Value(exact[0].dtype, exact[0].shape), exact, feeds)
    task = NextToken((decoder.logits,), decoder.tokens, None)
    evaluator = Evaluator({decoder.logits: readout}, feeds, references, task=task)
    outputs = evaluator.accuracies(results, settings.min_sqnr)
    measure = measure_task(task, evaluator.runs(results), settings.min_agreement)
    report = structs.replace(
        result.quantization,
        outputs=tuple(outputs),
        passed=all(each.passed for each in (*outputs, measure) if each),
        task=measure,
        held_out_samples=len(feeds),
        streamed_steps=len(feeds),
    )
    variants = {
        name: each if name == PREPARE else structs.replace(each, quantization=report)
        for name, each in result.variants.items()
    }
    result = structs.replace(result, quantization=report, variants=variants)
    return result if report.passed else _failed(result, *under_the_floor(report, True))


def _failed(result: FitResult, cause: str | None, next_step: str) -> FitResult:
    if cause is None:
        return result
    return structs.replace(result, failure=cause, next_step=next_step, fits=False, directory=None)
