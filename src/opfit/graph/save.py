"""Writing a graph as an ONNX file, one weight at a time."""

from __future__ import annotations

from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx

from opfit.graph import wire
from opfit.graph.encode import Encoded, encode
from opfit.graph.ir import Graph, Value
from opfit.graph.tensors import Extent
from opfit.graph.types import code_of

_PROTOBUF_LIMIT = 2**31 - 2**24
_PAGE = 4096


class Saver:
    """Writes models. A weight that several of them share is computed once, then copied."""

    def __init__(self) -> None:
        self._written: dict[Value, Extent] = {}

    def save(self, graph: Graph, path: Path, opset: int, ir_version: int = 0) -> None:
        """Weights go inside the file, or in `<path>.data` where protobuf cannot hold them."""
        encoded = encode(graph, opset, ir_version)
        size = encoded.model.ByteSize() + sum(value.nbytes for value in encoded.weights.values())
        if size < _PROTOBUF_LIMIT:
            self._save_inline(encoded, path)
        else:
            self._save_apart(encoded, path)

    def _save_inline(self, encoded: Encoded, path: Path) -> None:
        heads = {}
        for name, value in encoded.weights.items():
            head = _describe(name, value).SerializeToString()
            head += wire.field_header(wire.RAW_DATA_FIELD, value.nbytes)
            heads[value] = (
                wire.field_header(wire.INITIALIZER_FIELD, len(head) + value.nbytes) + head
            )
        graph = encoded.model.graph.SerializeToString()
        encoded.model.ClearField("graph")
        length = len(graph) + sum(len(head) + value.nbytes for value, head in heads.items())
        with path.open("wb") as file:
            file.write(encoded.model.SerializeToString())
            file.write(wire.field_header(wire.GRAPH_FIELD, length) + graph)
            for value, head in heads.items():
                file.write(head)
                self._write_weight(value, file, path)

    def _save_apart(self, encoded: Encoded, path: Path) -> None:
        data_path = path.with_name(f"{path.name}.data")
        with data_path.open("wb") as file:
            for name, value in encoded.weights.items():
                file.write(bytes(-file.tell() % _PAGE))  # Aligned data can be mapped.
                tensor = _describe(name, value)
                tensor.MergeFrom(wire.external_reference(data_path.name, file.tell(), value.nbytes))
                encoded.model.graph.initializer.append(tensor)
                self._write_weight(value, file, data_path)
        path.write_bytes(encoded.model.SerializeToString())

    def _write_weight(self, value: Value, file: BinaryIO, path: Path) -> None:
        earlier = self._written.get(value)
        data = earlier.read(value.dtype, value.shape) if earlier else value.data
        self._written[value] = Extent(path, file.tell(), value.nbytes)
        file.write(np.ascontiguousarray(data).data)


def save(graph: Graph, path: Path, opset: int, ir_version: int = 0) -> None:
    Saver().save(graph, path, opset, ir_version)


def to_proto(graph: Graph, opset: int, ir_version: int = 0) -> onnx.ModelProto:
    """The whole model in memory."""
    encoded = encode(graph, opset, ir_version)
    for name, value in encoded.weights.items():
        encoded.model.graph.initializer.append(onnx.numpy_helper.from_array(value.data, name))
    return encoded.model


def _describe(name: str, value: Value) -> onnx.TensorProto:
    return onnx.TensorProto(name=name, dims=value.shape, data_type=code_of(value.dtype))
