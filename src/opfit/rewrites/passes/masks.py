"""Attention masks without infinities, which arithmetic cannot carry: 0 times infinity is NaN."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from opfit.ir.builder import rebuild
from opfit.ir.graph import FLOAT16, FLOATS, Graph, Node, Value
from opfit.ir.schemas import RESHAPES
from opfit.rewrites.base import Rewriter, region_rewrite

FINITE_MASKS = region_rewrite(
    "finite-masks",
    "A mask of -inf ahead of a Softmax becomes finite, and the NaN guard after the Softmax goes.",
    condition="no row is fully masked",
)
_CARRIES_MASKS = RESHAPES | {"Add", "Cast", "Concat", "Expand", "Slice", "Transpose", "Where"}


def finite_masks(graph: Graph, is_refused: Callable[[Node], bool]) -> Graph:
    """Mend the masks that a rewrite brought in, and each Where that the target refuses as it is."""
    fills = {
        node
        for node in _mask_makers(graph)
        if node.origin.rewrites or (node.op == "Where" and is_refused(node))
    }
    guards = {node for node in graph.nodes if _is_nan_guard(node, is_refused)}
    if not fills and not guards:
        return graph

    def edit(old: Node, node: Node) -> Sequence[Value] | None:
        b = Rewriter()
        b.origin = node.origin.through(FINITE_MASKS.name)
        if old in guards:
            softmax = node.operands[2].producer
            assert softmax
            b.origin = softmax.origin.merged(b.origin)
            return b.like(softmax, softmax.x)
        if old in fills and any(map(_holds_minus_infinity, node.operands)):
            return b.like(node, *(_finite(x) for x in node.operands))
        return None

    return rebuild(graph, edit)


def _mask_makers(graph: Graph) -> set[Node]:
    """The nodes whose values go nowhere but, by sums and moves, into a Softmax."""
    makers: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op in _CARRIES_MASKS and node.y not in graph.output_values:
            readers = graph.consumers[node.y]
            if all(reader.op == "Softmax" or reader in makers for reader in readers):
                makers.add(node)
    return makers


def _is_nan_guard(node: Node, is_refused: Callable[[Node], bool]) -> bool:
    test = node.x.made_by("IsNaN") if node.op == "Where" else None
    if test is None or test.x is not node.inputs[2] or not test.x.made_by("Softmax"):
        return False
    return test.x.dims == node.y.dims and (is_refused(test) or is_refused(node))


def _holds_minus_infinity(x: Value) -> bool:
    return bool(x.constant and x.dtype in FLOATS and (x.data == -np.inf).any())


def _finite(x: Value) -> Value:
    if not _holds_minus_infinity(x):
        return x
    # Far below any logit, yet two such masks can be added without overflow.
    fill = np.array(-3e4 if x.dtype == FLOAT16 else -1e30, x.dtype)
    return Value.of(np.where(x.data == -np.inf, fill, x.data))
