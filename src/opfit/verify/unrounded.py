"""A second look at a quantized model, with its roundings taken out.

A mean of four codes is often an exact tie for the next quantizer, so summing in another order tips
codes, and each tipped code tips more. Two correct models then differ by all their quantization
noise. With each quantizer pair as a plain Clip, nothing can tip.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opfit.analysis.qdq import paired_quantizer
from opfit.evaluation.metrics import sqnr
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import Array, Graph, Node, Value
from opfit.runtime.runner import Tensors
from opfit.verify.outputs import as_array

# Two independent quantization noises add up to 3 dB more than one. The rest allows for chance.
_MARGIN_DB = 6


def has_pairs(graph: Graph) -> bool:
    return any(map(_range_of_pair, graph.nodes))


def unrounded(graph: Graph) -> Graph:
    def clip(_: Node, node: Node) -> list[Value] | None:
        if (ends := _range_of_pair(node)) and (quantizer := node.x.producer):
            return [Builder().clip(quantizer.x, *ends)]
        return None

    return rebuild(graph, clip)


def is_within_noise(
    name: str, reference: Sequence[Tensors], smooth: Sequence[Tensors], got: Sequence[Tensors]
) -> bool:
    """Whether `got` is about as near the reference as the reference is to its unrounded self."""
    expected, *others = (pooled(name, side) for side in (reference, smooth, got))
    if any((other.dtype, other.shape) != (expected.dtype, expected.shape) for other in others):
        return False
    return sqnr(expected, others[1]) >= sqnr(expected, others[0]) - _MARGIN_DB


def pooled(name: str, results: Sequence[Tensors]) -> Array:
    joined = np.concatenate([as_array(each[name]).ravel() for each in results])
    return np.asarray(np.nan_to_num(joined))


def _range_of_pair(node: Node) -> tuple[float, float] | None:
    """What passes through a DequantizeLinear and the QuantizeLinear that it undoes."""
    quantizer = paired_quantizer(node)
    return clip_range(node, node.x) if quantizer and quantizer.x.dtype == node.y.dtype else None


def clip_range(node: Node, codes: Value) -> tuple[float, float] | None:
    """What the codes of a QuantizeLinear or a DequantizeLinear can stand for."""
    scale, zero = node.operands[1].scalar, given.scalar if (given := node.input(2)) else 0
    if scale is None or zero is None or scale <= 0 or codes.dtype.kind not in "iu":
        return None
    ends = np.iinfo(codes.dtype)
    return (ends.min - zero) * scale, (ends.max - zero) * scale
