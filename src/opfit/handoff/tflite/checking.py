"""Holding a written TFLite model against the stage that it came from."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np

from opfit.handoff.tflite.exporter import NHWC
from opfit.ir.graph import Array, Graph
from opfit.runtime.litert import LiteRtSession
from opfit.runtime.runner import session_of
from opfit.session import RunError, Session

# The two round differently, and a few samples can differ by some dB. A wrong operator is far worse.
_NOISE_RATIO = 4.0
_NEGLIGIBLE = 1e-4


class TfliteStage:
    """The model, with the names and the layouts of the stage."""

    def __init__(self, path: Path, stage: Graph, channels_last: Collection[int]) -> None:
        """`channels_last` has positions among the inputs, and then the outputs."""
        self._session, self._stage, self._turned = LiteRtSession(path), stage, channels_last

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        given = enumerate(feeds[name] for name in self._stage.inputs)
        codes = [n for n, y in enumerate(self._stage.outputs.values()) if y.dtype.kind != "f"]
        results = self._session.run(
            [x.transpose(NHWC) if n in self._turned else x for n, x in given], codes
        )
        turned = enumerate(results, start=len(self._stage.inputs))
        outputs = (np.moveaxis(y, 3, 1) if n in self._turned else y for n, y in turned)
        return dict(zip(self._stage.outputs, outputs))


def departure(
    model: Path,
    channels_last: Collection[int],
    stage: Graph,
    files: tuple[Path | Graph, Path],
    samples: Iterable[list[Array]],
) -> str | None:
    """What is wrong with the model, if anything. `files` are the float stage and its twin."""
    floats = [
        name
        for name, y in stage.outputs.items()
        if y.dtype.kind == "f" or y.made_by("QuantizeLinear")
    ]
    powers = {name: np.zeros(3) for name in floats}
    try:
        first = session_of(files[0]) if isinstance(files[0], Graph) else Session(files[0])
        sessions = first, Session(files[1]), TfliteStage(model, stage, channels_last)
        for arrays in samples:
            results = [each.run(dict(zip(stage.inputs, arrays))) for each in sessions]
            for name in floats:
                exact, *others = (each[name].astype(float) for each in results)
                parts = exact, *(other - exact for other in others)
                powers[name] += [np.nansum(np.square(part)) for part in parts]
    except RunError as error:
        return f"LiteRT cannot run it: {error}"
    for name, (signal, emulated, noise) in powers.items():
        if noise > _NOISE_RATIO * emulated + _NEGLIGIBLE * signal:
            return f"in LiteRT, {name!r} is much further from float than in the emulation"
    return None
