"""A graph just inside each limit of SiMa, and one just outside."""

from targets.limits.edges import (
    ALLOWZERO,
    ASYMMETRIC,
    DILATED,
    DILATED_MAX,
    DILATED_TRANSPOSE,
    EINSUM,
    FLOOR,
    GRID,
    INDICES,
    L2,
    MARGIN,
    MODE,
    PAD,
    POOL,
    RELU,
    SMALLEST,
    STEP,
    TOP,
    TRAINING,
    TRANSPOSED,
    Edge,
    convolution,
    live_or_constant,
    on,
    parameter,
    reduction,
    resize,
    typed,
)

SUMS = ("ReduceL1", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")


def _sima() -> list[Edge]:
    window = on("1,1,200,200", "y = $<kernel_shape=[$,2]$>(x)")
    counted = ", count_include_pad=1"
    conv = on("1,4,200,200", "y = Conv<$=[1,$]>(x, w)", "float[4,4,2,2] w")
    norm = "<float[8] s> {y = $<stash_type=$>(x, s)}"
    variance = """(float[1,2,2,2,2] x)
        {m = ReduceMean<axes=[$]>(x) d = Sub(x, m) s = Mul(d, d) y = ReduceMean<axes=[$]>(s)}"""
    gather = "<int64$ i> {y = Gather<axis=1>(x, i)}"
    return [
        Edge("ranks", RELU, "1,4,8,8", "1,4,8"),
        Edge("ranks", RELU, "1,4", "1,4,8,8,8"),
        Edge("ranks", on("$", "y = Concat<axis=1>(x, x)"), "1,2,2,2,2", "1,2,2,2,2,2"),
        Edge("batch", RELU, "1,4,8,8", "2,4,8,8"),
        typed("float", "int32", "Add(x, x)"),
        parameter("Resize", "float[4]={1,1,2,2}", "(x, , c)"),
        parameter("CumSum", "int64={1}"),
        Edge("axes", "{y = ArgMax<axis=$>(x)}", -3, 2),
        Edge(
            "count_include_pad",
            "{y = AveragePool<kernel_shape=[2,2], count_include_pad=$>(x)}",
            1,
            0,
        ),
        Edge(
            "dilations",
            POOL,
            f"AveragePool|dilations=[1,1]{counted}",
            f"AveragePool|{DILATED}{counted}",
            opset=19,
        ),
        Edge("kernel", window, f"AveragePool|127|{counted}", f"AveragePool|128|{counted}"),
        Edge("kernel", window, "MaxPool|127|", "MaxPool|128|"),
        Edge("kernel", on("1,1,$,2", "y = MaxPool<kernel_shape=[128,2]>(x)"), 128, 129),
        TRAINING,
        TRAINING._replace(property="outputs"),
        Edge("axes", "{y = Concat<axis=$>(x, x)}", 1, -4),
        Edge("dilations", conv, "dilations|63", "dilations|64"),
        Edge("strides", conv, "strides|31", "strides|32"),
        DILATED_TRANSPOSE,
        Edge("grouping", TRANSPOSED, "1|group=4", "2|group=2"),
        Edge("strides", TRANSPOSED, "4|strides=[16,8]", "4|strides=[16,3]"),
        Edge("strides", TRANSPOSED, "1|group=4, strides=[2,1]", "1|group=4, strides=[2,4]"),
        Edge("reverse", "<int64 a = {3}> {y = CumSum<reverse=$>(x, a)}", 0, 1),
        Edge("axis_size", on("1,1,1,$", "y = CumSum(x, a)", "int64 a = {3}"), 257, 258),
        Edge("inputs", '{y = Einsum<equation="$">($)}', "nchw,nchw->nchw|x, x", "nchw->ncwh|x"),
        Edge("lone_indices", EINSUM, "1,4|1,4|jk,jk->jk", "1,4|4|jk,k->k"),
        Edge("repeated_indices", EINSUM, "1,4|1,4|jk,jk->jk", "1,4|4,4|jk,kk->j"),
        live_or_constant(
            "Gather", "constant_weights", "int64[2]", "<axis=1>(x, c)", precision="bf16"
        ),
        Edge("weight_rank", gather, "[2]", "[2,2]"),
        Edge("approximate", '{y = Gelu<approximate="$">(x)}', "none", "tanh", opset=20),
        Edge("mode", GRID, "mode|bilinear", "mode|nearest", precision="bf16"),
        Edge(
            "padding_mode", GRID, "padding_mode|border", "padding_mode|reflection", precision="bf16"
        ),
        Edge(
            "height",
            "(float[1,4,$,8] x, float[1,1,6,2] g) {y = GridSample(x, g)}",
            1,
            2,
            precision="bf16",
        ),
        Edge(
            "input_rank",
            on("$", "y = InstanceNormalization(x, c, c)", "float[4] c"),
            "1,4,2,2,2",
            "1,4,8",
        ),
        Edge("stash_type", norm, "LayerNormalization|1", "LayerNormalization|10"),
        Edge("stash_type", norm, "RMSNormalization|1", "RMSNormalization|10", opset=23),
        Edge(
            "long_axes",
            on("1,4,$,8", "y = LayerNormalization<axis=2>(x, s)", "float[8] s"),
            1,
            2,
            "risky",
        ),
        L2,
        Edge("heads", "(float[1,$,8,8] x) {y = MatMul(x, x)}", 1, 2),
        DILATED_MAX,
        INDICES,
        Edge("mode", PAD, f"{MARGIN}|constant", f"{MARGIN}|reflect"),
        Edge(
            "constant_value",
            f"<int64[8] p = {{{MARGIN}}}, float v = {{$}}> {{y = Pad(x, p, v)}}",
            0,
            1,
        ),
        Edge("padded_axes", PAD, "0,1,0,1,0,0,0,1|constant", "0,1,0,1,0,0,1,0|constant"),
        *(
            Edge("exponent", "<float e = {$}> {y = Pow(x, e)}", e, e - 1.25)
            for e in (0.5, -0.5, 2, 3)
        ),
        Edge("exponent", "<float[$] e = {$}> {y = Pow(x, e)}", "1|2", "8|2,2,2,2,3,3,3,3"),
        Edge("exponent", "(float[1,1] x) <float e = {2}> {y = Pow(x, $)}", "e", "x"),
        Edge("weight_axes", "<float[$] s> {y = PRelu(x, s)}", "4,1,1", "4,8,1"),
        Edge("idiom", "{n = ReduceL2<axes=[1]>(x) y = $(x, n)}", "Div", "Mul"),
        *(
            Edge("reduces", reduction(op), "1,4,8,8|2", "1,4,8,8|1")
            for op in ("ReduceMean", "ReduceSum", *SUMS)
        ),
        Edge("reduces", reduction("ReduceMean"), "1,4,2,8|1,2", "1,4,1,8|1,2"),
        *(
            Edge("reduced_spatial_sizes", reduction(op), "1,1,127,2|2", "1,1,128,2|2")
            for op in ("ReduceMean", "ReduceSum", *SUMS)
        ),
        Edge("reduced_spatial_sizes", reduction("ReduceMean"), "1,1,200,2|2,3", "1,1,200,2|2"),
        *(
            Edge("spatial_sizes", reduction(op), "1,1,2,127|2", "1,1,2,128|2", "risky")
            for op in ("ReduceMean", "ReduceSum")
        ),
        ALLOWZERO,
        Edge("output_rank", "(float[1,1] x) <int64[$] s> {y = Reshape(x, s)}", 2, 0),
        Edge("mode", resize('mode="$"', "1,1,3.5,3"), "linear", "cubic"),
        Edge(
            "coordinate_transformation_mode",
            f"<float[8] r, float[4] s> {{y = Resize<{MODE}>(x, r, s)}}",
            "align_corners",
            "tf_crop_and_resize",
        ),
        Edge("scales", resize('mode="linear"', "1,1,$,2"), 63, 64, "risky"),
        Edge("scaling", resize(ASYMMETRIC, "1,1,$"), "2,8", "3,3"),
        Edge("scaling", resize(FLOOR, "1,1,$"), "6,6", "6,10"),
        Edge(
            "coordinate_transformation_mode",
            resize(f"{FLOOR}, {MODE}", "1,1,6,6"),
            "half_pixel",
            "asymmetric",
        ),
        Edge("nearest_mode", resize('nearest_mode="$"', "1,1,6,6"), "floor", "ceil"),
        Edge("scales", resize(FLOOR, "1,1,$,2"), 1, 0.5, "risky"),
        Edge("steps", STEP, "0|8|2", "7|0|-1"),
        Edge("axes", "{y = Softmax<axis=$>(x)}", 1, -1),
        Edge("axes", on("1,4,$", "y = Softmax<axis=1>(x)"), "1,1", "2,1", opset=11),
        Edge("moves_batch", on("1,1,2,2", "y = Transpose<perm=[$]>(x)"), "0,3,2,1", "1,0,2,3"),
        Edge("spatial_coverage", variance, "2,3,4|2,3,4", "3,4|3,4"),
        Edge("reduces", variance, "2,3,4|2,3,4", "1,2,3,4|1,2,3,4"),
        Edge(
            "weight_rank",
            "(float[1,4,8,8] x, int64[1,2] j) <int64[2] i> {y = Gather<axis=1>(x, $)}",
            "i",
            "j",
        ),
        # What the importer translates.
        Edge("axes", on("1,1,2,2", "y = Flatten<axis=$>(x)"), 1, 2),
        live_or_constant("Gemm", "constant_weights", "float[1,8]", "<transB=1>(x, c)", shape="1,8"),
        Edge("p", "{y = GlobalLpPool<p=$>(x)}", 2, 1),
        Edge("input_rank", on("$", "y = GlobalLpPool(x)"), "1,4,8,8", "1,4"),
        Edge("axes", "{y = LogSoftmax<axis=$>(x)}", 1, 3),
        Edge("p", POOL, "LpPool|p=2", "LpPool|p=1"),
        Edge("dilations", POOL, "LpPool|p=2", f"LpPool|{DILATED}", opset=18),
        Edge("ceil_mode", POOL, "LpPool|ceil_mode=0", "LpPool|ceil_mode=1", opset=18),
        Edge("kernel", window, "LpPool|127|", "LpPool|128|"),
        Edge("equal_shapes", "(float[1,4] a, float[1,$] b) {y = Mean(a, b)}", 4, 1),
        Edge("inputs", "{y = Mean($)}", ",".join("x" * 127), ",".join("x" * 128)),
        Edge("input_rank", on("$", "y = MeanVarianceNormalization(x)"), "1,2,2,2", "1,2,2,2,2"),
        *(Edge("version", f"{{y = {op}(x)}}", "", "", opset=(17, 18)) for op in SUMS),
        Edge("equal_ranks", "<float[$] c> {y = Sum(x, c)}", "1,4,1,1", "4,1,1"),
        SMALLEST,
        Edge("takes_whole_axis", TOP, "7|1", "8|1"),
    ]


def _sima_3() -> list[Edge]:
    return [
        Edge("ranks", RELU, "1,2,2,2,2", "1,2,2,2,2,2", "risky"),
        convolution("Conv", "input_rank", 2, 1),
        Edge("input_rank", on("$", "y = LRN<size=3>(x)"), "1,4,8,8", "1,4,8"),
        Edge("output_rank", on("1,1,4", "y = Squeeze(x, a)", "int64[$] a = {$}"), "1|1", "2|0,1"),
        *(
            Edge("axes", on("1,4,8", f"y = {op}<axis=$>(x)"), 2, 0)
            for op in ("Softmax", "LogSoftmax")
        ),
        *(
            Edge("reduces", reduction(op), "1,4,8,8|1", "1,4,8,8|0")
            for op in ("ReduceMean", "ReduceSum", *SUMS)
        ),
    ]


EDGES = {"sima": _sima(), "sima-3.0": _sima_3()}
