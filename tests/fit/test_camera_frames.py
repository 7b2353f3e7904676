"""Models that take raw frames: by --input-format, or because they spell the steps out."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tflite_files import LiteRt, Subgraph, quantized_network

import opfit
from opfit import ImageOptions, OpfitError
from opfit.formats.onnx.load import load
from opfit.formats.tflite.source import read_file
from opfit.ir.builder import Builder
from opfit.ir.graph import FLOAT32, Graph, Value
from opfit.ir.serialize import to_proto
from opfit.rewrites.passes.preprocessing import fold_preprocessing
from opfit.runtime.runner import session_of

RANDOM = np.random.default_rng(0)
FRAME = RANDOM.integers(0, 256, (1, 8, 10, 3), "uint8")
MEAN, SCALE = (123.675, 116.28, 103.53), (1 / 58.4, 1 / 57.1, 1 / 57.4)
UINT8, RAW = np.dtype("uint8"), {"input_format": "uint8-nhwc"}


def convolved(b, x, pad):
    kernel, bias = (RANDOM.standard_normal(s).astype("f") for s in ((4, x.dims[1], 3, 3), 4))
    return b.op("Conv", x, kernel, bias, pads=[pad] * 4)


def model(pad=1, dims=(1, 3, 8, 10)):
    x = Value(FLOAT32, dims, "image")
    return to_proto(Graph({"image": x}, {"y": convolved(Builder(), x, pad)}), 17)


def first_stage(folder):
    return [node.op_type for node in onnx.load(min(folder.glob("stages/*.onnx"))).graph.node]


def metafile_input(folder):
    lines = (folder / "vendor/stage-0/meta.yaml").read_text().splitlines()
    return json.loads(lines[1].removeprefix("inputs: "))[0]


def prepared(mean, scale, order=slice(None)):
    return ((FRAME[..., order] - np.array(mean)) * scale).transpose(0, 3, 1, 2).astype("f")


@pytest.mark.parametrize("target", ["synap", "snpe-htp", "spacemit"])
@pytest.mark.parametrize(("pad", "mean", "adds"), [(0, MEAN, 0), (1, (128,), 0), (1, MEAN, 1)])
def test_the_options_move_into_the_model(tmp_path, target, pad, mean, adds):
    original, images = model(pad), ImageOptions(mean=mean, scale=SCALE, channels="bgr")
    result = opfit.fit(original, target, tmp_path / "out", images=images, **RAW)
    [stage] = result.after.placement.stages
    assert result.fits and stage.input_bytes == FRAME.size
    assert first_stage(tmp_path / "out") == [
        "DequantizeLinear",
        "Transpose",
        *["Add"] * adds,
        "Conv",
    ]
    expected = session_of(load(original).graph).run(
        {"image": prepared(mean, SCALE, slice(None, None, -1))}
    )
    np.testing.assert_allclose(
        opfit.run(tmp_path / "out", FRAME).outputs["y"], expected["y"], atol=1e-4
    )


def test_pictures_are_read_raw_and_pin_the_size(tmp_path):
    Image.fromarray(FRAME[0]).save(picture := tmp_path / "a.png")
    original, images = model(dims=("n", 3, "h", "w")), ImageOptions(mean=MEAN, scale=SCALE)
    opfit.fit(original, "sima", tmp_path / "out", inputs=picture, images=images, **RAW)
    expected = session_of(load(original).graph).run({"image": prepared(MEAN, SCALE)})
    np.testing.assert_allclose(
        opfit.run(tmp_path / "out", picture).outputs["y"], expected["y"], atol=1e-4
    )


def test_sizes_may_be_given_in_either_order(tmp_path):
    original, shapes = model(dims=(1, 3, "h", "w")), {"image": [(1, 3, 8, 10), (1, 12, 12, 3)]}
    assert opfit.fit(original, "sima", tmp_path / "out", shapes=shapes, **RAW).fits
    assert opfit.run(tmp_path / "out", FRAME).outputs["y"].shape == (1, 4, 8, 10)


def test_synap_prepares_frames_itself_for_a_float_stage(tmp_path):
    opfit.fit(
        model(), "synap", tmp_path / "out", images=ImageOptions(mean=MEAN, scale=SCALE), **RAW
    )
    entry = metafile_input(tmp_path / "out")
    assert entry["preprocess"] == {"type": "rgb"} and entry["shape"] == [1, 3, 8, 10]
    handed = load(tmp_path / "out/vendor/stage-0/model.onnx").graph
    assert [node.op for node in handed.nodes] == ["Conv"]
    got = session_of(handed).run({"image": prepared(entry["means"], 1 / entry["scale"])})
    np.testing.assert_allclose(got["y"], opfit.run(tmp_path / "out", FRAME).outputs["y"], atol=1e-4)


def test_a_calibrated_stage_takes_the_pixels_as_its_codes(tmp_path):
    frames = RANDOM.integers(20, 200, (40, *FRAME.shape), "uint8")
    images = ImageOptions(mean=(128,), scale=(1 / 64,))
    result = opfit.fit(model(), "synap", tmp_path / "out", images=images, calibration=frames, **RAW)
    assert result.fits and not result.warnings
    handed = read_file(tmp_path / "out/vendor/stage-0/model.tflite").subgraphs[0]
    assert [op.op for op in handed.operators] == ["CONV_2D"]
    [x], entry = handed.inputs, metafile_input(tmp_path / "out")
    assert (x.dtype, x.shape, *x.quantization[:2]) == (UINT8, FRAME.shape, 1 / 64, 128)
    assert (entry["means"], entry["scale"]) == (128, 64)


@pytest.mark.parametrize(
    ("images", "codes"),
    [
        (None, lambda p: p - 128),
        (ImageOptions(mean=(128,), scale=(1,)), lambda p: p - 128),
        (ImageOptions(scale=(0.00392,), channels="bgr"), lambda p: p[..., ::-1] - 128),
        (ImageOptions(scale=(0.8 / 255,)), lambda p: np.rint(p * 0.8) - 128),
    ],
)
def test_a_quantized_input_takes_options_for_its_codes_or_its_numbers(tmp_path, images, codes):
    g = Subgraph()
    path = g.save(tmp_path, quantized_network(g, shape=FRAME.shape))
    assert opfit.fit(path, "snpe-htp", tmp_path / "out", images=images, **RAW).fits
    expected = LiteRt(path).run({"image": codes(FRAME.astype(int)).astype("int8")})["logits"]
    assert (
        abs(opfit.run(tmp_path / "out", FRAME).outputs["logits"].astype(int) - expected).max() <= 2
    )


@pytest.mark.parametrize(
    ("cause", "dims", "options"),
    [
        ("No input has the shape of an image", (1, 5, 8, 10), RAW),
        ("Did you mean 'uint8-nhwc'", (1, 3, 8, 10), {"input_format": "uint8-nchw"}),
        (
            "no image mean for 3 channels",
            (1, 3, 8, 10),
            RAW | {"images": ImageOptions(mean=(1, 2))},
        ),
    ],
)
def test_bad_options(cause, dims, options):
    with pytest.raises(OpfitError, match=cause):
        opfit.check(model(dims=dims), "sima", **options)


def for_each_channel(numbers, x, axis):
    return np.array(numbers, "f").reshape(-1, *[1] * (x.rank - 1 - axis))


def restacked(b, x, axis):
    """As torchvision's Inception rescales its input."""
    planes = (b.op("Gather", x, np.array(n), axis=axis) for n in (1, 2, 0))
    parts = (b.op("Unsqueeze", plane, axes=[axis]) for plane in planes)
    return b.concat([b.add(b.mul(part, n + 1), n) for n, part in enumerate(parts)], axis)


