"""The contents of plan.json. Fields may be added to a format, but none changes its meaning."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from opfit.results.placement import Device

CHAIN_FORMAT, FORMAT = 1, 2
"""In format 1 every stage runs once, in order. Only variants and tiles need format 2."""
PREPARE, PREFILL, DECODE = "prepare", "prefill", "decode"
"""The variants of a language model."""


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


class PlanVariant(Struct, frozen=True):
    """One of several ways to run the model, each with sizes of its own."""

    name: str
    inputs: tuple[PlanTensor, ...]
    outputs: tuple[PlanTensor, ...]
    stages: tuple[int, ...]
    """Positions in `Plan.stages`, in the order that they run."""


class PlanPadding(Struct, frozen=True):
    """Zeros at the end of the inputs change nothing else, so a variant takes shorter inputs."""

    inputs: dict[str, tuple[int, ...]]
    """The axes to pad, which are all of one length."""
    outputs: dict[str, tuple[int, ...]]
    """The axes to cut back to that length."""


class PlanWindow(Struct, frozen=True):
    """Tile i reads from `start + i * step` on. What lies outside the tensor is zero."""

    axis: int
    start: int
    step: int
    size: int


class PlanJoin(Struct, frozen=True):
    """Tile i gives the `step` positions from `i * step` on."""

    axis: int
    step: int
    length: str
    """The tensor that holds the length of the whole."""


class PlanDirection(Struct, frozen=True):
    """One direction in which tensors are cut. An input that is not listed stays whole in it."""

    inputs: dict[str, PlanWindow]
    outputs: dict[str, PlanJoin]


class PlanTiles(Struct, frozen=True):
    """Consecutive stages that run once for each tile."""

    stages: tuple[int, ...]
    directions: tuple[PlanDirection, ...]


class PlanCache(Struct, frozen=True):
    """A step gives the rows of its tokens, which go into the input from the position on."""

    input: str
    output: str
    axis: int


class PlanDecoder(Struct, frozen=True):
    """How to drive a language model. The first three fields name tensors."""

    tokens: str
    position: str
    """How many tokens come before those of this step."""
    logits: str
    context: int
    caches: tuple[PlanCache, ...]
    stop_tokens: tuple[int, ...]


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
    states: dict[str, str] = {}
    """The outputs that feed an input on the next step, each with that input."""
    tokenizer: str | None = None
    variants: tuple[PlanVariant, ...] = ()
    """Sizes come smallest first."""
    padding: PlanPadding | None = None
    tiles: tuple[PlanTiles, ...] = ()
    decoder: PlanDecoder | None = None

    @property
    def programs(self) -> tuple[PlanVariant, ...]:
        """The variants, or all the stages as the only one."""
        whole = PlanVariant("", self.inputs, self.outputs, tuple(range(len(self.stages))))
        return self.variants or (whole,)
