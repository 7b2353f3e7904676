"""What the SyNAP toolkit is handed. LiteRT runs each TFLite file in its own integer kernels."""

import json
import re

import numpy as np
import onnx
import pytest
import tflite
from graphs import decibels
from hypothesis import given, settings
from hypothesis import strategies as st
from models import normal
from PIL import Image
from quantizing import CNN, Fitted, like, named
from random_graphs import random_model

import opfit
from opfit.examples.models import build, recipe_for
from opfit.handoff.tflite import layers
from opfit.runtime import litert
from opfit.runtime.litert import LiteRtSession
from opfit.samples.images import ImageOptions
from opfit.session import Session
from opfit.targets.catalog import load_target

TARGET = load_target("synap")
NOT_IN_TFLITE = {"CAST", "DATACONVERT", "POOLWITHARGMAX", "ROI_POOL", "UPSAMPLE"}
KEYS = [key for key in TARGET.ops if recipe_for(TARGET, key).graph and key not in NOT_IN_TFLITE]


def fitted_on(tmp_path, text, **options):
    model, feeds = named(text)
    return Fitted(model, like(feeds), "synap", tmp_path / "out", **options)


def meta(folder, stage=0):
    lines = (folder / f"vendor/stage-{stage}/meta.yaml").read_text().splitlines()
    return {key: json.loads(value) for key, value in (line.split(": ", 1) for line in lines)}


def operators(path):
    """Each operator's name, with the type of its first output."""
    model = tflite.Model.GetRootAs(path.read_bytes())
    graph, types = (
        model.Subgraphs(0),
        {v: k for k, v in vars(tflite.TensorType).items() if k.isupper()},
    )
    return [
        (
            tflite.opcode2name(model.OperatorCodes(each.OpcodeIndex()).BuiltinCode()),
            types[graph.Tensors(each.Outputs(0)).Type()],
        )
        for each in map(graph.Operators, range(graph.OperatorsLength()))
    ]


def assert_carried(model, feeds, folder, precision):
    """`fit` itself runs the file, and writes none that LiteRT finds much worse than emulated."""
    random = np.random.default_rng(0)
    samples = {
        name: np.stack([random.permutation(x.ravel()).reshape(x.shape) for _ in range(8)])
        for name, x in feeds.items()
    }
    options = {"calibration": samples, "precision": precision, "min_sqnr": -100, "verify": False}
    result = opfit.fit(model, TARGET, folder, **options)
    assert not [warning for warning in result.warnings if "TFLite" in warning]
    return result


@pytest.mark.parametrize("key", KEYS)
def test_each_operator_is_carried(key, tmp_path):
    precision = ("uint8", "int8", "int16")[KEYS.index(key) % 3]
    assert_carried(*build(recipe_for(TARGET, key), TARGET), tmp_path / "out", precision)


@settings(max_examples=30)
@given(st.randoms(use_true_random=True), st.sampled_from(["uint8", "int8", "int16"]))
def test_random_graphs_are_carried(tmp_path_factory, random, precision):
    assert_carried(*random_model(random), tmp_path_factory.mktemp("synap") / "out", precision)


@pytest.mark.parametrize("precision", ["uint8", "int8"])
def test_a_cnn_is_all_integer_nhwc_and_as_good_as_its_emulation(precision, tmp_path):
    fitted = fitted_on(tmp_path, CNN, precision=precision)
    path, samples = fitted.folder / "vendor/stage-0/model.tflite", like(named(CNN)[1], seed=5)
    names, types = zip(*operators(path))
    assert set(types) == {precision.upper()} and "TRANSPOSE" not in names
    assert meta(fitted.folder)["inputs"] == [{"name": "x", "shape": [1, 8, 8, 4]}]
    assert "quantization" not in meta(fitted.folder)
    session, (exact, emulated) = LiteRtSession(path), fitted.outputs(samples)
    carried = np.stack([session.run([x.transpose(0, 2, 3, 1)])[0] for x in samples["x"]])
    assert decibels(exact, carried.astype(exact.dtype)) > decibels(exact, emulated) - 1 > 25


def test_a_divisor_that_rounds_to_zero_is_carried(tmp_path):
    model, feeds = named("x[1,4,8,8] #w[4,4,1,1] | c = Conv(x, w) y = Div(x, c)")
    assert_carried(model, feeds, tmp_path / "out", "uint8")


