"""Running a graph one node at a time, so that any tensor can be watched or changed."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from opfit.ir import params
from opfit.ir.constant_folding import MOVES
from opfit.ir.graph import Array, Graph, Node, Value
from opfit.ir.shape_inference import frozen
from opfit.runtime.runner import session_of
from opfit.session import Session


class Interpreter:
    """Sessions of one node each. Shapes and weights are inputs, so like nodes share a session."""

    def __init__(self) -> None:
        self._by_kind: dict[Hashable, Session] = {}
        self._by_node: dict[Node, Session] = {}
        self._constants: dict[Value, Array] = {}

    def run(self, nodes: Iterable[Node], given: Mapping[Value, Array]) -> dict[Value, Array]:
        """`given` with the outputs of the nodes. It may hold stand-ins for constants."""
        tensors = dict(given)
        for node in nodes:
            operands = [tensors[v] if v in tensors else self.data(v) for v in node.operands]
            tensors.update(zip(node.outputs, self._run(node, operands)))
        return tensors

    def data(self, constant: Value) -> Array:
        """A constant's data, computed only once."""
        if constant not in self._constants:
            self._constants[constant] = constant.data
        return self._constants[constant]

    def forget_constants(self) -> None:
        self._constants.clear()

    def _run(self, node: Node, operands: list[Array]) -> list[Array]:
        if node.op in MOVES and node.static and not params.has_runtime_parameters(node):
            return [np.asarray(MOVES[node.op](node, *operands))]
        if node not in self._by_node:
            types = [
                value and (value.dtype, value.dims and len(value.dims)) for value in node.inputs
            ]
            kind = (node.op, frozen(node.attrs), len(node.outputs), *types)
            if kind not in self._by_kind:
                self._by_kind[kind] = session_of(_alone(node))
            self._by_node[node] = self._by_kind[kind]
        feeds = {f"x{index}": np.asarray(operand) for index, operand in enumerate(operands)}
        return list(self._by_node[node].run(feeds).values())


def _alone(node: Node) -> Graph:
    inputs = [value and _of_any_size(value) for value in node.inputs]
    copy = Node(node.op, inputs, node.attrs, [*map(_of_any_size, node.outputs)], node.origin)
    return Graph(
        {f"x{index}": value for index, value in enumerate(copy.operands)},
        {f"y{index}": value for index, value in enumerate(copy.outputs)},
    )


def _of_any_size(value: Value) -> Value:
    dims = None if value.dims is None else [None] * value.rank
    return Value(value.dtype, dims, opaque_type=value.opaque_type)
