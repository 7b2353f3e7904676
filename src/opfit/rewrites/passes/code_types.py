"""A quantized model in the integer types that a target pairs. Its scales and values stay."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from opfit.ir import params
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import DType, Graph, Node, Value
from opfit.ir.quantized_weights import quantized_weights
from opfit.ir.schemas import MOVERS
from opfit.ir.types import type_name

MATCH_CODE_TYPES = "match-code-types"
_INT8, _UINT8 = np.dtype("int8"), np.dtype("uint8")
_PAIRINGS: list[tuple[DType, DType]] = [(_INT8, _INT8), (_UINT8, _INT8), (_UINT8, _UINT8)]
"""The types of activations and of weights."""
_BLIND = MOVERS | {"DepthToSpace", "GlobalMaxPool", "MaxPool", "SpaceToDepth"}
"""Operators that do the same to codes of either type."""
_NARROW = ("int2", "int4", "uint2", "uint4")


def match_code_types(
    graph: Graph, objections: Callable[[Node], int], kept: Collection[Node]
) -> Graph:
    """The graph in the pairing to which the target objects least. A tie keeps the model's own."""
    if not any(node.op == "DequantizeLinear" for node in graph.nodes):
        return graph
    pinned = {node.name for node in kept}

    def score(candidate: Graph) -> int:
        return sum(map(objections, filter(_is_quantized, candidate.nodes)))

    def widen(_: Node, node: Node) -> Sequence[Value] | None:
        is_narrow = node.y.constant and type_name(node.x.dtype) in _NARROW
        return [_in_a_byte(node)] if is_narrow and objections(node) else None

    best = graph = rebuild(graph, widen)
    least = score(graph)
    for pairing in _PAIRINGS:
        candidate = _Recoder(*pairing, pinned).run(graph) if least else graph
        if candidate.nodes != graph.nodes and (found := score(candidate)) < least:
            best, least = candidate, found
    return best


def _is_quantized(node: Node) -> bool:
    return "Linear" in node.op or any(x.made_by("DequantizeLinear") for x in node.operands)


def _in_a_byte(node: Node) -> Value:
    """Weights of fewer than 8 bits as int8, which has room to take the zero point off."""
    if node["block_size"]:
        return node.y
    b, (codes, scale), zero = Builder(), node.operands[:2], node.input(2)
    offset = zero.data.astype(_INT8) if zero else np.zeros((), _INT8)
    offset = offset.reshape(-1, *[1] * (codes.rank - 1 - params.axis(node)) * (offset.size > 1))
    centred = b.derive(codes.shape, _INT8, lambda data: data.astype(_INT8) - offset, codes)
    return _with_inputs(node, centred, scale, Value.of(np.zeros(scale.shape, _INT8)))


def _with_inputs(node: Node, *inputs: Value) -> Value:
    copy = node.with_inputs(inputs, node.origin.through(MATCH_CODE_TYPES))
    return quantized_weights(copy) if node.y.constant else copy.y


class _Recoder:
    """Moves codes and zero points by 128. Other readers of a tensor of codes still get its own."""

    def __init__(self, activations: DType, weights: DType, pinned: Collection[str]) -> None:
        self._activations, self._weights, self._pinned = activations, weights, pinned
        self._b = Builder()
        self._moved: dict[Value, Value] = {}
        """The same tensors of codes in the other type."""

    def run(self, graph: Graph) -> Graph:
        return rebuild(graph, self._edit)

    def _edit(self, _: Node, node: Node) -> Sequence[Value] | None:
        b = self._b
        b.origin = node.origin.through(MATCH_CODE_TYPES)
        if node.op in _BLIND and all(x in self._moved for x in node.operands):
            moved_inputs = (self._moved[x] for x in node.operands)
            self._moved.update(zip(node.outputs, b.like(node, *moved_inputs)))
        if node.op not in ("QuantizeLinear", "DequantizeLinear") or node.name in self._pinned:
            return None
        codes = node.y if node.op == "QuantizeLinear" else node.x
        wanted = self._weights if codes.constant else self._activations
        if {codes.dtype, wanted} != {_INT8, _UINT8} or not node.static:
            return None
        if not all(x.constant for x in node.operands[1:]):
            return None
        scale = node.operands[1]
        zero = self._shifted(node.input(2) or Value.of(np.zeros(scale.shape, codes.dtype)), wanted)
        along = {name: node.attrs.get(name) for name in ("axis", "block_size")}
        if codes.constant:
            return [_with_inputs(node, self._shifted(codes, wanted), scale, zero)]
        if node.op == "DequantizeLinear":
            moved = self._moved.get(codes) or b.op("QuantizeLinear", node.y, scale, zero, **along)
            return [_with_inputs(node, moved, scale, zero)]
        moved = b.op("QuantizeLinear", node.x, scale, zero, **along)
        value = b.op("DequantizeLinear", moved, scale, zero, **along)
        own = _with_inputs(node, value, *node.operands[1:])
        self._moved[own] = moved
        return [own]

    def _shifted(self, codes: Value, dtype: DType) -> Value:
        shift = np.iinfo(dtype).min - np.iinfo(codes.dtype).min
        return self._b.derive(codes.shape, dtype, lambda q: q.astype(np.int16) + shift, codes)
