"""Attention masks: the tensors that bring a huge negative fill into a Softmax."""

from __future__ import annotations

from collections.abc import Collection

from opfit.analysis.caching import graph_analysis
from opfit.analysis.work import macs
from opfit.ir.graph import FLOATS, Graph, Node, Value
from opfit.ir.schemas import MOVERS

LEAST_FILL = 5e3
"""No logit is this large. The usual fills are -1e4, -1e9, the lowest float and -inf."""
_CARRIERS = MOVERS | {
    *("Add", "Cast", "Clip", "Gather", "Max", "Min", "Mul", "Pad", "ScatterElements", "ScatterND"),
    *("Sub", "Trilu", "Where"),
}


@graph_analysis
def fill_holders(graph: Graph) -> frozenset[Value]:
    """The constants, inputs and computed tensors that may hold a fill on its way to a Softmax."""
    ahead = {node.x for node in graph.nodes if node.op == "Softmax"}
    nodes = []
    for node in reversed(graph.nodes if ahead else ()):
        if node.op in _CARRIERS and node.static and not ahead.isdisjoint(node.outputs):
            nodes.append(node)
            ahead.update(x for x in node.operands if x.dtype in FLOATS)
    holders = {x for x in graph.inputs.values() if x in ahead and _is_additive_mask(graph, x)}
    for node in reversed(nodes):
        holders.update(x for x in node.operands if x in ahead and x.constant and _is_fill(node, x))
        pads_with_fill = node.attrs.get("constant_value", 0) <= -LEAST_FILL
        if node.y.dtype in FLOATS and (pads_with_fill or _passes_on(node, holders)):
            holders.update(node.outputs)
    return frozenset(holders)


def is_indicator(value: Value) -> bool:
    """Whether a tensor looks like a mask of zeros and ones, and not like logits to sharpen."""
    while value.dtype in FLOATS and (node := value.producer):
        is_flip = node.op in ("Add", "Sub") and any(v.scalar in (1, -1) for v in node.operands)
        if node.op == "Mul" and len(node.activations) == 2:  # One for queries, one for keys.
            return all(map(is_indicator, node.activations))
        if len(node.activations) != 1 or not (is_flip or node.op in MOVERS or node.op == "Cast"):
            return False
        value = node.activations[0]
    return True


def _passes_on(node: Node, holders: Collection[Value]) -> bool:
    if node.op == "Clip" and node.attrs.get("min", -LEAST_FILL) > -LEAST_FILL:
        return False
    return any(x in holders for x in node.operands)


def _is_fill(node: Node, constant: Value) -> bool:
    if node.op == "Mul" and not all(map(is_indicator, node.activations)):
        return False
    if node.op in ("Mul", "Sub"):  # Either sign can end up negative.
        return bool((abs(constant.data) >= LEAST_FILL).any())
    return bool((constant.data <= -LEAST_FILL).any())


def _is_additive_mask(graph: Graph, source: Value) -> bool:
    """Whether an input is added to the product of two activations, or to anything if so named."""
    value = source
    while len(readers := graph.consumers[value]) == 1 and readers[0].op in (*MOVERS, "Cast"):
        value = readers[0].y
    sums = [reader for reader in readers if reader.op == "Add"]
    others = (x for node in sums for x in node.activations if x is not value)
    return bool(sums) and ("mask" in source.name.lower() or any(map(_is_scores, others)))


def _is_scores(value: Value) -> bool:
    node = value.producer
    while node and not macs(node) and len(node.activations) == 1:
        node = node.activations[0].producer
    return node is not None and macs(node) > 0 and len(node.activations) == 2
