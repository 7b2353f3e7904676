"""Each TFLite operator, as opfit reads it, against LiteRT's kernel."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers
from tflite_files import File, LiteRt, Subgraph, schema, weights

from opfit.api.loading import load_pinned
from opfit.runtime.runner import session_of

F = np.float32
BOOL, INT = {"dtype": "bool"}, {"dtype": "int32"}
SHAPE = (1, 5, 6, 4)


def compare(path, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES", steps=1):
    model, litert = load_pinned(path), LiteRt(path, kernels)
    assert not [node.op for node in model.graph.walk() if "::" in node.op], model.notes
    session, inputs = session_of(model.graph), model.graph.inputs
    state = {
        name: np.zeros(inputs[name].shape, inputs[name].dtype) for name in model.states.values()
    }
    for seed in range(steps):
        expected, got = litert.run(feeds := litert.inputs(seed)), session.run(feeds | state)
        state = {name: got[output] for output, name in model.states.items()}
        for name, y in expected.items():
            assert (got[name].dtype, got[name].shape) == (y.dtype, y.shape)
            assert model.graph.outputs[name].shape == y.shape
            np.testing.assert_allclose(got[name], y, 2e-4, 2e-5)
    return model


def unary(op, *arguments, **options):
    return lambda g, x: g.op(op, x, *arguments, **options)


def positive(op, *arguments):
    return lambda g, x: g.op(op, g.op("EXP", x), *arguments)


def is_positive(g, x):
    return g.op("GREATER", x, F(0), out=BOOL)


def integers(op):
    def build(g, x):
        whole = g.op("CAST", g.op("MUL", x, F(20)), out=INT)
        return g.op(op, whole, [3, -3, 7, -2], out=INT)

    return build


def steps(h, w, **more):
    return {"stride_h": h, "stride_w": w, **more}


def pool(op, **more):
    return unary(op, **steps(2, 3, filter_height=3, filter_width=2, **more))


def transposed(size, kernel, stride, padding):
    def build(g, x):
        given = [1, *size, 3], weights(3, *kernel, 4), x, weights(3)
        return g.op("TRANSPOSE_CONV", *given, **steps(*stride, padding=padding))

    return build


def dilated(padding):
    def build(g, x):
        x = g.op("SPACE_TO_BATCH_ND", x, [2, 3], [[2, 3], [3, 3]])
        return g.op(
            "BATCH_TO_SPACE_ND", g.conv(x, 2, 3, 3, 4, padding=padding), [2, 3], [[0, 1], [0, 0]]
        )

    return build


def spectrum(op, length):
    def build(g, x):
        frames = g.op("RESHAPE", x, [10, 1, 12])
        y = g.op("RFFT2D", frames, [1, length], out={"dtype": "complex64"})
        return g.op(op, g.op("RESHAPE", y, [10, -1], out={"dtype": "complex64"}))

    return build


def strided(begin, end, strides, **masks):
    return unary("STRIDED_SLICE", begin, end, strides, **masks)


def first_index(g, x):
    """The start [0, n, 0, 0], where n is computed."""
    row = g.op(
        "ARG_MAX", g.op("RESHAPE", g.op("SUM", x, [0, 1, 2]), [1, 4]), 1, out=INT, output_type=2
    )
    return g.op("MUL", row, [0, 1, 0, 0], out=INT)


_PLAIN = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1 "
_PLAIN += "RELU_N1_TO_1 ROUND SIGN SIN SQUARE TANH GELU L2_NORMALIZATION ZEROS_LIKE"
_BINARY = "ADD SUB MUL DIV MAXIMUM MINIMUM SQUARED_DIFFERENCE FLOOR_DIV FLOOR_MOD PRELU"
_TESTS = "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL"
_PADS = [[0, 0], [1, 2], [2, 0], [0, 1]]
CASES = {
    **{op: unary(op) for op in _PLAIN.split()},
    **{op: positive(op) for op in ("LOG", "RSQRT", "SQRT")},
    **{op: unary(op, F([0.5, -2, 3, 0.7])) for op in _BINARY.split()},
    **{op: lambda g, x, op=op: g.op(op, g.op("ROUND", x), F(0), out=BOOL) for op in _TESTS.split()},
    **{
        f"{op} of integers": integers(op) for op in ("DIV", "FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR")
    },
    **{op: unary(op, [1, -1]) for op in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")},
    **{op: pool(op) for op in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")},
    **{f"{op} {n}": spectrum(op, n) for op, n in (("COMPLEX_ABS", 16), ("REAL", 8), ("IMAG", 16))},
    **{
        f"{op} {size} {flag}": unary(op, size, **{flag: True} if flag else {})
        for op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        for size in ([10, 18], [7, 3])
        for flag in ("", "align_corners", "half_pixel_centers")
    },
    "POW": positive("POW", F(1.5)),
    "ATAN2": lambda g, x: g.op("ATAN2", x, g.op("COS", g.op("MUL", x, F(5)))),
    "ADD_N": lambda g, x: g.op("ADD_N", x, x, g.op("ABS", x)),
    "fused clamp": unary("ADD", weights(6, 1), fused_activation_function=2),
    "lower rank": lambda g, x: g.op("MUL", g.op("MEAN", x, [0, 1]), x),
    "GELU tanh": unary("GELU", approximate=True),
    "LEAKY_RELU": unary("LEAKY_RELU", alpha=0.3),
    "FAKE_QUANT": unary("FAKE_QUANT", min=-0.7, max=1.9, num_bits=4),
    "logic": lambda g, x: g.op(
        "LOGICAL_OR",
        g.op("LOGICAL_NOT", is_positive(g, x), out=BOOL),
        np.array([True, False] * 2),
        out=BOOL,
    ),
    "REDUCE_ANY": lambda g, x: g.op("REDUCE_ANY", is_positive(g, x), [3], out=BOOL),
    "REDUCE_ALL": lambda g, x: g.op("REDUCE_ALL", is_positive(g, x), [3], out=BOOL),
    "SELECT_V2": lambda g, x: g.op("SELECT_V2", is_positive(g, x), x, weights(4)),
    "SELECT": lambda g, x: g.op("SELECT", np.array([False]), x, g.op("ABS", x)),
    "REDUCE_PROD": unary("REDUCE_PROD", [2], keep_dims=True),
    "ARG_MAX": unary("ARG_MAX", 3, out=INT, output_type=2),
    "ARG_MIN": unary("ARG_MIN", -3, out={"dtype": "int64"}, output_type=4),
    "SOFTMAX": unary("SOFTMAX", beta=0.5),
    "CUMSUM": unary("CUMSUM", 2, exclusive=True, reverse=True),
    "TOPK_V2": unary("TOPK_V2", 2, out=[{}, INT]),
    "LRN": unary("LOCAL_RESPONSE_NORMALIZATION", radius=1, bias=2.0, alpha=0.3, beta=0.7),
    "CONV_2D": unary(
        "CONV_2D", weights(3, 2, 3, 4), weights(3), **steps(2, 3, fused_activation_function=3)
    ),
    "grouped": unary(
        "CONV_2D", weights(6, 2, 2, 2), weights(6), **steps(1, 1, padding=1, dilation_w_factor=2)
    ),
    "DEPTHWISE": unary(
        "DEPTHWISE_CONV_2D", weights(1, 3, 2, 8), weights(8), **steps(2, 1, depth_multiplier=2)
    ),
    "CONV_3D": lambda g, x: g.op(
        "CONV_3D",
        g.op("RESHAPE", x, [1, 5, 3, 2, 4]),
        weights(2, 3, 1, 4, 3),
        **steps(2, 1, stride_d=2),
    ),
    "transposed same": transposed((10, 18), (3, 4), (2, 3), 0),
    "transposed odd": transposed((9, 11), (4, 3), (2, 2), 0),
    "transposed sparse": transposed((10, 12), (1, 1), (2, 2), 0),
    "transposed valid": transposed((12, 13), (3, 3), (2, 2), 1),
    "dilated": dilated(1),
    "batches": dilated(0),
    "valid pool": pool("MAX_POOL_2D", padding=1, fused_activation_function=1),
    "dense flat": unary("FULLY_CONNECTED", weights(7, 120), weights(7)),
    "dense cells": unary("FULLY_CONNECTED", weights(7, 4), None, keep_num_dims=True),
    "dense rows": unary("FULLY_CONNECTED", weights(7, 4), weights(7), fused_activation_function=1),
    "dense across": unary("FULLY_CONNECTED", weights(7, 24), None),
    "BATCH_MATMUL": lambda g, x: g.op("BATCH_MATMUL", x, x, adj_y=True),
    "adjoint": unary("BATCH_MATMUL", weights(6, 2), adj_x=True),
    "DEPTH_TO_SPACE": lambda g, x: g.op("DEPTH_TO_SPACE", g.conv(x, 8, 1, 1, 4), block_size=2),
    "SPACE_TO_DEPTH": lambda g, x: g.op(
        "SPACE_TO_DEPTH", g.op("RESHAPE", x, [1, 10, 6, 2]), block_size=2
    ),
    "RESHAPE": lambda g, x: g.op(
        "ABS", g.op("RESHAPE", g.op("RESHAPE", x, [8, -1]), new_shape=[3, 40])
    ),
    "SQUEEZE": lambda g, x: g.op("ABS", g.op("EXPAND_DIMS", g.op("SQUEEZE", x), -2)),
    "TRANSPOSE": lambda g, x: g.op("RESHAPE", g.op("TRANSPOSE", x, [2, 0, 3, 1]), [8, 15]),
    "shapes": lambda g, x: g.op(
        "FILL", g.op("SHAPE", x, out=INT, out_type=2), g.op("SUM", x, [0, 1, 2, 3])
    ),
    "RANGE": lambda g, x: g.op(
        "ADD", x, g.op("CAST", g.op("RANGE", 0, g.op("RANK", x, out=INT), 1, out=INT))
    ),
    "BROADCAST_TO": lambda g, x: g.op(
        "BROADCAST_TO", x, g.op("BROADCAST_ARGS", [2, 1, 1, 1], list(SHAPE), out=INT)
    ),
    "TILE": unary("TILE", [1, 2, 1, 3]),
    "PAD": unary("PAD", _PADS),
    "PADV2": unary("PADV2", _PADS, F(-3)),
    "reflect": unary("MIRROR_PAD", _PADS, mode=0),
    "symmetric": unary("MIRROR_PAD", _PADS, mode=1),
    "edge": unary("MIRROR_PAD", [[0, 0], [1, 1], [1, 0], [0, 0]], mode=1),
    "CONCATENATION": lambda g, x: g.op("CONCATENATION", x, weights(1, 5, 6, 2), x, axis=-1),
    "PACK": lambda g, x: g.op("PACK", x, g.op("ABS", x), values_count=2, axis=2),
    "UNPACK": unary("UNPACK", out=[{}] * 4, num=4, axis=-1),
    "SPLIT": lambda g, x: g.op("SPLIT", 2, x, out=[{}] * 3, num_splits=3),
    "SPLIT_V": unary("SPLIT_V", [1, -1], 3, out=[{}, {}], num_splits=2),
    "SLICE": unary("SLICE", [0, 1, 2, 0], [1, -1, 2, 3]),
    "computed slice": lambda g, x: g.op("SLICE", x, first_index(g, x), [1, 2, 6, 4]),
    "masks": strided([0, 3, 1, 9], [1, 0, -1, 0], [1, -2, 2, -1], end_mask=8),
    "shrink": strided(
        [0, -1, 1], [0, 0, 4], [1, 1, 1], begin_mask=1, end_mask=1, shrink_axis_mask=2
    ),
    "ellipsis": strided([0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsis_mask=1, new_axis_mask=2),
    "REVERSE_V2": unary("REVERSE_V2", [3]),
    "update": unary("DYNAMIC_UPDATE_SLICE", weights(1, 2, 6, 4), [0, 4, 0, 0]),
    "computed update": lambda g, x: g.op(
        "DYNAMIC_UPDATE_SLICE", x, weights(1, 3, 6, 4), first_index(g, x)
    ),
    "GATHER": unary("GATHER", [[3, 0], [1, 1]], axis=-1),
    "one index": unary("GATHER", 2, axis=1),
    "batched gather": unary("GATHER", [[[0, 5]] * 4 + [[1, 2]]], axis=2, batch_dims=2),
    "GATHER_ND": unary("GATHER_ND", [[0, 4], [0, 1]]),
    "EMBEDDING_LOOKUP": lambda g, x: g.op("EMBEDDING_LOOKUP", first_index(g, x), weights(5, 3)),
    "SCATTER_ND": lambda g, x: g.op(
        "SCATTER_ND", [[1], [0], [1]], g.op("RESHAPE", x, [3, 40]), [4, 40]
    ),
    "ONE_HOT": lambda g, x: g.op("ONE_HOT", first_index(g, x), 5, F(2), F(-1), axis=0),
}


@pytest.mark.parametrize("is_after_a_layer", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_operator(tmp_path, case, is_after_a_layer):
    """Behind a convolution, the operator's input is stored with its channels first."""
    g = Subgraph()
    x = g.input(*SHAPE)
    y = CASES[case](g, g.conv(x, 4, 1, 1, 4) if is_after_a_layer else x)
    compare(g.save(tmp_path, *(y if isinstance(y, list) else [y])))


