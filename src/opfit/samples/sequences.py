"""A language model's samples: sequences of tokens to calibrate on, and one to measure on."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

from opfit.ir.graph import Array
from opfit.samples.reader import Samples
from opfit.samples.text import Tokenizer, read_lines

CALIBRATION_TOKENS, HELD_OUT_TOKENS = 3072, 160
_HELD_OUT_SHARE = 8
_STEPS = (1, 2, 1, 1, 4, 1, 2, 1)
"""Most sequences are short, since a first token has the largest activations, and they vary."""


class Tokens(NamedTuple):
    tokens: list[int]
    others: dict[str, Array]
    """The decoder's other inputs."""


def text_sequences(
    path: str | os.PathLike[str], tokenizer: Tokenizer, step: int, context: int
) -> list[Tokens]:
    """The lines in a row, cut into whole steps. The last sequence is the one to hold out."""
    stream: list[int] = []
    for line in read_lines(path):
        start, own, _ = tokenizer.encode(f"{line}\n")
        stream += own
        if len(stream) > CALIBRATION_TOKENS + HELD_OUT_TOKENS:
            break
    kept = min(HELD_OUT_TOKENS, context - len(start), len(stream) // _HELD_OUT_SHARE + 2)
    rest, found = stream[:-kept][:CALIBRATION_TOKENS], []
    for length in _lengths(step, context, len(rest)):
        if len(rest) < (count := max(length - len(start), 1)):
            break
        found.append(Tokens((start + rest[:count])[:length], {}))
        del rest[:count]
    found += [Tokens(start + rest, {})] * (len(start + rest) >= step)
    return [*found, Tokens(start + stream[-kept:], {})]


def array_sequences(samples: Samples, name: str, mask: str, context: int) -> list[Tokens]:
    """Each sample is a sequence, less its padding."""
    found, total = [], 0
    for index in (*range(len(samples) - 1), -1):
        if total < CALIBRATION_TOKENS or index < 0:
            sample = samples[index]
            row, flags = sample.pop(name)[0], sample.pop(mask, None)
            tokens = (row[flags[0] != 0] if flags is not None and flags.any() else row).tolist()
            found.append(
                Tokens(tokens[: min(context, HELD_OUT_TOKENS) if index < 0 else context], sample)
            )
            total += len(tokens)
    return found


def _lengths(step: int, context: int, total: int) -> Iterator[int]:
    """One sequence fills the context, if that leaves most of the text to the others."""
    most = context // step * step
    yield min(most, max(total // 4 // step, 1) * step)
    yield from (min(count * step, most) for count in itertools.cycle(_STEPS))
