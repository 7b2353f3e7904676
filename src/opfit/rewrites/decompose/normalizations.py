"""Normalizations and softmaxes from each other and from primitives."""

from __future__ import annotations

import numpy as np

from opfit.ir import params
from opfit.ir.graph import FLOAT32, Node, Value
from opfit.rewrites.base import Rewriter, require, require_table, rewrite
from opfit.rewrites.decompose.reductions import along
from opfit.rewrites.fuse.layers import batch_norm_affine

_IMAGE = "x[2,4,3,5] #s[4] #c[4] "


def per_channel(b: Rewriter, parameter: Value, rank: int) -> Value:
    """A vector, shaped to broadcast along axis 1."""
    return b.reshape(parameter, [parameter.size] + [1] * (rank - 2))


def _standardized(b: Rewriter, x: Value, axes: range, epsilon: float, centre: bool) -> Value:
    if centre:
        x = b.sub(x, b.op("ReduceMean", x, axes=tuple(axes)))
    mean_square = b.op("ReduceMean", b.mul(x, x), axes=tuple(axes))
    return b.div(x, b.op("Sqrt", b.add(mean_square, epsilon)))


@rewrite(
    "BatchNormalization",
    examples=[
        _IMAGE + "#v=[1.0,2.0,0.5,3.0] | y = BatchNormalization(x, s, c, c, v)",
        _IMAGE + "+v[4] | y = BatchNormalization(x, s, c, c, v)",
    ],
)
def batch_norm_as_affine(b: Rewriter, node: Node) -> Value:
    """BatchNormalization is a Mul and an Add."""
    x = node.x
    if node.activations == [x]:
        scale, shift = (b.constant(part, x.dtype) for part in batch_norm_affine(node))
    else:
        require(not node["training_mode"], "it is in training mode")
        gamma, beta, mean, variance = node.operands[1:]
        scale = b.div(gamma, b.op("Sqrt", b.add(variance, node["epsilon"])))
        shift = b.sub(beta, b.mul(mean, scale))
    require(scale.rank == 1, "the statistics are not one for each channel")
    return b.add(b.mul(x, per_channel(b, scale, x.rank)), per_channel(b, shift, x.rank))


@rewrite(
    "LayerNormalization",
    "RMSNormalization",
    examples=[
        "x[2,3,8] #s[3,8] #c[8] | y = LayerNormalization<axis=1>(x, s, c)",
        "x[2,3,8] #s[8] | y = RMSNormalization(x, s)",
    ],
)
def layer_norm_spelled_out(b: Rewriter, node: Node) -> Value:
    """LayerNormalization and RMSNormalization are means, a Sqrt and a Div."""
    require(len(node.outputs) == 1, "the statistics are outputs too")
    x, scale, *bias = node.operands
    axes = range(params.axis(node), x.rank)
    wide = b.cast(x, np.promote_types(x.dtype, FLOAT32))  # Squares overflow 16 bits.
    y = _standardized(b, wide, axes, node["epsilon"], centre=node.op == "LayerNormalization")
    y = b.mul(b.carry(y, scale.dtype), scale)
    return b.add(y, *bias) if bias else y


@rewrite(
    "LayerNormalization",
    examples=["x[2,3,8] s[3,1] #c[8] | y = LayerNormalization<stash_type=10>(x, s, c)"],
)
def layer_norm_plain(b: Rewriter, node: Node) -> Value:
    """LayerNormalization computes in float32, with a computed or broadcast scale applied after."""
    x, *affine = node.operands
    shape = x.shape[params.axis(node) :]
    is_plain = all(part.constant and part.shape == shape for part in affine)
    require(node["stash_type"] != 1 or not is_plain, "it is plain already")
    if is_plain:
        return b.like(node, x, *affine, stash_type=None)[0]
    y = b.mul(b.like(node, x, np.ones(shape, x.dtype), stash_type=None)[0], affine[0])
    return b.add(y, affine[1]) if affine[1:] else y


