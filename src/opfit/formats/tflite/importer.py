"""From a subgraph's operators to nodes, in one forward walk.

A tensor is held as a pending view of the value that stores it. A convolution stores NCHW, an
operator that works in any order keeps that of its input, and RESHAPE and TRANSPOSE only change the
view. So a Transpose is made only where an operator has to read another order than there is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from msgspec import Struct, field

from opfit.errors import OpfitError
from opfit.formats.onnx.reader import require_node_count
from opfit.formats.onnx.subgraphs import BadNode
from opfit.formats.onnx.validity import require_sense
from opfit.formats.tflite.foreign import foreign_node
from opfit.formats.tflite.layout import Order, channels_first, inverse, stored_order, transposing
from opfit.formats.tflite.source import Operator, Subgraph, Tensor, TfliteSource
from opfit.formats.tflite.state import Variables
from opfit.formats.tflite.weights import CONVERT_AGAIN
from opfit.ir.builder import Builder
from opfit.ir.graph import FLOAT32, INT64, Array, Body, Constant, Graph, Namer, Node, Origin, Value
from opfit.ir.opsets import NotInOpset
from opfit.ir.quantized_weights import quantized_weights, view_of_quantized
from opfit.ir.shape_inference import ShapeError
from opfit.ir.views import Shape, View

_MAX_SHOWN, _MAX_PARAMETERS = 6, 2**16
_IMAGE_RANK = 4
_CLAMPS = {1: (0.0, math.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}
_CURVES = {4: "Tanh"}
"""These two are by `ActivationFunctionType`."""


class Untranslatable(Exception):
    """A sound operator has no standard form, and so stays as it is."""


# An operator that makes no sense can trip any step of reading it. `ShapeError` is a ValueError.
MEANINGLESS = (
    ArithmeticError,
    AssertionError,
    LookupError,
    NotInOpset,
    TypeError,
    Untranslatable,
    ValueError,
)


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Untranslatable(otherwise)


class Held(NamedTuple):
    """A tensor's real numbers, as a view of the value that stores them."""

    value: Value
    view: View | None = None
    """None for the value as it is."""
    origin: Origin | None = None
    """The operator that asked for the view, if one did."""


class Converter(NamedTuple):
    convert: Callable[[Importer, Operator], None]
    layout: str
    """Of its first input: "image" for channels first, "any" if it keeps what it is given."""


CONVERTERS: dict[str, Converter] = {}
_Convert: TypeAlias = Callable[["Importer", Operator], None]


def converts(*ops: str, layout: str = "own") -> Callable[[_Convert], _Convert]:
    def register(convert: _Convert) -> _Convert:
        CONVERTERS.update(dict.fromkeys(ops, Converter(convert, layout)))
        return convert

    return register


class _CheckingBuilder(Builder):
    def place(self, node: Node) -> Sequence[Value]:
        require_sense(node)
        return super().place(node)


class Context(Struct):
    """What all the subgraphs of one import share."""

    source: TfliteSource
    variables: Variables
    builder: Builder = field(default_factory=_CheckingBuilder)
    unique: Namer = field(default_factory=Namer)
    constants: dict[Tensor, Held] = field(default_factory=dict)
    foreign: dict[str, Operator] = field(default_factory=dict)
    """The operators that stayed as they are, by the name of their node."""
    notes: dict[str, None] = field(default_factory=dict)
    operators_read: int = 0


