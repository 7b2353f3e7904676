"""One float type throughout, for targets that cannot convert between floats in mid-model."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from opfit.ir.builder import rebuild
from opfit.ir.graph import BFLOAT16, FLOAT16, FLOAT32, Graph, Node, Value
from opfit.ir.schemas import RANDOM, schema
from opfit.rewrites.base import Rewriter

WIDEN_FLOATS = "widen-floats"
NARROW_FLOATS = (FLOAT16, BFLOAT16)


def widen_floats(graph: Graph, kept: Collection[Node]) -> Graph:
    """Inputs and outputs keep their types, by a Cast at either end."""
    b = Rewriter()
    wide: dict[Value, Value] = {}

    def widened(x: Value | None) -> Value | None:
        if x is None or x.dtype not in NARROW_FLOATS:
            return x
        if x not in wide:
            wide[x] = b.cast(x, FLOAT32)
        return wide[x]

    def edit(old: Node, node: Node) -> Sequence[Value] | None:
        is_plain = schema(node.op) and not node.bodies and node.op not in RANDOM and node.static
        is_narrow = any(x.dtype in NARROW_FLOATS for x in (*node.operands, *node.outputs))
        if old in kept or not is_plain or not is_narrow or node.y.constant:
            return None
        b.origin = node.origin.through(WIDEN_FLOATS)
        inputs = [widened(x) for x in node.inputs]
        if node.op == "Cast" and inputs[0] and node.y.dtype in (*NARROW_FLOATS, FLOAT32):
            results: Sequence[Value] = [b.cast(inputs[0], FLOAT32)]
        else:
            results = b.like(node, *inputs)
        # These Casts stay only where something still reads the narrow tensor.
        narrow = [b.cast(result, y.dtype) for result, y in zip(results, node.outputs)]
        wide.update(pair for pair in zip(narrow, results) if pair[1].dtype == FLOAT32)
        return narrow

    return rebuild(graph, edit)
