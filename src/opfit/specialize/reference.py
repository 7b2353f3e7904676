"""Running a decoder as it was exported, a token at a time, with a cache that grows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from opfit.analysis.work import sizes
from opfit.formats.onnx.load import Model
from opfit.ir.graph import Array
from opfit.runtime.originals import Original
from opfit.runtime.runner import Runner
from opfit.specialize.decoder import Decoder


def original_logits(
    model: Model, decoder: Decoder, tokens: Sequence[int], others: Mapping[str, Array]
) -> Iterator[Array]:
    """After each token. A merged decoder takes its first step by its other branch."""
    inputs = decoder.graph.inputs
    feeds = {name: np.zeros(sizes(x), x.dtype) for name, x in inputs.items()}
    for cache in decoder.caches:
        feeds[cache.input] = np.zeros(
            decoder.cache_input(cache, 0).shape, inputs[cache.input].dtype
        )
    for name in decoder.prepared:  # Exporters want these empty, where they are not read.
        feeds[name] = feeds[name][..., :0, :]
    feeds |= model.pinned_values | dict(others)
    with Runner(decoder.graph).session(Original(model)) as session:
        for count, token in enumerate(tokens):
            if decoder.switch:
                feeds[decoder.switch] = np.full_like(feeds[decoder.switch], count > 0)
            feeds[decoder.tokens] = np.full((1, 1), token, inputs[decoder.tokens].dtype)
            outputs = session.run(feeds | decoder.counts(count, 1))
            feeds |= {cache.input: outputs[cache.output] for cache in decoder.caches}
            feeds |= {} if count else {name: outputs[y] for name, y in decoder.prepared.items()}
            yield outputs[decoder.logits][0, -1]
