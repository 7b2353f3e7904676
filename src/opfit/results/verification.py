"""How the stages compared with the original."""

from __future__ import annotations

from typing import Literal, TypeAlias

from msgspec import Struct

Outcome: TypeAlias = Literal["match", "mismatch", "unproven"]
"""Unproven: nothing differed, but the original's output was constant, not finite or mere noise."""

EXACT_DB = 300.0
"""The signal-to-noise ratio that stands for no error at all, since JSON has no infinity."""


class OutputCheck(Struct, frozen=True):
    """One output, on the input where it did worst."""

    name: str
    outcome: Outcome
    sqnr: float | None = None
    """In dB, over the whole output. None where it is not a float, or nothing could be compared."""
    max_error: float | None = None
    detail: str = ""
    """What differs, why nothing is proved, or what was left out. Empty for a plain match."""


class Verification(Struct, frozen=True):
    passed: bool
    """The stages ran, and no output is a mismatch."""
    floor: float
    """The signal-to-noise ratio, in dB, that a float output must reach."""
    samples: int
    probes: int
    outputs: tuple[OutputCheck, ...]
    notes: tuple[str, ...] = ()
    """Sentences on what limits the proof, such as a custom operator that could not be run."""
    failure: str | None = None
    """One sentence on why it did not pass."""

    @property
    def sqnr(self) -> float | None:
        """The lowest ratio among the float outputs that prove something."""
        telling = (output for output in self.outputs if output.outcome != "unproven")
        return min((output.sqnr for output in telling if output.sqnr is not None), default=None)

    @property
    def unproven(self) -> tuple[OutputCheck, ...]:
        return tuple(output for output in self.outputs if output.outcome == "unproven")
