"""onnxruntime's fused activations, normalizations and products, as what they were fused from."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from opfit.ir.graph import Node, Value
from opfit.ir.schemas import UNARY, attribute_types, split_op
from opfit.rewrites.base import Replacement, Rewriter, require, rewrite

_TOKENS = "x[2,3,8] skip[2,3,8] #g[8] #c[8] "
_CONV_ACTIVATIONS = {
    **dict.fromkeys((None, "Relu", "Sigmoid", "Tanh"), ()),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
}
"""What `activation_params` lists for each activation."""


def contrib(*names: str) -> list[str]:
    """Operators of onnxruntime's own domain."""
    return [f"com.microsoft::{name}" for name in names]


def name_of(node: Node) -> str:
    return split_op(node.op)[1]


def require_only(node: Node, inputs: int, attributes: Collection[str]) -> None:
    """These operators gain options without a new version, so one that is not known is declined."""
    require(not any(node.inputs[inputs:]), "it has an input that is not handled")
    for name in node.attrs:
        require(name in attributes, f"its attribute {name} is not handled")


def plus(b: Rewriter, x: Value, *terms: Value | None) -> Value:
    """`x` with those of the terms added that are given."""
    for term in filter(None, terms):
        x = b.add(x, term)
    return x


@rewrite(
    contrib("Gelu", "BiasGelu", "FastGelu", "QuickGelu"),
    phase="open",
    examples=[
        "x[2,9] | y = com.microsoft.Gelu(x)",
        "x[2,9] #c[9] | y = com.microsoft.BiasGelu(x, c)",
        "x[2,9] #c[9] | y = com.microsoft.FastGelu(x, c)",
        "x[2,9] | y = com.microsoft.QuickGelu(x)",
        "x[2,9] | y = com.microsoft.QuickGelu<alpha=1.0>(x)",
    ],
)
def open_fused_gelu(b: Rewriter, node: Node) -> Value:
    """onnxruntime's kinds of Gelu are an Add and a Gelu, or a Sigmoid gate."""
    x = plus(b, node.x, node.input(1))
    if name_of(node) == "QuickGelu":
        return b.mul(x, b.op("Sigmoid", b.mul(x, node.attrs.get("alpha", 1.702))))
    return b.op("Gelu", x, approximate="tanh" if name_of(node) == "FastGelu" else None)


@rewrite(
    "SimplifiedLayerNormalization",
    phase="open",
    examples=[
        _TOKENS + "| y = SimplifiedLayerNormalization(x, g)",
        "x[2,3,8] #g[3,8] | y = SimplifiedLayerNormalization<axis=1, epsilon=0.1>(x, g)",
    ],
)
def open_simplified_layer_norm(b: Rewriter, node: Node) -> Value:
    """SimplifiedLayerNormalization is onnxruntime's name for RMSNormalization."""
    return b.op("RMSNormalization", *node.inputs, **node.attrs)


