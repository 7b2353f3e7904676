"""What a node asks of any device, in the units that a device's rates are given in."""

from __future__ import annotations

import math
from typing import NamedTuple

from opfit.analysis.work import elements, macs, sizes
from opfit.ir import params
from opfit.ir.graph import Node
from opfit.ir.schemas import RESHAPES, UNARY
from opfit.targets.devices import Kind

_LINEAR = {"Abs", "Cast", "Clip", "LeakyRelu", "Neg", "Not", "Relu"}
_CURVES = (UNARY - _LINEAR) | {
    *("Div", "LogSoftmax", "LRN", "Pow", "Softmax"),
    *(f"{kind}Normalization" for kind in ("Group", "Instance", "Layer", "Lp", "RMS")),
}


class Work(NamedTuple):
    kind: Kind
    elements: int
    """Read and written."""
    macs: int = 0
    depthwise_macs: int = 0
    weights: int = 0
    channels: int = 1
    """Of a product's output."""
    rearranged: tuple[int, ...] = ()
    """The sizes of the tensors that an engine made for plain convolutions needs reordered."""


def work_of(node: Node) -> Work:
    moved = sum(map(elements, (*node.activations, *node.outputs)))
    if count := macs(node):
        return _product(node, count, moved)
    if node.op in ("Slice", "Gather"):
        moved = 2 * elements(node.y)
    return Work(_kind(node), moved)


def _kind(node: Node) -> Kind:
    if node.op in RESHAPES:
        return "reshape"
    if node.op in _CURVES:
        return "curve"
    if not node.static:
        return "light"
    if node.op == "Transpose" and params.permutation(node)[-1:] != (node.x.rank - 1,):
        return "transpose"
    if node.op in ("Concat", "Split") and math.prod(node.x.shape[: params.axis(node)]) == 1:
        return "cut"
    return "light"


def _product(node: Node, count: int, moved: int) -> Work:
    weights = sum(elements(x) for x in node.operands[1:3] if x.constant)
    shape, ends = sizes(node.y), (elements(node.input(0)), elements(node.y))
    if node.op == "Conv":
        rearranged = ends[:1] if max(node["strides"] or (1,)) > 1 else ()
        if node["group"] > 1 and sizes(node.operands[1])[1:2] == (1,):
            return Work("product", moved, 0, count, weights, 1, rearranged)
        return Work("product", moved, count, 0, weights, math.prod(shape[1:2]), rearranged)
    has_rows = node.op in ("Gemm", "MatMul") and weights and math.prod(shape[:-1]) > 1
    channels = math.prod(shape[-1:]) if weights else 0
    return Work("product", moved, count, 0, weights, channels, ends if has_rows else ())