class Importer:
    """Reads one subgraph. An `order` lists a tensor's axes as the value has them."""

    def __init__(self, context: Context, subgraph: Subgraph, depth: int = 0) -> None:
        self.context, self.b, self.depth = context, context.builder, depth
        self._subgraph = subgraph
        self._held: dict[Tensor, Held] = {}
        self._read: dict[tuple[Tensor, tuple[int, ...]], Value] = {}
        self._producers: dict[Tensor, Operator] = {}
        self._images = _images(subgraph)

    def run(self) -> None:
        """The subgraph's inputs must be held already."""
        context, outer = self.context, self.b.origin
        context.operators_read += len(self._subgraph.operators)
        require_node_count(context.operators_read)
        for op in self._subgraph.operators:
            name = context.unique(op.y.name if op.outputs else op.op)
            self.b.origin = Origin((name,), op=op.op)
            try:
                self._convert(op)
                self._producers.update(dict.fromkeys(op.outputs, op))
            except MEANINGLESS as error:
                given = (f"{x.dtype}{list(x.shape)}" for x in op.operands[:_MAX_SHOWN])
                raise BadNode(
                    f"Operator {name!r} ({op.op}) cannot take {', '.join(given) or 'no inputs'}: "
                    f"{str(error).rstrip('.')}.",
                    "Check any pinned shapes, or convert the model again.",
                ) from None
        self.b.origin = outer

    def call(self, index: int, arguments: Sequence[Held]) -> list[Held]:
        """The outputs of another subgraph, with its operators inlined."""
        subgraph = self.subgraph(index)
        inner = Importer(self.context, subgraph, self.depth + 1)
        inner._held.update(zip(subgraph.inputs, arguments, strict=True))
        inner.run()
        return [inner.held(tensor) for tensor in subgraph.outputs]

    def subgraph(self, index: int) -> Subgraph:
        return self.context.source.subgraphs[index]

    def held(self, tensor: Tensor) -> Held:
        if held := self._held.get(tensor) or self.context.constants.get(tensor):
            return held
        if tensor.read:
            codes = Value(tensor.dtype, tensor.shape, tensor.name, Constant(tensor.read))
            held = self.context.constants[tensor] = Held(self._real(tensor, codes))
            return held
        raise OpfitError(
            f"Nothing computes tensor {tensor.name!r} before it is read.", CONVERT_AGAIN
        )

    def producer(self, tensor: Tensor) -> Operator | None:
        return self._producers.get(tensor)

    def shape(self, tensor: Tensor) -> Shape:
        return shape_of(self.held(tensor))

    def ints(self, tensor: Tensor | None) -> list[int]:
        """A parameter, such as a shape or some axes, in a flat list."""
        if tensor is None:
            raise ShapeError("an input is missing")
        value = self.read(tensor)
        require(value.constant, f"{tensor.name!r} is computed at run time")
        if value.dtype.kind not in "iu" or value.size > _MAX_PARAMETERS:
            raise ShapeError(f"{tensor.name!r} is no list of sizes, axes or indices")
        return list(value.data.ravel().tolist())

    def order(self, op: Operator, *leads: Tensor, rank: int | None = None) -> Order:
        """The order in which to run an operator that works in any: that of its largest input."""
        rank = len(self.shape(leads[0])) if rank is None else rank
        full = [h for h in map(self.held, leads) if len(shape_of(h)) == rank]
        computed = [held for held in full if not held.value.constant]
        if computed and rank == _IMAGE_RANK and op.y in self._images:
            return channels_first(rank)
        lead = max(computed, key=lambda h: (h.value.size, h.view is not None), default=None)
        return stored_order(lead.view, lead.value.shape) if lead and lead.view else range(rank)

    def read(self, tensor: Tensor, order: Order = ()) -> Value:
        """Its real numbers. An order of a higher rank adds leading axes, as broadcasting does."""
        key = tensor, tuple(order)
        if key not in self._read:
            held = self.held(tensor)
            if order:
                shape = (1,) * (len(order) - len(shape_of(held))) + shape_of(held)
                if len(shape) != len(order):
                    raise ShapeError(f"{tensor.name!r} must have {len(order)} axes")
                held = self.viewed(held, transposing(shape, tuple(order)), tensor)
            value = self._read[key] = self.value_of(held, tensor)
            value.name = value.name or tensor.name
        return self._read[key]

    def read_as(self, tensor: Tensor, view: View) -> Value:
        return self.value_of(self.viewed(self.held(tensor), view, tensor), tensor)

    def optional(self, tensor: Tensor | None) -> Value | None:
        return self.read(tensor) if tensor else None

    def codes(self, tensor: Tensor, order: Order = ()) -> Value:
        """The tensor in its own type."""
        value = self.read(tensor, order)
        if tensor.has_codes and not value.made_by("DequantizeLinear"):  # It came out of a body.
            value = self.rounded(tensor, value)
        node = value.made_by("DequantizeLinear") if tensor.quantization else None
        return node.x if node else value

    def viewed(self, held: Held, view: View, tensor: Tensor | None = None) -> Held:
        if math.prod(view.shape) != held.value.size:
            raise ShapeError(f"cannot reshape {list(shape_of(held))} to {list(view.shape)}")
        if held.view is None or not held.value.size:
            return held._replace(view=view)
        if both := held.view.then(view):
            return held._replace(view=both)
        return Held(self.value_of(held, tensor), view)

    def value_of(self, held: Held, tensor: Tensor | None = None) -> Value:
        """Make a view real. In a quantized `tensor`, each step lies between quantizers."""
        value, view, b = held.value, held.view, self.b
        if view is None:
            return value
        if value.constant:
            return view_of_quantized(value, view) or _rearranged(b, value, view)
        own, b.origin = b.origin, held.origin or b.origin
        for step in view.plain_steps(value.shape):
            value = b.op(step.op, value, **step.attrs)
            value = self.rounded(tensor, value) if tensor else value
        b.origin = own
        return value

    def write(
        self,
        tensor: Tensor,
        value: Value,
        order: Order = (),
        activation: int = 0,
        shape: Sequence[int] | None = None,
    ) -> None:
        """Give a tensor its real numbers. With a `shape`, they are then reshaped to it."""
        value = self.rounded(tensor, self.activated(value, activation))
        if value.dtype != (FLOAT32 if tensor.has_codes else tensor.dtype):
            raise ShapeError(f"it gives {value.dtype}, but its output is {tensor.dtype}")
        value.name = value.name or tensor.name
        held = _stored_in(value, order)
        if shape is not None:
            held = self.viewed(held, View.contiguous(tuple(shape)), tensor)
        self.hold(tensor, held)

    def write_codes(self, tensor: Tensor, codes: Value, order: Order = ()) -> None:
        self.hold(tensor, _stored_in(self._real(tensor, codes), order))

    def write_view(self, op: Operator, view: View) -> None:
        """The output is the first input, in another shape or order."""
        held = self.viewed(self.held(op.x), view, op.x)
        if op.x.dtype != op.y.dtype:
            raise ShapeError(f"its output is {op.y.dtype}")
        self.hold(op.y, held._replace(origin=self.b.origin))

    def keep(self, op: Operator, shapes: Sequence[Shape] = ()) -> None:
        """Make a custom node. Its outputs have the `shapes` given, or else those of the file."""
        inputs = [self.codes(x) if x and not x.is_variable else None for x in op.inputs]
        self.context.foreign[self.b.origin.nodes[0]] = op
        for tensor, y in zip(op.outputs, foreign_node(op, inputs, shapes, self.b.origin).outputs):
            self._held.pop(tensor, None)
            self.write_codes(tensor, y)

    def hold(self, tensor: Tensor, held: Held) -> None:
        if tensor in self._held:
            raise OpfitError(f"Tensor {tensor.name!r} is defined twice.", CONVERT_AGAIN)
        self._held[tensor] = held

    def activated(self, x: Value, activation: int) -> Value:
        if not activation:
            return x
        if activation not in _CLAMPS:
            require(activation in _CURVES, "its fused activation is unknown")
            return self.b.op(_CURVES[activation], x)
        low, high = _CLAMPS[activation]
        return self.b.op("Relu", x) if high == math.inf else self.b.clip(x, low, high)

    def rounded(self, tensor: Tensor, x: Value) -> Value:
        """With the tensor's QuantizeLinear and DequantizeLinear, if it is quantized."""
        if not tensor.quantization or not tensor.has_codes:
            return x
        scale, zero_point, _ = tensor.quantization
        require(scale.size == 1, "an activation has a scale for each channel")
        parameters = Value.of(scale), Value.of(zero_point)
        codes = Value(tensor.dtype, x.dims, f"{tensor.name}/codes")
        if x.dtype != FLOAT32:
            raise ShapeError(f"it gives {x.dtype}, but its output is quantized")
        [codes] = self.b.place(Node("QuantizeLinear", [x, *parameters], {}, [codes], self.b.origin))
        return self._real(tensor, codes)

    def _real(self, tensor: Tensor, codes: Value) -> Value:
        if not tensor.quantization or not (codes.constant or tensor.has_codes):
            return codes
        scale, zero_point, axis = tensor.quantization
        if codes.dtype == INT64:  # The bias of a 16-bit layer. ONNX cannot dequantize it.
            return self.b.derive(codes.shape, FLOAT32, lambda data: data * scale, codes)
        inputs = [codes, Value.of(scale), *([Value.of(zero_point)] if tensor.has_codes else [])]
        attrs, y = {"axis": axis} if scale.size > 1 else {}, Value(FLOAT32, codes.dims)
        node = Node("DequantizeLinear", inputs, attrs, [y], self.b.origin)
        return quantized_weights(node) if codes.constant else y

    def _convert(self, op: Operator) -> None:
        converter = CONVERTERS.get(op.op)
        try:
            (converter.convert if converter else Importer.keep)(self, op)
        except Untranslatable as why:
            name = self.b.origin.nodes[0]
            self.context.notes[f"Operator {name!r} ({op.op}) has no ONNX form: {why}."] = None
            self.keep(op)


