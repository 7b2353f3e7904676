"""What turns a raw camera frame into the tensor that a model was trained on."""

from __future__ import annotations

import numpy as np
from msgspec import Struct

from opfit.ir.graph import Array, DType


class Preprocessing(Struct, frozen=True):
    """`(pixel - mean) * scale`, from a frame of uint8 with its channels last, red first."""

    dtype: DType
    channels: tuple[int, ...]
    """For each of the model's channels, the frame's."""
    mean: Array
    scale: Array
    channels_first: bool

    def apply(self, frame: Array, rounds: bool = True) -> Array:
        """The model's own input. Integers saturate, and unless it `rounds` they stay floats."""
        values = (frame[..., self.channels].astype(np.float32) - self.mean) * self.scale
        if self.dtype.kind in "iu":
            limits = np.iinfo(self.dtype)
            values = np.clip(np.rint(values) if rounds else values, limits.min, limits.max)
        arranged = np.moveaxis(values, -1, -3) if self.channels_first else values
        return np.asarray(arranged, self.dtype if rounds else np.float32, order="C")
