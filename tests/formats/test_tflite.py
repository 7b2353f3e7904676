"""TFLite files through check, fit and extract."""

import inspect
import json
import re
import struct
import subprocess
import sys

import numpy as np
import onnx
import pytest
from flatbuffers import flexbuffers
from hypothesis import given, settings
from hypothesis import strategies as st
from tflite_files import File, LiteRt, Subgraph, quantized_network, schema, weights

import opfit
from opfit import OpfitError
from opfit.api.loading import load_pinned
from opfit.formats.tflite import schema as own_schema
from opfit.formats.tflite.importer import CONVERTERS
from opfit.formats.tflite.operators import register
from opfit.formats.tflite.source import read_file
from opfit.runtime import litert
from opfit.runtime.litert_process import LiteRtProcess
from opfit.runtime.runner import session_of
from opfit.session import RunError
from opfit.verify.verifier import Verifier

INT, BOOL = {"dtype": "int32"}, {"dtype": "bool"}


def network(g, **fields):
    """A gated block, an enlargement and a classifier."""
    x = g.op("PAD", g.input(1, 6, 6, 3, name="image", **fields), [[0, 0], [1, 1], [1, 1], [0, 0]])
    x = g.conv(x, 4, 3, 3, 3, stride=2, fused_activation_function=1, out={"name": "stem"})
    gate = g.op("FULLY_CONNECTED", g.op("MEAN", x, [1, 2]), weights(4, 4), None)
    x = g.op("MUL", x, g.op("RESHAPE", g.op("LOGISTIC", gate), [-1, 1, 1, 4]))
    x = g.op("CONCATENATION", x, g.op("PRELU", x, weights(1, 1, 4)), axis=3)
    x = g.op("RESIZE_BILINEAR", g.conv(x, 2, 1, 1, 8), [8, 8], half_pixel_centers=True)
    return g.op("FULLY_CONNECTED", x, weights(5, 128), weights(5), out={"name": "logits"})


def saved(folder, build, **fields):
    g = Subgraph()
    return g.save(folder, build(g, **fields))


def stage_ops(folder):
    files = sorted(folder.glob("stages/*.onnx"))
    return [node.op_type for file in files for node in onnx.load(file).graph.node]


def test_the_schema_is_the_published_one():
    names = [name for name in vars(schema.BuiltinOperator) if name.isupper()]
    assert [getattr(schema.BuiltinOperator, name) for name in names] == [*range(len(names))]
    assert names[: len(own_schema.OPERATORS)] == own_schema.OPERATORS
    register(set(names))
    assert all(op in names or not op.isupper() for op in CONVERTERS)
    for code, dtype in enumerate(own_schema.TYPES):
        assert (
            dtype.kind == "O"
            or dtype.name == "void8"
            or vars(schema.TensorType)[dtype.name.upper()] == code
        )