def body_of(
    inputs: Sequence[Value], outputs: Sequence[Value], captures: Sequence[Value] = ()
) -> Body:
    given = {f"input_{index}": x for index, x in enumerate(inputs)}
    made = {f"output_{index}": y for index, y in enumerate(outputs)}
    return Body(Graph(given, made), tuple(captures))


def shape_of(held: Held) -> Shape:
    require(held.value.static, "the shape of an input depends on the data")
    return held.view.shape if held.view else held.value.shape


def _rearranged(b: Builder, constant: Value, view: View) -> Value:
    """Without a node to fold, which would double the time that a model takes to read."""

    def rearrange(data: Array) -> Array:
        stored, order = view.factored()
        return data.reshape(stored).transpose(order) if data.size else data

    return b.derive(view.shape, constant.dtype, rearrange, constant)


def _stored_in(value: Value, order: Order) -> Held:
    is_plain = list(order) == sorted(order)
    return Held(value, None if is_plain else transposing(value.shape, inverse(order)))


def _images(subgraph: Subgraph) -> set[Tensor]:
    """The tensors that reach a convolution or a pool with their axes as they are."""
    found: set[Tensor] = set()
    for op in reversed(subgraph.operators):
        layout = CONVERTERS[op.op].layout if op.op in CONVERTERS else None
        if layout == "image" or (layout == "any" and not found.isdisjoint(op.outputs)):
            found.update(op.operands)
    return found
