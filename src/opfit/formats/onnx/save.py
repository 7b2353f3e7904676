"""Writing graphs as ONNX files, without ever holding all their weights."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx

from opfit.formats.onnx import wire
from opfit.ir.graph import Array, Graph, Value
from opfit.ir.serialize import Encoded, encode
from opfit.ir.types import code_of

PROTOBUF_LIMIT = 2**31 - 2**24
PAGE = 4096
_WRITERS = 2
_BLOCK_BYTES = 2**22
_Model: TypeAlias = tuple[Graph, Path, int, int]
_Place: TypeAlias = tuple[Value, Path, int]
"""A gap in a file that a weight is to fill."""


def save_all(models: Iterable[_Model], joined: _Model | None = None) -> None:
    """Write each graph to its path, at its opset and IR version. A shared weight is computed once.

    Weights go inside the file, or in `<path>.data` where protobuf cannot hold them. Those of the
    `joined` model stay in the other files, which must lie beside it or below.
    """
    places: dict[Value, list[tuple[Path, int]]] = {}
    for graph, path, opset, ir_version in models:
        for value, file, offset in _frame(encode(graph, opset, ir_version), path):
            places.setdefault(value, []).append((file, offset))
    if joined:
        graph, path, opset, ir_version = joined
        encoded = encode(graph, opset, ir_version)
        for name, value in list(encoded.weights.items()):
            if value in places:
                file, offset = places[value][0]
                _refer(encoded, name, file.relative_to(path.parent).as_posix(), offset)
                del encoded.weights[name]
        for value, file, offset in _frame(encoded, path):
            places[value] = [(file, offset)]
    with ThreadPoolExecutor(_WRITERS) as pool:
        try:
            list(pool.map(_fill, places, places.values()))
        finally:
            pool.shutdown(cancel_futures=True)


def save(graph: Graph, path: Path, opset: int, ir_version: int = 0) -> None:
    save_all([(graph, path, opset, ir_version)])


def _frame(encoded: Encoded, path: Path) -> list[_Place]:
    """Write all of a model but the bytes of its weights."""
    size = encoded.model.ByteSize() + sum(value.nbytes for value in encoded.weights.values())
    return (_frame_inline if size < PROTOBUF_LIMIT else _frame_apart)(encoded, path)


def _frame_inline(encoded: Encoded, path: Path) -> list[_Place]:
    heads = {}
    for name, value in encoded.weights.items():
        head = _describe(name, value).SerializeToString()
        head += wire.field_header(wire.RAW_DATA_FIELD, value.nbytes)
        heads[value] = wire.field_header(wire.INITIALIZER_FIELD, len(head) + value.nbytes) + head
    graph = encoded.model.graph.SerializeToString()
    encoded.model.ClearField("graph")
    length = len(graph) + sum(len(head) + value.nbytes for value, head in heads.items())
    places = []
    with path.open("wb") as file:
        file.write(encoded.model.SerializeToString())
        file.write(wire.field_header(wire.GRAPH_FIELD, length) + graph)
        for value, head in heads.items():
            file.write(head)
            places.append((value, path, file.tell()))
            file.seek(value.nbytes, 1)
    return places


def _frame_apart(encoded: Encoded, path: Path) -> list[_Place]:
    data_path, offset, places = path.with_name(f"{path.name}.data"), 0, []
    data_path.write_bytes(b"")
    for name, value in encoded.weights.items():
        _refer(encoded, name, data_path.name, offset)
        places.append((value, data_path, offset))
        offset += value.nbytes + -value.nbytes % PAGE  # Aligned data can be mapped.
    path.write_bytes(encoded.model.SerializeToString())
    return places


def _refer(encoded: Encoded, name: str, location: str, offset: int) -> None:
    tensor = _describe(name, value := encoded.weights[name])
    tensor.MergeFrom(wire.external_reference(location, offset, value.nbytes))
    encoded.model.graph.initializer.append(tensor)


def _fill(value: Value, places: list[tuple[Path, int]]) -> None:
    """A block at a time, since a transposed weight is only a view until it is written."""
    data: Array = np.atleast_1d(value.data.squeeze())
    rows = max(1, _BLOCK_BYTES // data[0].nbytes)
    for start in range(0, len(data), rows):
        block = np.ascontiguousarray(data[start : start + rows])
        for path, offset in places:
            with path.open("r+b") as file:
                file.seek(offset + start * data[0].nbytes)
                file.write(block.data)


def _describe(name: str, value: Value) -> onnx.TensorProto:
    return onnx.TensorProto(name=name, dims=value.shape, data_type=code_of(value.dtype))
