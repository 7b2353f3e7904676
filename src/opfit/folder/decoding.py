"""Driving a fitted language model: its cache, and its prefill and decode steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from opfit.errors import OpfitError
from opfit.folder.execution import Executor
from opfit.folder.plan import as_values
from opfit.ir.graph import Array, Value
from opfit.results.plan import DECODE, PREFILL, PREPARE, PlanDecoder
from opfit.samples.windows import resized


class Cache:
    """The rows of one sequence's tokens, and from them the inputs of its next step."""

    def __init__(self, decoder: PlanDecoder, inputs: Mapping[str, Value], length: int) -> None:
        self._decoder = decoder
        self._rows: dict[str, Array] = {}
        for cache in decoder.caches:
            shape = list(inputs[cache.input].shape)
            shape[cache.axis] = length
            self._rows[cache.input] = np.zeros(shape, inputs[cache.input].dtype)

    def feeds(
        self, inputs: Mapping[str, Value], tokens: Sequence[int], position: int
    ) -> dict[str, Array]:
        """Tokens that do not fill the step are padded. No earlier one sees the padding."""
        names = self._decoder.tokens, self._decoder.position
        given = dict(zip(names, ([tokens], [position])), **self._rows)
        return {
            name: resized(np.asarray(each, inputs[name].dtype), inputs[name].shape)
            for name, each in given.items()
        }

    def write(self, outputs: Mapping[str, Array], position: int) -> None:
        for cache in self._decoder.caches:
            rows, new = self._rows[cache.input], outputs[cache.output]
            end = position + new.shape[cache.axis]
            rows.swapaxes(0, cache.axis)[position:end] = new.swapaxes(0, cache.axis)


class Decoding:
    """One sequence, from an empty cache on."""

    def __init__(self, executor: Executor, given: Mapping[str, Array]) -> None:
        """`given` has the inputs other than tokens, such as an encoder's output."""
        assert executor.plan.decoder
        self._executor, self._decoder = executor, executor.plan.decoder
        self._variants = {variant.name: variant for variant in executor.plan.variants}
        self._inputs = {name: as_values(each.inputs) for name, each in self._variants.items()}
        self._given = dict(given)
        if prepare := self._variants.get(PREPARE):
            self._given |= executor.run_variant(prepare, given, "the inputs")
        self._cache = Cache(self._decoder, self._inputs[DECODE], self._decoder.context)
        self.tokens: list[int] = []

    def prefill(self, prompt: Sequence[int]) -> Array:
        """Take in the first tokens, and give the logits for the next."""
        self._require_room(len(prompt))
        self.tokens = list(prompt)
        name = PREFILL if PREFILL in self._variants else DECODE
        size = self._inputs[name][self._decoder.tokens].size
        for start in range(0, len(prompt), size):
            position = min(start, self._decoder.context - size)
            logits = self._step(name, position, position + size)
        # A step gives the logits of its last row, which is of no use if that is padding.
        is_full = position + size == len(prompt)
        return logits if is_full else self._step(DECODE, len(prompt) - 1, len(prompt))

    def decode(self, token: int) -> Array:
        """Take in one more token, and give the logits for the next."""
        self._require_room(len(self.tokens) + 1)
        self.tokens.append(token)
        return self._step(DECODE, len(self.tokens) - 1, len(self.tokens))

    def score(self, tokens: Sequence[int], known: int = 1) -> Iterator[Array]:
        """The logits after the first `known` tokens, and after each of the others."""
        self._require_room(len(tokens))
        yield self.prefill(tokens[:known]) if known > 1 else self.decode(tokens[0])
        yield from map(self.decode, tokens[known:])

    def _step(self, name: str, position: int, end: int) -> Array:
        feeds = self._cache.feeds(self._inputs[name], self.tokens[position:end], position)
        outputs = self._executor.run_variant(
            self._variants[name], self._given | feeds, f"the tokens from position {position} on"
        )
        self._cache.write(outputs, position)
        return np.asarray(outputs[self._decoder.logits][0, -1])

    def _require_room(self, count: int) -> None:
        if not count:
            raise OpfitError("The prompt has no tokens.", "Give some text.")
        if count > (context := self._decoder.context):
            raise OpfitError(
                f"The prompt has {count} tokens, and is longer than the context of {context}.",
                "Shorten it, or fit the model again with a larger --context.",
            )
