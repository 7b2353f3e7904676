"""Running a TFLite model in LiteRT's own kernels, which is an optional extra."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opfit.session import RunError

if TYPE_CHECKING:  # The process that runs an original imports this, and has no use for onnx.
    from opfit.ir.graph import Array

INSTALL = 'Install opfit\'s "litert" extra: pip install ai-edge-litert'


def is_installed() -> bool:
    return find_spec("ai_edge_litert") is not None


class LiteRtSession:
    """Takes and gives real numbers, and does the quantizing at both ends."""

    def __init__(
        self, model: Path | bytes, shapes: Sequence[Sequence[int]] = (), xnnpack: bool = False
    ) -> None:
        """`shapes` resizes the inputs. Only XNNPACK has kernels for MediaPipe's layers."""
        litert: Any = import_module("ai_edge_litert.interpreter")
        kernels = litert.OpResolverType["AUTO" if xnnpack else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"]
        given = {"model_content": model} if isinstance(model, bytes) else {"model_path": str(model)}
        try:
            self._interpreter = litert.Interpreter(**given, experimental_op_resolver_type=kernels)
            for entry, shape in zip(self._interpreter.get_input_details(), shapes):
                if list(shape) != entry["shape"].tolist():
                    self._interpreter.resize_tensor_input(entry["index"], shape)
            self._interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise RunError(error) from None

    def stored(self, inputs: Sequence[Array]) -> Iterator[Array]:
        """The inputs in the model's own shapes and types."""
        for entry, x in zip(self._interpreter.get_input_details(), inputs, strict=True):
            scale, zero_point = entry["quantization"]
            if _has_codes(entry) and x.dtype != entry["dtype"]:
                codes = np.iinfo(entry["dtype"])
                with np.errstate(over="ignore"):
                    x = np.clip(np.rint(x / scale) + zero_point, codes.min, codes.max)
            yield np.reshape(x, entry["shape"]).astype(entry["dtype"])

    def run(self, inputs: Sequence[Array], as_codes: Collection[int] = ()) -> list[Array]:
        """An input in the model's own type is taken as codes. `as_codes` lists such outputs."""
        interpreter, outputs = self._interpreter, []
        interpreter.reset_all_variables()
        for entry, x in zip(interpreter.get_input_details(), self.stored(inputs)):
            interpreter.set_tensor(entry["index"], x)
        try:
            interpreter.invoke()
        except RuntimeError as error:
            raise RunError(error) from None
        for index, entry in enumerate(interpreter.get_output_details()):
            y, (scale, zero_point) = interpreter.get_tensor(entry["index"]), entry["quantization"]
            is_wanted_real = _has_codes(entry) and index not in as_codes
            y = (y.astype("float32") - zero_point) * scale if is_wanted_real else y
            outputs.append(np.asarray(y))  # One of rank 0 comes as a scalar.
        return outputs


def _has_codes(entry: dict[str, Any]) -> bool:
    dtype = np.dtype(entry["dtype"])
    return bool(entry["quantization"][0]) and dtype.kind in "iu" and dtype.itemsize <= 2
