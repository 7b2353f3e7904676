"""onnxruntime's quantized operators, as the standard ones around a float computation."""

from __future__ import annotations

import numpy as np

from opfit.ir.graph import FLOAT32, Array, Node, Value
from opfit.ir.schemas import attribute_types
from opfit.rewrites.base import Rewriter, require, rewrite
from opfit.rewrites.decompose.contrib.layers import contrib, name_of, plus, require_only
from opfit.rewrites.decompose.quantized import dequantized

_TWINS = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid")
_CODES = "uint8 x[1,2,3,3] uint8 w[1,2,3,3] #s=0.0625 uint8 #z=48 #t=0.109375 uint8 #u=100 | y = "
_WEIGHTS = "int8 #w[8,3] +#t[3] int8 #u[3] #c[3] | y = "
_LAST_FLATTENING_OPSET = 12


@rewrite(
    contrib("QuantizeLinear", "DequantizeLinear"),
    phase="open",
    exactness="exact",
    examples=[
        "x[2,3] #s=[0.25,0.5,0.125] int16 #z[3] | y = com.microsoft.QuantizeLinear(x, s, z)",
        "uint16 x[2,3] +#s[2] uint16 #z[2] | y = com.microsoft.DequantizeLinear<axis=0>(x, s, z)",
    ],
)
def open_fused_quantizer(b: Rewriter, node: Node) -> Value:
    """onnxruntime's QuantizeLinear and DequantizeLinear are the standard ones."""
    require_only(node, 3, ["axis"])
    if name_of(node) == "QuantizeLinear":
        return b.op("QuantizeLinear", *node.inputs, **node.attrs)
    return dequantized(b, node.x, node.operands[1], node.input(2), node.attrs.get("axis", 1))


def _quantized(b: Rewriter, node: Node, y: Value, scale: Value | None, zero: Value | None) -> Value:
    return b.op("QuantizeLinear", y, scale, zero or b.constant(0, node.y.dtype))


def _real(b: Rewriter, node: Node, first: int, axis: int = 0) -> Value:
    """The tensor whose codes, scale and zero point are the inputs from `first` on."""
    codes, scale, zero = map(node.input, range(first, first + 3))
    assert codes and scale
    return dequantized(b, codes, scale, zero, axis)


@rewrite(
    contrib(*(f"QLinear{twin}" for twin in _TWINS)),
    phase="open",
    examples=[
        _CODES + "com.microsoft.QLinearAdd(x, s, z, w, t, u, t, u)",
        _CODES + "com.microsoft.QLinearMul(x, s, z, w, s, z, t, u)",
        _CODES + 'com.microsoft.QLinearSigmoid(x, s, "", t, u)',
        _CODES + "com.microsoft.QLinearLeakyRelu<alpha=0.25>(x, s, z, t, u)",
        _CODES + "com.microsoft.QLinearGlobalAveragePool<channels_last=1>(x, s, z, t, u)",
        _CODES
        + "com.microsoft.QLinearAveragePool<kernel_shape=[2,3], pads=[0,1,0,0]>(x, s, z, t, u)",
        _CODES + "com.microsoft.QLinearConcat<axis=1>(t, u, x, s, z, w, t, u)",
    ],
)
def open_qlinear(b: Rewriter, node: Node) -> Value:
    """onnxruntime's QLinear operators are their float twins between quantizers."""
    twin = name_of(node).removeprefix("QLinear")
    if twin == "Concat":
        starts, result = range(2, len(node.inputs), 3), 0
    else:
        result = 6 if twin in ("Add", "Mul") else 3
        starts = range(0, result, 3)
    operands = [_real(b, node, start) for start in starts]
    rank = operands[0].rank
    if node["channels_last"]:
        operands = [b.transpose(operands[0], (0, rank - 1, *range(1, rank - 1)))]
    y = b.op(twin, *operands, **{name: node[name] for name in attribute_types(twin)})
    if node["channels_last"]:
        y = b.transpose(y, (0, *range(2, rank), 1))
    return _quantized(b, node, y, node.input(result), node.input(result + 1))


@rewrite(
    contrib("QLinearSoftmax"),
    phase="open",
    examples=[
        "uint8 x[2,2,3] #s=0.03125 uint8 #z=48 #t=0.00390625 uint8 #u=0 | y = "
        f"com.microsoft.QLinearSoftmax<axis=1, opset={opset}>(x, s, z, t, u)"
        for opset in (11, 13)
    ],
)
def open_qlinear_softmax(b: Rewriter, node: Node) -> Value:
    """QLinearSoftmax is the Softmax of the opset that it names, between quantizers."""
    x, axis = _real(b, node, 0), node.attrs.get("axis", -1)
    if node["opset"] <= _LAST_FLATTENING_OPSET:
        x, axis = b.reshape(x, (*x.shape[:axis], -1)), -1
    y = b.reshape(b.op("Softmax", x, axis=axis), node.y.shape)
    return _quantized(b, node, y, node.input(3), node.input(4))


