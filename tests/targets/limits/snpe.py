"""A graph just inside each limit of SNPE, and one just outside."""

from targets.limits.edges import (
    ALLOWZERO,
    DILATED,
    DILATED_MAX,
    DILATED_TRANSPOSE,
    FLOOR,
    GELU,
    GRID,
    HALF,
    INDICES,
    L2,
    LAST_INDEX,
    LIVE_NORM,
    MARGIN,
    MODE,
    PAD,
    POOL,
    PRODUCT,
    RELU,
    TRAINING,
    WRAP,
    Edge,
    gemm,
    live_or_constant,
    on,
    pair,
    parameter,
    recurrent,
    resize,
    typed,
)


def _snpe() -> list[Edge]:
    branches = """(bool c, float[4] x) {y = If(c) <then_branch = a () => (float[4] t) {t = Relu(x)},
        else_branch = b () => (e) {e = $}>}"""
    roi = f"<float[1,4] r, int64[1] i> {{y = RoiAlign<{MODE}>(x, r, i)}}"
    scatter = '(float[4] x) <int64[$] i, float[1] u> {y = $<reduction="$">(x, i, u)}'
    return [
        *LAST_INDEX,
        TRAINING,
        TRAINING._replace(property="outputs"),
        LIVE_NORM,
        Edge("axis_is_minus_rank", "<int64 a = {$}> {y = CumSum(x, a)}", -3, -4),
        Edge(
            "training", "<float r = {0.5}, bool t = {$}> {d = Dropout(x, r, t) y = Relu(d)}", 0, 1
        ),
        Edge("idiom", GELU, 1.4142135, 1.5),
        parameter("Expand", "int64[1]={8}"),
        Edge("approximate", '{y = Gelu<approximate="$">(x)}', "tanh", "sigmoid", opset=20),
        gemm("transA", 0, 1),
        Edge("transB", on("8,8", "y = Gemm<transB=$>(x, x)"), 1, 0),
        *(
            Edge("input_rank", on("$", f"y = {op}(x)"), inside, outside)
            for op in ("GlobalAveragePool", "GlobalMaxPool")
            for inside, outside in (("1,2,2", "1,2"), ("1,2,2,2,2", "1,2,2,2,2,2"))
        ),
        Edge(
            "input_rank",
            "(float[$] x, float[$] g) {y = GridSample(x, g)}",
            "1,1,2,2,2|1,2,2,2,3",
            "1,1,2|1,2,1",
            opset=20,
        ),
        recurrent(
            "GRU",
            "default_activations",
            'activations=["Sigmoid","Tanh"]',
            'activations=["Sigmoid","Relu"]',
        ),
        recurrent("LSTM", "default_activations", "layout=0", 'activations=["Tanh","Tanh","Tanh"]'),
        recurrent("RNN", "default_activations", "clip=1.0", "activation_alpha=[0.5]"),
        *(recurrent(op, "clips_gates", "layout=0", "clip=1.0") for op in ("GRU", "LSTM")),
        recurrent("LSTM", "input_forget", "input_forget=0", "input_forget=1"),
        recurrent("LSTM", "layout", "layout=0", "layout=1"),
        recurrent("RNN", "layout", "layout=0", "layout=1", verdict="risky"),
        Edge("matching_branches", branches, "Neg(x)", "Concat<axis=0>(x, x)"),
        Edge("version", "{y = LogSoftmax<axis=-1>(x)}", "", "", "risky", opset=(12, 13)),
        L2,
        DILATED_MAX,
        INDICES,
        WRAP,
        live_or_constant("PRelu", "constant_weights", "float[8]", "(x, c)"),
        ALLOWZERO,
        pair("input_rank", resize(FLOOR, "1,1,2", "1,2,2"), resize(FLOOR, "1,2", "2,2")),
        Edge("coordinate_transformation_mode", roi, "output_half_pixel", "half_pixel"),
        *(
            Edge("reduction", scatter, f"{op}|add", f"{op}|max", "risky", 18)
            for op in ("1|ScatterElements", "1,1|ScatterND")
        ),
        *(
            Edge("constant_result", f"{{a = $(x) s = {op}(a) y = Abs(s)}}", "Relu", "NonZero")
            for op in ("Shape", "Size")
        ),
        Edge("mode", '<float[4] s> {y = Upsample<mode="$">(x, s)}', "linear", "cubic", opset=9),
        *(
            Edge(name, "{y = FC<axis=$, axis_w=$>(x, x, x)}", "1|1", outside)
            for name, outside in (("axis", "2|1"), ("axis_w", "1|2"))
        ),
    ]


