"""Running a graph one node at a time, so that any tensor can be watched or changed."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opfit.ir import params
from opfit.ir.constant_folding import MOVES
from opfit.ir.graph import FLOAT32, Array, DType, Graph, Node, Origin, Value
from opfit.ir.serialize import lowest_opset, to_proto
from opfit.ir.shape_inference import frozen
from opfit.session import Kernel


class Interpreter:
    """Kernels of one node each. Shapes and weights are inputs, so like nodes share a kernel."""

    def __init__(self) -> None:
        self._by_kind: dict[Hashable, Kernel] = {}
        self._by_node: dict[Node, Kernel] = {}
        self._constants: dict[Value, Array] = {}

    def run(self, nodes: Iterable[Node], given: Mapping[Value, Array]) -> dict[Value, Array]:
        """`given` with the outputs of the nodes. It may hold stand-ins for constants."""
        tensors = dict(given)
        for node in nodes:
            operands = [tensors[v] if v in tensors else self.data(v) for v in node.operands]
            tensors.update(zip(node.outputs, self._run(node, operands)))
        return tensors

    def apply(
        self,
        op: str,
        inputs: Sequence[Array],
        attrs: Mapping[str, Any],
        output_types: Sequence[DType] = (FLOAT32,),
    ) -> list[Array]:
        """An operator that is in no graph. Attributes that are None are left out."""
        kind = op, *attrs.items(), *((x.dtype, x.ndim) for x in inputs), *output_types
        if kind not in self._by_kind:
            given = {name: value for name, value in attrs.items() if value is not None}
            values = [Value(x.dtype, x.shape) for x in inputs]
            outputs = [Value(dtype, None) for dtype in output_types]
            self._by_kind[kind] = _kernel_of(Node(op, values, given, outputs, Origin()))
        return self._by_kind[kind](inputs)

    def data(self, constant: Value) -> Array:
        """A constant's data, computed only once."""
        if constant not in self._constants:
            self._constants[constant] = np.asarray(constant.data, order="C")
        return self._constants[constant]

    def _run(self, node: Node, operands: list[Array]) -> list[Array]:
        if node not in self._by_node:
            if node.op in MOVES and node.static and not params.has_runtime_parameters(node):
                return [np.asarray(MOVES[node.op](node, *operands))]
            types = [x and (x.dtype, x.dims and len(x.dims)) for x in node.inputs]
            kind = (node.op, frozen(node.attrs), len(node.outputs), *types)
            if kind not in self._by_kind:
                self._by_kind[kind] = _kernel_of(node)
            self._by_node[node] = self._by_kind[kind]
        return self._by_node[node]([np.asarray(x) for x in operands])


def _kernel_of(node: Node) -> Kernel:
    inputs = [value and _of_any_size(value) for value in node.inputs]
    copy = Node(node.op, inputs, node.attrs, [*map(_of_any_size, node.outputs)], node.origin)
    graph = Graph(
        {f"x{index}": value for index, value in enumerate(copy.operands)},
        {f"y{index}": value for index, value in enumerate(copy.outputs)},
    )
    return Kernel(to_proto(graph, lowest_opset(graph)).SerializeToString())


def _of_any_size(value: Value) -> Value:
    dims = None if value.dims is None else [None] * value.rank
    return Value(value.dtype, dims, opaque_type=value.opaque_type)
