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
from opfit.formats.onnx.custom_types import Shapes, foreign_outputs, with_shape
from opfit.formats.onnx.dialect import DROPPED, standardize
from opfit.formats.onnx.subgraphs import BadNode, Subgraphs, read_subgraphs
from opfit.formats.onnx.symbolic_shapes import SymbolicShapes
from opfit.formats.onnx.tensors import TensorReader
from opfit.formats.onnx.toposort import BROKEN_GRAPH, in_order
from opfit.formats.onnx.unrolling import LOOPS, SEQUENCE_READERS, NotFixed, Unroller
from opfit.formats.onnx.upgrade import Draft, upgrade
from opfit.formats.onnx.validity import require_form, require_sense
from opfit.ir.builder import Builder
from opfit.ir.graph import (
    BOOL,
    FLOAT32,
    INT64,
    OPAQUE,
    DType,
    Namer,
    Node,
    Origin,
    Value,
    nodes_between,
)
from opfit.ir.opsets import NotInOpset
from opfit.ir.params import trip_count
from opfit.ir.quantized_weights import quantized_weights
from opfit.ir.schemas import plain_attribute, schema
from opfit.ir.shape_inference import infer

# A node that makes no sense can trip any step of reading it. `ShapeError` is a ValueError.
_MEANINGLESS = (ArithmeticError, AssertionError, LookupError, TypeError, NotInOpset, ValueError)
_MAX_SHOWN = 6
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
    shapes: Shapes = field(default_factory=dict)
    """What the user says of the outputs of custom operators."""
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


def require_node_count(count: int) -> None:
    if count > limits.MAX_NODES:
        cause = f"The model has more than {limits.MAX_NODES:,} nodes, with its functions inlined."
        raise OpfitError(cause, "Split it into parts.")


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
        self.notes: list[str] = []
        self._builder = builder
        self._tensors = tensors
        self._functions = {(f.domain, f.name, f.overload): f for f in functions}
        self._origin = origin
        self._unique = Namer()
        self._folded_bytes = 0
        self._shapes = SymbolicShapes()

    def graph(self, proto: onnx.GraphProto, scope: Scope) -> list[Value]:
        """A graph's outputs. Its inputs must be in the scope already."""
        scope.values.update(self._tensors.initializers(proto))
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
        require_node_count(self.nodes_read)
        for proto in in_order(nodes, values.__contains__):
            for name, value in zip(proto.output, self._node(proto, scope)):
                if name in values and not scope.depth:
                    raise OpfitError(f"Tensor {name!r} is defined twice.", BROKEN_GRAPH)
                if name:
                    values[name] = value
                    if not value.name and not self._origin:
                        value.name = scope.prefix + name
        if missing := [name for name in outputs if values.get(name) is None]:
            raise OpfitError(f"Nothing computes the output {missing[0]!r}.", BROKEN_GRAPH)
        return [values[name] for name in outputs]

    def _node(self, proto: onnx.NodeProto, scope: Scope) -> Sequence[Value]:
        attributes = _resolved(proto.attribute, scope.arguments)
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        op = f"{domain}::{proto.op_type}" if domain else proto.op_type
        inputs = [scope.values[name] if name else None for name in proto.input]
        name = self._unique(scope.prefix + (proto.name or next(filter(None, proto.output), op)))
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            return self.call(function, inputs, attributes, replace(scope, prefix=f"{name}/"))
        try:
            if not self._origin:
                require_form(op, scope.opset, inputs, attributes, len(proto.output))
            if op == "Constant":
                return [self._constant(attributes, scope.prefix + proto.output[0])]
            if passed := self._pass_through(op, inputs, attributes, proto.output, scope):
                return passed
            subgraphs = self._subgraphs(attributes, scope)
            if subgraphs and subgraphs.failures:
                return self._only_branch(op, name, subgraphs)
            origin = self._origin or Origin((name,))
            draft = _drafted(op, inputs, attributes, proto.output)
            if not self._origin:
                self._builder.origin = Origin((f"{name}/input",))
                standardize(self._builder, draft, scope.opset)
            _complete(draft, scope.opset, subgraphs)
            outputs = self._outputs(draft, proto.output, scope)
            written_as = None if self._origin else _version(op, scope.opset)
            node = Node(draft.op, draft.inputs, draft.attrs, outputs, origin, written_as)
            node = _with_fixed_lengths(node)
            require_sense(node)
            return self._settle(node)
        except _MEANINGLESS as error:
            if self._origin:  # A definition from ONNX itself; its caller decides what that means.
                raise
            given = ", ".join(f"{v.dtype}{list(v.dims or ())}" for v in inputs[:_MAX_SHOWN] if v)
            why = str(error).rstrip(".")
            raise BadNode(
                f"Node {name!r} ({op}) cannot take {given or 'no inputs'}: {why}.",
                "Check any pinned shapes against those that the model was exported for, or export "
                "it again.",
            ) from None

    def _constant(self, attributes: Sequence[onnx.AttributeProto], name: str) -> Value:
        if len(attributes) != 1:
            raise ValueError("it must hold exactly one value")
        [attribute] = attributes
        if attribute.name == "value":
            return self._tensors.value(attribute.t, name)
        if attribute.name == "sparse_value":
            return self._tensors.sparse_value(attribute.sparse_tensor, name)
        dtype = _CONSTANT_TYPES[attribute.name.removeprefix("value_").removesuffix("s")]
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

    def _outputs(self, draft: Draft, output_names: Sequence[str], scope: Scope) -> list[Value]:
        outputs = infer(draft.op, draft.inputs, draft.attrs, draft.outputs)
        if outputs[0].dtype == OPAQUE and not outputs[0].opaque_type:
            annotations = [scope.annotations.get(given) for given in output_names[: draft.outputs]]
            outputs = foreign_outputs(draft, annotations)
            for index, name in enumerate(output_names[: draft.outputs]):
                if name in scope.shapes and not scope.depth:
                    outputs[index] = with_shape(draft, name, outputs[index], scope.shapes[name])
        elif draft.op == "Reshape" and len(draft.inputs) > 1:
            x, shape = draft.inputs
            assert x and shape
            outputs = [Value(outputs[0].dtype, self._shapes.reshaped_dims(x, shape))]
        return outputs

    def _settle(self, node: Node) -> Sequence[Value]:
        """The node's outputs, as constants where they are."""
        if constant := self._shapes.constant_for(node):
            return [constant]
        if node.op == "EyeLike" and node.static:  # It reads nothing but the shape.
            zeros = np.broadcast_to(np.zeros((), node.x.dtype), node.x.shape)
            node = node.with_inputs([Value.of(zeros)])
        if node.op == "SequenceLength" and (length := _unrolled(node)):
            return length
        if not node.activations:
            if node.op == "DequantizeLinear" and node.static:
                return [quantized_weights(node)]
            if not self._origin and not self._affords_to_fold(node):
                return node.outputs
        return self._builder.place(node)

    def _affords_to_fold(self, node: Node) -> bool:
        """Whether the constants so far stay in proportion to the file, with this node's added."""
        if node.static:
            size = sum(value.nbytes for value in node.outputs)
        else:  # At worst an index on each axis for each element, as from NonZero.
            size = sum(value.size * value.rank * INT64.itemsize for value in node.operands)
        allowance = limits.FOLDED_PER_STORED_BYTE * self._tensors.stored_bytes
        total = self._folded_bytes + size
        if (
            size > limits.MAX_FOLDED_BYTES + allowance
            or total > limits.MAX_TOTAL_FOLDED_BYTES + allowance
        ):
            return False
        self._folded_bytes = total
        return True

    def _subgraphs(self, attributes: list[onnx.AttributeProto], scope: Scope) -> Subgraphs | None:
        graphs = [given for given in attributes if given.type == onnx.AttributeProto.GRAPH]
        if not graphs:
            return None
        builder, self._builder = self._builder, Builder()  # A body is taken or left as a whole.
        try:
            return read_subgraphs(
                graphs, scope.values, lambda g, values: self.graph(g, scope.nested(values=values))
            )
        finally:
            self._builder = builder

    def _only_branch(self, op: str, name: str, subgraphs: Subgraphs) -> Sequence[Value]:
        """No file can hold a branch that is for other shapes, and no input can run it."""
        dead, failure = next(iter(subgraphs.failures.items()))
        if op != "If" or not subgraphs.bodies:
            raise failure
        [live] = subgraphs.bodies
        self.notes.append(
            f"Node {name!r} (If) was replaced by its {live}: its {dead} cannot run on these shapes."
        )
        return subgraphs.inlined(live)


