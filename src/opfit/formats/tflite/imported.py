"""What verification must know of a TFLite file, to feed it as the graph is fed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from opfit.formats.tflite.source import Operator, Subgraph, Tensor, TfliteSource
from opfit.formats.tflite.state import State


class Imported(Struct, frozen=True):
    """How a graph stands to the file that it was read from."""

    file: TfliteSource
    subgraph: Subgraph
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    states: Sequence[State]
    foreign: Mapping[str, Operator]
    """The operators that stayed as they are, by the name of their node."""

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def name(self) -> str:
        return self.file.name
