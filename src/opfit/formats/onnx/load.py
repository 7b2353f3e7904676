"""From a model as the user gave it to a graph."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import onnx
from msgspec import Struct
from msgspec.structs import replace

from opfit import limits
from opfit.errors import OpfitError
from opfit.formats.onnx.custom_types import custom_shapes
from opfit.formats.onnx.pins import Pins, pin
from opfit.formats.onnx.reader import Reader, Scope, require_node_count, standard_opset
from opfit.formats.onnx.shape_arithmetic import mark_shape_arithmetic
from opfit.formats.onnx.source import FileVersion, ModelLike, Source, open_model
from opfit.formats.onnx.tensors import EXPORT_AGAIN, TensorReader
from opfit.formats.preprocessing import Preprocessing
from opfit.ir.builder import Builder
from opfit.ir.graph import OPAQUE, Array, Graph, Value
from opfit.ir.schemas import OLDEST_OPSET, OPSET
from opfit.ir.types import value_of_type

if TYPE_CHECKING:
    from opfit.formats.tflite.imported import Imported


class Model(Struct, frozen=True):
    """The user's own nodes, less those that fold to constants or do nothing."""

    source: Source | Imported
    graph: Graph
    opset: int
    node_count: int
    """The nodes in the file, with those of inlined functions and of subgraphs."""
    pinned_values: dict[str, Array]
    """The inputs that became constants."""
    notes: tuple[str, ...]
    """What the user should know about how the model was read."""
    versions: tuple[FileVersion, ...]
    states: dict[str, str] = {}
    """The outputs that the file itself carries into the next run, each with its input."""
    preprocessing: dict[str, Preprocessing] = {}
    """For each input that takes raw frames, what was put in front of the user's nodes."""
    is_derived: bool = False
    """The graph is a step or a tile that opfit made, so `source` computes something else."""

    def require_unchanged(self) -> None:
        for version in self.versions:
            version.require_unchanged()


def declared_inputs(source: Source) -> dict[str, Value]:
    """The inputs as the file has them, less those that are weights, as IR 3 lists them."""
    graph = source.proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    weights.update(sparse.values.name for sparse in graph.sparse_initializer)
    inputs: dict[str, Value] = {}
    for entry in graph.input:
        if entry.name in inputs:
            raise OpfitError(f"Input {entry.name!r} is defined twice.", EXPORT_AGAIN)
        if entry.name not in weights:
            inputs[entry.name] = _declared(entry)
    return inputs


def _declared(entry: onnx.ValueInfoProto) -> Value:
    with suppress(KeyError):
        value = value_of_type(entry.type, entry.name)
        is_typed = value.dtype != OPAQUE or value.opaque_type
        if entry.name and is_typed and len(value.dims or ()) <= limits.MAX_RANK:
            return value
    raise OpfitError(f"Input {entry.name!r} has no valid name, type or shape.", EXPORT_AGAIN)


def _require_few_nodes(proto: onnx.ModelProto) -> None:
    """Count the nodes that inlining would give, which can double with each function."""
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def count(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        total = len(nodes)
        for node in nodes if functions and depth <= limits.MAX_NESTING else ():
            key = node.domain, node.op_type, node.overload
            if key in functions and key not in sizes:
                sizes[key] = 0  # The reader reports a function that calls itself.
                sizes[key] = count(functions[key].node, depth + 1)
            total += sizes.get(key, 0) + sum(count(a.g.node, depth + 1) for a in node.attribute)
        return total

    require_node_count(count(proto.graph.node, 0))


def load(model: ModelLike | Source, pins: Pins | None = None) -> Model:
    source = model if isinstance(model, Source) else open_model(model)
    proto = source.proto
    opset = standard_opset(proto.opset_import, OPSET)
    if not 0 < opset <= OPSET:
        raise OpfitError(
            f"The model has opset {opset}; opfit reads {OLDEST_OPSET} to {OPSET}.",
            "Export it again at opset 17.",
        )
    if not proto.graph.output:
        raise OpfitError("The model has no outputs.", EXPORT_AGAIN)
    _require_few_nodes(proto)
    pins = pins or Pins()
    inner = custom_shapes(proto.graph, pins.shapes)
    outer = {name: shape for name, shape in pins.shapes.items() if name not in inner}
    inputs = pin(declared_inputs(source), replace(pins, shapes=outer))
    reader = Reader(Builder(), tensors := TensorReader(source.path), proto.functions)
    outputs = reader.graph(proto.graph, Scope(dict(inputs), opset, shapes=inner))
    imports = [*(e for f in proto.functions for e in f.opset_import), *proto.opset_import]
    graph = Graph(
        {name: value for name, value in inputs.items() if not value.constant},
        {entry.name: value for entry, value in zip(proto.graph.output, outputs)},
        {entry.domain: entry.version for entry in imports if entry.domain not in ("", "ai.onnx")},
    )
    mark_shape_arithmetic(graph)
    pinned = {name: value.data for name, value in inputs.items() if value.constant}
    versions = tuple(filter(None, (source.version, *tensors.versions)))
    return Model(source, graph, opset, reader.nodes_read, pinned, tuple(reader.notes), versions)
