"""Keeping a graph within the opset that the board's own runtime reads."""

from __future__ import annotations

from collections.abc import Sequence

from opfit.ir.builder import rebuild
from opfit.ir.graph import Body, Graph, Node, Value
from opfit.ir.opsets import NotInOpset, export_node
from opfit.legalize.expansion import Expander
from opfit.rewrites.base import Declined, Rewrite


class OpsetCeiling(Expander):
    def __init__(self, rewrites: Sequence[Rewrite], opset: int) -> None:
        super().__init__(rewrites, is_finite=False)
        self._opset = opset

    def take(self, node: Node) -> Sequence[Value]:
        try:
            export_node(node.op, node.explicit_inputs, node.attrs, len(node.outputs), self._opset)
        except NotInOpset as error:
            raise Declined(str(error)) from None
        return node.outputs

    def run(self, graph: Graph) -> Graph:
        """A node that no rewrite brings within the opset stays as it is."""

        def replace(_: Node, node: Node) -> Sequence[Value]:
            if bodies := self._changed_bodies(node):
                outputs = [y.twin() for y in node.outputs]
                node = Node(node.op, node.inputs, {**node.attrs, **bodies}, outputs, node.origin)
            try:
                return self.place(node) if node.activations else node.outputs
            except Declined:
                return node.outputs

        return rebuild(graph, replace)

    def _changed_bodies(self, node: Node) -> dict[str, Body]:
        given = {name: x for name, x in node.attrs.items() if isinstance(x, Body)}
        lowered = {name: Body(self.run(x.graph), x.captures) for name, x in given.items()}
        return {k: body for k, body in lowered.items() if body.graph.nodes != given[k].graph.nodes}
