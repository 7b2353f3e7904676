import json

import numpy as np
import pytest
from graphs import decibels, run
from hypothesis import given, settings
from hypothesis import strategies as st
from models import model, normal

import opfit
from opfit.analysis.work import NO_SIZES
from opfit.examples.sequences import vocoder_model
from opfit.folder.execution import in_tiles
from opfit.formats.onnx.load import load
from opfit.session import Session
from opfit.specialize.tiles import tile

LIMITED = """extends = "spacemit"
require = [{ property = "spatial_sizes", at_most = 200 }]
"""
CONV = "Conv<strides = [{}], dilations = [{}], pads = [{}, {}]>(@, w{}, b)"
LAYERS = st.one_of(
    st.builds(CONV.format, *[st.integers(*r) for r in ((1, 3), (1, 3), (0, 4), (4, 6), (1, 2))]),
    st.builds(
        "ConvTranspose<strides = [{}], pads = [{}, 1], output_padding = [{}]>(@, w4, b)".format,
        *[st.integers(*r) for r in ((2, 4), (0, 2), (0, 1))],
    ),
    st.sampled_from(
        [
            "Sigmoid(@)",
            "Softmax<axis = 1>(@)",
            'Conv<auto_pad = "SAME_UPPER">(@, w4, b)',
            'Resize<mode = "nearest">(@, "", twice)',
            "Pad(@, pads)",
            'Pad<mode = "edge">(@, pads)',
            "AveragePool<kernel_shape = [3], pads = [1, 1], count_include_pad = 1>(@)",
            "MaxPool<kernel_shape = [3], pads = [1, 1]>(@)",
            "InstanceNormalization(@, b, b)",
        ]
    ),
)


def speech(frames):
    return {"features": normal(1, 8, 40, seed=frames), "frames": np.array([frames])}


@settings(max_examples=25)
@given(st.lists(LAYERS, max_size=4), st.integers(1, 150))
def test_tiles_of_any_layers_are_exact_at_any_length(layers, length):
    chain = ["Conv<pads = [1, 1]>(@, w3, b)", *layers, "Conv<pads = [3, 0]>(@, w4, b)"]
    body = " ".join(f"x{i + 1} = {each.replace('@', f'x{i}')}" for i, each in enumerate(chain))
    weights = {f"w{size}": normal(2, 2, size) for size in (1, 2, 3, 4)}
    constants = {
        "b": normal(2),
        "twice": np.float32([1, 1, 2]),
        "pads": np.array([0, 0, 3, 0, 0, 1]),
    }
    proto = model(
        f"(float[1, 2, n] x0) => (float[1, 2, m] x{len(chain)}) {{ {body} }}",
        **weights,
        **constants,
    )
    tensors = {"x0": normal(1, 2, length)}
    [(name, expected)] = Session(proto.SerializeToString()).run(tensors).items()
    for piece in tile(load(proto).graph, lambda _: True, lambda _: True, lambda _: NO_SIZES).pieces:
        assert piece.directions or all(not n.op.startswith("Conv") for n in piece.graph.nodes)
        tensors |= in_tiles(piece.directions, lambda x, p=piece: run(p.graph, x), tensors)
    np.testing.assert_allclose(tensors[name], expected, atol=1e-4 * (1 + abs(expected).max()))


@pytest.mark.parametrize("target", ["sima", "spacemit", "synap", "snpe", "rml-directml"])
def test_no_convolution_of_open_length_stays_on_the_host(tmp_path, target):
    result = opfit.fit(vocoder_model(), target, tmp_path / "out", inputs=speech(37))
    placement = result.after.placement
    assert placement.share == 1 and 0 < result.work_growth < 0.25
    assert json.loads((tmp_path / "out/plan.json").read_text())["format"] == 2
    original = Session(vocoder_model().SerializeToString())
    for feeds in map(speech, (1, 5, 37, 40)):
        assert (
            decibels(original.run(feeds)["audio"], opfit.run(tmp_path / "out", feeds)["audio"])
            > 100
        )


def test_without_a_sample_no_share_is_stated(tmp_path):
    result = opfit.fit(vocoder_model(), "spacemit", tmp_path / "out")
    assert (result.failure, result.after.placement.share, result.tiles[0].count) == (
        None,
        None,
        None,
    )


def test_tiles_can_be_skipped(tmp_path):
    result = opfit.fit(vocoder_model(), "spacemit", tmp_path / "out", skip="tiles")
    assert "Nothing could be placed" in result.failure


def test_quantized_tiles_are_as_accurate_as_reported(tmp_path):
    samples = [speech(frames) for frames in range(20, 40)]
    result = opfit.fit(vocoder_model(), "spacemit", tmp_path / "out", calibration=samples)
    [output] = result.quantization.outputs
    sides = (opfit.run(tmp_path / "out", speech(40), quantized=q)["audio"] for q in (False, True))
    assert output.name == "audio" and 20 < output.sqnr < decibels(*sides) + 2 < 60


def test_zeros_like_does_not_tie_a_region_to_the_host(tmp_path):
    text = """(float[1, 2, 30] x, int64[1] n) => (float[1, 2, m] y)
        <int64[1] s = {0}, int64[1] a = {2}> {
        cut = Slice(x, s, n, a) b = Conv<pads = [1, 1]>(cut, w) shape = Shape(b)
        zeros = ConstantOfShape(shape) ones = Exp(zeros) c = Add(b, ones)
        y = Conv<pads = [1, 1]>(c, w) }"""
    result = opfit.fit(model(text, w=normal(2, 2, 3)), "spacemit", tmp_path / "out")
    assert result.after.placement.accelerator_stages == len(result.tiles) == 1


@pytest.mark.parametrize(("height", "width"), [(20, 300), (301, 290)])
def test_an_image_over_a_limit_is_tiled(tmp_path, height, width):
    (tmp_path / "small.toml").write_text(LIMITED)
    text = f"""(float[1, 2, {height}, {width}] x) => (float[1, 2, h, w] y) {{
        a = Conv<pads = [1, 1, 1, 1]>(x, w) b = Relu(a) c = Conv<pads = [1, 1, 1, 1]>(b, w)
        y = Add(c, x) }}"""
    original, x = model(text, w=normal(2, 2, 3, 3)), {"x": normal(1, 2, height, width)}
    result = opfit.fit(original, tmp_path / "small.toml", tmp_path / "out")
    assert result.fits and len(result.tiles[0].size) == 1 + (height > 200)
    expected = Session(original.SerializeToString()).run(x)["y"]
    assert decibels(expected, opfit.run(tmp_path / "out", x)["y"]) > 100
