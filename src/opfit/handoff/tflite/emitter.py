"""Making TFLite operators, with each conversion and each move of a tensor made only once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opfit.formats.tflite.model import Model, Operator, Quantization, Tensor
from opfit.ir.graph import FLOAT32, INT32, INT64, Array, DType
from opfit.ir.views import Shape, View
from opfit.quantize.qdq.encoding import Encoding


def tensor(shape: Sequence[int], form: Encoding | DType) -> Tensor:
    """`form` is an encoding for a quantized tensor. The NPU has no int64, so that is narrowed."""
    if isinstance(form, Encoding):
        quantization = Quantization(form.scale, form.zero_point, form.axis or 0)
        return Tensor(form.dtype, tuple(shape), quantization)
    return Tensor(INT32 if form == INT64 else form, tuple(shape))


def constant(data: Array, form: Encoding | DType) -> Tensor:
    made = tensor(data.shape, form)
    made.data = form.codes(data) if isinstance(form, Encoding) else data.astype(made.dtype)
    return made


def indices(values: Any) -> Tensor:
    return constant(np.asarray(values), INT32)


def form_of(x: Tensor) -> Encoding | DType:
    return Encoding(x.dtype, *x.quantization[:2]) if x.quantization else x.dtype


class Emitter:
    """A model is what its outputs need, so operators that were tried and dropped leave no trace."""

    def __init__(self) -> None:
        self._operators: list[Operator] = []
        self._made: dict[Hashable, Tensor] = {}

    def emit(self, op: str, inputs: Sequence[Tensor | None], y: Tensor, **options: Any) -> Tensor:
        self._operators.append(Operator(op, inputs, [y], options))
        return y

    def converted(self, x: Tensor, form: Encoding | DType) -> Tensor:
        wanted = tensor(x.shape, form)
        if _form_key(x) == _form_key(wanted):
            return x
        if x.quantization and wanted.quantization and x.dtype.itemsize != wanted.dtype.itemsize:
            x = self.converted(x, FLOAT32)  # The NPU's driver has no direct way between widths.
        op = "QUANTIZE" if wanted.quantization else "DEQUANTIZE"
        return self._once((x, _form_key(wanted)), op, [x], wanted)

    def moved(self, x: Tensor, view: View) -> Tensor:
        for step in view.plain_steps(x.shape):
            shape: Shape = step.argument
            if step.op == "Transpose":
                shape = tuple(x.shape[axis] for axis in step.argument)
            y = replace(x, shape=shape, name="")
            x = self._once((x, step), step.op.upper(), [x, indices(step.argument)], y)
        return x

    def model(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Model:
        needed, operators = set[Tensor | None](outputs), []
        for operator in reversed(self._operators):
            if operator.outputs[0] in needed:
                operators.append(operator)
                needed.update(operator.inputs)
        return Model(inputs, outputs, operators[::-1])

    def _once(self, key: Hashable, op: str, inputs: Sequence[Tensor], y: Tensor) -> Tensor:
        if key not in self._made:
            self._made[key] = self.emit(op, inputs, y)
        return self._made[key]


def _form_key(x: Tensor) -> Hashable:
    return x.dtype, x.quantization and (
        x.quantization.scale.item(),
        x.quantization.zero_point.item(),
    )
