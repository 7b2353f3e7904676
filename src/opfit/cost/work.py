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
_RECURRENT = {"GRU": 3, "LSTM": 4, "RNN": 1}
"""With their gates."""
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
    launches: int = 1
    """How many products it is made of, which have to run one after the other."""
    steps: int = 0
    """Of a recurrent layer. Each also applies the cell's gates."""
    pieces: int = 0
    """How many blocks of three axes it reads, after the first."""


def work_of(node: Node) -> Work:
    moved = sum(map(elements, (*node.activations, *node.outputs)))
    if count := macs(node):
        return (_recurrence if node.op in _RECURRENT else _product)(node, count, moved)
    if node.op == "AveragePool":  # A depthwise convolution without weights.
        return Work("product", moved, 0, elements(node.y) * math.prod(node["kernel_shape"]))
    if node.op in ("Slice", "Gather"):
        moved = 2 * elements(node.y)
    return Work(_kind(node), moved, pieces=_pieces(node))


def _pieces(node: Node) -> int:
    if node.op == "Transpose":
        return 0
    parts = len(node.inputs) if node.op == "Concat" else len(node.outputs)
    return max(parts * math.prod(sizes(node.y)[:-3]) - 1, 0)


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
        kernel, strides = sizes(node.operands[1]), set(node["strides"] or (1,))
        is_depthwise = node["group"] > 1 and kernel[1:2] == (1,)
        # A stride of 2 can also be a pool after the layer, where that wastes little.
        is_pooled = strides == {2} and (is_depthwise or math.prod(kernel[2:]) == 1)
        is_dilated = max(node["dilations"] or (1,)) > 1
        rearranged = ends if is_dilated else () if is_pooled or strides == {1} else ends[:1]
        if is_depthwise:
            return Work("product", moved, 0, count, weights, 1, rearranged)
        return Work("product", moved, count, 0, weights, math.prod(shape[1:2]), rearranged)
    if node.op == "ConvTranspose":
        return Work("product", moved, count, 0, weights, math.prod(shape[1:2]), ends[1:])
    has_rows = node.op in ("Gemm", "MatMul") and weights and math.prod(shape[:-1]) > 1
    channels = math.prod(shape[-1:]) if weights else 0
    return Work("product", moved, count, 0, weights, channels, ends if has_rows else ())


def _recurrence(node: Node, count: int, moved: int) -> Work:
    """Each step cuts out its input, and has two products for each gate."""
    (directions, _, hidden), (length, batch) = sizes(node.operands[2]), sizes(node.x)[:2]
    length, batch = (batch, length) if node["layout"] else (length, batch)
    steps, products = length * directions, 2 * _RECURRENT[node.op]
    rearranged = (batch * hidden,) * steps * (1 + 2 * products * (batch > 1))
    return Work(
        "product", moved, count, 0, count // batch, hidden, rearranged, steps * products, steps
    )
