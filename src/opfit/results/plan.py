"""The contents of plan.json. Fields may be added to a format, but none changes its meaning."""

from __future__ import annotations

from typing import Any, Literal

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
    may_hold_nan: bool = False
    """An input that the model guards against NaN."""


class PlanImages(Struct, frozen=True):
    """The image options of the fit, as `opfit.ImageOptions` has them."""

    resize: Literal["stretch", "crop", "letterbox"]
    mean: tuple[float, ...]
    scale: tuple[float, ...] | None
    channels: Literal["rgb", "bgr"]
    layout: Literal["nchw", "nhwc"] | None


class PlanStage(Struct, frozen=True, omit_defaults=True):
    """Paths are relative to the folder, with forward slashes."""

    file: str
    device: Device
    inputs: tuple[PlanTensor, ...]
    outputs: tuple[PlanTensor, ...]
    quantized: str | None = None


class Plan(Struct, frozen=True, omit_defaults=True):
    """What to run, in which order, where. Stages are tied by tensor name."""

    format: int
    target: str
    precision: str
    inputs: tuple[PlanTensor, ...]
    outputs: tuple[PlanTensor, ...]
    pinned_values: dict[str, Any]
    """The original's inputs that became constants, as numbers or nested lists."""
    stages: tuple[PlanStage, ...]
    arithmetic: str | None = None
    """What the device will compute in, where that is known."""
    images: PlanImages | None = None
