"""The root of a sum of squares in a form that float16 survives, whatever the size of the input.

Squares overflow from 256 up and vanish under 0.0002. As in `hypot`, the input is first divided by
its largest magnitude, which the result does not depend on.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from opfit.ir.builder import Builder
from opfit.ir.graph import Value
from opfit.ir.views import trace

LEAST_NORMAL_HALF = 2.0**-14


class ScaledRoot(NamedTuple):
    """The input and the root, each divided by `scale`."""

    x: Value
    scale: Value
    root: Value

    def unscaled(self, b: Builder) -> Value:
        return b.mul(self.root, self.scale)

    def normalized(self, b: Builder) -> Value:
        """The input over the root."""
        return b.div(self.x, self.root)


def scaled_root(
    b: Builder, x: Value, axes: Sequence[int], factor: float, epsilon: float, floor: float = 0
) -> ScaledRoot:
    """Of `max(factor * sum(x²) + epsilon, floor)`, with the axes kept."""
    axes, count = tuple(axes), math.prod(x.shape[axis] for axis in axes)
    least = max(math.sqrt(max(epsilon, floor)), LEAST_NORMAL_HALF)
    scale = b.clip(b.op("ReduceMax", b.op("Abs", x), axes=axes), least, None)
    x = b.div(x, scale)

    def scaled(term: float) -> Value:
        # A root that float16 rounds to zero would let a zero input divide zero by zero.
        root = b.div(max(math.sqrt(term), 2.0**-24), scale)
        return b.mul(root, root)

    if factor == 1:
        total = b.op("ReduceSum", b.mul(x, x), axes=axes)
    else:
        total = b.op("ReduceMean", b.mul(x, x), axes=axes)
        total = total if math.isclose(factor * count, 1) else b.mul(total, factor * count)
    total = b.add(total, scaled(epsilon)) if epsilon else total
    total = b.op("Max", total, scaled(floor)) if floor else total
    return ScaledRoot(x, scale, b.op("Sqrt", total))


def is_scaled(x: Value) -> bool:
    """Whether a tensor is already the scaled input of a root."""
    quotient = trace(x)[0].made_by("Div")
    floored = trace(quotient.operands[1])[0].made_by("Clip", "Max") if quotient else None
    return bool(floored and trace(floored.x)[0].made_by("ReduceMax", "GlobalMaxPool", "MaxPool"))
