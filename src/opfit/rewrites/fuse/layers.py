"""Merging a node into the layer next to it."""

from __future__ import annotations

import math

import numpy as np

from opfit.ir import params
from opfit.ir.graph import FLOAT32, FLOATS, Array, Node, Value
from opfit.ir.schemas import RESHAPES
from opfit.ir.views import View, view_of
from opfit.rewrites.base import Declined, Rewriter, constant_operand, known, require, rewrite
from opfit.rewrites.layout.slice_hoisting import taken_by

_AFFINE = ("Add", "Div", "Mul", "Sub")
_MAX_STEPS_BACK = 8
_CONV = "x[1,4,5,5] #w[6,2,3,3] #c[6] "


def batch_norm_affine(node: Node) -> tuple[Array, Array]:
    """The scale and the shift, for each channel, that an inference BatchNormalization applies."""
    require(len(node.outputs) == 1 and not node["training_mode"], "it is in training mode")
    gamma, beta, mean, variance = (known(x).astype(np.float64) for x in node.operands[1:])
    scale = gamma / np.sqrt(variance + node["epsilon"])
    return scale, beta - mean * scale


def channel_affine(node: Node, axes: range) -> tuple[Value, Array, Array]:
    """The node as x * scale + shift, where both vary along `axes` at most, and are flat."""
    first, second = node.operands
    x, other = (second, first) if first.constant else (first, second)
    require(other.constant and x.dims == node.y.dims, "it is no scaling or shift")
    require(x.dtype in FLOATS and not other.producer, "it is integer or quantized")
    aligned = (1,) * (x.rank - other.rank) + other.shape
    require(all(n == 1 or axis in axes for axis, n in enumerate(aligned)), "it varies elsewhere")
    shape = [n if axis in axes else 1 for axis, n in enumerate(x.shape)]
    data = np.broadcast_to(other.data.astype(np.float64), shape).ravel()
    require(np.isfinite(data).all(), "it is not finite")
    one, zero = np.ones_like(data), np.zeros_like(data)
    match node.op, x is first:
        case "Add", _:
            return x, one, data
        case "Mul", _:
            return x, data, zero
        case "Sub", is_first:
            return (x, one, -data) if is_first else (x, -one, data)
    require(x is first and data.all(), "it divides by the tensor, or by zero")
    return x, 1 / data, zero


def _require_producer(node: Node, *ops: str) -> None:
    require(any(x.made_by(*ops) for x in node.activations), f"it follows no {ops[0]}")


@rewrite(
    _AFFINE,
    "BatchNormalization",
    phase="fuse",
    examples=[
        _CONV + "#s[6,1,1] | t = Conv<group=2>(x, w, c) y = Mul(s, t)",
        _CONV + "#s[1] | t = Conv<group=2>(x, w) y = Sub(s, t)",
        "x[1,6,3,3] #w[6,2,2,2] #s[4] #v=[1.0,2.0,0.5,3.0] | t = ConvTranspose<group=2>(x, w) "
        "y = BatchNormalization(t, s, s, s, v)",
    ],
)
def fold_into_conv(b: Rewriter, node: Node) -> Value:
    """A scale or shift for each channel, after a convolution, goes into its weights and bias."""
    _require_producer(node, "Conv", "ConvTranspose")
    if node.op == "BatchNormalization":
        x, (scale, shift) = node.x, batch_norm_affine(node)
    else:
        x, scale, shift = channel_affine(node, range(1, 2))
    conv = b.absorb(x, "Conv", "ConvTranspose")
    weights, bias = conv.operands[1], conv.input(2)
    require(weights.constant and scale.ndim == 1, "the weights are not constant")
    require(not (bias and bias.producer), "the bias is quantized or computed")
    if (scale != 1).any():
        require(not weights.producer, "the weights are quantized")
        require(x.dtype.itemsize >= FLOAT32.itemsize or abs(scale).max() < 16, "it could overflow")
        groups = conv["group"] if conv.op == "ConvTranspose" else 1
        inputs = weights.shape[0] // groups if conv.op == "ConvTranspose" else 1
        factor = scale.reshape(groups, 1, -1, 1).astype(np.promote_types(x.dtype, FLOAT32))
        weights = b.derive(
            weights.shape,
            weights.dtype,
            lambda w: w.reshape(groups, inputs, factor.shape[2], -1) * factor,
            weights,
        )
    shift = known(bias) * scale + shift if bias else shift
    return b.like(conv, conv.x, weights, b.constant(shift, x.dtype) if shift.any() else None)[0]


