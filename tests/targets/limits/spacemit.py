"""A graph just inside each limit of SpacemiT, and one just outside."""

from targets.limits.edges import (
    GRID,
    MARGIN,
    MODE,
    POOL,
    Edge,
    convolution,
    gemm,
    live_or_constant,
    pair,
    parameter,
    pool,
    quantized,
    resize,
    typed,
)


def _spacemit() -> list[Edge]:
    edges = [
        convolution("Conv", "spatial_rank", 3, 4),
        convolution("ConvTranspose", "spatial_rank", 2, 3),
        gemm("transA", 0, 1),
        gemm("alpha", 1.0, 0.5),
        gemm("beta", 1.0, 2.0),
        Edge("count_include_pad", POOL, "AveragePool|pads=[0,0,0,0]", "AveragePool|pads=[0,0,0,1]"),
        Edge(
            "count_include_pad",
            POOL,
            'AveragePool|auto_pad="SAME_UPPER", count_include_pad=1',
            'AveragePool|auto_pad="SAME_UPPER"',
        ),
        pool("AveragePool", "spatial_rank", 2, 3),
        pool("MaxPool", "spatial_rank", 2, 3),
        *(
            parameter(op, "int64[1]={0}", opset=18)
            for op in ("ReduceMean", "ReduceMax", "Squeeze", "Unsqueeze")
        ),
        parameter("Split", "int64[1]={1}"),
        parameter("Reshape", "int64[1]={256}"),
        parameter("Slice", "int64[1]={0}", "(x, c, c)"),
        Edge(
            "version",
            "$",
            "<int64[1] a = {0}, int64[1] b> {y = Slice(x, a, b)}",
            "{y = Slice<starts=[0], ends=[1]>(x)}",
            opset=(10, 9),
        ),
        Edge(
            "coordinate_transformation_mode",
            resize(MODE, "1,1,2,2"),
            "asymmetric",
            "pytorch_half_pixel",
        ),
        Edge("mode", resize('mode="$"', "1,1,2,2"), "linear", "cubic"),
        typed("float16", "int32", "Add(x, x)"),
        typed("int8", "uint8", "Transpose(x)"),
        typed("uint32", "int64", "Concat<axis=0>(x, x)"),
        typed("int32", "int64", "Equal(x, x)"),
        Edge("types", "{y = Cast<to=$>(x)}", 6, 7),
        Edge(
            "types",
            "($[1,4,8,8] x) <$[4,4,2,2] w> {y = ConvTranspose<kernel_shape=[2,2]>(x, w)}",
            "float|float",
            "float16|float16",
        ),
        Edge("types", "<float s, $ z> {y = QuantizeLinear(x, s, z)}", "int8", "int16", opset=21),
    ]
    for op in ("Conv", "ConvTranspose"):
        given = f"<float[4,4,2,2] w> {{y = {op}$(x, w)}}"
        edges += [
            Edge("kernel_shape_given", given, "<kernel_shape=[2,2]>", ""),
            live_or_constant(
                op, "constant_weights", "float[4,4,2,2]", "<kernel_shape=[2,2]>(x, c)"
            ),
        ]
    for op in ("Gemm", "MatMul"):
        a, w = "int8,1,3,0", "int8,8,0,1"
        legal = quantized(op, a, w)
        edges += [
            pair("input_granularity", legal, quantized(op, "int8,8,3,1", w)),
            pair("symmetric_weights", legal, quantized(op, a, "int8,8,1,1")),
            pair(
                "weight_granularity", quantized(op, a, "int8,1,0,0"), quantized(op, a, "int8,8,0,0")
            ),
            pair(
                "weight_granularity",
                quantized(op, a, a, weights="~8,8"),
                quantized(op, a, w, weights="~8,8"),
            ),
        ]
    return edges


EDGES = {
    "spacemit": _spacemit(),
    "spacemit-2026.08": [
        parameter("ReduceSum", "int64[1]={1}"),
        parameter("Tile", "int64[4]={1,1,1,2}"),
        parameter("Pad", f"int64[8]={{{MARGIN}}}"),
        Edge("mode", GRID, "mode|nearest", "mode|bicubic"),
        Edge("padding_mode", GRID, "padding_mode|border", "padding_mode|reflection"),
    ],
}
