"""Making nodes: the vocabulary that readers, rewrites and passes share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from opfit.ir import views
from opfit.ir.constant_folding import fold
from opfit.ir.graph import FLOAT32, Array, DType, Graph, Node, Origin, Value, derived
from opfit.ir.shape_inference import ShapeError, infer
from opfit.ir.types import code_of

Operand: TypeAlias = Value | Array | float
"""An array keeps its own type. A plain number takes the type of the tensor beside it."""


class Builder:
    """Makes nodes with inferred shapes, and folds those whose inputs are all constant."""

    def __init__(self) -> None:
        self.origin = Origin()
        """Stamped on every node made."""
        self._numbers: dict[tuple[DType, str], Value] = {}

    def place(self, node: Node) -> Sequence[Value]:
        """The values that stand for a new node's outputs. Subclasses choose differently."""
        return fold(node) or node.outputs

    def emit(
        self, op: str, inputs: Sequence[Operand | None], attrs: Mapping[str, Any], outputs: int = 1
    ) -> Sequence[Value]:
        """A node with any number of outputs. Attributes that are None are left out."""
        values = self._operands(op, inputs)
        attrs = {
            k: tuple(v) if isinstance(v, list) else v for k, v in attrs.items() if v is not None
        }
        return self.place(Node(op, values, attrs, infer(op, values, attrs, outputs), self.origin))

    def op(self, op: str, *inputs: Operand | None, **attrs: Any) -> Value:
        """A node with one output."""
        return self.emit(op, inputs, attrs)[0]

    def like(self, node: Node, *inputs: Operand | None, **changes: Any) -> Sequence[Value]:
        """The same operator on other inputs, with some attributes changed or (by None) removed."""
        return self.emit(node.op, inputs, {**node.attrs, **changes}, len(node.outputs))

    def constant(self, data: Any, dtype: DType) -> Value:
        if isinstance(data, int | float):
            key = dtype, repr(data)
            if key not in self._numbers:
                with np.errstate(over="ignore"):
                    number = np.array(data).astype(dtype)
                if dtype.kind == "f" and np.isinf(number) and math.isfinite(data):
                    raise ShapeError(f"{dtype} cannot hold {data}")
                self._numbers[key] = Value.of(number)
            return self._numbers[key]
        return Value.of(np.asarray(data, dtype))

    def derive(
        self, shape: Sequence[int], dtype: DType, compute: Callable[..., Array], *constants: Value
    ) -> Value:
        """A constant that `compute` makes from the data of others, if it is ever needed."""
        return derived(
            Value(dtype, shape),
            list(constants),
            lambda *arrays: np.asarray(compute(*arrays), dtype).reshape(shape),
        )

    def add(self, a: Operand, b: Operand) -> Value:
        return self.op("Add", a, b)

    def sub(self, a: Operand, b: Operand) -> Value:
        return self.op("Sub", a, b)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self.op("Mul", a, b)

    def div(self, a: Operand, b: Operand) -> Value:
        return self.op("Div", a, b)

    def clip(self, x: Value, low: float | None, high: float | None) -> Value:
        return self.op("Clip", x, min=low, max=high)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.op("Cast", x, to=code_of(dtype))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def slice(self, x: Value, axis: int, start: int, end: int, step: int = 1) -> Value:
        if (start, end, step) == (0, x.shape[axis], 1):
            return x
        steps = None if step == 1 else (step,)
        return self.op("Slice", x, starts=(start,), ends=(end,), axes=(axis,), steps=steps)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        """One size may be -1."""
        if -1 in shape:
            missing = x.size // -int(np.prod(shape))
            shape = [missing if size == -1 else size for size in shape]
        return self.view(x, views.View.contiguous(tuple(shape)))

    def transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        return self.view(x, views.View.transposing(x.shape, permutation))

    def view(self, x: Value, view: views.View) -> Value:
        """The elements of `x` in another order and shape, as a Reshape, Transpose and Reshape."""
        for step in view.plain_steps(x.shape):
            x = self.op(step.op, x, **step.attrs)
        return x

    def _operands(self, op: str, inputs: Sequence[Operand | None]) -> list[Value | None]:
        typed = inputs[1:] if op == "Where" else inputs
        dtype = next((x.dtype for x in typed if isinstance(x, Value | np.ndarray)), FLOAT32)
        values = [
            x
            if x is None or isinstance(x, Value)
            else self.constant(x, x.dtype if isinstance(x, np.ndarray) else dtype)
            for x in inputs
        ]
        while values and values[-1] is None:
            values.pop()
        return values


def clone(
    graph: Graph,
    value_like: Callable[[Value], Value],
    origin_of: Callable[[Node], Origin] = lambda node: node.origin,
) -> tuple[dict[Value, Value], dict[Node, Node]]:
    """A copy of every value and node, where `value_like` may change a value's name or type."""
    values = {value: value_like(value) for value in graph.names}
    nodes = {}
    for node in graph.nodes:
        inputs, outputs = [x and values[x] for x in node.inputs], [values[y] for y in node.outputs]
        attrs = {**node.attrs, "to": code_of(outputs[0].dtype)} if node.op == "Cast" else node.attrs
        nodes[node] = Node(node.op, inputs, attrs, outputs, origin_of(node))
    return values, nodes


@np.errstate(all="ignore")  # Odd constants give NaN here as they would at run time.
def rebuild(
    graph: Graph,
    replace: Callable[[Node, Node], Sequence[Value] | None],
    new: dict[Any, Any] | None = None,
) -> Graph:
    """A new graph, made by one walk from the inputs to the outputs.

    `replace` gets each old node and its copy on the new inputs, and returns the values that stand
    for its outputs, or None to keep the copy. `new` maps old values to new ones: the caller may
    seed it, to swap inputs or constants, and may read it as the walk fills it.
    """
    new = {} if new is None else new
    for old in graph.nodes:
        operands = [new.get(value, value) for value in old.inputs]
        node = old if operands == list(old.inputs) else old.with_inputs(operands)
        for before, after in zip(old.outputs, replace(old, node) or node.outputs):
            new[before] = after
            if not after.name:
                after.name = before.name
    return Graph(
        {name: new.get(value, value) for name, value in graph.inputs.items()},
        {name: new.get(value, value) for name, value in graph.outputs.items()},
        graph.domains,
    )
