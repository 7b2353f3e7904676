"""A way to write a graph on each side of a limit, and those that several targets share."""

from __future__ import annotations

from typing import NamedTuple


class Edge(NamedTuple):
    """`graph` has a $ where `inside` or `outside` goes; a | parts the fillings of several."""

    property: str
    graph: str
    inside: object
    outside: object
    verdict: str = "unsupported"
    opset: int | tuple[int, int] = 17
    precision: str | None = None

    def filled(self, filling: object) -> str:
        text = self.graph
        for part in str(filling).split("|"):
            text = text.replace("$", part, 1)
        return text


def on(shape: str, nodes: str, constants: str = "") -> str:
    return f"(float[{shape}] x) {f'<{constants}>' if constants else ''} {{{nodes}}}"


def live_or_constant(op: str, name: str, declared: str, call: str, **more) -> Edge:
    """A node whose operand `c` is a constant inside the limit, and an input outside."""
    kind, _, value = declared.partition("=")
    constant = f"<{kind} c{f' = {value}' if value else ''}>"
    shape = more.pop("shape", "1,4,8,8")
    graph = f"(float[{shape}] x$) $ {{y = {op}{call}}}"
    return Edge(name, graph, f"|{constant}", f", {kind} c|", **more)


def parameter(op: str, declared: str, call: str = "(x, c)", **more) -> Edge:
    return live_or_constant(op, "constant_parameters", declared, call, **more)


def resize(attributes: str, scales: str, shape: str = "1,4,8,8") -> str:
    count = shape.count(",") + 1
    return on(shape, f"y = Resize<{attributes}>(x, , s)", f"float[{count}] s = {{{scales}}}")


def quantized(op: str, a: str, b: str, shape: str = "1,8", weights: str = "8,8") -> str:
    """A product of dequantized operands. Each of `a` and `b` is "type, scales, zero, axis"."""
    constants, nodes = [], []
    for name, given in (("a", a), ("b", b)):
        kind, count, zero, axis = given.split(",")
        size = "" if count == "1" else f"[{count}]"
        zeros = ",".join([zero] * int(count))
        constants += [f"float{size} {name}s", f"{kind}{size} {name}z = {{{zeros}}}"]
        nodes.append(f"{name} = DequantizeLinear<axis={axis}>({name}q, {name}s, {name}z)")
    first, second = f"{a.split(',')[0]}[{shape}] aq", f"{b.split(',')[0]}[{weights.lstrip('~')}] bq"
    inputs = f"{first}, {second}" if weights[0] == "~" else first  # ~ marks live weights.
    constants += [] if weights[0] == "~" else [second]
    return f"({inputs}) <{', '.join(constants)}> {{{' '.join(nodes)} y = {op}(a, b)}}"


def pair(name: str, inside: str, outside: str, *rest, **more) -> Edge:
    return Edge(name, "$", inside, outside, *rest, **more)


MODE = 'coordinate_transformation_mode="$"'
HALF, ASYMMETRIC = MODE.replace("$", "half_pixel"), MODE.replace("$", "asymmetric")
FLOOR = 'nearest_mode="floor"'
RELU = on("$", "y = Relu(x)")
POOL = "{y = $<kernel_shape=[2,2], $>(x)}"
DILATED = "dilations=[1,2]"
INDICES = Edge("outputs", "{$ = MaxPool<kernel_shape=[2,2]>(x)}", "y", "y, i")
DILATED_MAX = Edge("dilations", POOL, "MaxPool|dilations=[1,1]", f"MaxPool|{DILATED}")
TRANSPOSED = "<float[4,$,2,2] w> {y = ConvTranspose<kernel_shape=[2,2], $>(x, w)}"
DILATED_TRANSPOSE = Edge("dilations", TRANSPOSED, "4|dilations=[1,1]", f"4|{DILATED}")
L2 = Edge("p", "{y = LpNormalization<p=$>(x)}", 2, 1)
ALLOWZERO = Edge("allowzero", "<int64[2] s = {1,256}> {y = Reshape<allowzero=$>(x, s)}", 0, 1)
NORM = "<float[4] c> {$ = BatchNormalization<training_mode=$>(x, c, c, c, c)}"
TRAINING = Edge("training_mode", NORM, "y|0", "y, m, v|1")
LIVE_NORM = live_or_constant("BatchNormalization", "constant_others", "float[4]", "(x, c, c, c, c)")
PAD = '<int64[8] p = {$}> {y = Pad<mode="$">(x, p)}'
MARGIN = "0,0,1,1,0,0,1,1"
WRAP = Edge("mode", PAD, f"{MARGIN}|reflect", f"{MARGIN}|wrap", opset=19)
STEP = """<int64[1] a = {$}, int64[1] b = {$}, int64[1] c = {3}, int64[1] d = {$}>
    {y = Slice(x, a, b, c, d)}"""
GEMM = on("8,8", "y = Gemm<transB=1, $=$>(x, w, b)", "float[8,8] w, float[8] b")
GRID = '(float[1,4,1,8] x, float[1,1,6,2] g) {y = GridSample<$="$">(x, g)}'
EINSUM = '(float[$] a, float[$] b) {y = Einsum<equation="$">(a, b)}'
PRODUCT = Edge("matrix_product", EINSUM, "2,4,8|2,6,8|bik,bjk->bij", "4|6|i,j->ij")
TOP = "<int64[1] k = {$}> {y, i = TopK<largest=$>(x, k)}"
SMALLEST = Edge("largest", TOP, "2|1", "2|0")
GELU = """<float r = {$}, float one, float h = {0.5}>
    {a = Div(x, r) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, h)}"""
TYPED = "($[1,4,8,8] x) {y = $}"
RECURRENT = "(float[2,2,4] x) <float[1,$,4] w, float[1,$,1] r> {y = $<hidden_size=1, $>(x, w, r)}"
LAST_INDEX = [
    Edge("select_last_index", f"{{y = {op}<axis=1, select_last_index=$>(x)}}", 0, 1)
    for op in ("ArgMax", "ArgMin")
]


def gemm(name: str, inside: object, outside: object) -> Edge:
    return Edge(name, GEMM, f"{name}|{inside}", f"{name}|{outside}")


def typed(inside: str, outside: str, call: str, name: str = "types", **more) -> Edge:
    return Edge(name, TYPED, f"{inside}|{call}", f"{outside}|{call}", **more)


def recurrent(op: str, name: str, inside: str, outside: str, **more) -> Edge:
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    return Edge(name, RECURRENT, *(f"{gates}|{gates}|{op}|{a}" for a in (inside, outside)), **more)


def convolution(op: str, name: str, inside: int, outside: int, **more) -> Edge:
    """With that many spatial axes."""
    graph = f"(float[1,4$] x) <float[4,4$] w> {{y = {op}<kernel_shape=[$]>(x, w)}}"
    sides = (f"{',4' * n}|{',2' * n}|{','.join('2' * n)}" for n in (inside, outside))
    return Edge(name, graph, *sides, **more)


def pool(op: str, name: str, inside: int, outside: int, **more) -> Edge:
    sides = (f"{',4' * n}|{','.join('2' * n)}" for n in (inside, outside))
    return Edge(name, on("1,4$", f"y = {op}<kernel_shape=[$]>(x)"), *sides, **more)


def reduction(op: str) -> str:
    if op == "ReduceSum":
        return "(float[$] x) <int64[1] a = {$}> {y = ReduceSum(x, a)}"
    return on("$", f"y = {op}<axes=[$]>(x)")
