"""Editing a TFLite file for verification, through LiteRT's own schema and not opfit's reader."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import flatbuffers
import numpy as np

_TYPES = {2: "int32", 3: "uint8", 4: "int64", 7: "int16", 9: "int8", 17: "int8"}
_INT4, _LARGEST_OLD_CODE, _VALID = 17, 127, 2


class Variable(NamedTuple):
    container: str
    shared_name: str
    like: tuple[int, int]
    """The subgraph and the index of a tensor of its type."""


class Edits(NamedTuple):
    """Tensors and operators are given by their index in the subgraph."""

    subgraph: int
    inputs: Sequence[int]
    outputs: Sequence[int]
    removed: Collection[int]
    variables: Sequence[Variable]
    """Each gets a last input and a last output, counted from its initial value."""
    opened: bool
    """All is computed in float, and each quantized tensor only keeps to its range."""


def edited(data: bytes, edits: Edits) -> bytes:
    editor = _Editor(data)
    model, main = editor.model, editor.model.subgraphs[edits.subgraph]
    main.inputs, main.outputs = list(edits.inputs), list(edits.outputs)
    main.operators = [op for n, op in enumerate(main.operators or ()) if n not in edits.removed]
    for op in main.operators:
        if model.operatorCodes[op.opcodeIndex].customCode == b"MaxUnpooling2D":
            # XNNPACK takes it only as VALID, which is the same where windows do not overlap.
            op.customOptions = [_VALID, *op.customOptions[1:]]
    for variable in edits.variables:
        editor.expose(main, variable)
    for subgraph in model.subgraphs if edits.opened else ():
        editor.open(subgraph)
    model.subgraphs[0], model.signatureDefs, model.metadata = main, None, None
    builder = flatbuffers.Builder(len(data))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


class _Editor:
    def __init__(self, data: bytes) -> None:
        self._schema: Any = import_module("ai_edge_litert.schema_py_generated")
        self.model = self._schema.ModelT.InitFromPackedBuf(data)
        for buffer in self.model.buffers:
            if buffer.offset > 1:  # It lies after the flatbuffer, whose size is about to change.
                buffer.data = np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0

    def expose(self, graph: Any, variable: Variable) -> None:
        """The variable is left at its initial value, so that no run hangs on the last."""
        like = self.model.subgraphs[variable.like[0]].tensors[variable.like[1]]
        is_quantized, before, after = _is_quantized(like), list[Any](), list[Any]()
        real = self._schema.TensorType.FLOAT32 if is_quantized else like.type

        def make(into: list[Any], op: str, *inputs: int, stored: bool = False) -> int:
            kind = (like.type, like.quantization) if stored else (real, None)
            into.append(self._operator(op, inputs, [self._tensor(graph, like.shape, *kind)]))
            return int(into[-1].outputs[0])

        def read(into: list[Any]) -> tuple[int, int]:
            codes = make(into, "READ_VARIABLE", handle, stored=True)
            return codes, make(into, "DEQUANTIZE", codes) if is_quantized else codes

        handle = self._tensor(graph, [], self._schema.TensorType.RESOURCE)
        before.append(self._operator("VAR_HANDLE", [], [handle]))
        before[0].builtinOptionsType = self._schema.BuiltinOptions.VarHandleOptions
        before[0].builtinOptions = options = self._schema.VarHandleOptionsT()
        options.container, options.sharedName = variable.container, variable.shared_name
        graph.inputs.append(self._tensor(graph, like.shape, real))
        stored, initial = read(before)
        start = make(before, "ADD", initial, graph.inputs[-1])
        start = make(before, "QUANTIZE", start, stored=True) if is_quantized else start
        before.append(self._operator("ASSIGN_VARIABLE", [handle, start], []))
        graph.outputs.append(make(after, "SUB", read(after)[1], initial))
        after.append(self._operator("ASSIGN_VARIABLE", [handle, stored], []))
        first = [op for op in graph.operators if self._is(op, "CALL_ONCE")]
        rest = [op for op in graph.operators if op not in first]
        graph.operators = [*first, *before, *rest, *after]

    def open(self, graph: Any) -> None:
        ranges, operators = dict[int, Any](), []
        for index, tensor in enumerate(list(graph.tensors or ())):
            if _is_quantized(tensor) and tensor.sparsity:
                operators += self._densified(graph, index)
                ranges[index] = None
            elif _is_quantized(tensor) and (ends := self._to_float(tensor)) is not None:
                ranges[index] = ends
        for op in graph.operators or ():
            operators.append(op)
            widens = self._is(op, "DEQUANTIZE") or self._is(op, "DENSIFY")
            if self._is(op, "QUANTIZE") or (widens and op.inputs[0] in ranges):
                op.opcodeIndex, op.builtinOptionsType, op.builtinOptions = (
                    self._code("CAST"),
                    0,
                    None,
                )
            op.outputs = list(op.outputs if op.outputs is not None else ())
            for position, y in enumerate(op.outputs):
                if ranges.get(y) is not None and not widens:
                    raw, raised = (self._tensor(graph, graph.tensors[y].shape) for _ in range(2))
                    low, high = (self._tensor(graph, [], data=end) for end in ranges[y])
                    op.outputs[position] = raw
                    operators.append(self._operator("MAXIMUM", [raw, low], [raised]))
                    operators.append(self._operator("MINIMUM", [raised, high], [y]))
        graph.operators = operators

    def _densified(self, graph: Any, index: int) -> list[Any]:
        """The operators by which LiteRT itself makes floats of a sparse tensor."""
        sparse = graph.tensors[index]
        dense = self._tensor(graph, sparse.shape, sparse.type, sparse.quantization)
        stored = self._tensor(graph, sparse.shape)
        graph.tensors[index], graph.tensors[stored] = graph.tensors[stored], sparse
        return [
            self._operator("DENSIFY", [stored], [dense]),
            self._operator("DEQUANTIZE", [dense], [index]),
        ]

    def _to_float(self, tensor: Any) -> Any:
        """The least and the largest number of its type. None for a plain integer, which stays."""
        dtype, given = np.dtype(_TYPES[tensor.type]), tensor.quantization
        data = self.model.buffers[tensor.buffer].data
        scale, zero = given.scale, np.zeros(1) if given.zeroPoint is None else given.zeroPoint
        if data is not None and len(data):
            codes = data.view(dtype)
            if tensor.type == _INT4:
                codes = np.stack([codes << 4 >> 4, codes >> 4], -1).ravel()
            shape = () if tensor.shape is None else tensor.shape
            codes = codes[: np.prod(shape, dtype=int)].reshape(shape)
            along = [-1] + [1] * (codes.ndim - 1 - given.quantizedDimension)
            tensor.buffer = self._buffer((codes - zero.reshape(along)) * scale.reshape(along))
        elif dtype.itemsize > 2:
            return None
        tensor.type, tensor.quantization = self._schema.TensorType.FLOAT32, None
        return (np.array([np.iinfo(dtype).min, np.iinfo(dtype).max]) - zero[0]) * scale[0]

    def _tensor(
        self, graph: Any, shape: Any, kind: int = 0, quantization: Any = None, data: Any = None
    ) -> int:
        tensor = self._schema.TensorT()
        tensor.shape, tensor.type, tensor.quantization = shape, kind, quantization
        tensor.buffer = self._buffer(data)
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    def _buffer(self, floats: Any) -> int:
        self.model.buffers.append(buffer := self._schema.BufferT())
        if floats is not None:
            buffer.data = np.ravel(floats).astype(np.float32).view(np.uint8)
        return len(self.model.buffers) - 1

    def _operator(self, name: str, inputs: Sequence[int], outputs: Sequence[int]) -> Any:
        op = self._schema.OperatorT()
        op.opcodeIndex, op.inputs, op.outputs = self._code(name), list(inputs), list(outputs)
        return op

    def _code(self, name: str) -> int:
        self.model.operatorCodes.append(code := self._schema.OperatorCodeT())
        code.builtinCode = getattr(self._schema.BuiltinOperator, name)
        code.deprecatedBuiltinCode = min(code.builtinCode, _LARGEST_OLD_CODE)
        return len(self.model.operatorCodes) - 1

    def _is(self, op: Any, name: str) -> bool:
        code = self.model.operatorCodes[op.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        return bool(number == getattr(self._schema.BuiltinOperator, name))


def _is_quantized(tensor: Any) -> bool:
    given = tensor.quantization
    return tensor.type in _TYPES and given is not None and bool(np.any(given.scale))