def test_dilation_by_batches_is_one_convolution(tmp_path):
    g = Subgraph()
    model = compare(g.save(tmp_path, dilated(1)(g, g.input(*SHAPE))))
    assert [node.op for node in model.graph.nodes] == ["Transpose", "Conv", "Transpose"]


def test_half_precision_weights_are_float32(tmp_path):
    g = Subgraph()
    widened = g.op("DEQUANTIZE", weights(3, 3, 3, 4).astype("float16"))
    y = g.op("CONV_2D", g.input(*SHAPE), widened, weights(3), **steps(1, 1))
    assert {x.dtype for x in compare(g.save(tmp_path, y)).graph.names} == {np.dtype(F)}


def test_four_bit_weights(tmp_path):
    g, pairs = Subgraph(), np.arange(0, 240, 20, dtype="uint8")
    matrix = g.op("DEQUANTIZE", g.tensor((6, 4), "int4", (0.1, 0), pairs))
    compare(g.save(tmp_path, g.op("FULLY_CONNECTED", g.input(2, 4), matrix, None)))


@pytest.mark.parametrize("block", [None, 2])
def test_sparse_weights(tmp_path, block):
    def level(size=0, segments=None, indices=None):
        made = schema.DimensionMetadataT(format=int(bool(segments)), denseSize=size)
        if segments:
            made.arraySegmentsType, made.arraySegments = 1, schema.Int32VectorT(segments)
            made.arrayIndicesType, made.arrayIndices = 3, schema.Uint8VectorT(indices)
        return made

    levels = [level(3), level(0, [0, 2, 2, 3], [0, 3, 1]), *[level(block)] * bool(block)]
    sparsity = schema.SparsityParametersT([*range(len(levels))], [1] * bool(block), levels)
    g, columns = Subgraph(), 4 * (block or 1)
    stored = g.tensor((3, columns), data=weights(3 * (block or 1)), sparsity=sparsity)
    y = g.op("FULLY_CONNECTED", g.input(2, columns), g.op("DENSIFY", stored), None)
    compare(g.save(tmp_path, y))


