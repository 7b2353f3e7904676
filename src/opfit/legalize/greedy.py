"""The passes that apply a rewrite wherever it matches, with no search."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from opfit.ir.builder import rebuild
from opfit.ir.constant_folding import fold
from opfit.ir.graph import Graph, Node, Value
from opfit.ir.schemas import RANDOM, schema
from opfit.ir.shape_inference import ShapeError, frozen
from opfit.legalize.search import by_operator
from opfit.legalize.transaction import Application
from opfit.rewrites.base import Declined, Rewrite, Rewriter

_MAX_COMPARED_SIZE = 64


class Editor(Rewriter):
    """Applies the first rewrite that matches each node, and merges nodes that are the same."""

    def __init__(
        self,
        rewrites: Iterable[Rewrite],
        accepts: Callable[[Node], bool],
        can_lower: Callable[[Node], bool],
        pinned: Collection[str],
        keep_legal: bool = False,
    ) -> None:
        """With `keep_legal`, an edit stands only if the target takes every node that it makes."""
        super().__init__()
        self.applications: list[Application] = []
        self._rewrites = by_operator(rewrites)
        self._accepts, self._can_lower = accepts, can_lower
        self._pinned = pinned
        self._keep_legal = keep_legal
        self._shared: set[Value] = set()
        self._seen: dict[Hashable, Sequence[Value]] = {}

    def run(self, graph: Graph) -> Graph:
        def edit(old: Node, node: Node) -> Sequence[Value]:
            if node.y.constant:
                return node.outputs
            if old.written_as:  # From here on, a node is judged as it will be written.
                outputs = [y.twin() for y in node.outputs[: _needed_outputs(graph, old)]]
                node = Node(node.op, node.inputs, node.attrs, outputs, node.origin)
            if self._is_pinned(node):
                return node.outputs
            results = (fold(node) if old.activations else None) or self._edit(node)
            for before, after in zip(old.outputs, results):
                if not graph.sole_consumer(before):
                    self._shared.add(after)
            return results

        return rebuild(graph, edit)

    def place(self, node: Node) -> Sequence[Value]:
        if folded := fold(node):
            return folded
        if self._keep_legal and not self._accepts(node):
            raise Declined("the target would not take the result")
        return self._edit(node)

    def accepts(self, node: Node) -> bool:
        return self._accepts(node)

    def can_lower(self, node: Node) -> bool:
        return self._can_lower(node)

    def absorb(self, value: Value, *ops: str) -> Node:
        if value in self._shared or (value.producer and self._is_pinned(value.producer)):
            raise Declined("something else needs the input")
        return super().absorb(value, *ops)

    def _is_pinned(self, node: Node) -> bool:
        return bool(self._pinned) and any(name in self._pinned for name in node.origin.nodes)

    def _edit(self, node: Node) -> Sequence[Value]:
        outer = self.origin
        for rewrite in self._rewrites.get(node.op, ()):
            if not rewrite.takes(node) or (rewrite.phase == "open" and self._accepts(node)):
                continue
            self.origin = node.origin.through(rewrite.name)
            try:
                outputs = rewrite.apply(self, node)
            except (Declined, ShapeError):
                continue
            finally:
                self.origin = outer
            self.applications.append(Application(rewrite, node, ()))
            return outputs
        if node.op in RANDOM or not schema(node.op):
            return node.outputs
        key = node.op, frozen(node.attrs), len(node.outputs), *map(_identity, node.inputs)
        outputs_seen = self._seen.setdefault(key, node.outputs)
        if outputs_seen is not node.outputs:
            self._shared.update(outputs_seen)
        return outputs_seen


def _needed_outputs(graph: Graph, node: Node) -> int:
    """How many outputs remain once the optional ones that nothing reads are left off."""
    if node.op not in ("GRU", "LSTM", "LayerNormalization", "MaxPool", "RNN"):
        return len(node.outputs)
    read = (i for i, y in enumerate(node.outputs) if graph.consumers[y] or y in graph.output_values)
    return max(read) + 1


def _identity(value: Value | None) -> Hashable:
    if value and value.constant and value.size <= _MAX_COMPARED_SIZE and not value.producer:
        return value.dtype, value.dims, value.data.tobytes()
    return value
