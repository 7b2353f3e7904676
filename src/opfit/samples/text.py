"""Text as samples: one a line, turned into tokens by a tokenizer.json."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opfit.errors import OpfitError
from opfit.ir.graph import Array, Value

_GIVE_TOKENIZER = "Give the tokenizer.json that came with the model."
_SHOWN = 40
MASK = "attention_mask"
_USUAL_STOPS = ("</s>", "<eos>", "<end_of_turn>", "<|endoftext|>", "<|eot_id|>", "<|im_end|>")


class Encoded(NamedTuple):
    """A text's own tokens, between those that the tokenizer puts around every text."""

    before: list[int]
    own: list[int]
    after: list[int]


class Tokenizer:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            import tokenizers  # Late: it is an extra.
        except ImportError:
            raise OpfitError(
                "Reading text takes the package tokenizers.", "Run: pip install 'opfit[text]'"
            ) from None
        self.path, shown = Path(path), repr(os.fspath(path))
        text = read_text(self.path, _GIVE_TOKENIZER)
        try:
            settings = {**json.loads(text), "padding": None, "truncation": None}
            loaded = tokenizers.Tokenizer.from_str(json.dumps(settings))
            # From tokenizers 1.0 on, only a compiled one encodes.
            self._codec: Any = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # Before 1.0, it raises the bare class.
            raise OpfitError(f"{shown} is no tokenizer: {error}.", _GIVE_TOKENIZER) from None
        added = settings.get("added_tokens") or ()
        self.stop_tokens = tuple(each["id"] for each in added if each["content"] in _USUAL_STOPS)
        """Those that by their names end a text."""

    def encode(self, text: str) -> Encoded:
        try:
            whole = list(self._codec.encode(text).ids)
            own = list(self._codec.encode(text, add_special_tokens=False).ids)
        except Exception as error:
            cause = f"The tokenizer cannot read {text[:_SHOWN]!r}: {error}."
            raise OpfitError(cause, "Give UTF-8 text that its vocabulary covers.") from None
        start = next(i for i in range(len(whole) + 1) if whole[i : i + len(own)] == own)
        return Encoded(whole[:start], own, whole[start + len(own) :])

    def prompt(self, text: str) -> list[int]:
        """A text that is to go on, and so lacks its end. It may spell out its own beginning."""
        before, own, _ = self.encode(text)
        return own if own[:1] == before[:1] else before + own

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._codec.decode(list(tokens), skip_special_tokens=True))


def is_text(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and Path(given).suffix.lower() == ".txt"


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """Those that are not blank."""
    text = read_text(Path(path), "Give a text file with one sample a line.")
    if not (lines := [line.strip() for line in text.split("\n") if line.strip()]):
        raise OpfitError(f"{os.fspath(path)!r} holds no text.", "Give one sample a line.")
    return lines


def text_samples(
    path: str | os.PathLike[str],
    tokenizer: Tokenizer,
    declared: Mapping[str, Value],
    lengths: Sequence[int],
) -> list[dict[str, Array]]:
    """An encoder's inputs for each line, at the least of `lengths` that holds it, or cut off.

    With no lengths, all lines are as long as the longest.
    """
    name, lines = tokens_input(declared), [*map(tokenizer.encode, read_lines(path))]
    lengths = sorted(lengths) or [max(sum(map(len, line)) for line in lines)]
    samples = []
    for before, own, after in lines:
        room = max(lengths[-1] - len(before) - len(after), 0)
        tokens = (before + own[:room] + after)[: lengths[-1]]
        places = np.arange(next(length for length in lengths if length >= len(tokens)))
        rows = {
            name: np.pad(tokens, (0, len(places) - len(tokens))),
            MASK: places < len(tokens),
            "position_ids": places,
            "token_type_ids": 0 * places,
        }
        samples.append({k: rows[k][None].astype(x.dtype) for k, x in declared.items() if k in rows})
    if unknown := [key for key in declared if key not in samples[0]]:
        raise OpfitError(
            f"Text does not say what to feed input {unknown[0]!r}.",
            "Pin it with --value, or give .npz samples.",
        )
    return samples


def tokens_input(declared: Mapping[str, Value]) -> str:
    """The name of the input that takes tokens."""
    integers = [name for name, x in declared.items() if x.dtype.kind == "i" and x.dims is not None]
    rows = [name for name in integers if declared[name].rank == 2]
    found = [name for name in rows if name.endswith("input_ids")] or [
        name for name in rows if not any(word in name for word in ("mask", "position", "type"))
    ]
    if len(found) != 1:
        raise OpfitError(
            "It is not clear which input takes the tokens.",
            "Export the model with an integer input named input_ids, of [batch, length].",
        )
    return found[0]


def read_text(path: Path, next_step: str) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise OpfitError(f"Cannot read {str(path)!r}: {error.strerror}.", next_step) from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # UTF-16 without a mark decodes, too.
        raise OpfitError(f"{str(path)!r} is not UTF-8 text.", next_step + " Save it as UTF-8.")
    return text