def lstm_weights(features, cells, *forms):
    """The first 17 inputs after the data, and the gains."""
    outputs, has_input_gate = 3 if "projection" in forms else cells, "coupled" not in forms

    def gates(*shape, count=4):
        return [weights(*shape) * 3 if n or has_input_gate else None for n in range(count)]

    peepholes = gates(cells, count=3) if "peephole" in forms else [None] * 3
    projection = [weights(3, cells), weights(3)] if "projection" in forms else [None] * 2
    given = [*gates(cells, features), *gates(cells, outputs), *peepholes, *gates(cells)]
    return [*given, *projection], outputs, gates(cells) if "norm" in forms else [None] * 4


def memory(g, *shape):
    return g.tensor(shape, is_variable=True)


@pytest.mark.parametrize(
    ("shape", "time_major", "forms"),
    [
        ((2, 7, 4), False, ()),
        ((7, 2, 4), True, ("coupled", "peephole")),
        ((2, 3, 4), False, ("projection", "norm", "peephole")),
        ((2, 600, 4), False, ()),
        ((2, 1, 4), False, ()),
        ((2, 4), None, ("projection",)),
    ],
)
def test_lstm(tmp_path, shape, time_major, forms):
    """A layer of one step keeps its state from run to run."""
    g, (given, outputs, gains) = Subgraph(), lstm_weights(4, 5, *forms)
    op, options = "UNIDIRECTIONAL_SEQUENCE_LSTM", {"time_major": time_major}
    op, options = ("LSTM", {}) if time_major is None else (op, options)
    options |= {"fused_activation_function": 4, "cell_clip": 0.8, "proj_clip": 0.6}
    y = g.op(op, g.input(*shape), *given, memory(g, 2, outputs), memory(g, 2, 5), *gains, **options)
    is_streamed = np.prod(shape) == 8
    assert (
        len(compare(g.save(tmp_path, y), steps=3 if is_streamed else 1).states) == 2 * is_streamed
    )


