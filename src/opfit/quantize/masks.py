"""Attention masks whose fill no 8-bit or 16-bit number survives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opfit.ir.graph import FLOATS, Graph, Node, Value
from opfit.ir.schemas import RESHAPES

TAME_MASKS = "tame-mask"
HUGE_FILL = 1e4
_MOVES = RESHAPES | {"Cast", "Concat", "Expand", "Slice", "Tile", "Transpose"}
_JOINS = ("Add", "Sub", "Where")


@dataclass(frozen=True, eq=False)
class Mask:
    node: Node
    """The one that brings the constant in."""
    constant: Value
    logits: list[Value]
    """The tensors that the fill has to outweigh."""


def find_masks(graph: Graph) -> list[Mask]:
    """Huge constants that are only ever added to, or put in place of, the input of a Softmax."""
    before_softmax: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = graph.consumers[node.y]
        ends_well = all(each.op == "Softmax" or each in before_softmax for each in readers)
        if ends_well and node.op in (*_MOVES, *_JOINS) and node.y not in graph.output_values:
            before_softmax.add(node)
    masks = []
    for node in graph.nodes:
        is_product = node.op == "Mul" and _feeds_only(graph, node, before_softmax)
        if node in before_softmax or (is_product and all(map(_is_indicator, node.activations))):
            for value in node.operands:
                if value.constant and value.dtype in FLOATS and _is_fill(node, value):
                    masks.append(Mask(node, value, _logits(graph, node)))
    return masks


def _feeds_only(graph: Graph, node: Node, nodes: set[Node]) -> bool:
    return node.y not in graph.output_values and nodes.issuperset(graph.consumers[node.y])


def _is_fill(node: Node, constant: Value) -> bool:
    if node.op in ("Mul", "Sub"):  # Either sign can end up negative.
        return constant.size == 1 and abs(constant.data.item()) >= HUGE_FILL
    return bool((constant.data <= -HUGE_FILL).any())


def _is_indicator(value: Value) -> bool:
    """Whether a tensor looks like a mask of zeros and ones, and not like logits to sharpen."""
    while value.dtype in FLOATS and (node := value.producer):
        is_flip = node.op in ("Add", "Sub") and any(v.scalar in (1, -1) for v in node.operands)
        if len(node.activations) != 1 or not (is_flip or node.op in _MOVES):
            return False
        value = node.activations[0]
    return True


def _logits(graph: Graph, first: Node) -> list[Value]:
    passed, pending = {first: None}, [first]
    while pending:
        for reader in graph.consumers[pending.pop().y]:
            if reader.op != "Softmax" and reader not in passed:
                passed[reader] = None
                pending.append(reader)
    joined = (value for node in passed if node.op in _JOINS for value in node.activations)
    return [value for value in joined if value.dtype in FLOATS and value.producer not in passed]


def tame_masks(
    masks: Mapping[Node, Mask], fills: Mapping[Mask, float], old: Node, node: Node
) -> Sequence[Value] | None:
    """The outputs of `node`, a copy of `old`, with its fill limited."""
    if not (mask := masks.get(old)):
        return None
    data, fill = mask.constant.data, fills[mask]
    limited = np.where(np.abs(data) >= HUGE_FILL, np.sign(data) * fill, data).astype(data.dtype)
    if np.array_equal(limited, data):
        return None
    constant = Value.of(limited, mask.constant.name)
    tamed = node.with_inputs([constant if v is mask.constant else v for v in node.inputs])
    tamed.origin = node.origin.through(TAME_MASKS)
    return tamed.outputs