@pytest.mark.parametrize("code", own_schema.OPTIONS)
def test_each_option_is_read_from_its_published_field(code):
    [name] = (name for name, number in vars(schema.BuiltinOptions).items() if number == code)
    source = "".join(
        inspect.getsource(f) for f in vars(getattr(schema, name)).values() if inspect.isfunction(f)
    )
    published = re.findall(r"def (\w+)\(self(?:, j)?\):\n +o = .*Offset\((\d+)\)", source)
    slots = {field.lower(): (int(offset) - 4) // 2 for field, offset in published}
    own = {field.name.replace("_", ""): n for n, field in enumerate(own_schema.OPTIONS[code])}
    deprecated = {"newheight", "newwidth"}
    assert {name: n for name, n in own.items() if name not in deprecated}.items() <= slots.items()


@pytest.mark.parametrize("target", ["synap", "sima", "snpe-htp"])
def test_a_float_file_fits_with_no_transpose_between_layers(tmp_path, target):
    path = saved(tmp_path, network)
    result = opfit.fit(path, target, tmp_path / "out")
    assert result.fits and result.verification.sqnr > 100
    assert "Transpose" not in stage_ops(tmp_path / "out")[1:]
    original = LiteRt(path)
    feeds = original.inputs()
    got = opfit.run(tmp_path / "out", feeds).outputs
    np.testing.assert_allclose(got["logits"], original.run(feeds)["logits"], atol=1e-5)


def test_findings_have_the_files_names(tmp_path):
    [finding] = opfit.check(saved(tmp_path, network), "sima", deny=["Relu"]).findings[-1:]
    assert (finding.node, finding.op) == ("stem", "CONV_2D")


def test_extract_takes_a_whole_operator(tmp_path):
    part = onnx.load(
        opfit.extract(saved(tmp_path, quantized_network), "first", tmp_path / "x.onnx")
    )
    ops = [node.op_type for node in part.graph.node]
    assert ops[-3:] == ["Conv", "Clip", "QuantizeLinear"]
    assert part.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.INT8


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_quantized_file_reaches_synap_with_its_codes(tmp_path, dtype):
    path = saved(tmp_path, quantized_network, dtype=dtype)
    result = opfit.fit(path, "synap", tmp_path / "out")
    assert result.fits and result.arithmetic == result.precision == dtype and not result.warnings
    assert [check.outcome for check in result.verification.outputs] == ["match"]
    plan = json.loads((tmp_path / "out/plan.json").read_text())
    assert plan["inputs"] == [{"name": "image", "type": dtype, "shape": [1, 8, 8, 3]}]
    handed = tmp_path / "out/vendor/stage-0/model.tflite"
    assert not {op.op for op in read_file(handed).subgraphs[0].operators} & {"DEQUANTIZE", "RELU6"}
    feeds = LiteRt(path).inputs()
    assert np.array_equal(LiteRt(handed).run(feeds)["logits"], LiteRt(path).run(feeds)["logits"])


def test_a_quantized_file_reaches_snpe_with_its_scales_as_overrides(tmp_path):
    result = opfit.fit(saved(tmp_path, quantized_network), "snpe-htp", tmp_path / "out")
    assert result.fits and result.arithmetic == "uint8" and result.unquantized is None
    here = tmp_path / "out/vendor/stage-0"
    told = json.loads((here / "overrides.json").read_text())["activation_encodings"]
    assert [told["logits"][0][key] for key in ("scale", "offset")] == pytest.approx([0.015, -123])
    assert not any("Linear" in node.op_type for node in onnx.load(here / "model.onnx").graph.node)
    pixels = np.fromfile(here / "calibration/000-0.raw", "float32")
    assert (pixels.min(), pixels.max()) == pytest.approx((0, 1), abs=0.02)


def dynamic_range(g):
    codes = np.random.default_rng(0).integers(-127, 128, (4, 3, 3, 3)).astype("int8")
    kernel = g.constant(codes, q=([0.01, 0.02, 0.03, 0.04], 0, 0))
    return g.op("CONV_2D", g.input(1, 6, 6, 3), kernel, weights(4), stride_h=1, stride_w=1)


def test_a_dynamic_range_file_keeps_its_codes_and_computes_in_float(tmp_path):
    result = opfit.fit(saved(tmp_path, dynamic_range), "snpe-htp", tmp_path / "out")
    assert result.fits and "DequantizeLinear" in stage_ops(tmp_path / "out")
    assert "dynamic-range" in result.verification.notes[0]


@pytest.mark.parametrize("build", [network, quantized_network, dynamic_range])
def test_a_wrong_import_fails_against_litert(tmp_path, monkeypatch, build):
    """The stages agree with what was read, and that must not be enough."""
    from opfit.formats.tflite.operators import layers

    monkeypatch.setitem(layers._WEIGHTS, "CONV_2D", (0, 3, 2, 1))
    model = load_pinned(saved(tmp_path, build))
    assert not Verifier(model).compare([model.graph]).passed


def test_a_scalar_output_is_verified(tmp_path):
    model = load_pinned(saved(tmp_path, lambda g: g.op("SUM", g.input(4), [0])))
    assert Verifier(model).compare([model.graph]).sqnr > 100


def test_without_litert_fit_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr(litert, "is_installed", lambda: False)
    path = saved(tmp_path, network)
    with pytest.raises(OpfitError, match="pip install ai-edge-litert"):
        opfit.fit(path, "sima", tmp_path / "out")
    assert opfit.fit(path, "sima", tmp_path / "out", verify=False).fits


def test_check_imports_neither_runtime_nor_generated_schema(tmp_path):
    code = "import sys, opfit; opfit.check(sys.argv[1]); print(*sys.modules)"
    run = subprocess.run(
        [sys.executable, "-c", code, saved(tmp_path, network)], capture_output=True, check=True
    )
    assert not {b"ai_edge_litert", b"onnxruntime", b"tflite"} & set(run.stdout.split())


def test_an_unknown_operator_is_cut_out_on_both_sides(tmp_path):
    g, options = Subgraph(), flexbuffers.Dumps({"height": 4, "points": [1, 2], "gain": 1.5})
    x = g.conv(g.input(1, 4, 4, 3), 4, 3, 3, 3)
    x = g.op("Warp", x, out={"shape": (1, 4, 4, 4), "name": "warped"}, custom=options)
    result = opfit.fit(g.save(tmp_path, g.conv(x, 4, 3, 3, 4)), "snpe-htp", tmp_path / "out")
    assert [stage.device[0] for stage in result.after.placement.stages] == ["a", "h", "a"]
    assert [check.outcome for check in result.verification.outputs] == ["match"] * 2
    assert [(f.node, f.op) for f in result.before.findings] == [("warped", "Warp")]
    host = onnx.load(sorted(tmp_path.glob("out/stages/*.onnx"))[1])
    [node] = (node for node in host.graph.node if node.domain == "tflite")
    attrs = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    assert attrs == {"height": 4, "points": [1, 2], "gain": 1.5}


def test_an_operator_without_a_form_says_why(tmp_path):
    g = Subgraph()
    y = g.op(
        "TILE",
        g.input(2),
        g.input(1, name="count", **INT),
        out={"shape": [1], "shape_signature": [-1]},
    )
    assert "'count' is computed at run time" in opfit.check(g.save(tmp_path, y), "sima").notes[0]


def test_pool_and_unpool_are_verified_as_mediapipe_pads_them(tmp_path):
    g, custom = Subgraph(), struct.pack("<10i", 1, 2, 2, 2, 2, *[0] * 5)
    x = g.input(1, 4, 6, 3)
    y, index = g.op("MaxPoolingWithArgmax2D", x, out=[{"shape": (1, 2, 3, 3)}] * 2, custom=custom)
    y = g.op("MaxUnpooling2D", y, index, out={"shape": (1, 4, 6, 3)}, custom=custom)
    model = load_pinned(g.save(tmp_path, y))
    assert Verifier(model).compare([model.graph]).sqnr == 300


@pytest.mark.parametrize(
    ("is_quantized", "is_regular"), [(False, False), (True, False), (True, True)]
)
def test_detections_are_verified(tmp_path, is_quantized, is_regular):
    """Quantized scores are often tied, and LiteRT's order among those must be kept."""
    g, options = Subgraph(), {"max_detections": 8, "max_classes_per_detection": 1, "num_classes": 2}
    options |= {
        "nms_score_threshold": 0.75,
        "nms_iou_threshold": 0.5,
        "use_regular_nms": is_regular,
    }
    options |= dict.fromkeys(("y_scale", "x_scale", "h_scale", "w_scale"), 10.0)
    x = g.input(1, 6, 6, 8)
    boxes, logits = (g.op("RESHAPE", g.conv(x, n, 3, 3, 8), [1, 36, n]) for n in (4, 3))
    given = [boxes, g.op("LOGISTIC", logits), abs(weights(36, 4)) + 0.1]
    if is_quantized:
        scales = {"dtype": "uint8", "q": (1 / 8, 128)}
        given[:2] = (g.op("QUANTIZE", each, out=scales) for each in given[:2])
        given[2] = g.constant((given[2] * 64).astype("uint8"), q=(1 / 64, 0))
    custom = flexbuffers.Dumps(options)
    found = g.op("TFLite_Detection_PostProcess", *given, out=[{}] * 4, custom=custom)
    result = opfit.fit(g.save(tmp_path, *found), "snpe", tmp_path / "out")
    outcomes = [check.outcome for check in result.verification.outputs]
    assert result.fits and outcomes[:3] == ["match"] * 3  # The count may never vary.


def test_a_slow_layer_keeps_its_scales(tmp_path):
    g, codes = Subgraph(), {"dtype": "int8", "q": (0.02, 3)}
    x = g.op("RESHAPE", quantized_network(g), [1, 1, 2, 5], out=codes | {"q": (0.015, -5)})
    gains = g.constant(np.arange(5, dtype="int8") + 60, q=(0.02, 0))
    y = g.op("TRANSPOSE", g.op("MUL", x, gains, out=codes), [0, 3, 2, 1], out=codes)
    assert not opfit.fit(g.save(tmp_path, y), "synap", tmp_path / "out").warnings
    [handed] = read_file(tmp_path / "out/vendor/stage-0/model.tflite").subgraphs
    assert {op.y.dtype.name for op in handed.operators} == {"int8"}


def streaming(folder):
    """Keeps its last rows in a variable that starts at 0.5, and its weights in another."""
    file = File()
    main, start = file.graph(), file.graph()

    def handle(g, name):
        return g.op("VAR_HANDLE", out={"dtype": "resource"}, container="", shared_name=name)

    for name, data in (("rows", np.full((2, 4), 0.5, "float32")), ("matrix", weights(3, 8))):
        start.op("ASSIGN_VARIABLE", handle(start, name), data, out=[])
    main.op("CALL_ONCE", out=[], init_subgraph_index=1)
    rows = handle(main, "rows")
    kept = main.op("SLICE", main.op("READ_VARIABLE", rows, out={"shape": (2, 4)}), [1, 0], [1, 4])
    both = main.op("CONCATENATION", kept, main.input(1, 4, name="x"), axis=0)
    main.op("ASSIGN_VARIABLE", rows, both, out=[])
    matrix = main.op("READ_VARIABLE", handle(main, "matrix"), out={"shape": (3, 8)})
    return main.save(folder, main.op("FULLY_CONNECTED", both, matrix, None, out={"name": "y"}))


def test_variables_become_state_that_starts_at_zero(tmp_path):
    path = streaming(tmp_path)
    original = LiteRt(path)
    steps = [original.inputs(seed) for seed in range(3)]
    result = opfit.fit(path, "snpe-htp", tmp_path / "out", inputs=steps)
    assert result.fits and result.before.states == {"rows/next_state": "rows/state"}
    assert [check.outcome for check in result.verification.outputs] == ["match"] * 2
    expected = [original.run(feeds)["y"] for feeds in steps]
    np.testing.assert_allclose(opfit.run(tmp_path / "out", steps).outputs["y"], expected, atol=1e-5)


def test_signatures(tmp_path):
    file = File()
    for key, op in (("encode", "SIN"), ("decode", "COS")):
        g = file.graph()
        x = g.input(1, 3, name=f"{key}_x:0", shape_signature=[-1, 3])
        file.signature(key, g.outputs(g.op(op, x)), {"x": x})
    path = file.save(tmp_path)
    assert [*load_pinned(path).graph.inputs] == ["encode_x:0"]
    assert "'decode'" in opfit.check(path, "sima").notes[0]
    model = load_pinned(path, signature="decode", shapes={"x": [4, 3]})
    assert model.graph.inputs["decode_x:0"].shape == (4, 3)
    assert Verifier(model).compare([model.graph]).sqnr > 100
    with pytest.raises(OpfitError, match="Did you mean 'decode'"):
        load_pinned(path, signature="decod")


def test_open_sizes(tmp_path):
    def build(g):
        return g.conv(g.input(1, 1, 1, 3, name="x", shape_signature=[-1, -1, -1, 3]), 2, 3, 3, 3)

    path = saved(tmp_path, build)
    with pytest.raises(OpfitError, match="--shape x=1,SIZE,SIZE,3"):
        load_pinned(path)
    for pinning, shape in (
        ({"shapes": {"x": [2, 5, 4, 3]}}, (2, 5, 4, 2)),
        ({"inputs": np.zeros((7, 5, 4, 3), "float32")}, (1, 5, 4, 2)),
    ):
        assert [y.shape for y in load_pinned(path, **pinning).graph.outputs.values()] == [shape]


def test_an_endless_loop_in_litert_is_stopped(tmp_path):
    file = File()
    main, condition, body = (file.graph() for _ in range(3))
    condition.outputs(condition.op("EQUAL", x := condition.input(1), x, out=BOOL))
    body.outputs(body.op("NEG", body.input(1)))
    y = main.op("WHILE", main.input(1), cond_subgraph_index=1, body_subgraph_index=2)
    with pytest.raises(RunError, match="did not end"):
        LiteRtProcess(main.save(tmp_path, y), None, False).run([np.ones(1, "float32")], 0.5)


def calls(g, depth, count):
    """Each subgraph calls the next one `count` times."""
    for level in range(depth):
        x = g.input(1)
        for _ in range(count if level < depth - 1 else 0):
            x = g.op(
                "IF",
                np.array(True),
                x,
                then_subgraph_index=level + 1,
                else_subgraph_index=level + 1,
            )
        g.outputs(x)
        g = g.file.graph()
    return x


DAMAGE = {
    "too little data": lambda g: g.op("ABS", g.tensor((9,), data=weights(2))),
    "no valid shape": lambda g: g.op("ABS", g.input(-3)),
    "refers to buffer 99": lambda g: g.op("ABS", g.tensor((2,), buffer=99)),
    "2 scales for the shape": lambda g: g.input(3, dtype="int8", q=([1, 2], 0)),
    "no valid scale": lambda g: g.input(3, dtype="int8", q=(np.nan, 0)),
    "Nothing computes tensor": lambda g: g.op("ABS", g.tensor((2,))),
    "weights are for other input channels": lambda g: g.conv(g.input(1, 4, 4, 5), 2, 1, 1, 3),
    "stride": lambda g: g.conv(g.input(1, 4, 4, 3), 2, 1, 1, 3, stride=0),
    "cannot reshape": lambda g: g.op("RESHAPE", g.input(4), [5]),
    "refers to subgraph 7": lambda g: g.op("CALL_ONCE", init_subgraph_index=7),
    "nest more than 24": lambda g: g.op("WHILE", g.input(1)),
    "more than 1,000,000 nodes": lambda g: (calls(g, 20, 2), g.input(1))[1],
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_file_gets_its_cause(tmp_path, cause):
    with pytest.raises(OpfitError, match=cause):
        load_pinned(saved(tmp_path, DAMAGE[cause]))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    return folder / "changed.tflite", saved(folder, quantized_network).read_bytes()


def test_a_file_that_is_cut_short_anywhere_is_refused(sound):
    path, data = sound
    for length in range(8, len(data) - 4, 37):
        path.write_bytes(data[:length])
        with pytest.raises(OpfitError, match="cut short"):
            load_pinned(path)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), max_size=4))
