"""The tensors behind a stage's values: their codes, and the order in which their axes are stored.

A Reshape or Transpose stays pending until an operator has to read it, and an operator that works in
any order keeps that of its input. So images stay NHWC from one convolution to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opfit.formats.tflite.layout import stored_order
from opfit.formats.tflite.model import Tensor
from opfit.handoff.tflite.emitter import Emitter, constant, form_of, tensor
from opfit.handoff.tflite.kernels import integer_forms
from opfit.ir.graph import FLOAT32, DType, Node, Value
from opfit.ir.views import View, view_of
from opfit.legalize.expansion import Expander
from opfit.quantize.qdq.encoding import Encoding
from opfit.rewrites import catalogue
from opfit.rewrites.base import Declined

Order: TypeAlias = Sequence[int]
"""A value's axes, outermost first."""
Conversion: TypeAlias = Callable[["Exporter", Node], None]
NHWC = (0, 2, 3, 1)


class _Held(NamedTuple):
    tensor: Tensor
    view: View


class Exporter(Expander):
    """A node that TFLite lacks is decomposed by the ordinary rewrites, and its parts converted."""

    def __init__(self, conversions: Mapping[str, Conversion], npu_only: bool) -> None:
        super().__init__(catalogue(), is_finite=True)  # As codes always are.
        self.emitter, self._npu_only = Emitter(), npu_only
        self.encodings: Mapping[Value, Encoding] = {}
        """How the layer at hand reads and writes its integer tensors."""
        self._conversions, self._held = conversions, dict[Value, _Held]()

    def convert(self, node: Node) -> None:
        for y, part in zip(node.outputs, self.place(node)):
            self.alias(y, part)

    def take(self, node: Node) -> Sequence[Value]:
        if view := view_of(node):
            self._take_view(node.x, view, node.y)
        elif node.op in self._conversions and node.static:
            self._conversions[node.op](self, node)
        else:
            raise Declined(f"TFLite has no {node.op}")
        return node.outputs

    def hold(self, value: Value, stored: Tensor, order: Order) -> None:
        view = View.transposing(stored.shape, np.argsort(order).tolist())
        self.hold_view(value, stored, View(view.digits, value.shape))

    def hold_view(self, value: Value, stored: Tensor, view: View) -> None:
        self._held[value] = _Held(stored, view)

    def alias(self, value: Value, same: Value) -> None:
        if same.constant:
            raise Declined("a result is constant")
        self._held[value] = self._held[same]

    def round(self, value: Value, encoding: Encoding) -> None:
        stored, view = self._held[value]
        self._held[value] = _Held(self.emitter.converted(stored, encoding), view)

    def order_of(self, value: Value) -> list[int]:
        """The order in which a value can be read without moving it, if there is one."""
        if value.constant:
            return list(range(value.rank))
        stored, view = self._held[value]
        return stored_order(view, stored.shape)

    def read(self, value: Value, order: Order, form: Encoding | DType | None = None) -> Tensor:
        """By default in the form that the value has."""
        if value.constant:
            return constant(value.data.transpose(order), form or self.form_of(value))
        stored, view = self._held[value]
        if isinstance(form, Encoding) and form.dtype.itemsize == 1:  # The cheapest to move.
            stored = self.emitter.converted(stored, form)
        wanted = View.transposing(value.shape, order)
        for step in [both] if (both := view.then(wanted)) else [view, wanted]:
            stored = self.emitter.moved(stored, step)
        return stored if form is None else self.emitter.converted(stored, form)

    def storage(self, value: Value) -> tuple[tuple[int, ...], View]:
        """The shape of the tensor behind a value, and how the value reads it."""
        stored, view = self._held[value]
        return stored.shape, view

    def read_stored(self, value: Value, form: Encoding | DType) -> Tensor:
        if value.constant:
            return constant(value.data, form)
        return self.emitter.converted(self._held[value].tensor, form)

    def form_of(self, value: Value) -> Encoding | DType:
        if value.constant:
            return self.encodings.get(value, value.dtype)
        return form_of(self._held[value].tensor)

    def forms(self, op: str, *values: Value) -> Sequence[Encoding | DType]:
        """For the operands and the result: all in codes if there is a kernel, or else none."""
        found = integer_forms(op, [self.encodings.get(value) for value in values], self._npu_only)
        return found or [value.dtype for value in values]

    def compute(
        self, op: str, y: Value, operands: Sequence[Value], order: Order, **options: Any
    ) -> None:
        """An operator that reads all its operands in one order, and writes in that order."""
        *forms, result = self.forms(op, *operands, y)
        inputs = [self.read(x, order if x.rank else (), form) for x, form in zip(operands, forms)]
        self.write(op, inputs, y, order, result, **options)

    def selecting(self, op: str, value: Value) -> Encoding | DType:
        """The form for an operator that only picks or copies elements, and so keeps the scale."""
        form = self.form_of(value)
        lacks_kernel = isinstance(form, Encoding) and not integer_forms(op, [form], self._npu_only)
        return FLOAT32 if lacks_kernel else form

    def write(
        self,
        op: str,
        inputs: Sequence[Tensor | None],
        y: Value,
        order: Order,
        form: Encoding | DType,
        **options: Any,
    ) -> None:
        result = tensor([y.shape[axis] for axis in order], form)
        self.hold(y, self.emitter.emit(op, inputs, result, **options), order)

    def _take_view(self, x: Value, view: View, y: Value) -> None:
        stored, earlier = self._held[x]
        both = earlier.then(view)
        self._held[y] = (
            _Held(stored, both) if both else _Held(self.emitter.moved(stored, earlier), view)
        )
        if x in self.encodings:
            self.encodings = {y: self.encodings[x], **self.encodings}