@rewrite(
    _AFFINE,
    phase="fuse",
    examples=["x[2,3] #s[3] #c[3] #m[3] | t = LayerNormalization(x, s, c) y = Mul(t, m)"],
)
def fold_into_norm(b: Rewriter, node: Node) -> Value:
    """A scale or shift after a LayerNormalization or RMSNormalization goes into its own."""
    _require_producer(node, "LayerNormalization", "RMSNormalization")
    norm = b.absorb(node.activations[0], "LayerNormalization", "RMSNormalization")
    require(norm.static and len(norm.outputs) == 1, "the statistics are outputs too")
    _, scale, shift = channel_affine(node, range(params.axis(norm), norm.x.rank))
    shape = norm.x.shape[params.axis(norm) :]
    require(all(x.shape == shape and not x.producer for x in norm.operands[1:]), "it is broadcast")
    if bias := norm.input(2):
        shift = known(bias).ravel() * scale + shift
    require(norm.op == "LayerNormalization" or not shift.any(), "RMSNormalization has no shift")
    affine = [known(norm.inputs[1]).ravel() * scale, *([shift] if shift.any() else [])]
    return b.like(norm, norm.x, *(b.constant(a.reshape(shape), node.y.dtype) for a in affine))[0]


@rewrite(
    "Add",
    "Div",
    "Mul",
    phase="fuse",
    examples=[
        "a[2,3] w[4,3] c[1,4] | t = Gemm<transB=1>(a, w) y = Add(t, c)",
        "a[2,3] w[4,3] #s=8.0 | t = Gemm<transB=1>(a, w) y = Div(t, s)",
    ],
)
def fold_into_gemm(b: Rewriter, node: Node) -> Value:
    """A product of matrices that a rewrite made takes in the scaling or the Add after it."""
    _require_producer(node, "Gemm", "MatMul")
    x, other = node.operands if node.x.made_by("Gemm", "MatMul") else node.operands[::-1]
    product = b.absorb(x, "Gemm", "MatMul")
    require(product.static and all(v.rank == 2 for v in product.operands), "these are no matrices")
    require(len(product.inputs) == 2 and x.dims == node.y.dims, "it has a bias already")
    require(product.op == "Gemm" or product.origin.rewrites, "the user's MatMul is fine as it is")
    require(x.dtype in FLOATS and other is not x, "it is integer, or reads the product twice")
    if node.op == "Add":
        gemm = b.op("Gemm", *product.operands, other, **dict(product.attrs) | {"beta": None})
    else:
        require(other.scalar and (node.op == "Mul" or x is node.x), "it is no scaling")
        assert other.scalar
        alpha = product.attrs.get("alpha", 1.0) * other.scalar ** (1 if node.op == "Mul" else -1)
        gemm = b.op("Gemm", *product.operands, **dict(product.attrs) | {"alpha": alpha})
    require(gemm.producer and b.accepts(gemm.producer), "the target would not take it")
    return gemm


@rewrite(
    "Div",
    "Mul",
    phase="fuse",
    examples=[
        "x[1,4,1,5] k[1,2,3,5] #w[6,4,1,1] #s=8.0 | t = Conv(x, w) q = Reshape<shape=[1,2,3,5]>(t) "
        'scores = Einsum<equation="nchw,nchq->nqhw">(q, k) y = Div(scores, s)'
    ],
)
def fold_into_projection(b: Rewriter, node: Node) -> Value:
    """The scaling of attention scores goes into the weights that make the queries."""
    _require_producer(node, "Einsum")
    factor = node.operands[1]
    require(factor.scalar and node.x.dims == node.y.dims, "it is no scaling")
    product = b.absorb(node.x, "Einsum")
    own_origin = b.origin
    heads = b.absorb(product.x, "Reshape")
    b.absorb(heads.x, "Conv")
    require(product.inputs.count(product.x) == 1, "the queries are the keys too")
    (scaled,) = b.like(node, heads.x, b.reshape(factor, ()))
    (queries,) = b.like(heads, scaled)
    b.origin = own_origin  # The product keeps its name, and not the projection's.
    return b.like(product, queries, *product.inputs[1:])[0]


@rewrite(
    "Div",
    "Mul",
    phase="fuse",
    examples=[
        "x[1,5,4] k[1,2,3,5] #w[4,6] #c[6] #s=8.0 | t = MatMul(x, w) u = Add(t, c) "
        "r = Reshape<shape=[1,5,2,3]>(u) q = Transpose<perm=[0,2,1,3]>(r) p = MatMul(q, k) "
        "y = Div(p, s)",
        "x[1,4,2,2] #w[6,4,1,1] #c[6] #s=0.5 | t = Conv(x, w, c) r = Reshape<shape=[6,4]>(t) "
        "y = Mul(r, s)",
    ],
)
def fold_into_weights(b: Rewriter, node: Node) -> Value:
    """A scaling that would be slow goes back, through views and products, into some weights."""
    x, factor = constant_operand(node)
    require(factor.scalar and x.dims == node.y.dims and x.dtype == FLOAT32, "it is no scaling")
    require((node.op == "Mul" or x is node.x) and not b.accepts(node), "it is fine as it is")
    assert factor.scalar
    return _scaled(b, x, factor.scalar ** (1 if node.op == "Mul" else -1), _MAX_STEPS_BACK)


