"""Telling a model that came fully quantized, and so needs no calibration."""

from __future__ import annotations

from collections import Counter

from opfit.analysis.work import macs
from opfit.ir.graph import DType, Graph, Node

_LEAST_SHARE = 0.5
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def own_code_type(graph: Graph) -> DType | None:
    """The type of the activations' codes, if most of the work is on 8-bit codes alone."""
    work, layers = Counter[DType](), [node for node in graph.nodes if node.op in _LAYERS]
    for node in layers:
        readers = [x.made_by("DequantizeLinear") for x in node.operands[:2]]
        if readers[0] and readers[1] and readers[0].x.dtype.itemsize == 1:
            work[readers[0].x.dtype] += macs(node)
    is_quantized = work.total() > _LEAST_SHARE * sum(map(macs, layers))
    return work.most_common()[0][0] if is_quantized else None


def reads_codes(node: Node) -> bool:
    """Whether a node is a layer of a quantized model: all that it computes on is dequantized."""
    return bool(node.activations) and all(x.made_by("DequantizeLinear") for x in node.activations)


def reads_an_input(node: Node) -> bool:
    """Whether a node is the DequantizeLinear of a graph's input, as a raw frame has."""
    return node.op == "DequantizeLinear" and not node.x.producer and not node.x.constant
