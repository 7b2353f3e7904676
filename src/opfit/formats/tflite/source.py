"""A TFLite file's subgraphs, tensors and operators, without reading its weights."""

from __future__ import annotations

import math
import mmap
import struct
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct

from opfit import limits
from opfit.errors import OpfitError
from opfit.formats.onnx.reader import require_node_count
from opfit.formats.onnx.source import FileVersion
from opfit.formats.onnx.tensors import Extent
from opfit.formats.tflite import schema, weights
from opfit.formats.tflite.flatbuffer import Buffer, Table
from opfit.formats.tflite.weights import CONVERT_AGAIN
from opfit.ir.graph import FLOAT32, INT64, OPAQUE, Array, DType

_Item = TypeVar("_Item")
_TENSORS_PER_NODE = 4
_CALLS = {
    "CALL_ONCE": ("init_subgraph_index",),
    "IF": ("then_subgraph_index", "else_subgraph_index"),
    "STABLEHLO_COMPOSITE": ("decomposition_subgraph_index",),
    "WHILE": ("body_subgraph_index", *["cond_subgraph_index"] * 3),  # As often as it is read.
}


class Quantization(NamedTuple):
    """One scale and zero point of rank 0, or a vector of each along `axis`."""

    scale: Array
    zero_point: Array
    axis: int


class Tensor(Struct, eq=False):
    index: int
    name: str
    dtype: DType
    shape: tuple[int, ...]
    open_axes: tuple[int, ...]
    """Those that may be given another size than `shape` has."""
    quantization: Quantization | None
    read: Callable[[], Array] | None
    """A constant's data: dense, and with four-bit codes widened to int8."""
    is_variable: bool

    @property
    def has_codes(self) -> bool:
        """A wider integer with a scale is a bias, or else a plain number."""
        return self.quantization is not None and self.dtype.itemsize <= 2


class Operator(Struct, eq=False):
    index: int
    op: str
    """As `BuiltinOperator` names it, or a custom operator's own name."""
    is_custom: bool
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    options: Mapping[str, Any]
    """By the fields' names in the schema. As in LiteRT, all are 0 if the table is left out."""
    custom_options: bytes

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are given."""
        return [tensor for tensor in self.inputs if tensor]

    def input(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def x(self) -> Tensor:
        return self.operands[0]

    @property
    def y(self) -> Tensor:
        return self.outputs[0]


class Subgraph(Struct, eq=False):
    index: int
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    operators: Sequence[Operator]


class Signature(NamedTuple):
    subgraph: Subgraph
    aliases: Mapping[str, str]
    """The signature's own name for each input, with the tensor's."""


class TfliteSource(Struct, frozen=True):
    path: Path
    version: FileVersion
    subgraphs: Sequence[Subgraph]
    signatures: Mapping[str, Signature]

    @property
    def name(self) -> str:
        return str(self.path)


class _Damage(Exception):
    """What is wrong with the file, as the end of a sentence."""


def read_file(path: Path) -> TfliteSource:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(path, data).source(FileVersion.of(path, path.stat()))
    except struct.error:
        cause = "it points past its own end, so it may be cut short"
    except OverflowError:
        cause = "it lists the same data over and over"
    except _Damage as damage:
        cause = str(damage)
    raise OpfitError(f"{str(path)!r} is a damaged TFLite model: {cause}.", CONVERT_AGAIN)


def _pick(items: Sequence[_Item], index: int, what: str) -> _Item:
    if not 0 <= index < len(items):
        raise _Damage(f"it refers to {what} {index}, and has {len(items)}")
    return items[index]


class _Parser:
    """The numbers of the fields are those of the schema."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._buffer = path, data, Buffer(data)
        self._model = Table(self._buffer)
        self._codes = [_operator_code(code) for code in _tables(self._model, 1)]
        self._buffers = [self._extent(buffer, 0, 1) for buffer in _tables(self._model, 4)]

    def source(self, version: FileVersion) -> TfliteSource:
        tables = _tables(self._model, 2)
        subgraphs = [self._subgraph(index, table) for index, table in enumerate(tables)]
        _pick(subgraphs, 0, "subgraph")
        _require_few_operators(subgraphs)
        signatures = {}
        for table in _tables(self._model, 7):
            subgraph = _pick(subgraphs, table.number(4, "I"), "subgraph")
            names = {tensor.index: tensor.name for tensor in subgraph.inputs}
            listed = ((entry.text(0), entry.number(1, "I")) for entry in _tables(table, 0))
            aliases = {alias: names[index] for alias, index in listed if index in names}
            signatures[table.text(2)] = Signature(subgraph, aliases)
        return TfliteSource(self._path, version, subgraphs, signatures)

    def _extent(self, table: Table, inline: int, outside: int) -> Extent:
        """Bytes within the flatbuffer, or after it, as a file over 2 GB has them."""
        offset, length = table.number(outside, "Q"), table.number(outside + 1, "Q")
        if offset <= 1:
            return Extent(self._path, *table.span(inline))
        if offset + length > len(self._data):
            raise struct.error("the bytes end after the data")
        return Extent(self._path, offset, length)

    def _subgraph(self, index: int, table: Table) -> Subgraph:
        tensors = [self._tensor(n, each) for n, each in enumerate(_tables(table, 0))]
        inputs, outputs = (
            [_pick(tensors, n, "tensor") for n in table.numbers(f, "i")] for f in (1, 2)
        )
        operators = [self._operator(n, op, tensors) for n, op in enumerate(_tables(table, 3))]
        return Subgraph(index, inputs, outputs, operators)

    def _operator(self, index: int, table: Table, tensors: Sequence[Tensor]) -> Operator:
        op, is_custom = _pick(self._codes, table.number(0, "I"), "operator code")
        inputs = [None if n == -1 else _pick(tensors, n, "tensor") for n in table.numbers(1, "i")]
        outputs = [_pick(tensors, n, "tensor") for n in table.numbers(2, "i")]
        options: dict[str, Any] = defaultdict(int)
        for known, field in ((schema.OPTIONS, 3), (schema.OPTIONS_2, 11)):
            if (fields := known.get(table.number(field, "B"))) and (
                given := table.table(field + 1)
            ):
                options.update(_options(given, fields))
        custom = b""
        if is_custom:
            extent = self._extent(table, 5, 9)
            self._buffer.spend(extent.length)
            custom = self._data[extent.offset : extent.offset + extent.length]
        return Operator(index, op, is_custom, inputs, outputs, options, custom)

    def _tensor(self, index: int, table: Table) -> Tensor:
        name = table.text(3) or f"tensor_{index}"
        shape, code = table.numbers(0, "i"), table.number(1, "B")
        if len(shape) > limits.MAX_RANK or min(shape, default=0) < 0:
            raise _Damage(f"tensor {name!r} has no valid shape")
        if code >= len(schema.TYPES):
            raise OpfitError(
                f"Tensor {name!r} has the type {code}, which opfit does not read.",
                "Convert the model with weights of 4, 8, 16 or 32 bits.",
            )
        stored = schema.TYPES[code]
        dtype = np.dtype("int8") if stored == schema.INT4 else stored
        open_axes = tuple(a for a, n in enumerate(table.numbers(7, "i")[: len(shape)]) if n < 0)
        parameters = table.table(4) if dtype.kind in "iu" else None
        quantization = _quantization(name, parameters, shape, dtype) if parameters else None
        read, buffer = None, table.number(2, "I")
        extent = _pick(self._buffers, buffer, "buffer") if buffer else None
        if sparsity := table.table(6):
            levels = weights.Sparsity.of(sparsity)
            read = partial(weights.densified, name, extent, stored, shape, levels)
        elif extent and extent.length and dtype != OPAQUE:
            if dtype.kind != "O" and extent.length < weights.byte_count(stored, math.prod(shape)):
                raise _Damage(f"tensor {name!r} has too little data for its shape")
            read = partial(weights.dense, name, extent, stored, shape)
        elif 0 in shape and dtype != OPAQUE:
            read = partial(np.zeros, shape, dtype)
        return Tensor(
            index, name, dtype, shape, open_axes, quantization, read, table.number(5, "?")
        )


