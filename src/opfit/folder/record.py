"""Reading what a folder says of its fit. Only a few fields are read, so any release's will do."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from opfit.errors import OpfitError

RESULT = "result.json"
_NEXT_STEP = "Give a folder that `opfit fit` wrote, or what its --format json printed."


class _Stage(Struct):
    device: str


class _Placement(Struct):
    stages: list[_Stage]
    share: float | None = None
    border_bytes: int | None = None


class _Estimate(Struct):
    device: str
    milliseconds: float
    by_engine: dict[str, float]
    weight_bytes: int
    peak_activation_bytes: int


class _Check(Struct):
    placement: _Placement
    estimate: _Estimate | None = None


class _Output(Struct):
    name: str
    sqnr: float | None


class _Task(Struct):
    name: str
    agreement: float | None


class _Layer(Struct):
    name: str


class _Accuracy(Struct):
    outputs: list[_Output]
    raised: list[_Layer] = []
    task: _Task | None = None


class _HostNodes(Struct):
    reason: str
    nodes: list[str]


class Record(Struct):
    """The part of a `FitResult` by which fits are compared."""

    target: str
    after: _Check
    arithmetic: str | None = None
    fits: bool | None = None
    """None for a folder from before results were kept, of which only the plan is known."""
    failure: str | None = None
    host_nodes: list[_HostNodes] = []
    quantization: _Accuracy | None = None
    unquantized: _Accuracy | None = None
    options: dict[str, Any] = {}
    sha256: dict[str, str] = {}
    variants: dict[str, Record] = {}


class _Plan(Struct):
    target: str
    stages: list[_Stage]
    arithmetic: str | None = None


def read_record(path: Path) -> Record:
    file = path / RESULT if path.is_dir() else path
    try:
        if not file.exists() and (path / "plan.json").is_file():
            file = path / "plan.json"
            plan = msgspec.json.decode(file.read_bytes(), type=_Plan)
            return Record(plan.target, _Check(_Placement(plan.stages)), plan.arithmetic)
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=Record)
    except OSError as error:
        raise OpfitError(f"Cannot read {str(file)!r}: {error.strerror}.", _NEXT_STEP) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise OpfitError(f"{str(file)!r} is no result of a fit: {error}.", _NEXT_STEP) from None
