"""Normalizations and softmaxes from each other and from primitives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opfit.analysis.work import macs
from opfit.ir import params
from opfit.ir.graph import FLOAT32, Node, Value
from opfit.rewrites.base import Replacement, Rewriter, require, require_table, rewrite
from opfit.rewrites.decompose.norm_scaling import LEAST_NORMAL_HALF, scaled_root
from opfit.rewrites.decompose.reductions import along
from opfit.rewrites.fuse.layers import batch_norm_affine

_IMAGE = "x[2,4,3,5] #s[4] #c[4] "


def per_channel(b: Rewriter, parameter: Value, rank: int) -> Value:
    """A vector, shaped to broadcast along axis 1."""
    return b.reshape(parameter, [parameter.size] + [1] * (rank - 2))


class _Standardized(NamedTuple):
    y: Value
    mean: Value | None
    deviation: Value


def _standardized(
    b: Rewriter, x: Value, axes: Sequence[int], epsilon: float, centre: bool
) -> _Standardized:
    """The mean comes off first: the mean of squares less the square of the mean would cancel."""
    mean = b.op("ReduceMean", x, axes=tuple(axes)) if centre else None
    x = b.sub(x, mean) if mean else x
    if b.arithmetic.is_half:
        scaled = scaled_root(b, x, axes, 1 / math.prod(x.shape[axis] for axis in axes), epsilon)
        return _Standardized(scaled.normalized(b), mean, scaled.unscaled(b))
    mean_square = b.op("ReduceMean", b.mul(x, x), axes=tuple(axes))
    deviation = b.op("Sqrt", b.add(mean_square, epsilon))
    return _Standardized(b.div(x, deviation), mean, deviation)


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
    "BatchNormalization",
    examples=[
        "x[4,3,5] #s[3] #c[3] #m[3] +#v[3] | "
        "y, mean, variance = BatchNormalization<training_mode=1>(x, s, c, m, v)"
    ],
)
def batch_norm_of_the_batch(b: Rewriter, node: Node) -> Replacement:
    """A BatchNormalization in training mode takes its statistics from the batch."""
    require(node["training_mode"], "it has fixed statistics")
    x, scale, shift, *running = node.operands
    require(all(part.dtype == x.dtype for part in node.operands), "it mixes types")
    axes, momentum = (0, *range(2, x.rank)), node["momentum"]
    y = _standardized(b, x, axes, node["epsilon"], centre=True).y
    y = b.add(b.mul(y, per_channel(b, scale, x.rank)), per_channel(b, shift, x.rank))
    mean = b.op("ReduceMean", x, axes=axes)
    apart = b.sub(x, mean)
    seen = mean, b.op("ReduceMean", b.mul(apart, apart), axes=axes)
    steps = (b.mul(b.reshape(statistic, (-1,)), 1 - momentum) for statistic in seen)
    return [y, *(b.add(step, b.mul(old, momentum)) for step, old in zip(steps, running))]


@rewrite(
    "LayerNormalization",
    "RMSNormalization",
    examples=[
        "x[2,3,8] #s[3,8] #c[8] | y = LayerNormalization<axis=1>(x, s, c)",
        "x[2,3,8] #s[8] | y = RMSNormalization(x, s)",
        "x[2,3,8] #s[8] | y, mean, inverse = LayerNormalization(x, s)",
    ],
)
def layer_norm_spelled_out(b: Rewriter, node: Node) -> Replacement:
    """LayerNormalization and RMSNormalization are means, a Sqrt and a Div."""
    x, scale, *bias = node.operands
    axes = range(params.axis(node), x.rank)
    wide = b.cast(x, np.promote_types(x.dtype, FLOAT32))  # Squares overflow 16 bits.
    is_centred = node.op == "LayerNormalization"
    y, mean, deviation = _standardized(b, wide, axes, node["epsilon"], is_centred)
    y = b.mul(b.carry(y, scale.dtype), scale)
    statistics = [mean, b.div(1, deviation)] if mean and node.outputs[1:] else []
    others = (b.carry(new, old.dtype) for new, old in zip(statistics, node.outputs[1:]))
    return [b.add(y, *bias) if bias else y, *others]


@rewrite(
    "RMSNormalization", finite_only=True, examples=["x[2,3,8] #s[8] | y = RMSNormalization(x, s)"]
)
def rms_norm_as_layer_norm(b: Rewriter, node: Node) -> Value:
    """RMSNormalization is half the LayerNormalization of its input beside its negation."""
    x, scale = node.operands
    last = x.rank - 1
    require(params.axis(node) == last and scale.shape == x.shape[last:], "it spans several axes")
    require(scale.dtype == x.dtype, "it changes the type")
    both = b.concat([x, b.op("Neg", x)], last)
    scales = b.concat([scale, scale], 0)
    with b.terminal():
        zeros = np.zeros(scales.shape, x.dtype)
        y = b.op("LayerNormalization", both, scales, zeros, epsilon=node["epsilon"])
    return b.slice(y, last, 0, x.shape[last])


@rewrite(
    "MeanVarianceNormalization",
    examples=["x[2,3,4,5] #w[3,3,1,1] | t = Conv(x, w) y = MeanVarianceNormalization(t)"],
)
def mean_variance_norm_spelled_out(b: Rewriter, node: Node) -> Value:
    """MeanVarianceNormalization is two means, a Sqrt and a Div."""
    source = node.x.producer
    while source and source.activations and not macs(source):
        source = source.activations[0].producer
    # It has no epsilon, so what it makes of a flat image is its own kernel's rounding, amplified.
    require(source, "it reads the model's input, which may be flat")
    axes = sorted(axis % node.x.rank for axis in node["axes"])
    return _standardized(b, node.x, axes, float(np.finfo(FLOAT32).tiny), centre=True).y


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
    "LayerNormalization",
    exactness="exact",
    examples=["x[2,8] #s[8] | y = LayerNormalization(x, s)"],
)
def explicit_bias(b: Rewriter, node: Node) -> Replacement:
    """A LayerNormalization without a bias gets one of zeros."""
    require(len(node.operands) == 2, "it has a bias")
    scale = node.operands[1]
    return b.like(node, node.x, scale, np.zeros(scale.shape, scale.dtype))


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
        y = _standardized(b, x, range(2, x.rank), node["epsilon"], centre=True).y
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
    x, axes = node.x, (params.axis(node),)
    if b.arithmetic.is_half and node["p"] == 2:
        x, _, root = scaled_root(b, x, axes, 1, 0)
        return b.div(x, b.clip(root, LEAST_NORMAL_HALF, None))
    least = (
        np.finfo(np.float16).smallest_subnormal if b.arithmetic.is_half else np.finfo(x.dtype).tiny
    )
    return b.div(x, b.clip(b.op(f"ReduceL{node['p']}", x, axes=axes), float(least), None))


@rewrite(
    "Div",
    phase="fuse",
    condition="no vector but a zero one is shorter than 1e-12",
    examples=[
        "x[2,3,4] | n = ReduceL2<axes=[-1]>(x) c = Clip<min=1e-12>(n) "
        "e = Expand<shape=[2,3,4]>(c) y = Div(x, e)"
    ],
)
def fuse_normalize(b: Rewriter, node: Node) -> Value:
    """PyTorch's `normalize`, a Div by a norm that is kept above zero, is an LpNormalization."""
    x, divisor = node.operands
    parts = [b.absorb(divisor, "Expand")] if divisor.made_by("Expand") else []
    parts.append(clip := b.absorb(parts[0].x if parts else divisor, "Clip"))
    parts.append(norm := b.absorb(clip.x, "ReduceL2"))
    require(all(part.static and len(part.inputs) == 1 for part in parts), "a part is computed")
    require(clip["max"] is None and 0 < (clip["min"] or 0) <= 1e-12, "it clips real norms")
    axes = params.reduced_axes(norm)
    require(norm.x is x and x.dims == node.y.dims, "it divides another tensor")
    require(norm["keepdims"] and len(axes) == 1, "it is not along one axis")
    require(not all(map(b.accepts, (*parts, node))), "it is fine as it is")
    y = b.op("LpNormalization", x, axis=axes[0])
    require(y.producer and b.can_lower(y.producer), "the target would not take it")
    return y