def _htp() -> list[Edge]:
    nearest = 'nearest_mode="$", ' + MODE
    average = "{y = AveragePool<kernel_shape=[3,3], $>(x)}"
    norm = """<float two = {2}, float[8] w> {q = Pow(x, two) m = ReduceMean<axes=[-1]>(q)
        s = Sqrt(m) r = Reciprocal(s) n = Mul(x, r) y = Mul($)}"""
    wrong = "wrong"
    return [
        Edge("constant_first", norm, "n, w", "w, n", "risky"),
        Edge("ranks", RELU, "1,2,2,2,2", "1,2,2,2,2,2"),
        Edge(
            "output_rank",
            on("$", "y = Gather(x, i)", "int64[1] i = {0}"),
            "2,2,2,2",
            "2,2,2,2,2",
            "risky",
        ),
        Edge(
            "weight_axes", on("1,2,2,2", "y = PRelu(x, s)", "float[$] s"), "2,1,1", "2,2,1", "risky"
        ),
        Edge(
            "input_rank",
            on("$", 'y = Pad<mode="reflect">(x, p)', "int64[$] p = {$}"),
            "1,2,2,2|8|0,0,0,1,0,0,0,1",
            "1,2,2,2,2|10|0,0,0,0,1,0,0,0,0,1",
        ),
        Edge(
            "input_rank",
            on("$", "y = LayerNormalization(x, s)", "float[2] s"),
            "1,2,2,2",
            "1,2,2,2,2",
        ),
        Edge("empty", RELU, "1,1", "1,0"),
        parameter("Clip", "float"),
        typed("float16", "double", "Add(x, x)"),
        typed("int32", "int8", "Max(x, x)"),
        typed("float", "int32", "Neg(x)"),
        typed("int32", "bool", "Equal(x, x)"),
        Edge("inputs", "{y = Sum($)}", "x, x", "x"),
        Edge(
            "wide_integers", "($[4] x) {w = Cast<to=7>(x) y = Add(w, w)}", "bool", "int32", "risky"
        ),
        Edge("dilations", average, "dilations=[1,1]", DILATED, opset=19),
        Edge(
            "overhangs", average, "ceil_mode=1, strides=[5,5]", "ceil_mode=1, strides=[2,2]", wrong
        ),
        Edge("centred_padding", average, "pads=[1,1,1,1]", "pads=[0,0,1,1]", wrong),
        Edge(
            "centred_padding",
            average,
            "count_include_pad=1, pads=[1,0,1,0]",
            "count_include_pad=1, pads=[1,1,0,0]",
            "risky",
        ),
        DILATED_TRANSPOSE,
        PRODUCT,
        gemm("alpha", 1.0, 2.0),
        gemm("beta", 1.0, 2.0),
        Edge("mode", GRID, "mode|bilinear", "mode|bicubic"),
        Edge("mode", GRID, "mode|bilinear", "mode|nearest", "risky"),
        Edge("outputs", "<float[8] s> {$ = LayerNormalization(x, s)}", "y", "y, m"),
        Edge("p", POOL, "LpPool|p=1", "LpPool|p=3"),
        Edge("dilations", POOL, "LpPool|p=2", f"LpPool|{DILATED}", opset=18),
        Edge("fmod", "(int32[4] x) {y = Mod<fmod=$>(x, x)}", 0, 1),
        Edge(
            "constant_others",
            "(int64[4] i, float[2] live) <int64 n, float[2] v> {y = OneHot(i, n, $)}",
            "v",
            "live",
        ),
        Edge("mode", PAD, f"{MARGIN}|reflect", f"{MARGIN}|edge", wrong),
        Edge("pads", PAD, "0,0,-1,0,0,0,0,1|constant", "0,0,-1,0,0,0,0,1|reflect"),
        Edge("equal_types", "<$ e = {2}> {y = Pow(x, e)}", "float", "int64"),
        Edge("scales_space_only", resize(HALF, "1,$,2,2"), 1, 2),
        Edge("antialias", resize('mode="linear", antialias=$', "1,1,0.5,0.5"), 0, 1, opset=18),
        Edge(
            "coordinate_transformation_mode",
            resize(MODE, "1,1,2,2"),
            "half_pixel",
            "half_pixel_symmetric",
            opset=19,
        ),
        Edge("exact_scales", resize('mode="linear"', "1,1,1,$"), 0.625, 0.6, wrong),
        Edge("input_rank", resize('mode="$"', "1,1,2", "1,4,8"), "linear", "nearest"),
        Edge(
            "nearest_mode",
            resize('nearest_mode="$"', "1,1,2,2"),
            "round_prefer_ceil",
            "ceil",
            wrong,
        ),
        Edge(
            "coordinate_transformation_mode",
            resize(nearest, "1,1,1.5,2"),
            "floor|asymmetric",
            "floor|half_pixel",
            wrong,
        ),
        Edge(
            "coordinate_transformation_mode",
            resize(MODE, "1,1,2,2"),
            "half_pixel",
            "asymmetric",
            wrong,
        ),
        Edge("whole_scales", resize(HALF, "1,1,2,$"), 3, 1.5, wrong),
        Edge(
            "whole_scales",
            resize(nearest, "1,1,1.5,2"),
            "round_prefer_ceil|half_pixel",
            "round_prefer_ceil|pytorch_half_pixel",
            wrong,
        ),
        recurrent("LSTM", "names_activations", "layout=0", 'activations=["Sigmoid","Tanh","Tanh"]'),
        Edge(
            "stacks_single_rows",
            on("$,8", "y = MatMul(x, w)", "float[8,8] w"),
            "1,4",
            "4,1",
            "risky",
        ),
        Edge("input_rank", on("$", "y = ReduceL2(x)"), "2,3,4,5", "2,3,4,5,6"),
        Edge(
            "follows_layer",
            on("1,4,8,8", "t = $ y = PRelu(t, s)", "float[4,4,1,1] w, float[4,1,1] s"),
            "Conv(x, w)",
            "Relu(x)",
            precision="a16",
        ),
    ]


EDGES = {"snpe": _snpe(), "snpe-htp": _htp()}
