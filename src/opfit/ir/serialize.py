"""From graphs to ONNX's protobuf messages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx
from msgspec import Struct

from opfit.errors import OpfitError
from opfit.ir.graph import OPAQUE, Array, Body, Graph, Namer, Node, Value
from opfit.ir.opsets import FLATTENS, NotInOpset, export_node
from opfit.ir.schemas import OPSET, attribute_types, split_op
from opfit.ir.types import type_of

COMMON_OPSET = 17
"""onnxruntime has kernels for nearly all of it, while it lacks some of the newest versions."""
_INLINE_BYTES = 1024
_MAX_ORIGINS_SHOWN = 16


class Encoded(Struct, frozen=True):
    """A model that lacks its large initializers, which the writer streams in."""

    model: onnx.ModelProto
    weights: dict[str, Value]


def lowest_opset(graph: Graph | Node, least: int = COMMON_OPSET) -> int:
    """The first opset from `least` on that every node can be exported to."""
    nodes = [graph] if isinstance(graph, Node) else list(graph.walk())
    for opset in range(least, OPSET + 1):
        try:
            for node in nodes:
                export_node(node.op, node.explicit_inputs, node.attrs, len(node.outputs), opset)
        except NotInOpset as error:
            cause = f"Node {node.name!r} cannot be written: {error}."
        else:
            return opset
    raise OpfitError(cause, "Export the model again at opset 17 or later.")


def encode(graph: Graph, opset: int, ir_version: int = 0) -> Encoded:
    """The model at an opset that holds it, and at the least IR version from the one given."""
    model = _empty_model(
        opset, ir_version, {split_op(n.op)[0] for n in graph.walk()}, graph.domains
    )
    encoder = _Encoder(opset, model.graph, graph)
    encoder.fill(model.graph, graph, graph.outputs)
    return Encoded(model, encoder.weights)


def to_proto(graph: Graph, opset: int, ir_version: int = 0) -> onnx.ModelProto:
    """The whole model in memory."""
    encoded = encode(graph, opset, ir_version)
    for name, value in encoded.weights.items():
        encoded.model.graph.initializer.append(onnx.numpy_helper.from_array(value.data, name))
    return encoded.model


def single_node_model(
    op: str,
    inputs: Sequence[Value | None],
    attrs: Mapping[str, Any],
    count: int,
    inline: Callable[[Value], bool],
    opset: int = OPSET,
) -> onnx.ModelProto:
    """One node with untyped outputs. Constants that `inline` picks are also initializers."""
    model = _empty_model(opset, 0, {split_op(op)[0]}, {})
    attrs = {name: value for name, value in attrs.items() if name != FLATTENS}
    exported = export_node(op, inputs, attrs, count, opset)
    names = ["" if value is None else f"x{index}" for index, value in enumerate(exported.inputs)]
    for name, given in zip(names, exported.inputs):
        if given is not None:
            value = given if isinstance(given, Value) else Value.of(given)
            model.graph.input.add(name=name, type=type_of(value))
            if value is not given or inline(value):
                model.graph.initializer.append(onnx.numpy_helper.from_array(value.data, name))
    outputs = [model.graph.output.add(name=f"y{index}").name for index in range(count)]
    _add_node(model.graph, op, names, outputs, exported.attrs, opset)
    return model


def _empty_model(
    opset: int, ir_version: int, domains: Iterable[str], versions: Mapping[str, int]
) -> onnx.ModelProto:
    model = onnx.ModelProto(producer_name="opfit", graph=onnx.GraphProto(name="main"))
    model.opset_import.add(domain="", version=opset)
    for domain in sorted(filter(None, domains)):
        model.opset_import.add(domain=domain, version=versions.get(domain, 1))
    needed = onnx.helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    model.ir_version = max(ir_version, needed)
    return model


def _add_node(
    into: onnx.GraphProto,
    op: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    attrs: Mapping[str, Any],
    opset: int,
) -> onnx.NodeProto:
    domain, op_type = split_op(op)
    proto = into.node.add(op_type=op_type, input=inputs, output=outputs)
    if domain:
        proto.domain = domain
    kinds, types = onnx.AttributeProto, attribute_types(op, opset)
    for name, value in attrs.items():
        if isinstance(value, onnx.AttributeProto):
            proto.attribute.append(value)
        elif types.get(name) == kinds.INTS or value == ():
            proto.attribute.add(name=name, type=kinds.INTS, ints=value)
        elif types.get(name) == kinds.INT:
            proto.attribute.add(name=name, type=kinds.INT, i=value)
        elif types.get(name) == kinds.FLOAT:
            proto.attribute.add(name=name, type=kinds.FLOAT, f=value)
        else:
            proto.attribute.append(onnx.helper.make_attribute(name, value))
    return proto


def node_names(graph: Graph) -> dict[Node, str]:
    """A unique name for each node: its name in the written file."""
    unique = Namer()
    # Nodes that are still the user's own come first, and so keep their names.
    ordered = sorted(graph.walk(), key=lambda node: bool(node.origin.rewrites))
    return {node: unique(node.name) for node in ordered}


class _Encoder:
    """Writes one graph and its subgraphs. All constants go into the outermost graph."""

    def __init__(self, opset: int, root: onnx.GraphProto, graph: Graph) -> None:
        self.weights: dict[str, Value] = {}
        self._opset = opset
        self._root = root
        self._names = dict(graph.names)
        self._unique = Namer([*self._names.values(), *graph.outputs])
        self._node_names = node_names(graph)
        self._defined: set[Value] = set()
        self._parameters: dict[tuple[Any, ...], str] = {}

    def fill(self, into: onnx.GraphProto, graph: Graph, outputs: Mapping[str, Value]) -> None:
        for value in graph.inputs.values():
            into.input.add(name=self._name(value), type=type_of(value))
        made: set[Value] = set()
        for node in graph.nodes:
            self._add(into, node)
            made.update(node.outputs)
            for value in node.outputs:
                if value.dtype != OPAQUE and outputs.get(self._name(value)) is not value:
                    into.value_info.add(name=self._name(value), type=type_of(value))
        for name, value in outputs.items():
            if self._name(value) != name:
                _add_node(into, "Identity", [self._name(value)], [name], {}, self._opset)
            into.output.add(name=name, type=type_of(value))

    def _name(self, value: Value | Array | None) -> str:
        if value is None:
            return ""
        if not isinstance(value, Value):
            key = (value.dtype, value.shape, value.tobytes())
            if key not in self._parameters:
                self._parameters[key] = self._name(Value.of(value, "parameter"))
            return self._parameters[key]
        if value not in self._names:
            self._names[value] = self._unique(value.name or "value")
        name = self._names[value]
        if value.constant and not value.producer and value not in self._defined:
            self._defined.add(value)
            if value.nbytes > _INLINE_BYTES and value.dtype.kind in "fiub":
                self.weights[name] = value
            else:
                self._root.initializer.append(onnx.numpy_helper.from_array(value.data, name))
        return name

    def _add(self, into: onnx.GraphProto, node: Node) -> None:
        inputs, attrs = node.explicit_inputs, node.attrs
        if bodies := node.bodies:
            captured = map(self._name, node.inputs[len(inputs) :])
            self._names.update(zip(bodies[0].captures, captured))
            attrs = {k: self._body(k, v) if isinstance(v, Body) else v for k, v in attrs.items()}
        exported = export_node(node.op, inputs, attrs, len(node.outputs), self._opset)
        proto = _add_node(
            into,
            node.op,
            [self._name(value) for value in exported.inputs],
            [self._name(value) for value in node.outputs],
            exported.attrs,
            self._opset,
        )
        proto.name = self._node_names[node]
        if node.origin.rewrites:
            origins = ", ".join(node.origin.nodes[:_MAX_ORIGINS_SHOWN])
            proto.metadata_props.add(key="opfit.origin", value=origins)
            proto.metadata_props.add(key="opfit.rewrites", value=", ".join(node.origin.rewrites))

    def _body(self, name: str, body: Body) -> onnx.AttributeProto:
        attribute = onnx.AttributeProto(name=name, type=onnx.AttributeProto.GRAPH)
        attribute.g.name = name
        outputs = {self._unique(key): value for key, value in body.graph.outputs.items()}
        self.fill(attribute.g, body.graph, outputs)
        return attribute
