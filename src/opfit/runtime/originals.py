"""The user's own file as something to run, on the inputs of the graph that was read from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from opfit.formats.onnx.load import Model
from opfit.formats.onnx.source import Source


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

    def __init__(self, session: Runs, original: Original) -> None:
        self._session, self._steps = session, original.model.preprocessing
        source = original.model.source
        tensors = source.inputs if original.opened and not isinstance(source, Source) else {}
        self._opened = {name for name, tensor in tensors.items() if tensor.has_codes}
        self.input_names = session.input_names

    def run(self, tensors: Mapping[str, Any], seconds: float | None = None) -> dict[str, Any]:
        prepared = {
            name: steps.apply(tensors[name], name not in self._opened)
            for name, steps in self._steps.items()
        }
        return self._session.run({**tensors, **prepared}, seconds)