@rewrite("LRN", finite_only=True, examples=["x[1,6,3,3] | y = LRN<size=3, alpha=0.5, beta=0.6>(x)"])
def lrn_as_product(b: Rewriter, node: Node) -> Value:
    """LRN sums squares over neighbouring channels with a band matrix."""
    x, size = node.x, node["size"]
    channels = x.shape[1]
    require_table(channels * channels)
    offset = np.subtract.outer(np.arange(channels), np.arange(channels))
    band = (offset >= -((size - 1) // 2)) & (offset <= size // 2)
    weight = node["alpha"] / size
    factor = math.sqrt(abs(weight)) or 1 if b.arithmetic.is_half else 1  # Keeps the squares small.
    small = b.mul(x, factor)
    energy = along(b, b.mul(small, small), 1, b.constant(band * weight / factor**2, x.dtype))
    return b.mul(x, b.op("Pow", b.add(energy, node["bias"]), -node["beta"]))


@rewrite("LRN", examples=["x[2,6,3,3] | y = LRN<size=5, alpha=0.5>(x)"])
def lrn_as_pool(b: Rewriter, node: Node) -> Value:
    """LRN averages squares with a pool that slides along the channels."""
    x, size = node.x, node["size"]
    require(node["alpha"] >= 0, "alpha is negative")
    small = b.mul(x, math.sqrt(node["alpha"]))  # Before squaring, which would overflow float16.
    squares = b.reshape(b.mul(small, small), (1, *x.shape[:2], -1))
    pads = ((size - 1) // 2, 0, size // 2, 0)
    mean = b.op("AveragePool", squares, kernel_shape=(size, 1), pads=pads, count_include_pad=1)
    base = b.add(b.reshape(mean, x.shape), node["bias"])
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