@pytest.mark.parametrize("merged", [False, True])
def test_lstm_in_both_directions(tmp_path, merged):
    g, both = Subgraph(), [*lstm_weights(4, 5)[0], *lstm_weights(4, 5)[0]]
    # With merged outputs, LiteRT misreads its state unless time comes first.
    given = (
        g.input(*[2, 6][:: -1 if merged else 1], 4),
        *both,
        *(memory(g, 2, 5) for _ in range(4)),
        *[None] * 9,
    )
    options = {"merge_outputs": merged, "time_major": merged, "fused_activation_function": 4}
    outputs = g.op("BIDIRECTIONAL_SEQUENCE_LSTM", *given, out=[{}] * (2 - merged), **options)
    compare(g.save(tmp_path, *outputs))


@pytest.mark.parametrize(
    ("op", "shape", "given", "state", "options", "runs"),
    [
        ("RNN", (2, 4), [(5, 4), (5, 5), (5,)], 5, {}, 3),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", (2, 6, 4), [(5, 4), (5, 5), (5,)], 5, {}, 1),
        ("SVDF", (2, 4), [(6, 4), (6, 3), (3,)], 18, {"rank": 2}, 5),
    ],
)
def test_other_recurrent_layers(tmp_path, op, shape, given, state, options, runs):
    g = Subgraph()
    inputs = g.input(*shape), *(weights(*each) for each in given), memory(g, 2, state)
    y = g.op(op, *inputs, fused_activation_function=1, **options)
    compare(g.save(tmp_path, y), steps=runs)