def test_an_instance_norm_is_written_on_an_image(tmp_path):
    text = "x[1,4,20] #w[4,4,3] #s[4] | c = Conv(x, w) y = InstanceNormalization(c, s, s)"
    path = fitted_on(tmp_path, text).folder / "vendor/stage-0/model.tflite"
    graph = tflite.Model.GetRootAs(path.read_bytes()).Subgraphs(0)
    mean = graph.Operators(operators(path).index(("MEAN", "FLOAT32")))
    assert graph.Tensors(mean.Inputs(0)).ShapeAsNumpy().tolist() == [1, 1, 18, 4]


def test_the_products_of_an_unrolled_cell_are_integer(tmp_path):
    text = "x[3,1,4] #w[1,9,4] #r[1,9,3] | y = GRU<hidden_size=3>(x, w, r)"
    path = fitted_on(tmp_path, text, min_sqnr=0).folder / "vendor/stage-0/model.tflite"
    assert {kind for _, kind in operators(path)} == {"UINT8"}


@pytest.mark.parametrize(
    "text",
    [
        "x[1,4,20] #w[4,4,3] | c = Conv(x, w) t = Tanh(c) y = Conv(t, w)",
        "x[1,4,6,6] #w[4,4,3,3] #p[4,4,1,1] #s=[1,4,1,16] #o=[1,4,4,4] | c = Conv(x, w) "
        "r = Reshape(c, s) d = Conv(r, p) t = Tanh(d) u = Reshape(t, o) y = Conv(u, w)",
    ],
)
def test_no_reshape_stands_between_layers_that_work_pixel_by_pixel(text, tmp_path):
    path = fitted_on(tmp_path, text, min_sqnr=0).folder / "vendor/stage-0/model.tflite"
    names = " ".join(name for name, _ in operators(path))
    assert "CONV_2D TANH CONV_2D" in names and "CONV_2D RESHAPE CONV_2D" not in names


def test_an_input_that_is_nhwc_already_is_not_turned(tmp_path):
    text = "x[1,8,6,3] #w[4,3,3,3] | t = Transpose<perm=[0,3,1,2]>(x) y = Conv(t, w)"
    folder = fitted_on(tmp_path, text).folder
    assert operators(folder / "vendor/stage-0/model.tflite") == [("CONV_2D", "UINT8")]
    assert meta(folder)["inputs"][0]["shape"] == [1, 8, 6, 3]


def test_wide_convolutions_are_integer_only_in_the_file_for_the_npu(tmp_path):
    here = fitted_on(tmp_path, CNN, precision="int16").folder / "vendor/stage-0"
    for name, kind in (("model", "FLOAT32"), ("npu", "INT16")):
        assert {t for op, t in operators(here / f"{name}.tflite") if op == "CONV_2D"} == {kind}
    assert "--model stage-0/npu.tflite" in (here.parent / "next.sh").read_text()


def test_a_wide_bias_stays_within_the_32_bits_that_the_importer_reads(tmp_path):
    model, feeds = named(
        "x[1,4,4,4] #w[4,4,1,1] #b[4] | y = Conv(x, w, b)",
        w=normal(4, 4, 1, 1) / 100,
        b=np.float32([3, -3, 1, 2]),
    )
    folder = Fitted(model, like(feeds), "synap", tmp_path / "out", precision="int16").folder
    written = tflite.Model.GetRootAs((folder / "vendor/stage-0/npu.tflite").read_bytes())
    tensors = map(written.Subgraphs(0).Tensors, range(written.Subgraphs(0).TensorsLength()))
    (bias,) = (each for each in tensors if each.Type() == tflite.TensorType.INT64)
    assert 2**28 < abs(written.Buffers(bias.Buffer()).DataAsNumpy().view(np.int64)).max() < 2**31


def test_a_wrong_conversion_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "_activation", lambda relu: {"fused_activation_function": 2})
    fitted = fitted_on(tmp_path, CNN)
    assert any("much further from float" in warning for warning in fitted.result.warnings)
    here = fitted.folder / "vendor/stage-0"
    assert not (here / "model.tflite").exists()
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(here / "model.onnx").graph.node}


