"""From a model as the user gave it to a graph."""

from __future__ import annotations

from dataclasses import dataclass

from opfit.errors import OpfitError
from opfit.graph.builder import Builder
from opfit.graph.ir import Array, Graph, Value
from opfit.graph.pins import Pins, pin
from opfit.graph.reader import Reader, Scope, standard_opset
from opfit.graph.schemas import OLDEST_OPSET, OPSET
from opfit.graph.source import ModelLike, Source, open_model
from opfit.graph.tensors import TensorReader
from opfit.graph.types import value_of_type


@dataclass(frozen=True, slots=True)
class Model:
    """The user's own nodes, less those that fold to constants or do nothing."""

    source: Source
    graph: Graph
    opset: int
    node_count: int
    """The nodes in the file, with those of inlined functions and of subgraphs."""
    pinned_values: dict[str, Array]
    """The inputs that became constants."""


def declared_inputs(source: Source) -> dict[str, Value]:
    """The inputs as the file has them, less those that are weights, as IR 3 lists them."""
    graph = source.proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = (entry for entry in graph.input if entry.name not in weights)
    return {entry.name: value_of_type(entry.type, entry.name) for entry in inputs}


def load(model: ModelLike | Source, pins: Pins | None = None) -> Model:
    source = model if isinstance(model, Source) else open_model(model)
    proto = source.proto
    opset = standard_opset(proto.opset_import, OPSET)
    if not OLDEST_OPSET <= opset <= OPSET:
        raise OpfitError(
            f"The model has opset {opset}; opfit reads {OLDEST_OPSET} to {OPSET}.",
            "Export it again at opset 17.",
        )
    if not proto.graph.output:
        raise OpfitError("The model has no outputs.", "Export or download it again.")
    inputs = pin(declared_inputs(source), pins or Pins())
    reader = Reader(Builder(), TensorReader(source.path), proto.functions)
    outputs = reader.graph(proto.graph, Scope(dict(inputs), opset))
    imports = [*(e for f in proto.functions for e in f.opset_import), *proto.opset_import]
    graph = Graph(
        {name: value for name, value in inputs.items() if not value.constant},
        {entry.name: value for entry, value in zip(proto.graph.output, outputs)},
        {entry.domain: entry.version for entry in imports if entry.domain not in ("", "ai.onnx")},
    )
    pinned = {name: value.data for name, value in inputs.items() if value.constant}
    return Model(source, graph, opset, reader.nodes_read, pinned)
