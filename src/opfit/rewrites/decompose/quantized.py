"""Models that are already quantized, on targets that do not read them as they are."""

from __future__ import annotations

import numpy as np

from opfit.analysis.qdq import paired_quantizer
from opfit.analysis.work import macs
from opfit.ir import params
from opfit.ir.builder import Builder
from opfit.ir.graph import FLOAT32, Node, Value
from opfit.ir.quantized_weights import quantized_weights
from opfit.ir.schemas import MOVERS
from opfit.ir.views import trace
from opfit.rewrites.base import Declined, Replacement, Rewriter, known, require, rewrite

_SCALES = "#s=0.05 uint8 #z=128 "
_PAIR = "x[2,3] " + _SCALES + "| q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
_CODES = "x[1,2,4,4] " + _SCALES + "| q = QuantizeLinear(x, s, z) "
_PICKERS = frozenset(
    {
        *("Clip", "Concat", "DepthToSpace", "Expand", "Gather", "GlobalMaxPool", "Max", "MaxPool"),
        *("Min", "Pad", "ReduceMax", "ReduceMin", "Resize", "Slice", "SpaceToDepth", "Split"),
        *("Tile", "Transpose"),
    }
)
_OUTPUT_SCALES = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6}


def dequantized(b: Builder, codes: Value, scale: Value, zero: Value | None, axis: int) -> Value:
    """A DequantizeLinear that is not folded away, even on constants."""
    inputs = [codes, scale, *([zero] if zero else [])]
    attrs = {"axis": axis} if scale.size > 1 else {}
    node = Node("DequantizeLinear", inputs, attrs, [Value(scale.dtype, codes.dims)], b.origin)
    return b.place(node)[0] if node.activations else quantized_weights(node)


def _along(axis: int, parameter: Value, x: Value) -> list[int]:
    """The shape in which a scale or zero point broadcasts over `x`."""
    return [parameter.size] + [1] * (x.rank - 1 - axis % x.rank) if parameter.size > 1 else []


def _parameters(b: Rewriter, node: Node, x: Value) -> tuple[Value, Value | None]:
    require(not node["block_size"], "the scale changes from block to block")
    scale, zero = node.operands[1], node.input(2)
    shape = _along(node["axis"], scale, x)
    return b.reshape(scale, shape), zero and b.reshape(b.cast(zero, scale.dtype), shape)


@rewrite(
    "DequantizeLinear",
    examples=["uint8 x[2,3] " + _SCALES + "| y = DequantizeLinear(x, s, z)", _PAIR],
)
def dequantize_by_arithmetic(b: Rewriter, node: Node) -> Value:
    """DequantizeLinear is a Sub and a Mul."""
    scale, zero = _parameters(b, node, node.x)
    source, view = trace(node.x)
    quantizer = source.made_by("QuantizeLinear")
    x = b.view(_codes(b, quantizer), view) if quantizer else b.cast(node.x, scale.dtype)
    return b.mul(b.sub(x, zero) if zero else x, scale)


@rewrite("QuantizeLinear", examples=["x[2,3] " + _SCALES + "| y = QuantizeLinear(x, s, z)"])
def quantize_by_arithmetic(b: Rewriter, node: Node) -> Value:
    """QuantizeLinear is a Div, a Round, an Add and a Clip."""
    return b.carry(_codes(b, node), node.y.dtype)


def _codes(b: Rewriter, node: Node) -> Value:
    """What a QuantizeLinear gives, as floats."""
    require(
        node.y.dtype.kind in "iu" and node.x.dtype == FLOAT32, "the codes are no plain integers"
    )
    scale, zero = _parameters(b, node, node.x)
    steps = b.op("Round", b.div(node.x, scale))
    codes = np.iinfo(node.y.dtype)
    return b.clip(b.add(steps, zero) if zero else steps, codes.min, codes.max)


@rewrite(
    "QLinearConv",
    "QLinearMatMul",
    phase="open",
    examples=[
        "uint8 x[2,3] uint8 #w[3,4] #t=4.0 "
        + _SCALES
        + "| y = QLinearMatMul(x, s, z, w, s, z, t, z)"
    ],
)
def qlinear_as_qdq(b: Rewriter, node: Node) -> Value:
    """A QLinear operator is its float twin between DequantizeLinear and QuantizeLinear."""
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = node.operands
    x_scale, w_scale, y_scale = (b.cast(scale, FLOAT32) for scale in (x_scale, w_scale, y_scale))
    is_conv = node.op == "QLinearConv"
    require(x_scale.size == y_scale.size == 1 and w_scale.rank <= 1, "a scale varies by row")
    operands = [
        dequantized(b, x, x_scale, x_zero, 0),
        dequantized(b, w, w_scale, w_zero, 0 if is_conv else w.rank - 1),
        *(dequantized(b, codes, b.mul(x_scale, w_scale), None, 0) for codes in bias),
    ]
    window = params.window(node).attributes() | {"group": node["group"]} if is_conv else {}
    y = b.op("Conv" if is_conv else "MatMul", *operands, **window)
    return b.op("QuantizeLinear", y, y_scale, y_zero)


@rewrite(
    "ConvInteger",
    "MatMulInteger",
    phase="fallback",
    exactness="exact",
    examples=[
        "uint8 x[2,8] int8 #w[8,4] uint8 #z=9 | y = MatMulInteger(x, w, z)",
        "uint8 x[1,2,4,4] uint8 #w[3,2,2,2] uint8 #z=9 | "
        "y = ConvInteger<pads=[1,0,0,1]>(x, w, z, z)",
    ],
)
def integer_product_as_floats(b: Rewriter, node: Node) -> Value:
    """A product of codes whose sums the device's floats hold is computed in those."""
    require(b.holds_integers(255**2 * macs(node) / node.y.size, FLOAT32), "the sums may not fit")
    centred = []
    for codes, zero in zip(node.operands, (node.input(2), node.input(3))):
        require(zero is None or zero.size == 1, "a zero point varies")
        x = b.cast(codes, FLOAT32)
        centred.append(b.sub(x, b.reshape(b.cast(zero, FLOAT32), ())) if zero else x)
    return b.carry(b.op(node.op.removesuffix("Integer"), *centred, **node.attrs), node.y.dtype)