def _scaled(b: Rewriter, x: Value, factor: float, steps: int) -> Value:
    if x.constant:
        require(not x.producer, "the weights are quantized")
        return b.derive(x.shape, x.dtype, lambda data: data * np.float32(factor), x)
    require(steps, "there are no weights nearby")
    node = b.absorb(x, *RESHAPES, "Add", "Conv", "Gemm", "MatMul", "Transpose")
    linear_in = range(len(node.operands))
    if node.op in ("Conv", "Gemm", "MatMul"):
        linear_in = linear_in[1:] if node.operands[1].constant else linear_in[::2]
    require(node.static and (node.op != "Add" or len(node.activations) == 1), "it is a sum")
    inputs = [
        _scaled(b, v, factor, steps - 1) if n in linear_in else v
        for n, v in enumerate(node.operands)
    ]
    return node.with_inputs(inputs, node.origin.through(fold_into_weights.name)).y


@rewrite(
    "Conv",
    phase="fuse",
    exactness="exact",
    examples=[_CONV + "| t = Pad<pads=[0,0,1,0,0,0,2,1]>(x) y = Conv<group=2>(t, w, c)"],
)
def fold_pad_into_conv(b: Rewriter, node: Node) -> Value:
    """Zero padding that is not taken as a node goes into the convolution after it."""
    pad = b.absorb(node.x, "Pad")
    require(pad.static and len(pad.inputs) == 1 and not b.accepts(pad), "the Pad is fine as it is")
    require(pad["mode"] == "constant" and not pad["constant_value"], "it does not pad with zeros")
    widths = params.pad_widths(pad)
    require(min(pad["pads"]) >= 0 and widths[:2] == [(0, 0)] * 2, "it crops, or pads channels")
    added = [width[side] for side in (0, 1) for width in widths[2:]]
    pads = [own + more for own, more in zip(params.window(node).pads, added)]
    return b.like(node, pad.x, *node.inputs[1:], pads=pads, auto_pad=None)[0]


@rewrite(
    "Transpose",
    phase="fuse",
    exactness="exact",
    examples=[
        "x[1,4,1,5] #w[6,4,1,1] #c[6] | t = Conv(x, w, c) r = Reshape<shape=[1,2,3,5]>(t) "
        "y = Transpose<perm=[0,2,1,3]>(r)"
    ],
)
def fold_channel_order(b: Rewriter, node: Node) -> Value:
    """A reordering of a convolution's channels, as into heads, goes into its weights."""
    reshape = b.absorb(node.x, "Reshape")
    conv = b.absorb(reshape.x, "Conv")
    view = view_of(node)
    if view is None or not conv.static or conv["group"] != 1 or conv.y.shape[0] != 1:
        raise Declined("the convolution is grouped or batched")
    require(conv.origin.rewrites or node.origin.rewrites, "the user's nodes are fine as they are")
    channels, cells = conv.y.shape[1], math.prod(conv.y.shape[2:])
    groups = view.grouped((channels, cells))
    if not groups or groups[1] != ([(cells, 1)] if cells > 1 else []):
        raise Declined("it moves more than channels")

    def reordered(x: Value) -> Value:
        require(x.constant, "the weights are not constant")
        row = x.size // channels
        digits = [digit._replace(stride=digit.stride // cells * row) for digit in groups[0]]
        return b.view(x, View.of([*digits, *View.contiguous((row,)).digits], x.shape))

    (y,) = b.like(conv, conv.x, *map(reordered, conv.operands[1:]))
    return b.reshape(y, node.y.shape)


@rewrite(
    "Slice",
    phase="fuse",
    exactness="exact",
    examples=[
        "a[2,3] c[2,4] | t = Concat<axis=1>(a, c) y = Slice<starts=[3], ends=[7], axes=[1]>(t)"
    ],
)
def slice_of_concat(b: Rewriter, node: Node) -> Value:
    """A slice that is one of the parts of a Concat is that part."""
    concat = node.x.made_by("Concat")
    if concat is None or not concat.static:
        raise Declined("it follows no Concat")
    axis, box, start = params.axis(concat), taken_by(node, node.y), 0
    for part in concat.operands:
        if box[axis].start == start and part.dims == node.y.dims:
            return part
        start += part.shape[axis]
    raise Declined("it is not one of the parts")