def test_without_litert_the_file_is_said_to_be_unchecked(tmp_path, monkeypatch):
    monkeypatch.setattr(litert, "is_installed", lambda: False)
    fitted = fitted_on(tmp_path, CNN)
    assert any("was not checked" in warning for warning in fitted.result.warnings)
    assert (fitted.folder / "vendor/stage-0/model.tflite").exists()


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("shape", ["4,3,8", "50,8", "8"])
def test_each_input_gets_a_batch_of_one(shape, calibrated, tmp_path):
    model, feeds = named(f"x[{shape}] #w[8,4] | y = MatMul(x, w)")
    folder = Fitted(model, like(feeds) if calibrated else None, "synap", tmp_path / "out").folder
    (entry,), x = meta(folder)["inputs"], feeds["x"]
    assert entry["shape"] == [1, *x.shape]
    if calibrated:
        (y,) = LiteRtSession(folder / "vendor/stage-0/model.tflite").run([x[None]])
    else:
        y = Session(folder / "vendor/stage-0/model.onnx").run({"x": x[None]})["y"]
    assert decibels(opfit.run(folder, feeds, quantized=False)["y"], y.astype(x.dtype)) > 20


def test_an_input_has_a_name_that_the_importer_keeps(tmp_path):
    model, _ = named("x[1,4,8,8] #w[4,4,1,1] | a = Tanh(x) y = Conv(a, w)")
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "/front/Tanh:0"
    folder = Fitted(model, None, "synap", tmp_path / "out", host=["a"]).folder
    (name,) = Session(folder / "vendor/stage-1/model.onnx").input_names
    assert name == meta(folder, 1)["inputs"][0]["name"] == "front_Tanh_0"


def test_the_bundle_names_host_nodes_by_their_position(tmp_path):
    folder = Fitted(named(CNN)[0], None, "synap", tmp_path / "out", host=["e"]).folder
    places = re.findall(r'"(\d+)": "cpu"', (folder / "vendor/joined.yaml").read_text())
    nodes = onnx.load(folder / "model.onnx").graph.node
    assert nodes[int(places[0])].name == "e"
    assert len(places) == sum(len(onnx.load(f).graph.node) for f in folder.glob("stages/*host*"))


def test_no_bundle_is_offered_with_a_type_that_the_splitter_lacks(tmp_path):
    model, _ = named("int64 x[1,4] #t[100,8] #w[8,8] | e = Gather(t, x) y = MatMul(e, w)")
    folder = Fitted(model, None, "synap", tmp_path / "out", host=["e"]).folder
    assert "joined" not in (folder / "vendor/next.sh").read_text()


def test_no_bundle_is_offered_where_the_splitter_would_cut_at_a_batch(tmp_path):
    """It runs the Concat in its first part, where the plan has it in the last."""
    model, _ = named(
        "x[1,4,8,8] #w[4,4,1,1] | a = Conv(x, w) t = Tanh(a) b = Conv(t, w) "
        "c = Concat<axis=0>(a, a) y = Concat<axis=0>(c, b)"
    )
    folder = Fitted(model, None, "synap", tmp_path / "out", host=["t"]).folder
    assert {entry["shape"][1] for entry in meta(folder, 2)["inputs"]} == {4}
    assert "joined" not in (folder / "vendor/next.sh").read_text()


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (16, 8, 8, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    return folder


@pytest.mark.parametrize(
    ("images", "fields"),
    [
        (None, {"means": 0, "scale": 255, "format": "rgb keep_proportions=0"}),
        (
            ImageOptions("letterbox", (1, 2, 3), (1 / 128,), "bgr"),
            {"means": [1, 2, 3], "scale": 128, "format": "bgr keep_proportions=1"},
        ),
        (ImageOptions(scale=(0.01, 0.02, 0.03)), {"format": "rgb keep_proportions=0"}),
    ],
)
def test_image_preprocessing_is_passed_on_or_warned_of(images, fields, photos, tmp_path):
    model, _ = named("x[1,3,8,8] #w[4,3,3,3] | y = Conv(x, w)")
    fitted = Fitted(model, photos, "synap", tmp_path / "out", images=images)
    assert meta(fitted.folder)["inputs"] == [{"name": "x", "shape": [1, 8, 8, 3], **fields}]
    assert any("must normalize" in text for text in fitted.result.warnings) == (len(fields) == 1)
