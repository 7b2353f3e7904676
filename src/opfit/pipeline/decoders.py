"""A decoder's steps at work: recording samples for them, and checking them together."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs

from opfit.errors import OpfitError
from opfit.evaluate.evaluator import Evaluator
from opfit.evaluate.outputs import readout_of
from opfit.folder.decoding import Cache, Decoding, loss
from opfit.folder.execution import Executor
from opfit.folder.plan import as_values
from opfit.formats.onnx.load import Model
from opfit.ir.graph import Array, Graph, Value
from opfit.pipeline.joining import together
from opfit.pipeline.parts import Settings
from opfit.results.fit import FitResult, Perplexity
from opfit.results.plan import Plan, PlanDecoder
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
    step: Graph, prepare: Graph | None, driving: PlanDecoder, sequences: Sequence[Tokens]
) -> Callable[[Graph], Samples]:
    """Runs the float model on the sequences. Gives what makes samples for a step of any size."""
    length, found = step.inputs[driving.tokens].size, list[_Recorded]()
    rows = step.with_outputs({cache.output: step.outputs[cache.output] for cache in driving.caches})
    others = [sequence.others for sequence in sequences]
    try:
        made = Runner(prepare).run([prepare], others, prepare.outputs) if prepare else others
        with Runner(rows).session(rows) as session:
            for sequence, more in zip(sequences, made):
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
    step = max(
        as_values(v.inputs).get(decoder.tokens, Value.of(np.zeros(1))).size for v in plan.variants
    )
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
    name, known = plan.decoder.logits, max(len(text.tokens) // 5, 1)
    if len(targets := text.tokens[known:]) < 1:
        return result
    sides: list[list[Array]] = []
    for quantized in (False, True):
        sides.append([])
        decoding = Decoding(Executor(folder, plan, quantized), text.others)
        for logits in decoding.score(text.tokens[:-1], known):
            sides[-1].append(logits.reshape(1, 1, -1))
            settings.progress("Scoring held-out text", sum(map(len, sides)), 2 * len(targets))
    exact, rounded = (math.exp(np.mean([*map(loss, map(np.ravel, s), targets)])) for s in sides)
    feeds: list[Sample] = [{} for _ in targets]
    readout = readout_of(as_values(plan.variants[-1].outputs)[name], sides[0], feeds)
    references, results = ([{name: logits} for logits in side] for side in sides)
    outputs = Evaluator({name: readout}, feeds, references).accuracies(results, settings.min_sqnr)
    report = structs.replace(
        result.quantization,
        outputs=tuple(outputs),
        passed=all(output.passed for output in outputs),
        held_out_samples=len(targets),
        streamed_steps=len(targets),
    )
    perplexity = Perplexity(exact, rounded, len(targets))
    result = structs.replace(result, quantization=report, perplexity=perplexity)
    if report.passed:
        return result
    cause = (
        f"With the cache fed back, the logits reach {outputs[0].sqnr:.1f} dB, under the floor of "
        f"{settings.min_sqnr:g} dB."
    )
    return _failed(
        result, cause, "Run again with more text, a wider --precision or a lower --min-sqnr."
    )


def _failed(result: FitResult, cause: str | None, next_step: str) -> FitResult:
    if cause is None:
        return result
    return structs.replace(result, failure=cause, next_step=next_step, fits=False, directory=None)
