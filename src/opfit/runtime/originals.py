"""The user's own file as something to run, on the inputs of the graph that was read from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from opfit.formats.onnx.load import Model


class Runs(Protocol):
    """What verification asks of a session."""

    input_names: list[str]

    def run(self, tensors: Mapping[str, Any], seconds: float | None = None) -> dict[str, Any]: ...


class Original(NamedTuple):
    model: Model
    opened: bool = False
    """A TFLite file in float, with each quantizer as a Clip. Outputs then are real numbers."""


class Preprocessed:
    """A session that is given raw frames, and prepares them in numpy."""

    def __init__(self, session: Runs, model: Model) -> None:
        self._session, self._steps = session, model.preprocessing
        self.input_names = session.input_names

    def run(self, tensors: Mapping[str, Any], seconds: float | None = None) -> dict[str, Any]:
        prepared = {name: steps.apply(tensors[name]) for name, steps in self._steps.items()}
        return self._session.run({**tensors, **prepared}, seconds)
