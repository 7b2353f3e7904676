"""Running a TFLite model in LiteRT's own integer kernels, which is an optional extra."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from opfit.ir.graph import FLOAT32, Array
from opfit.session import RunError

INSTALL = 'Install opfit with its "litert" extra.'


def is_installed() -> bool:
    return find_spec("ai_edge_litert") is not None


class LiteRtSession:
    """Takes and gives real numbers, and does the quantizing at both ends."""

    def __init__(self, model: Path) -> None:
        litert: Any = import_module("ai_edge_litert.interpreter")
        kernels = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        try:
            self._interpreter = litert.Interpreter(
                str(model), experimental_op_resolver_type=kernels
            )
            self._interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise RunError(error) from None

    def stored(self, inputs: Sequence[Array]) -> Iterator[Array]:
        """The inputs in the model's own shapes and types."""
        for entry, x in zip(self._interpreter.get_input_details(), inputs, strict=True):
            scale, zero_point = entry["quantization"]
            if scale:
                codes = np.iinfo(entry["dtype"])
                with np.errstate(over="ignore"):
                    x = np.clip(np.rint(x / scale) + zero_point, codes.min, codes.max)
            yield np.reshape(x, entry["shape"]).astype(entry["dtype"])

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        interpreter, outputs = self._interpreter, []
        for entry, x in zip(interpreter.get_input_details(), self.stored(inputs)):
            interpreter.set_tensor(entry["index"], x)
        try:
            interpreter.invoke()
        except RuntimeError as error:
            raise RunError(error) from None
        for entry in interpreter.get_output_details():
            y, (scale, zero_point) = interpreter.get_tensor(entry["index"]), entry["quantization"]
            outputs.append((y.astype(FLOAT32) - zero_point) * scale if scale else y)
        return outputs
