"""A session that dequantizes its weights once, for a stage that runs many times on little data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx

from opfit.formats.onnx.source import Source
from opfit.runtime.runner import session_of


class HoistedSession:
    """It computes what a plain session does, and holds the weights as floats in between."""

    def __init__(self, source: Source) -> None:
        graph = source.proto.graph
        stored = {tensor.name for tensor in graph.initializer}
        types = {entry.name: entry for entry in graph.value_info}
        once = [
            node
            for node in graph.node
            if node.op_type in ("Cast", "DequantizeLinear")
            and stored.issuperset(node.input)
            and node.output[0] in types
        ]
        made = {node.output[0]: types[node.output[0]] for node in once}
        rest = [node for node in graph.node if node.output[0] not in made]
        self._weights = (
            session_of(_with(source, once, [], [*made.values()])).run({}) if once else {}
        )
        inputs = [*graph.input, *made.values()]
        self._session = session_of(_with(source, rest, inputs, [*graph.output]))
        self.input_names = [entry.name for entry in graph.input]

    def run(self, tensors: Mapping[str, Any], seconds: float | None = None) -> dict[str, Any]:
        return self._session.run({**tensors, **self._weights}, seconds)


def _with(
    source: Source,
    nodes: list[onnx.NodeProto],
    inputs: list[onnx.ValueInfoProto],
    outputs: list[onnx.ValueInfoProto],
) -> Source:
    read = {name for node in nodes for name in node.input}
    tensors = [tensor for tensor in source.proto.graph.initializer if tensor.name in read]
    graph = onnx.helper.make_graph(nodes, "main", inputs, outputs, tensors)
    version, opsets = source.proto.ir_version, source.proto.opset_import
    return replace(
        source, proto=onnx.ModelProto(ir_version=version, opset_import=opsets, graph=graph)
    )