@rewrite(
    contrib("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
    phase="open",
    examples=[
        _TOKENS
        + "#d[8] | y, mean, r, sum = com.microsoft.SkipLayerNormalization(x, skip, g, c, d)",
        "x[2,3,8] k[3,8] #g[8] | y = com.microsoft.SkipLayerNormalization<epsilon=0.1>(x, k, g)",
        _TOKENS + "| y, mean, r, sum = "
        "com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, skip, g, c)",
    ],
)
def open_skip_layer_norm(b: Rewriter, node: Node) -> Replacement:
    """A skip normalization is an Add, then a LayerNormalization or an RMSNormalization."""
    is_centred = name_of(node) == "SkipLayerNormalization"
    require_only(node, 4 + is_centred, ["epsilon"])
    epsilon = node.attrs.get("epsilon", 1e-12)
    total = plus(b, node.x, node.input(3 + is_centred), node.input(1))
    if is_centred:
        y = b.op("LayerNormalization", total, *node.inputs[2:4], epsilon=epsilon)
        mean = b.op("ReduceMean", total, axes=(-1,))
    else:
        y = b.op("RMSNormalization", total, node.inputs[2], epsilon=epsilon)
        mean = b.constant(np.zeros((*y.shape[:-1], 1)), y.dtype)
    # The statistics come before the sum. Their nodes go again if nobody reads them.
    deviation = b.sub(total, mean)
    variance = b.op("ReduceMean", b.mul(deviation, deviation), axes=(-1,))
    statistics = mean, b.div(1, b.op("Sqrt", b.add(variance, epsilon)))
    return [y, *(b.cast(new, old.dtype) for new, old in zip(statistics, node.outputs[1:])), total]


@rewrite(
    contrib("EmbedLayerNormalization"),
    phase="open",
    examples=[
        "int32 i[2,3] int32 s[2,3] #w[100,8] #p[5,8] #t[100,8] #g[8] #c[8] "
        "int32 m=[[1,1,1],[1,0,0]] | y, n, sum = "
        "com.microsoft.EmbedLayerNormalization(i, s, w, p, t, g, c, m)",
        "int32 i[2,3] int32 at[1,3] #w[100,8] #p[100,8] #g[8] #c[8] | y, n = "
        'com.microsoft.EmbedLayerNormalization<epsilon=0.1>(i, "", w, p, "", g, c, "", at)',
    ],
)
def open_embed_layer_norm(b: Rewriter, node: Node) -> Replacement:
    """EmbedLayerNormalization adds up Gathers, normalizes the sum, and counts the mask's ones."""
    require_only(node, 9, ["epsilon", "mask_index_type"])
    ids, kinds, words, places, segments, gamma, beta, mask, positions = map(node.input, range(9))
    batch, length = node.x.shape
    total = plus(
        b,
        b.op("Gather", words, ids),
        b.op("Gather", places, positions or np.arange(length)[None]),
        kinds and b.op("Gather", segments, kinds),
    )
    y = b.op("LayerNormalization", total, gamma, beta, epsilon=node.attrs.get("epsilon", 1e-12))
    counts = b.constant(np.zeros(batch), node.x.dtype)
    if mask:
        ones = b.cast(b.op("Equal", mask, 1), mask.dtype)
        counts = b.op("ReduceSum", ones, axes=(1,), keepdims=0)
    return [y, counts, total]


@rewrite(
    contrib("FusedMatMul"),
    phase="open",
    examples=[
        "x[2,4,3] w[2,5,4] | y = com.microsoft.FusedMatMul<alpha=0.5, transA=1, transB=1>(x, w)",
        "x[3,2,6,4] w[5,2,6,4] | y = "
        "com.microsoft.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, w)",
        "x[4] #w[4,5] | y = com.microsoft.FusedMatMul<transA=1>(x, w)",
    ],
)
def open_fused_matmul(b: Rewriter, node: Node) -> Value:
    """FusedMatMul is Transposes, a MatMul and a Mul."""

    def arranged(x: Value, side: str) -> Value:
        axes = list(range(x.rank))
        if node[f"transBatch{side}"]:
            axes.insert(-1, axes.pop(0))
        if node[f"trans{side}"]:
            axes[-2:] = reversed(axes[-2:])
        return b.transpose(x, axes)

    product = b.op("MatMul", *map(arranged, node.operands, "AB"))
    return b.mul(product, node.attrs.get("alpha", 1))


@rewrite(
    contrib("FusedGemm"),
    phase="open",
    examples=[
        'x[2,4] #w[3,4] #c[3] | y = com.microsoft.FusedGemm<transB=1, activation="Tanh">(x, w, c)',
        "x[4,2] #w[4,5] | y = com.microsoft.FusedGemm"
        '<transA=1, alpha=0.5, activation="LeakyRelu", activation_alpha=0.25>(x, w)',
    ],
)
def open_fused_gemm(b: Rewriter, node: Node) -> Value:
    """FusedGemm is a Gemm and an activation."""
    activation = node["activation"]
    require(activation in UNARY, "the activation is no standard operator")
    y = b.op("Gemm", *node.inputs, **{name: node[name] for name in attribute_types("Gemm")})
    parameters = {name: node[f"activation_{name}"] for name in attribute_types(activation)}
    return b.op(activation, y, **parameters)


@rewrite(
    contrib("FusedConv"),
    phase="open",
    examples=[
        "x[1,4,5,5] #w[4,2,3,3] #c[4] z[1,4,5,5] | y = "
        'com.microsoft.FusedConv<group=2, pads=[1,1,1,1], activation="Relu">(x, w, c, z)',
        *(
            "x[1,2,5,5] #w[3,2,2,2] | y = com.microsoft.FusedConv"
            f'<strides=[2,1], activation="{name}", activation_params=[0.25, 0.75]>(x, w)'
            for name in ("Clip", "HardSigmoid")
        ),
    ],
)
def open_fused_conv(b: Rewriter, node: Node) -> Value:
    """FusedConv is a Conv, an Add and an activation."""
    activation, given = node["activation"], node["activation_params"] or ()
    names = _CONV_ACTIVATIONS.get(activation)
    require(names is not None and len(names) == len(given), "the activation is not known")
    y = b.op("Conv", *node.inputs[:3], **{name: node[name] for name in attribute_types("Conv")})
    y = plus(b, y, node.input(3))
    return b.op(activation, y, **dict(zip(names or (), given))) if activation else y
