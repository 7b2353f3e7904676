"""The contents of plan.json. Fields may be added to a format, but none changes its meaning."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from opfit.results.placement import Device

FORMAT = 1


class PlanTensor(Struct, frozen=True, omit_defaults=True):
    name: str
    type: str
    """ONNX's name for the element type, such as "float"; "unknown" for what is not a tensor."""
    shape: tuple[int | str | None, ...] | None
    device_type: str | None = None
    """The type that the device gives, where it is not ONNX's."""


class PlanStage(Struct, frozen=True, omit_defaults=True):
    """Paths are relative to the folder, with forward slashes."""

    file: str
    device: Device
    inputs: tuple[PlanTensor, ...]
    outputs: tuple[PlanTensor, ...]
    quantized: str | None = None


class Plan(Struct, frozen=True):
    """What to run, in which order, where. Stages are tied by tensor name."""

    format: int
    target: str
    precision: str
    inputs: tuple[PlanTensor, ...]
    outputs: tuple[PlanTensor, ...]
    pinned_values: dict[str, Any]
    """The original's inputs that became constants, as numbers or nested lists."""
    stages: tuple[PlanStage, ...]