@rewrite(
    "InstanceNormalization",
    choices=lambda _: (True, False),
    examples=[_IMAGE + "| y = InstanceNormalization(x, s, c)"],
)
def instance_norm_spelled_out(b: Rewriter, node: Node, as_layer_norm: bool) -> Value:
    """InstanceNormalization is a LayerNormalization of each channel, or means and a Div."""
    x, scale, bias = node.operands
    if as_layer_norm:
        rows = b.reshape(x, (*x.shape[:2], -1))
        ones = np.ones(rows.shape[2], x.dtype)
        y = b.reshape(b.op("LayerNormalization", rows, ones, epsilon=node["epsilon"]), x.shape)
    else:
        y = _standardized(b, x, range(2, x.rank), node["epsilon"], centre=True)
    return b.add(b.mul(y, per_channel(b, scale, x.rank)), per_channel(b, bias, x.rank))


@rewrite(
    "GroupNormalization", examples=[_IMAGE + "| y = GroupNormalization<num_groups=2>(x, s, c)"]
)
def group_norm_as_instance_norm(b: Rewriter, node: Node) -> Value:
    """GroupNormalization is an InstanceNormalization with each group as one channel."""
    x, scale, bias = node.operands
    groups = node["num_groups"]
    grouped = b.reshape(x, (x.shape[0], groups, -1, x.shape[-1] if x.rank > 2 else 1))
    ones, zeros = np.ones(groups, x.dtype), np.zeros(groups, x.dtype)
    y = b.op("InstanceNormalization", grouped, ones, zeros, epsilon=node["epsilon"])
    y = b.mul(b.reshape(y, x.shape), per_channel(b, scale, x.rank))
    return b.add(y, per_channel(b, bias, x.rank))


@rewrite(
    "LpNormalization",
    examples=["x[3,4] | y = LpNormalization<axis=0, p=1>(x)", "x[3,4] | y = LpNormalization(x)"],
)
def lp_norm_as_div(b: Rewriter, node: Node) -> Value:
    """LpNormalization is a Div by a norm, which is kept above zero."""
    norm = b.op(f"ReduceL{node['p']}", node.x, axes=(params.axis(node),))
    return b.div(node.x, b.clip(norm, float(np.finfo(node.x.dtype).tiny), None))


@rewrite("LRN", examples=["x[1,6,3,3] | y = LRN<size=3, alpha=0.5, beta=0.6>(x)"])
def lrn_as_product(b: Rewriter, node: Node) -> Value:
    """LRN sums squares over neighbouring channels with a band matrix."""
    x, size = node.x, node["size"]
    channels = x.shape[1]
    require_table(channels * channels)
    offset = np.subtract.outer(np.arange(channels), np.arange(channels))
    band = (offset >= -((size - 1) // 2)) & (offset <= size // 2)
    energy = along(b, b.mul(x, x), 1, b.constant(band * node["alpha"] / size, x.dtype))
    return b.mul(x, b.op("Pow", b.add(energy, node["bias"]), -node["beta"]))


@rewrite("LRN", examples=["x[2,6,3,3] | y = LRN<size=5, alpha=0.5>(x)"])
def lrn_as_pool(b: Rewriter, node: Node) -> Value:
    """LRN averages squares with a pool that slides along the channels."""
    x, size = node.x, node["size"]
    squares = b.reshape(b.mul(x, x), (1, *x.shape[:2], -1))
    pads = ((size - 1) // 2, 0, size // 2, 0)
    mean = b.op("AveragePool", squares, kernel_shape=(size, 1), pads=pads, count_include_pad=1)
    base = b.add(b.mul(b.reshape(mean, x.shape), node["alpha"]), node["bias"])
    return b.mul(x, b.op("Pow", base, -node["beta"]))


@rewrite(
    "Softmax",
    "LogSoftmax",
    phase="fallback",
    examples=["x[3,4,5] | y = Softmax<axis=1>(x)", "x[3,4,5] | y = LogSoftmax(x)"],
)
def softmax_spelled_out(b: Rewriter, node: Node) -> Value:
    """Softmax and LogSoftmax are an Exp and a sum, after the maximum is taken off."""
    axes = (params.axis(node),)
    shifted = b.sub(node.x, b.op("ReduceMax", node.x, axes=axes))
    powers = b.op("Exp", shifted)
    total = b.op("ReduceSum", powers, axes=axes)
    return b.div(powers, total) if node.op == "Softmax" else b.sub(shifted, b.op("Log", total))