@rewrite(
    contrib("QGemm"),
    phase="open",
    examples=[
        "uint8 x[2,8] #s=0.0625 uint8 #z=48 int8 #w[3,8] +#t[3] int8 #u=[0,0,0] int32 #c[3] | y = "
        "com.microsoft.QGemm<transB=1, alpha=0.5>(x, s, z, w, t, u, c)",
        "uint8 x[4,2] #s=0.0625 uint8 #z=48 uint8 #w[4,3] #t=0.4375 | y = "
        'com.microsoft.QGemm<transA=1>(x, s, z, w, s, z, "", t, z)',
    ],
)
def open_qgemm(b: Rewriter, node: Node) -> Value:
    """QGemm is a Gemm between quantizers."""
    require_only(node, 9, ["alpha", "transA", "transB"])
    x, weights = _real(b, node, 0), _real(b, node, 3, axis=0 if node["transB"] else 1)
    if bias := node.input(6):
        bias = dequantized(b, bias, b.mul(node.operands[1], node.inputs[4] or 1), None, -1)
    y = b.op("Gemm", x, weights, bias, beta=node["alpha"], **node.attrs)  # The bias is in the sum.
    return _quantized(b, node, y, node.input(7), node.input(8)) if node.input(7) else y


@rewrite(
    contrib("DynamicQuantizeMatMul", "MatMulIntegerToFloat"),
    phase="open",
    examples=[
        "x=[[0.5,-1.0,2.0,0.25,1.5,-0.75,0.0,1.0]] "
        + _WEIGHTS
        + "com.microsoft.DynamicQuantizeMatMul(x, w, t, u, c)",
        "uint8 x[2,8] +s[] uint8 z[] "
        + _WEIGHTS
        + "com.microsoft.MatMulIntegerToFloat(x, w, s, t, z, u, c)",
    ],
)
def open_integer_matmul(b: Rewriter, node: Node) -> Value:
    """A fused integer product is a MatMulInteger, a Cast, a Mul and an Add."""
    if name_of(node) == "DynamicQuantizeMatMul":
        x, scale, zero = b.emit("DynamicQuantizeLinear", [node.x], {}, 3)
        weights, weight_scale = node.operands[1:3]
        zeros, bias = [zero, node.input(3)], node.input(4)
    else:
        x, weights, scale, weight_scale = node.operands[:4]
        *zeros, bias = map(node.input, range(4, 7))
    require(scale.size == 1, "the input has more than one scale")
    sums = b.cast(b.op("MatMulInteger", x, weights, *zeros), node.y.dtype)
    return plus(b, b.mul(sums, b.op("Mul", scale, weight_scale)), bias)


def _unpacked(packed: Array, bits: int, rows: int) -> Array:
    """Rows of the fields in each byte, the lowest bits first."""
    fields: Array = packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
    fields &= 2**bits - 1
    return fields.reshape(rows, -1)


@rewrite(
    contrib("MatMulNBits"),
    phase="open",
    examples=[
        "x[2,40] uint8 #w[3,3,8] #s[3,3] uint8 #z[3,2] #c[3] | y = "
        'com.microsoft.MatMulNBits<K=40, N=3, block_size=16>(x, w, s, z, "", c)',
        "x[1,2,32] uint8 #w[3,2,8] #s[6] #z[6] | y = "
        "com.microsoft.MatMulNBits<K=32, N=3, block_size=16>(x, w, s, z)",
        *(
            f"x[2,64] uint8 #w[3,2,{4 * bits}] #s[3,2] | y = "
            f"com.microsoft.MatMulNBits<K=64, N=3, bits={bits}, block_size=32>(x, w, s)"
            for bits in (2, 4, 8)
        ),
    ],
)
def open_matmul_n_bits(b: Rewriter, node: Node) -> Value:
    """MatMulNBits is a MatMul by its weights, unpacked to floats."""
    require(not node.input(4) and not node["weight_prepacked"], "the weights are reordered")
    require_only(node, 6, ["K", "N", "accuracy_level", "bits", "block_size", "weight_prepacked"])
    stored = [part for part in node.inputs[1:4] if part]
    require(all(part.constant and part.size for part in stored), "the weights are not constant")
    depth, width, bits, block = node["K"], node["N"], node.attrs.get("bits", 4), node["block_size"]
    require(bits in (2, 4, 8), "the codes cross bytes")
    blocks = -(-depth // block)

    def unpack(packed: Array, scales: Array, zeros: Array | None = None) -> Array:
        weights = _unpacked(packed, bits, width).reshape(width, blocks, block).astype(FLOAT32)
        if zeros is not None and zeros.dtype == np.uint8:
            zeros = _unpacked(zeros, bits, width)[:, :blocks]
        weights -= 2 ** (bits - 1) if zeros is None else zeros.reshape(width, blocks, 1)
        weights *= scales.reshape(width, blocks, 1)
        return weights.reshape(width, -1)[:, :depth].T

    weights = b.derive((depth, width), node.x.dtype, unpack, *stored)
    return plus(b, b.op("MatMul", node.x, weights), node.input(5))
