"""What `run` computed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class RunResult(Mapping[str, Any]):
    """The outputs, by name. It can be indexed like `outputs` itself."""

    outputs: dict[str, Any]
    """Arrays, stacked on a new first axis if the inputs were.

    An output that cannot be stacked, as its shape varies, is a list with an entry for each sample.
    """
    samples: int
    stacked: bool
    target: str
    precision: str
    files: tuple[str, ...]
    """The stages that ran, relative to the folder."""
    quantized: bool
    """Whether any of them is a quantized one."""
    fed_back: int = 0
    """How many samples took their state from the one before."""

    def __getitem__(self, name: str) -> Any:
        return self.outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.outputs)

    def __len__(self) -> int:
        return len(self.outputs)
