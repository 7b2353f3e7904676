"""Recognizing a decoder with a cache, as exporters write it: what each of its inputs is for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opfit.errors import OpfitError
from opfit.ir.graph import FLOATS, Array, Graph, Value
from opfit.results.plan import PlanCache
from opfit.samples.text import MASK, tokens_input

GROUP_QUERY = "com.microsoft::GroupQueryAttention"
FUSED_PASTS = {GROUP_QUERY: 3, "Attention": 4, "com.microsoft::MultiHeadAttention": 6}
"""The input that takes the past keys. The values follow; both come out as outputs 1 and 2."""
_TYPES = "token_type_ids"
_POSITIONS = ("position_ids", "cache_position")
_ROWS = 2


@dataclass(frozen=True)
class Decoder:
    graph: Graph
    """With its lengths open."""
    tokens: str
    logits: str
    caches: tuple[PlanCache, ...]
    """Here each output is still the whole cache."""
    counted: dict[str, str]
    """The inputs that only count tokens, each with its usual name."""
    switch: str | None
    """The input by which a merged decoder chooses between its first step and the later ones."""
    prepared: dict[str, str]
    """The inputs that only that first step makes, each with its output: cross-attention's cache."""

    @property
    def others(self) -> dict[str, Value]:
        """The inputs that stay the same from step to step, such as an encoder's output."""
        own = {self.tokens, *self.counted, *(cache.input for cache in self.caches)}
        inputs = self.graph.inputs.items()
        return {name: x for name, x in inputs if name not in own and self.graph.consumers[x]}

    @property
    def fixed_length(self) -> int | None:
        """Of a step, if the export leaves no choice."""
        length = (self.graph.inputs[self.tokens].dims or ())[1]
        return length if isinstance(length, int) else None

    def cache_input(self, cache: PlanCache, rows: int) -> Value:
        """For a batch of one."""
        given = self.graph.inputs[cache.input]
        dims = list(given.dims or ())
        dims[cache.axis] = rows
        return Value(given.dtype, [dims[0] if type(dims[0]) is int else 1, *dims[1:]], cache.input)

    def counts(self, past: int, length: int) -> dict[str, Array]:
        """The mask and positions of a step of `length` tokens that follows `past` others."""
        rows = {MASK: np.ones(past + length), _TYPES: np.zeros(length)}
        found = {}
        for name, kind in self.counted.items():
            x, row = self.graph.inputs[name], rows.get(kind, np.arange(past, past + length))
            found[name] = row.astype(x.dtype).reshape(*[1] * (x.rank - 1), -1)
        return found


def find_decoder(graph: Graph, switch: str | None) -> Decoder:
    """For a merged decoder, `graph` is the branch with a past."""
    caches = tuple(_caches(graph))
    if not caches:
        raise OpfitError(
            "--context is for a decoder with a cache, but no output here extends an input.",
            "Export it with its past, as in: optimum-cli export onnx --task "
            "text-generation-with-past. Or leave out --context.",
        )
    if any(type((graph.inputs[c.input].dims or ())[c.axis]) is int for c in caches):
        raise OpfitError(
            "The length of the cache is fixed, so --context cannot set it.",
            "Leave that length unpinned, and export the model with it open.",
        )
    tokens = tokens_input(graph.inputs)
    rest = [name for name in graph.outputs if all(name != cache.output for cache in caches)]
    logits = [name for name in rest if "logits" in name] or rest
    if not logits:
        raise OpfitError("The decoder has no output but its cache.", "Export it with its head.")
    counted = {
        name: kind
        for name, x in graph.inputs.items()
        for kind in (MASK, _TYPES, *_POSITIONS)
        if name.removeprefix("decoder_") == kind and x.dims and x.rank <= _ROWS
    }
    by_ending = {name.partition(".")[2]: name for name in rest if switch and "." in name}
    endings = {name: name.partition(".")[2] for name in graph.inputs}
    prepared = {name: by_ending[ending] for name, ending in endings.items() if ending in by_ending}
    return Decoder(graph, tokens, logits[0], caches, counted, switch, prepared)


def _caches(graph: Graph) -> Iterator[PlanCache]:
    inputs = {x: name for name, x in graph.inputs.items() if x.dtype in FLOATS and x.dims}
    for name, y in graph.outputs.items():
        node = y.producer
        if node and node.op == "Concat" and len(node.inputs) == 2 and node.x in inputs:
            yield PlanCache(inputs[node.x], name, node["axis"] % node.x.rank)
        elif node and node.op in FUSED_PASTS and (place := node.outputs.index(y)) in (1, 2):
            past = node.input(FUSED_PASTS[node.op] + place - 1)
            if past in inputs:
                yield PlanCache(inputs[past], name, _ROWS)