def _tables(parent: Table, field: int) -> list[Table]:
    require_node_count(parent.span(field, 4)[1] // _TENSORS_PER_NODE)
    return parent.tables(field)


def _require_few_operators(subgraphs: Sequence[Subgraph]) -> None:
    """Count the operators that inlining would give, which can double with each call."""
    found: dict[int, tuple[int, int]] = {}

    def size(index: int, depth: int) -> tuple[int, int]:
        """The operators of a subgraph and of all that it calls, and how deep those nest."""
        if index not in found and depth <= limits.MAX_NESTING:
            operators = _pick(subgraphs, index, "subgraph").operators
            calls = (op.options[name] for op in operators for name in _CALLS.get(op.op, ()))
            inner = [size(called, depth + 1) for called in calls]
            height = max((below + 1 for _, below in inner), default=0)
            found[index] = len(operators) + sum(count for count, _ in inner), height
        if index not in found or depth + found[index][1] > limits.MAX_NESTING:
            raise OpfitError(
                f"Subgraphs nest more than {limits.MAX_NESTING} deep.",
                "Flatten the model's control flow, and check that no subgraph calls itself.",
            )
        return found[index]

    require_node_count(max(size(index, 0)[0] for index in range(len(subgraphs))))


def _operator_code(table: Table) -> tuple[str, bool]:
    code = max(table.number(0, "b"), table.number(3, "i"))  # The first field was too narrow.
    name = schema.OPERATORS[code] if 0 <= code < len(schema.OPERATORS) else f"BUILTIN_{code}"
    return (table.text(1) or name, True) if name == "CUSTOM" else (name, False)


def _options(table: Table, fields: Sequence[schema.Field]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for number, (name, kind, default) in enumerate(fields):
        if kind in "sv":
            found[name] = table.text(number) if kind == "s" else table.numbers(number, "i")
        else:
            found[name] = table.number(number, kind, default)
    return found


def _quantization(
    name: str, table: Table, shape: Sequence[int], dtype: DType
) -> Quantization | None:
    if table.number(4, "B"):
        raise OpfitError(
            f"Tensor {name!r} is quantized by block or in a custom way, which opfit does not read.",
            "Convert the model with one scale for each tensor or channel.",
        )
    scale = np.frombuffer(table.raw(2, FLOAT32.itemsize), FLOAT32)
    if not scale.any():
        return None
    zero_point = np.frombuffer(table.raw(3, INT64.itemsize) or bytes(INT64.itemsize), INT64)
    # Old converters give a bias the axis of its weights.
    axis = table.number(6, "i") if len(shape) > 1 else 0
    if scale.size > 1 and not (0 <= axis < len(shape) and shape[axis] == scale.size):
        raise _Damage(f"tensor {name!r} has {scale.size} scales for the shape {list(shape)}")
    codes = zero_point.astype(dtype)
    is_valid = zero_point.size in (1, scale.size) and (codes == zero_point).all()
    if not (is_valid and 0 <= scale.min() <= scale.max() < math.inf):
        raise _Damage(f"tensor {name!r} has no valid scale or zero point")
    if scale.size == 1:
        return Quantization(scale.reshape(()), codes.reshape(()), 0)
    return Quantization(scale, np.resize(codes, scale.size), axis)
