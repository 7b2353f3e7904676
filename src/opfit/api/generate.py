"""Using a fitted language model: greedy decoding, and its perplexity on a text."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from opfit import shell
from opfit.errors import OpfitError
from opfit.evaluation.measures import token_losses
from opfit.folder.decoding import Decoding
from opfit.folder.execution import Executor
from opfit.folder.plan import as_values, read_plan, samples_for_plan
from opfit.progress import Progress, silent
from opfit.results.generation import Generation
from opfit.results.plan import Plan, PlanDecoder
from opfit.samples.reader import Sample, SamplesLike, read_samples
from opfit.samples.text import Tokenizer


def generate(
    directory: str | os.PathLike[str],
    prompt: str | Sequence[int],
    *,
    max_tokens: int = 32,
    inputs: SamplesLike | None = None,
    quantized: bool = True,
    progress: Progress = silent,
) -> Generation:
    """Continue a text, or a list of tokens, with the likeliest token each time.

    `inputs` has what else the decoder takes, such as an encoder's output.
    """
    folder = Path(directory)
    plan, decoder = _language_model(folder)
    tokenizer = Tokenizer(folder / plan.tokenizer) if plan.tokenizer else None
    if isinstance(prompt, str):
        if tokenizer is None:
            raise OpfitError("The folder has no tokenizer.", "Fit again with --tokenizer FILE.")
        prompt = tokenizer.prompt(prompt)
    executor = Executor(folder, plan, quantized)
    decoding = Decoding(executor, _other_inputs(plan, decoder, inputs))
    progress("Generating", 0, max_tokens)
    logits, tokens = decoding.prefill(prompt), list[int]()
    ended_by: Literal["stop token", "max tokens", "context"] = "max tokens"
    while len(tokens) < max_tokens:
        if tokens and len(decoding.tokens) == decoder.context:
            ended_by = "context"
            break
        logits = decoding.decode(tokens[-1]) if tokens else logits
        tokens.append(int(logits.argmax()))
        progress("Generating", len(tokens), max_tokens)
        if tokens[-1] in decoder.stop_tokens:
            ended_by = "stop token"
            break
    text = _continuation(tokenizer, prompt, tokens) if tokenizer else None
    return Generation(tuple(tokens), text, len(prompt), ended_by, executor.is_quantized)


def perplexity(
    directory: str | os.PathLike[str],
    inputs: SamplesLike,
    *,
    quantized: bool = True,
    progress: Progress = silent,
) -> float:
    """Over each token but the first of each sample, by decode steps with the cache fed back.

    A sample that is longer than the context starts afresh each time that is full.
    """
    folder = Path(directory)
    plan, decoder = _language_model(folder)
    executor, samples = (
        Executor(folder, plan, quantized),
        samples_for_plan(plan, inputs, None, folder),
    )
    total = sum(sample[decoder.tokens].size - 1 for sample in samples)
    if total < 1:
        raise OpfitError("No sample has two tokens.", "Give longer samples.")
    losses = []
    for sample in samples:
        tokens = sample[decoder.tokens][0].tolist()
        for start in range(0, len(tokens) - 1, decoder.context):
            run = tokens[start : start + decoder.context + 1]
            for logits, token in zip(Decoding(executor, sample).score(run[:-1]), run[1:]):
                losses.append(float(token_losses(logits, np.array(token))))
                progress("Scoring", len(losses), total)
    return math.exp(sum(losses) / total)


def _language_model(folder: Path) -> tuple[Plan, PlanDecoder]:
    plan = read_plan(folder)
    if plan.decoder is None:
        raise OpfitError(
            f"{str(folder)!r} was not fitted as a language model.",
            f"Fit it again with --context N, or use: {shell.join(['opfit', 'run', str(folder)])}",
        )
    return plan, plan.decoder


def _other_inputs(plan: Plan, decoder: PlanDecoder, given: SamplesLike | None) -> Sample:
    declared = as_values(tensor for tensor in plan.inputs if tensor.name != decoder.tokens)
    if not declared:
        return {}
    if given is None:
        raise OpfitError(
            f"The decoder also takes {next(iter(declared))!r}.", "Give that with --inputs X.npz."
        )
    if len(samples := read_samples(given, declared)) > 1:
        raise OpfitError(f"--inputs has {len(samples)} samples.", "Give one, for the one prompt.")
    return samples[0]


def _continuation(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Sequence[int]) -> str:
    """Decoded after the prompt, since some tokenizers drop the space that a text starts with."""
    start, whole = tokenizer.decode(prompt), tokenizer.decode([*prompt, *tokens])
    return whole.removeprefix(start) if whole.startswith(start) else tokenizer.decode(tokens)
