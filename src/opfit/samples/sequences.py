"""A language model's samples: sequences of tokens to calibrate on, and others to measure on."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from opfit.ir.graph import Array, Value
from opfit.samples.reader import Sample, Samples, SamplesLike, read_samples
from opfit.samples.text import MASK, Tokenizer, read_lines

_CALIBRATION_TOKENS, _HELD_OUT_TOKENS = 3072, 160
_TRIES = 2
"""Each try is certified on a sequence of its own."""
_HELD_OUT_SHARE = 8
_STEPS = (1, 2, 1, 1, 4, 1, 2, 1)
"""Most sequences are short, since a first token has the largest activations, and they vary."""


class Tokens(NamedTuple):
    tokens: list[int]
    others: dict[str, Array]
    """The decoder's other inputs."""


class Sequences(NamedTuple):
    calibration: list[Tokens]
    held_out: list[Tokens]


def text_sequences(
    path: str | os.PathLike[str], tokenizer: Tokenizer, step: int, context: int
) -> Sequences:
    """The lines in a row, cut into whole steps. The end is held out."""
    stream: list[int] = []
    for line in read_lines(path):
        start, own, _ = tokenizer.encode(f"{line}\n")
        stream += own
        if len(stream) > _CALIBRATION_TOKENS + _TRIES * _HELD_OUT_TOKENS:
            break
    kept = min(_HELD_OUT_TOKENS, context - len(start), len(stream) // _HELD_OUT_SHARE + 2)
    found = Sequences([], [])
    for _ in range(_TRIES):
        found.held_out.append(Tokens(start + stream[-kept:], {}))
        del stream[-kept:]
    del stream[_CALIBRATION_TOKENS:]
    for length in _lengths(step, context, len(stream)):
        if len(start + stream) < step or not stream:
            break
        count = max(length - len(start), 1)
        found.calibration.append(Tokens((start + stream[:count])[:length], {}))
        del stream[:count]
    return found


def read_sequences(given: SamplesLike, declared: Mapping[str, Value], name: str) -> Samples:
    """Input `name` takes a row of tokens of any length. A mask beside it says what is padding."""
    row = Value(declared[name].dtype, (1, None))

    def unpadded(sample: Sample) -> Sample:
        flags, tokens = sample.pop(MASK) != 0, sample[name]
        is_mask = flags.shape == tokens.shape and flags.any()
        return sample | {name: tokens[flags][np.newaxis]} if is_mask else sample

    inputs = {**declared, name: row, MASK: row}
    return read_samples(given, inputs, states=[MASK], ragged=True).changed(unpadded)


def array_sequences(samples: Samples, name: str, context: int) -> Sequences:
    """Each sample is a sequence. The last are held out."""

    def sequence(index: int, most: int) -> Tokens:
        sample = samples[index]
        return Tokens(sample.pop(name)[0, :most].tolist(), sample)

    tries = _TRIES if len(samples) >= _HELD_OUT_SHARE else 1
    held_out = [sequence(-1 - index, min(context, _HELD_OUT_TOKENS)) for index in range(tries)]
    found, total = Sequences([], held_out), 0
    for index in range(len(samples) - tries):
        found.calibration.append(sequence(index, context))
        if (total := total + len(found.calibration[-1].tokens)) >= _CALIBRATION_TOKENS:
            break
    return found


def _lengths(step: int, context: int, total: int) -> Iterator[int]:
    """One sequence fills the context, if that leaves most of the text to the others."""
    most = context // step * step
    yield min(most, max(total // 4 // step, 1) * step)
    yield from (min(count * step, most) for count in itertools.cycle(_STEPS))
