"""A graph just inside each limit of SyNAP, and one just outside."""

from targets.limits.edges import (
    DILATED_MAX,
    L2,
    NORM,
    PAD,
    PRODUCT,
    RELU,
    TRAINING,
    WRAP,
    Edge,
    convolution,
    on,
    pair,
    parameter,
    pool,
    quantized,
    typed,
)


def _synap() -> list[Edge]:
    conv = on("1,4,40,40", "y = Conv<$>(x, w)", "float[4,4,$] w")
    u8, i8 = "uint8,1,3,0", "int8,1,3,0"
    mixed = """(uint8[4] a, $[4] b) <float s>
        {c = DequantizeLinear(a, s) d = DequantizeLinear(b, s) y = Add(c, d)}"""
    states = "(float[2,2,4] x) <float[1,$,4] w, float[1,$,1] r> {$ = $<hidden_size=1>(x, w, r)}"
    return [
        Edge("strides", conv, "3,3|strides=[1,1]", "3,3|strides=[1,2]", "slow"),
        Edge("kernel", conv, "15,15|group=1", "15,16|group=1", "slow"),
        Edge("dilated_kernel", conv, "3,3|dilations=[7,7]", "3,3|dilations=[7,8]", "slow"),
        convolution("Conv", "spatial_rank", 2, 3),
        convolution("ConvTranspose", "spatial_rank", 2, 3),
        Edge("grouping", on("1,4,8", "y = Conv<group=$>(x, w)", "float[4,$,3] w"), "4|1", "2|2"),
        Edge(
            "padded",
            on("1,4,8", "y = ConvTranspose<pads=[$]>(x, w)", "float[4,4,3] w"),
            "1,1",
            "0,0",
        ),
        Edge("output_rank", on("$", "y = Greater(x, c)", "float c = {1}"), "1,2,2,2", "1,2,2,2,2"),
        Edge("pads", PAD, "0,0,0,0,0,0,0,1|constant", "0,0,0,-1,0,0,0,1|constant"),
        pair("weight_type", quantized("MatMul", u8, u8), quantized("MatMul", u8, i8)),
        pair(
            "weight_granularity",
            quantized("MatMul", u8, u8),
            quantized("MatMul", u8, "uint8,8,3,1"),
        ),
        pair("weight_type", quantized("MatMul", i8, "int8,8,0,1"), quantized("MatMul", i8, u8)),
        pair(
            "symmetric_weights", quantized("MatMul", i8, "int8,8,0,1"), quantized("MatMul", i8, i8)
        ),
        Edge("mixed_quantized_types", mixed, "uint8", "int8"),
        Edge("ranks", RELU, ",".join("1" * 8), ",".join("1" * 9)),
        parameter("Reshape", "int64[1]={256}", verdict="risky"),
        typed("float16", "int64", "Add(x, x)"),
        typed("uint8", "bool", "Cast<to=1>(x)"),
        PRODUCT,
        TRAINING,
        Edge(
            "training_mode",
            "(float[1,4,8,8] x, float[4] c) " + NORM.partition(" c> ")[2],
            "y|0",
            "y, m, v|1",
        ),
        *(
            Edge(
                "channels",
                on("1,$,1,1", f"c = Conv(x, w) y = {op}(c, x)", "float[$,$,1,1] w"),
                "512|512|512",
                "513|513|513",
                "slow",
            )
            for op in ("Add", "Sub")
        ),
        Edge("inputs", "<float[8] s> {y = LayerNormalization(x, $)}", "s, s", "s"),
        Edge("outputs", states, "4|4|y, h, c|LSTM", "4|4|y|LSTM"),
        Edge("outputs", states, "3|3|y, h|GRU", "3|3|y|GRU"),
        L2,
        WRAP,
        pool("MaxPool", "spatial_rank", 2, 3, verdict="risky"),
        Edge("spatial_sizes", on("1,4,$,8", "y = GlobalAveragePool(x)"), 15, 16, "slow"),
        DILATED_MAX._replace(verdict="risky"),
        Edge(
            "reduction",
            '(float[4] x) <int64[1,1] i, float[1] u> {y = ScatterND<reduction="$">(x, i, u)}',
            "none",
            "add",
        ),
    ]


EDGES = {"synap": _synap()}
