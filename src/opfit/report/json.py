"""Results as JSON, and the documents that the commands print."""

from __future__ import annotations

from typing import Literal

import msgspec
from msgspec import Struct

from opfit.results.check import CheckResult
from opfit.results.fit import FitResult


class Unreadable(Struct, frozen=True):
    """A model that could not be checked."""

    model: str
    cause: str
    next_step: str


class CheckReport(Struct, frozen=True):
    """What `opfit check --format json` prints."""

    format: Literal[1]
    results: tuple[CheckResult, ...]
    errors: tuple[Unreadable, ...]
    failed_gates: tuple[str, ...]


class FitReport(FitResult, frozen=True):
    """What `opfit fit --format json` prints."""

    format: Literal[1] = 1


def to_json(data: object) -> str:
    return msgspec.json.format(msgspec.json.encode(data), indent=2).decode() + "\n"
