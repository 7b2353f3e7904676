"""A TFLite model in memory, and its flatbuffer."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
import tflite

from opfit.ir.graph import Array, DType

_SCHEMA_VERSION = 3
_DATA_ALIGNMENT = 16
_LARGEST_OLD_CODE = 127
_OPTIONS = {
    "AVERAGE_POOL_2D": "Pool2D",
    "BATCH_MATMUL": "BatchMatMul",
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "L2_NORMALIZATION": "L2Norm",
    "MAX_POOL_2D": "Pool2D",
    **dict.fromkeys(("MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"), "Reducer"),
}
"""The table that holds an operator's options, where it is not named after the operator."""


class Quantization(NamedTuple):
    scale: Array
    zero_point: Array
    axis: int = 0


@dataclass(eq=False)
class Tensor:
    dtype: DType
    shape: tuple[int, ...]
    quantization: Quantization | None = None
    data: Array | None = None
    name: str = ""


@dataclass(frozen=True, eq=False)
class Operator:
    op: str
    """As `BuiltinOperator` in the schema names it."""
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    options: Mapping[str, Any] = field(default_factory=dict)
    """By the fields' names in the schema."""


@dataclass(frozen=True)
class Model:
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    operators: Sequence[Operator]

    @property
    def data_bytes(self) -> int:
        read = {x for operator in self.operators for x in operator.inputs}
        return sum(x.data.nbytes for x in read if x and x.data is not None)


def serialize(model: Model) -> bytearray:
    used = (x for each in model.operators for x in (*each.inputs, *each.outputs) if x)
    tensors = {x: n for n, x in enumerate(dict.fromkeys([*model.inputs, *used, *model.outputs]))}
    constants = {x: n for n, x in enumerate((x for x in tensors if x.data is not None), start=1)}
    codes = {op: n for n, op in enumerate(dict.fromkeys(each.op for each in model.operators))}
    writer = _Writer(model.data_bytes)

    def indices(listed: Sequence[Tensor | None]) -> Array:
        return np.array([tensors[x] if x else -1 for x in listed], np.int32)

    operators = [
        writer.table(
            "Operator",
            opcode_index=codes[each.op],
            inputs=indices(each.inputs),
            outputs=indices(each.outputs),
            **writer.options(each),
        )
        for each in model.operators
    ]
    subgraph = writer.table(
        "SubGraph",
        tensors=[writer.tensor(x, n, constants.get(x, 0)) for x, n in tensors.items()],
        inputs=indices(model.inputs),
        outputs=indices(model.outputs),
        operators=operators,
        name="main",
    )
    return writer.finish(
        version=_SCHEMA_VERSION,
        operator_codes=[*map(writer.operator_code, codes)],
        subgraphs=[subgraph],
        buffers=[writer.table("Buffer"), *(writer.buffer(x.data) for x in constants)],
    )


class _Writer:
    """Writes tables by the schema's own names, through the functions generated from it."""

    def __init__(self, data_bytes: int) -> None:
        self._builder = flatbuffers.Builder(data_bytes + 2**20)

    def table(self, table: str, /, **fields: Any) -> int:
        """A list holds the offsets of tables. A field that is None is left out."""
        module = sys.modules[f"tflite.{table}"]
        written = {name: self._written(x) for name, x in fields.items() if x is not None}
        module.Start(self._builder)
        for name, value in written.items():
            getattr(module, f"Add{_camel(name)}")(self._builder, value)
        return int(module.End(self._builder))

    def finish(self, **model: Any) -> bytearray:
        self._builder.Finish(self.table("Model", **model), b"TFL3")
        return bytearray(self._builder.Output())

    def tensor(self, x: Tensor, number: int, buffer: int) -> int:
        quantization = x.quantization and self.table(
            "QuantizationParameters",
            scale=np.ravel(x.quantization.scale).astype(np.float32),
            zero_point=np.ravel(x.quantization.zero_point).astype(np.int64),
            quantized_dimension=x.quantization.axis,
        )
        return self.table(
            "Tensor",
            shape=np.array(x.shape, np.int32),
            type=getattr(tflite.TensorType, x.dtype.name.upper()),
            buffer=buffer,
            name=x.name or f"t{number}",
            quantization=quantization,
        )

    def buffer(self, data: Array | None) -> int:
        assert data is not None
        self._builder.Prep(_DATA_ALIGNMENT, data.nbytes)
        return self.table("Buffer", data=np.ascontiguousarray(data).reshape(-1).view(np.uint8))

    def operator_code(self, op: str) -> int:
        code = getattr(tflite.BuiltinOperator, op)
        old_code = min(code, _LARGEST_OLD_CODE)
        return self.table("OperatorCode", deprecated_builtin_code=old_code, builtin_code=code)

    def options(self, operator: Operator) -> dict[str, int]:
        table = f"{_OPTIONS.get(operator.op) or _camel(operator.op)}Options"
        if not hasattr(tflite.BuiltinOptions, table):
            return {}
        return {
            "builtin_options_type": getattr(tflite.BuiltinOptions, table),
            "builtin_options": self.table(table, **operator.options),
        }

    def _written(self, value: Any) -> Any:
        builder = self._builder
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, np.ndarray):
            return builder.CreateNumpyVector(value)
        if not isinstance(value, list):
            return value
        builder.StartVector(4, len(value), 4)
        for offset in reversed(value):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()


def _camel(name: str) -> str:
    return name.title().replace("_", "")