@rewrite(
    _PICKERS,
    phase="open",
    exactness="exact",
    examples=[
        _CODES + "y = MaxPool<kernel_shape=[2,2]>(q)",
        _CODES + "y = Pad<pads=[0,0,1,1,0,0,1,1], constant_value=7>(q)",
        _CODES + "r = Flatten(q) y, w = Split<axis=1, split=[12,20]>(r)",
        _CODES + "t = Transpose(q) r = Reshape<shape=[1,2,4,4]>(t) y = Concat<axis=1>(q, r)",
        _CODES + "y = Clip<min=120, max=140>(q)",
        _CODES + "y = Resize<scales=[1.0,1.0,2.0,2.0]>(q)",
    ],
)
def pick_between_quantizers(b: Rewriter, node: Node) -> Replacement:
    """An operator that picks among codes picks among their values, between a pair of quantizers."""
    scale, zero = _encoding_of_codes(node.x)
    require(all(y.dtype == node.x.dtype for y in node.outputs), "it also gives indices")
    require(node.op != "Resize" or node["mode"] == "nearest", "it interpolates")
    attrs = {"constant_value": 0, **node.attrs} if node.op == "Pad" else node.attrs
    values = {
        name: (attrs[name] - zero.data.item()) * scale.data.item()
        for name in ("constant_value", "min", "max")
        if name in attrs
    }
    data = node.operands if node.op in ("Concat", "Max", "Min") else [node.x]
    inputs = [dequantized(b, x, scale, zero, 0) if x in data else x for x in node.operands]
    return [b.op("QuantizeLinear", y, scale, zero) for y in b.like(node, *inputs, **values)]


def _encoding_of_codes(codes: Value) -> tuple[Value, Value]:
    """The scale and the zero point with which some codes were made, before they were moved."""
    require(codes.dtype.kind in "iu", "its input is no tensor of codes")
    source = codes.producer
    while source and source.op in _PICKERS | MOVERS:
        source = source.x.producer
    if source is None or source.op not in _OUTPUT_SCALES:
        raise Declined("its input does not come from a quantizer")
    scale, zero = (source.input(_OUTPUT_SCALES[source.op] + offset) for offset in (0, 1))
    zero = zero or Value.of(np.zeros((), codes.dtype))
    if not (scale and scale.dtype == FLOAT32 and (scale.scalar or 0) > 0 and zero.constant):
        raise Declined("it has no single, fixed scale")
    return scale, zero


@rewrite(
    "Mul",
    exactness="approximate",
    examples=[
        "x[2,8] int8 #w[8,4] #t=0.01 | q, s, z = DynamicQuantizeLinear(x) "
        "i = MatMulInteger(q, w, z) f = Cast<to=1>(i) both = Mul(s, t) y = Mul(f, both)"
    ],
)
def drop_dynamic_quantization(b: Rewriter, node: Node) -> Value:
    """A dynamically quantized layer computes in float, on its dequantized weights."""
    summed, scales = node.operands if node.x.made_by("Cast") else node.operands[::-1]
    cast, both = summed.made_by("Cast"), scales.made_by("Mul")
    layer = cast.x.made_by("MatMulInteger", "ConvInteger") if cast else None
    quantizer = layer.x.made_by("DynamicQuantizeLinear") if layer else None
    if not (both and layer and quantizer) or quantizer.outputs[1] not in both.inputs:
        raise Declined("it does not rescale a dynamically quantized layer")
    require(not (b.accepts(layer) and b.accepts(quantizer)), "the target takes it as it is")
    require(layer.input(2) is quantizer.outputs[2], "the zero point is another")
    b.origin = layer.origin.merged(b.origin)
    weight_scale = both.operands[both.x is quantizer.outputs[1]]
    codes, zero = layer.operands[1], layer.input(3)
    is_conv = layer.op == "ConvInteger"
    axis = 0 if is_conv else codes.rank - 1
    require(weight_scale.size in (1, codes.shape[axis]), "the scale is not one for each output")
    scale = known(weight_scale).reshape(_along(axis, weight_scale, codes))
    offset = known(zero).reshape(_along(axis, zero, codes)).astype(FLOAT32) if zero else 0
    require(codes.constant, "the weights are not constant")
    weights = b.derive(codes.shape, FLOAT32, lambda q: (q.astype(FLOAT32) - offset) * scale, codes)
    return b.op("Conv" if is_conv else "MatMul", quantizer.x, weights, **layer.attrs)


@rewrite(
    "DequantizeLinear",
    exactness="approximate",
    examples=[_PAIR],
)
def drop_quantizers(b: Rewriter, node: Node) -> Value:
    """On a target without integers, a QuantizeLinear and DequantizeLinear pair only clips."""
    quantizer = paired_quantizer(node)
    if quantizer is None or b.accepts(node) or node.x.dtype.kind not in "iu":
        raise Declined("it is no pair that the target refuses")
    require(all(x.size == 1 for x in node.operands[1:]), "the scale varies along an axis")
    scale, zero = (known(x).item() if x else 0 for x in (node.input(1), node.input(2)))
    codes = np.iinfo(node.x.dtype)
    return b.clip(quantizer.x, (codes.min - zero) * scale, (codes.max - zero) * scale)