def _drafted(
    op: str,
    inputs: list[Value | None],
    attributes: list[onnx.AttributeProto],
    output_names: Sequence[str],
) -> Draft:
    count = max(index for index, given in enumerate(output_names) if given or not index) + 1
    attrs = {attribute.name: plain_attribute(attribute) for attribute in attributes}
    return Draft(op, list(inputs), attrs, count)


def _complete(draft: Draft, opset: int, subgraphs: Subgraphs | None) -> None:
    upgrade(draft, opset)
    if subgraphs:
        if draft.op == "Loop":  # Its two optional inputs must keep their places.
            draft.inputs += [None] * (2 - len(draft.inputs))
        draft.inputs += subgraphs.captured
        draft.attrs |= subgraphs.bodies


def _version(op: str, opset: int) -> tuple[str, int] | None:
    defined = schema(op, opset)
    return (op, defined.since_version) if defined else (op, 1) if op in DROPPED else None


def _with_fixed_lengths(node: Node) -> Node:
    """A loop, or a node that reads a sequence, with the shapes that unrolling shows."""
    if node.op not in (*LOOPS, *SEQUENCE_READERS) or _shows_its_lengths(node):
        return node
    if (results := _unrolled(node)) is None:
        return node
    attrs = dict(node.attrs)
    if node.op in LOOPS:
        attrs["body"] = replace(node["body"], unrolled=nodes_between(node.operands, results))
    outputs = [(new if new.static else old).twin("") for old, new in zip(node.outputs, results)]
    return Node(node.op, node.inputs, attrs, outputs, node.origin, node.written_as)


def _shows_its_lengths(node: Node) -> bool:
    inner = (each for body in node.bodies for each in body.graph.nodes)
    is_static = all(y.static for y in node.outputs) and all(each.static for each in inner)
    return is_static and (node.op != "Loop" or trip_count(node.inputs, node["body"]) is not None)


def _unrolled(node: Node) -> Sequence[Value] | None:
    """None also if a pass makes no sense: running the original will then say why."""
    try:
        return Unroller(Builder()).outputs(node)
    except (NotFixed, OpfitError, *_MEANINGLESS):
        return None


def _resolved(
    attributes: Iterable[onnx.AttributeProto], arguments: Mapping[str, onnx.AttributeProto]
) -> list[onnx.AttributeProto]:
    """A node's attributes, with references to the enclosing function's attributes filled in."""
    resolved = []
    for attribute in attributes:
        if attribute.name.startswith("__"):  # A tool's own note, which ONNX lets any node carry.
            continue
        if not attribute.ref_attr_name:
            resolved.append(attribute)
        elif attribute.ref_attr_name in arguments:
            resolved.append(onnx.AttributeProto())
            resolved[-1].CopyFrom(arguments[attribute.ref_attr_name])
            resolved[-1].name = attribute.name
    return resolved
