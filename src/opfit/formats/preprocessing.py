"""What turns a raw camera frame into the tensor that a model was trained on."""

from __future__ import annotations

from msgspec import Struct

from opfit.ir.graph import Array, DType


class Preprocessing(Struct, frozen=True):
    """`(pixel - mean) * scale`, from an RGB frame of uint8 with its channels last."""

    name: str
    """Of the input, before and after."""
    dtype: DType
    channels: tuple[int, ...]
    """For each of the model's channels, the frame's."""
    mean: Array
    scale: Array
    channels_first: bool