def test_changed_bytes_give_a_graph_or_a_cause(sound, changes):
    path, data = sound[0], bytearray(sound[1])
    for place, byte in changes:
        data[int(place * len(data))] = byte
    path.write_bytes(data)
    try:
        assert load_pinned(path).graph.outputs
    except OpfitError as error:
        assert re.search(r"\w", error.next_step)


_STEPS = {
    "layer": lambda g, x, s: (g.conv(x, 4, 1, 1, s[3]), (*s[:3], 4)),
    "turn": lambda g, x, s: (g.op("TRANSPOSE", x, [0, 3, 1, 2]), (s[0], s[3], s[1], s[2])),
    "swap": lambda g, x, s: (g.op("TRANSPOSE", x, [2, 1, 0, 3]), (s[2], s[1], s[0], s[3])),
    "merge": lambda g, x, s: (g.op("RESHAPE", x, [*(t := (s[0], 1, s[1] * s[2], s[3]))]), t),
    "recut": lambda g, x, s: (g.op("RESHAPE", x, [*s[::-1]]), s[::-1]),
    "scale": lambda g, x, s: (g.op("MUL", x, weights(*s[2:])), s),
    "gate": lambda g, x, s: (g.op("SUB", x, g.op("MEAN", x, [1, 2], keep_dims=True)), s),
    "join": lambda g, x, s: (
        g.op("CONCATENATION", x, weights(*s), axis=1),
        (s[0], 2 * s[1], *s[2:]),
    ),
    "dense": lambda g, x, s: (
        g.op("FULLY_CONNECTED", x, weights(3, s[3]), None, keep_num_dims=True),
        (*s[:3], 3),
    ),
    "flat": lambda g, x, s: (
        g.op(
            "RESHAPE",
            g.op("FULLY_CONNECTED", x, weights(12, np.prod(s[1:])), None),
            [s[0], 2, 3, 2],
        ),
        (s[0], 2, 3, 2),
    ),
}


@settings(max_examples=100)
@given(
    st.tuples(*[st.integers(1, 3)] * 4),
    st.lists(st.sampled_from([*_STEPS]), min_size=1, max_size=6),
)
def test_any_run_of_views_and_layers_matches_litert(sound, shape, steps):
    g = Subgraph()
    x = g.input(*shape)
    for step in steps:
        x, shape = _STEPS[step](g, x, shape)
    original = LiteRt(path := g.save(sound[0].parent, x))
    [expected] = original.run(feeds := original.inputs()).values()
    [got] = session_of(load_pinned(path).graph).run(feeds).values()
    np.testing.assert_allclose(got, expected, atol=1e-4, strict=True)
