"""How long a model will take on a device, and how much memory."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from opfit.results.display import Summarized


class LayerTime(Struct, frozen=True):
    name: str
    op: str
    engine: str
    milliseconds: float
    tensor: str = ""
    """As in the node's record."""


class Estimate(Summarized, frozen=True):
    """From a model of the device. Nothing in it was measured on the user's model."""

    device: str
    milliseconds: float
    by_engine: dict[str, float]
    """The device's engines, then "host", and "borders" for starting stages and moving tensors."""
    basis: Literal["fitted", "bound"]
    """A bound is the least time that the chip's peak rate allows."""
    error: float | None
    """The model's median relative error against published timings."""
    weight_bytes: int
    peak_activation_bytes: int
    """Both on the accelerator, in its precision."""
    layers: tuple[LayerTime, ...]
    """Slowest first. Empty where the result has no record of each node."""
