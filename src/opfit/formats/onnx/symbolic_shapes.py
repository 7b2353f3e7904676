"""Following shape arithmetic while some sizes are open, so that the known ones still fold."""

from __future__ import annotations

import numpy as np

from opfit.ir.constant_folding import MOVES
from opfit.ir.graph import INT64, Array, Dim, Node, Value

_MAX_SIZES = 64


class SymbolicShapes:
    """The contents of the shape tensors met so far, with a name or None for each open size."""

    def __init__(self) -> None:
        self._sizes: dict[Value, Array] = {}

    def constant_for(self, node: Node) -> Value | None:
        """A constant for the output of a shape computation, if it holds no open size."""
        sizes = self._compute(node)
        if sizes is None:
            return None
        if all(isinstance(size, int) for size in sizes.flat):
            return Value.of(sizes.astype(node.y.dtype), node.y.name)
        self._sizes[node.y] = sizes
        return None

    def reshaped_dims(self, x: Value, shape: Value) -> list[Dim] | None:
        """What is known of the result of a Reshape to a shape that is computed at run time."""
        sizes = self._sizes.get(shape)
        if sizes is None or sizes.ndim != 1:
            return [None] * shape.size if shape.static and shape.size <= _MAX_SIZES else None
        given = dict(enumerate(x.dims or ()))
        return [
            given.get(axis) if size == 0 else None if size == -1 else size
            for axis, size in enumerate(sizes.tolist())
        ]

    def _compute(self, node: Node) -> Array | None:
        if node.op == "Shape" and node.x.dims is not None:
            return np.array(node.x.dims[node["start"] : node["end"]], object)
        if node.op == "Size" and node.x.static:
            return np.array(node.x.size, object)
        if self._sizes.keys().isdisjoint(node.operands) or not node.static:
            return None
        if node.op == "Cast" and node.y.dtype.kind == "i":
            return self._sizes[node.x]
        arrays = [self._known(value) for value in node.operands]
        if node.op not in MOVES or node.y.size > _MAX_SIZES or any(a is None for a in arrays):
            return None
        if node.op == "Gather" and node.operands[1].constant:
            arrays[1] = node.operands[1].data.astype(INT64)
        elif node.op != "Concat" and len(arrays) > 1:
            return None
        return np.asarray(MOVES[node.op](node, *arrays), object)

    def _known(self, value: Value) -> Array | None:
        if value.size > _MAX_SIZES:
            return None
        if value.constant:
            return value.data.astype(object)
        return self._sizes.get(value, np.full(value.shape, None))
