"""The greedy driver: it applies a rewrite wherever it matches, with no search."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from opfit.ir.builder import rebuild
from opfit.ir.constant_folding import fold
from opfit.ir.graph import Graph, Node, Value
from opfit.ir.schemas import RANDOM, schema
from opfit.ir.shape_inference import frozen
from opfit.legalize.conversion_target import ConversionTarget
from opfit.legalize.trace import DEAD_ENDS, Trace
from opfit.legalize.transaction import Application
from opfit.rewrites.base import Declined, Rewrite, Rewriter, by_operator

_MAX_COMPARED_SIZE = 64


class GreedyRewriter(Rewriter):
    """Applies the first rewrite that matches each node, and merges nodes that are the same."""

    def __init__(
        self,
        target: ConversionTarget,
        rewrites: Iterable[Rewrite],
        can_lower: Callable[[Node], bool],
        pinned: Collection[str],
        trace: Trace,
        keep_legal: bool = False,
    ) -> None:
        """With `keep_legal`, an edit stands only if the target takes every node that it makes."""
        super().__init__()
        self.applications: list[Application] = []
        self._target, self._can_lower = target, can_lower
        self._rewrites = by_operator(rewrites)
        self._pinned, self._trace, self._keep_legal = frozenset(pinned), trace, keep_legal
        self._shared: set[Value] = set()
        self._seen: dict[Hashable, Sequence[Value]] = {}

    def run(self, graph: Graph) -> Graph:
        def edit(old: Node, node: Node) -> Sequence[Value]:
            if node.y.constant:
                return node.outputs
            # From here on, a node is checked as it will be written, and without unread indices.
            if old.written_as or old.op == "MaxPool":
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
        if self._keep_legal and not self._target.quote(node, is_new=True):
            raise Declined("the target would not take the result")
        return self._edit(node)

    def accepts(self, node: Node) -> bool:

        return self._target.accepts(node)

    def can_lower(self, node: Node) -> bool:
        return self._can_lower(node)

    def absorb(self, value: Value, *ops: str) -> Node:
        if value in self._shared or (value.producer and self._is_pinned(value.producer)):
            raise Declined("something else needs the input")
        return super().absorb(value, *ops)

    def _is_pinned(self, node: Node) -> bool:
        return bool(self._pinned) and not self._pinned.isdisjoint(node.origin.nodes)

    def _edit(self, node: Node) -> Sequence[Value]:
        for rewrite in (*self._rewrites.get(node.op, ()), *self._rewrites.get("*", ())):
            applies = rewrite.takes(node) and not (rewrite.phase == "open" and self.accepts(node))
            if applies and (outputs := self._apply(rewrite, node)):
                return outputs
        if node.op in RANDOM or not schema(node.op):
            return node.outputs
        key = node.op, frozen(node.attrs), len(node.outputs), *map(_identity, node.inputs)
        outputs_seen = self._seen.setdefault(key, node.outputs)
        if outputs_seen is not node.outputs:
            self._shared.update(outputs_seen)
        return outputs_seen

    def _apply(self, rewrite: Rewrite, node: Node) -> Sequence[Value] | None:
        outer, self.origin = self.origin, node.origin.through(rewrite.name)
        earlier, failure = len(self.applications), None
        try:
            outputs = rewrite.apply(self, node)
        except DEAD_ENDS as error:
            del self.applications[earlier:]
            self._trace.dead_end(rewrite.name, node, failure := error)
            outputs = None
        else:
            self.applications.append(Application(rewrite, node, ()))
        finally:
            self.origin = outer
        # That a clean-up does not match is the rule, and would bury what is worth reading.
        is_routine = failure and rewrite.phase in ("canonicalize", "fuse")
        if self._trace.follows(node) and not is_routine:
            with self._trace.recording(self._trace.attempts):
                if failure:
                    self._trace.dead_end(rewrite.name, node, failure)
                else:
                    self._trace.add(rewrite.name, node, "chosen", "it matches")
        return outputs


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
