"""From ONNX's nodes to ours, in one forward walk that infers shapes and folds constants.

Local functions and branches on a constant are inlined. Identity and inference Dropout vanish.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from opfit import limits
from opfit.errors import OpfitError
from opfit.graph import symbolic
from opfit.graph.builder import Builder
from opfit.graph.fold import growth, quantized_weights
from opfit.graph.foreign import foreign_outputs
from opfit.graph.infer import ShapeError, infer
from opfit.graph.ir import (
    BOOL,
    FLOAT32,
    INT64,
    OPAQUE,
    Body,
    DType,
    Graph,
    Namer,
    Node,
    Origin,
    Value,
)
from opfit.graph.order import in_order, outer_names
from opfit.graph.schemas import plain_attribute, schema
from opfit.graph.spelling import Unspellable
from opfit.graph.tensors import TensorReader
from opfit.graph.types import code_of, value_of_type
from opfit.graph.upgrade import Draft, upgrade

_EXPORT_AGAIN = "Export the model again, or undo the last edit to it."
_CONSTANT_TYPES: dict[str, DType] = {"float": FLOAT32, "int": INT64, "string": np.dtype(object)}


@dataclass(frozen=True, slots=True)
class Scope:
    """What the names in a list of nodes mean."""

    values: MutableMapping[str, Value]
    opset: int
    annotations: Mapping[str, onnx.TypeProto] = field(default_factory=dict)
    arguments: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    """The attributes of the function call that is being inlined."""
    prefix: str = ""
    depth: int = 0

    def nested(self, **changes: Any) -> Scope:
        if self.depth >= limits.MAX_NESTING:
            raise OpfitError(
                f"Subgraphs or functions nest more than {limits.MAX_NESTING} deep.",
                "Flatten the model's control flow, and check that no function calls itself.",
            )
        return replace(self, depth=self.depth + 1, **changes)


def standard_opset(imports: Iterable[onnx.OperatorSetIdProto], default: int) -> int:
    return next((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), default)


class Reader:
    """Reads graphs and function bodies into a builder."""

    def __init__(
        self,
        builder: Builder,
        tensors: TensorReader,
        functions: Iterable[onnx.FunctionProto] = (),
        origin: Origin | None = None,
    ) -> None:
        """With an `origin`, all nodes get that one and not their own names."""
        self.nodes_read = 0
        self._builder = builder
        self._tensors = tensors
        self._functions = {(f.domain, f.name, f.overload): f for f in functions}
        self._origin = origin
        self._unique = Namer()
        self._folded_bytes = 0

    def graph(self, proto: onnx.GraphProto, scope: Scope) -> list[Value]:
        """A graph's outputs. Its inputs must be in the scope already."""
        for tensor in proto.initializer:
            scope.values[tensor.name] = self._tensors.value(tensor, tensor.name)
        for sparse in proto.sparse_initializer:
            scope.values[sparse.values.name] = self._tensors.sparse_value(
                sparse, sparse.values.name
            )
        annotations = {entry.name: entry.type for entry in (*proto.value_info, *proto.output)}
        outputs = [entry.name for entry in proto.output]
        return self._nodes(proto.node, outputs, replace(scope, annotations=annotations))

    def call(
        self,
        function: onnx.FunctionProto,
        inputs: Sequence[Value | None],
        arguments: Iterable[onnx.AttributeProto],
        scope: Scope,
    ) -> list[Value]:
        """A function's outputs, with its body inlined."""
        omitted: Any = dict.fromkeys(function.input)
        inner = scope.nested(
            values=omitted | dict(zip(function.input, inputs)),
            opset=standard_opset(function.opset_import, scope.opset),
            annotations={entry.name: entry.type for entry in function.value_info},
            arguments={given.name: given for given in (*function.attribute_proto, *arguments)},
        )
        return self._nodes(function.node, function.output, inner)

    def _nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], scope: Scope
    ) -> list[Value]:
        values = scope.values
        self.nodes_read += len(nodes)
        if self.nodes_read > limits.MAX_NODES:
            raise OpfitError(
                f"The model has more than {limits.MAX_NODES:,} nodes.", "Split it into parts."
            )
        for proto in in_order(nodes, values.__contains__):
            for name, value in zip(proto.output, self._node(proto, scope)):
                if name in values and not scope.depth:
                    raise OpfitError(f"Tensor {name!r} is defined twice.", _EXPORT_AGAIN)
                if name:
                    values[name] = value
                    if not value.name and not self._origin:
                        value.name = scope.prefix + name
        if missing := [name for name in outputs if name not in values]:
            raise OpfitError(f"Nothing computes the output {missing[0]!r}.", _EXPORT_AGAIN)
        return [values[name] for name in outputs]

    def _node(self, proto: onnx.NodeProto, scope: Scope) -> Sequence[Value]:
        attributes = _resolved(proto.attribute, scope.arguments)
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        op = f"{domain}::{proto.op_type}" if domain else proto.op_type
        if op == "Constant" and len(attributes) == 1 and proto.output:
            return [self._constant(attributes[0], scope.prefix + proto.output[0])]
        inputs = [scope.values[name] if name else None for name in proto.input]
        name = self._unique(scope.prefix + (proto.name or next(filter(None, proto.output), op)))
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            return self.call(function, inputs, attributes, replace(scope, prefix=f"{name}/"))
        try:
            if passed := self._pass_through(op, inputs, attributes, proto.output, scope):
                return passed
            node = self._make(op, name, inputs, attributes, proto.output, scope)
            return self._settle(node)
        except (ShapeError, Unspellable, IndexError, KeyError, TypeError, AssertionError) as error:
            if self._origin:  # A definition from ONNX itself; its caller decides what that means.
                raise
            given = ", ".join(f"{v.dtype}{list(v.dims or ())}" for v in inputs if v)
            raise OpfitError(
                f"Node {name!r} ({op}) cannot take {given or 'no inputs'}: {error}",
                "Check the pinned shapes against those that the model was exported for.",
            ) from None

    def _constant(self, attribute: onnx.AttributeProto, name: str) -> Value:
        if attribute.name == "value":
            return self._tensors.value(attribute.t, name)
        if attribute.name == "sparse_value":
            return self._tensors.sparse_value(attribute.sparse_tensor, name)
        dtype = _CONSTANT_TYPES.get(attribute.name.removeprefix("value_").removesuffix("s"))
        if dtype is None:
            raise OpfitError(f"Constant {name!r} holds no value.", _EXPORT_AGAIN)
        return Value.of(np.array(onnx.helper.get_attribute_value(attribute), dtype), name)

    def _pass_through(
        self,
        op: str,
        inputs: list[Value | None],
        attributes: list[onnx.AttributeProto],
        outputs: Sequence[str],
        scope: Scope,
    ) -> Sequence[Value] | None:
        """The outputs of a node that leaves no node behind."""
        x = inputs[0] if inputs else None
        if x is None:
            return None
        if op == "Identity":
            return [x]
        if op == "Dropout":
            training = inputs[2] if len(inputs) > 2 else None
            if training is None or training.scalar == 0:
                if x.static:
                    return [x, Value.of(np.broadcast_to(np.ones((), BOOL), x.shape))]
                return None if any(outputs[1:]) else [x]
        if op == "If" and x.scalar is not None:
            branch = {a.name: a.g for a in attributes}["then_branch" if x.scalar else "else_branch"]
            return self.graph(branch, scope.nested(values=ChainMap({}, scope.values)))
        return None

    def _make(
        self,
        op: str,
        name: str,
        inputs: list[Value | None],
        attributes: list[onnx.AttributeProto],
        output_names: Sequence[str],
        scope: Scope,
    ) -> Node:
        count = max(index for index, given in enumerate(output_names) if given or not index) + 1
        attrs = {attribute.name: plain_attribute(attribute) for attribute in attributes}
        draft = Draft(op, inputs, attrs, count)
        if op == "CastLike" and inputs[1] and inputs[1].dtype != OPAQUE:
            draft = Draft("Cast", inputs[:1], attrs | {"to": code_of(inputs[1].dtype)}, count)
        upgrade(draft, scope.opset)
        if graphs := [given for given in attributes if given.type == onnx.AttributeProto.GRAPH]:
            self._read_bodies(draft, graphs, scope)
        outputs = infer(draft.op, draft.inputs, draft.attrs, count)
        if outputs[0].dtype == OPAQUE and not outputs[0].opaque_type:
            annotations = [scope.annotations.get(given) for given in output_names[:count]]
            outputs = foreign_outputs(draft, annotations)
        elif op == "Reshape" and (shape := draft.inputs[-1]) and len(draft.inputs) > 1:
            assert inputs[0]
            outputs = [Value(outputs[0].dtype, symbolic.reshaped_dims(inputs[0], shape))]
        node = Node(draft.op, draft.inputs, draft.attrs, outputs, self._origin or Origin((name,)))
        if not self._origin and (defined := schema(op, scope.opset)):
            node.written_as = op, defined.since_version
        return node

    def _settle(self, node: Node) -> Sequence[Value]:
        """The node's outputs, as constants where they are."""
        if constant := symbolic.shape_constant(node):
            return [constant]
        if not node.activations and node.static:
            if node.op == "DequantizeLinear":
                return [quantized_weights(node)]
            grown = max(0, growth(node))
            if self._folded_bytes + grown > limits.MAX_TOTAL_FOLDED_BYTES:
                return node.outputs
            self._folded_bytes += grown
        return self._builder.place(node)

    def _read_bodies(self, draft: Draft, graphs: list[onnx.AttributeProto], scope: Scope) -> None:
        outer = {name: scope.values[name] for given in graphs for name in outer_names(given.g)}
        captured = {name: value for name, value in outer.items() if value and not value.constant}
        stand_ins = {name: value.twin() for name, value in captured.items()}
        builder, self._builder = self._builder, Builder()  # A body is taken or left as a whole.
        for given in graphs:
            inputs = {entry.name: value_of_type(entry.type, entry.name) for entry in given.g.input}
            results = self.graph(given.g, scope.nested(values=outer | stand_ins | inputs))
            unique = Namer()
            outputs = {unique(entry.name): value for entry, value in zip(given.g.output, results)}
            draft.attrs[given.name] = Body(Graph(inputs, outputs), tuple(stand_ins.values()))
        self._builder = builder
        if draft.op == "Loop":  # Its two optional inputs must keep their places.
            draft.inputs += [None] * (2 - len(draft.inputs))
        draft.inputs += captured.values()


def _resolved(
    attributes: Iterable[onnx.AttributeProto], arguments: Mapping[str, onnx.AttributeProto]
) -> list[onnx.AttributeProto]:
    """A node's attributes, with references to the enclosing function's attributes filled in."""
    resolved = []
    for attribute in attributes:
        if not attribute.ref_attr_name:
            resolved.append(attribute)
        elif attribute.ref_attr_name in arguments:
            resolved.append(onnx.AttributeProto())
            resolved[-1].CopyFrom(arguments[attribute.ref_attr_name])
            resolved[-1].name = attribute.name
    return resolved