def loop(test, count=4):
    """Writes each pass's result into a list, as a converted Keras layer does."""
    file = File()
    main, condition, body = (file.graph() for _ in range(3))

    def arguments(g):
        return g.input(**INT), g.input(1, 3), g.input(count, 3)

    condition.outputs(test(condition, *arguments(condition)[:2]))
    i, h, rows = arguments(body)
    h = body.op("TANH", body.op("FULLY_CONNECTED", h, weights(3, 3) / 2, None))
    start = body.op("PACK", i, 0, out=INT, values_count=2)
    rows = body.op("DYNAMIC_UPDATE_SLICE", rows, h, start)
    body.outputs(body.op("ADD", i, 1, out=INT), h, rows)
    given, indices = (0, main.input(1, 3), np.zeros((count, 3), F)), {"cond_subgraph_index": 1}
    return main.outputs(
        *main.op("WHILE", *given, out=[INT, {}, {}], body_subgraph_index=2, **indices)[1:]
    )


def test_a_counted_loop_is_unrolled_and_its_list_joined_once(tmp_path):
    main = loop(lambda g, i, _: g.op("LESS", i, 4, out=BOOL))
    ops = [node.op for node in compare(main.file.save(tmp_path)).graph.nodes]
    assert sorted(ops) == ["Concat", *["Gemm"] * 4, *["Tanh"] * 4]


def test_a_loop_that_the_data_ends_stays_a_loop(tmp_path):
    main = loop(
        lambda g, _, h: g.op("GREATER", g.op("SUM", g.op("ABS", h), [0, 1]), F(0.05), out=BOOL)
    )
    assert "Loop" in [node.op for node in compare(main.file.save(tmp_path), steps=3).graph.nodes]


