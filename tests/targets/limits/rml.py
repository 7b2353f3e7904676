"""A graph just inside each limit of Radeon ML, and one just outside."""

from targets.limits.edges import (
    FLOOR,
    INDICES,
    LAST_INDEX,
    LIVE_NORM,
    MARGIN,
    MODE,
    PAD,
    POOL,
    RELU,
    SMALLEST,
    STEP,
    TRAINING,
    WRAP,
    Edge,
    convolution,
    live_or_constant,
    on,
    pair,
    parameter,
    pool,
    resize,
    typed,
)


def _rml() -> list[Edge]:
    edges = [
        Edge("ranks", RELU, "2,2,2,2", "1,2,2,2,2"),
        typed("int32", "int64", "Add(x, x)"),
        Edge("keeps_rank", "{y = ReduceMax<axes=[1], keepdims=$>(x)}", 1, 0, "risky"),
        parameter("ReduceSum", "int64[1]={1}"),
        *(
            Edge("inputs", f"{{y = {op}($)}}", "x, x", "x, x, x")
            for op in ("Sum", "Mean", "Max", "Min")
        ),
        LIVE_NORM,
        TRAINING,
        parameter("Clip", "float"),
        Edge("mode", '{y = DepthToSpace<blocksize=2, mode="$">(x)}', "DCR", "CRD"),
        Edge("operand_ranks", on("$", "y = MatMul(x, w)", "float[8,8] w"), "4,8", "1,4,8"),
        WRAP,
        Edge("pads", PAD, "0,0,0,0,0,0,0,1|constant", "0,0,0,-1,0,0,0,1|constant"),
        parameter("Pad", f"int64[8]={{{MARGIN}}}"),
        pool("AveragePool", "spatial_rank", 2, 1),
        pool("MaxPool", "spatial_rank", 2, 3),
        Edge(
            "count_include_pad",
            POOL,
            "AveragePool|count_include_pad=1",
            "AveragePool|count_include_pad=1, pads=[1,1,1,1]",
            "risky",
        ),
        Edge("spatial_rank", on("$", "y = GlobalAveragePool(x)"), "1,4,8,8", "1,4,8"),
        INDICES,
        Edge("negative_input", "<float e = {2}> {a = $(x) y = Pow(a, e)}", "Relu", "Tanh", "wrong"),
        *LAST_INDEX,
        Edge("mode", resize('mode="$"', "1,1,2,2"), "cubic", "linear"),
        Edge("whole_scales", resize(FLOOR, "1,1,2,$"), 3, 1.5, "risky"),
        Edge("steps", STEP, "0|8|1", "0|8|2"),
        SMALLEST,
        Edge(
            "constant_parameters",
            "(float[4] x, int64[1] live) <int64[1] k> {y, i = TopK(x, $)}",
            "k",
            "live",
        ),
        Edge(
            "spatial_rank",
            "(float[1,4,$] x) <float[4,1,$] w> {y = Conv<group=4>(x, w)}",
            "8,8|3,3",
            "8|3",
        ),
        live_or_constant("Conv", "constant_others", "float[4,1,2,2]", "<group=4>(x, c)"),
    ]
    for op in ("Conv", "ConvTranspose"):
        edges.append(convolution(op, "spatial_rank", 2, 1))
        edges.append(live_or_constant(op, "constant_others", "float[4,4,2,2]", "(x, c)"))
    for op in ("Softmax", "LogSoftmax"):
        edges.append(Edge("input_rank", on("$", f"y = {op}<axis=1>(x)"), "4,8", "1,4,1,1"))
        edges.append(Edge("axes", on("4,8", f"y = {op}<axis=$>(x)"), -1, 0))
    for mode in ('mode="nearest"', 'mode="cubic"'):
        edges += [
            pair("input_rank", resize(mode, "1,1,2,2"), resize(mode, "1,1,2", "1,4,8")),
            Edge("scales_space_only", resize(mode, "1,$,2,2"), 1, 2),
            Edge(
                "coordinate_transformation_mode",
                resize(f"{mode}, {MODE}", "1,1,2,2"),
                "asymmetric",
                "align_corners",
            ),
        ]
    return edges


_GROUPED = Edge("grouping", "<float[4,$,3,3] w> {y = Conv<group=$>(x, w)}", "4|1", "2|2", "risky")
EDGES = {"rml-directml": _rml(), "rml-miopen": [_GROUPED], "rml-mps": [_GROUPED]}