STEPS = {
    "mean": lambda b, x, axis: b.sub(x, for_each_channel(MEAN, x, axis)),
    "spread": lambda b, x, axis: b.div(x, for_each_channel((2, -3, 4), x, axis)),
    "unit": lambda b, x, axis: b.div(x, 255.0),
    "invert": lambda b, x, axis: b.sub(255.0, x),
    "reverse": lambda b, x, axis: b.slice(x, axis, -1, -4, -1),
    "repeat": lambda b, x, axis: b.op("Gather", x, np.array([2, 2, 0]), axis=axis),
    "split": lambda b, x, axis: b.concat(
        b.emit("Split", [x], {"axis": axis, "split": (1, 2)}, 2)[::-1], axis
    ),
    "restack": restacked,
}
READERS = {
    "plain": lambda b, x: convolved(b, x, 0),
    "padded": lambda b, x: convolved(b, x, 1),
    "pad": lambda b, x: convolved(b, b.op("Pad", x, pads=(0, 0, 1, 0, 0, 0, 2, 1)), 0),
    "pool": lambda b, x: convolved(b, b.op("MaxPool", x, kernel_shape=(2, 2)), 1),
    "sideways": lambda b, x: convolved(b, b.transpose(x, (0, 1, 3, 2)), 1),
}
_steps = st.lists(st.sampled_from([*STEPS]), max_size=3)


@settings(max_examples=120)
@given(_steps, _steps, st.sampled_from([*READERS]), st.booleans())
def test_any_spelling_folds_to_the_same_result(before, after, reader, takes_quantizers):
    b, frame = Builder(), Value(UINT8, FRAME.shape, "frame")
    x = b.cast(frame, FLOAT32)
    for step in before:
        x = STEPS[step](b, x, 3)
    x = b.transpose(x, (0, 3, 1, 2))
    for step in after:
        x = STEPS[step](b, x, 1)
    graph = Graph({"frame": frame}, {"y": READERS[reader](b, x)})
    folded = fold_preprocessing(graph, lambda _: takes_quantizers, ())
    expected, got = (session_of(each).run({"frame": FRAME})["y"] for each in (graph, folded))
    np.testing.assert_allclose(got, expected, atol=1e-4 * abs(expected).max())
    if reader not in ("pool", "sideways"):
        assert len(folded.nodes) <= 3 + [*READERS].index(reader)


def test_a_model_that_spells_it_out_needs_no_option(tmp_path):
    b, frame = Builder(), Value(UINT8, FRAME.shape, "frame")
    x = STEPS["spread"](
        b, STEPS["mean"](b, b.transpose(b.cast(frame, FLOAT32), (0, 3, 1, 2)), 1), 1
    )
    original = to_proto(Graph({"frame": frame}, {"y": convolved(b, x, 0)}), 17)
    result = opfit.fit(original, "synap", tmp_path / "out")
    assert result.fits and "fold-preprocessing" in [each.name for each in result.rewrites]
    assert first_stage(tmp_path / "out") == ["DequantizeLinear", "Transpose", "Conv"]