@pytest.mark.parametrize("is_constant", [False, True])
def test_if(tmp_path, is_constant):
    file = File()
    main, *branches = (file.graph() for _ in range(3))
    for g, op in zip(branches, ("SIN", "COS")):
        g.outputs(g.op(op, g.input(*SHAPE)))
    x = main.conv(main.input(*SHAPE), 4, 1, 1, 4)
    test = np.array(False) if is_constant else is_positive(main, main.input())
    y = main.op("IF", test, x, then_subgraph_index=1, else_subgraph_index=2)
    compare(main.save(tmp_path, y), steps=6)


def test_a_composite_is_its_decomposition(tmp_path):
    file = File()
    main, inner = file.graph(), file.graph()
    inner.outputs(inner.op("SIN", inner.input(*SHAPE)))
    y = main.op("STABLEHLO_COMPOSITE", main.input(*SHAPE), out={"shape": SHAPE})
    [op] = main.table.operators
    op.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    op.builtinOptions2 = schema.StableHLOCompositeOptionsT("own.sine", 1, [0])
    compare(main.save(tmp_path, y))


def detector(g, regular, per_box=1, threshold=0.9):
    options = {"max_detections": 12, "max_classes_per_detection": per_box, "num_classes": 3}
    options |= {"use_regular_nms": regular, "detections_per_class": 5}
    options |= {"nms_score_threshold": threshold, "nms_iou_threshold": 0.3}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    anchors = np.random.default_rng(0).uniform(0.2, 0.8, (20, 4)).astype(F)
    given = g.input(1, 20, 4), g.input(1, 20, 4), anchors
    return g.op(
        "TFLite_Detection_PostProcess", *given, out=[{}] * 4, custom=flexbuffers.Dumps(options)
    )


@pytest.mark.parametrize(("regular", "per_box"), [(True, 1), (False, 1), (False, 2)])
@pytest.mark.parametrize("threshold", [-5.0, 1.2, 9.0])
def test_detection(tmp_path, regular, per_box, threshold):
    g = Subgraph()
    path = g.save(tmp_path, *detector(g, regular, per_box, threshold))
    litert = LiteRt(path)
    *expected, count = litert.run(feeds := litert.inputs()).values()
    *got, own_count = session_of(load_pinned(path).graph).run(feeds).values()
    assert count == own_count and bool(count) == (threshold < 9)
    rows = int(count.item()) * per_box
    for y, own in zip(expected, got):
        assert y.shape == own.shape and not own[:, rows:].any()
        np.testing.assert_allclose(own[:, :rows], y[:, :rows], atol=1e-6)


@pytest.mark.parametrize("version", [4, 5])
def test_non_max_suppression(tmp_path, version):
    g, extra = Subgraph(), version - 4
    given = g.input(20, 4), g.input(20), 12, F(0.2), F(0.1), *[F(0)] * extra
    outputs = g.op(f"NON_MAX_SUPPRESSION_V{version}", *given, out=[INT, *[{}] * extra, INT])
    compare(g.save(tmp_path, *outputs))


@pytest.mark.parametrize(("kernel", "padding", "size"), [(2, 1, 8), (4, 1, 8), (3, 2, 9)])
def test_mediapipe_transposed_convolution(tmp_path, kernel, padding, size):
    g = Subgraph()
    given = g.input(1, 4, 4, 3), weights(2, kernel, kernel, 3), weights(2)
    custom, out = struct.pack("<3i", padding, 2, 2), {"shape": (1, size, size, 2)}
    y = g.op("Convolution2DTransposeBias", *given, out=out, custom=custom)
    compare(g.save(tmp_path, y), "AUTO")


def test_mediapipe_pool_and_unpool(tmp_path):
    g, custom = Subgraph(), struct.pack("<10i", 2, 2, 2, 2, 2, *[0] * 5)
    small = {"shape": (1, 2, 3, 3)}
    y, index = g.op("MaxPoolingWithArgmax2D", g.input(1, 4, 6, 3), out=[small] * 2, custom=custom)
    y = g.op("MaxUnpooling2D", y, index, out={"shape": (1, 4, 6, 3)}, custom=custom)
    compare(g.save(tmp_path, y), "AUTO")
