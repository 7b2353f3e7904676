import json

import numpy as np
import onnx
import pytest
from graphs import decibels
from models import model, normal

import opfit
from opfit.examples.sequences import decoder_model, encoder_model, lines, tokenizer_json
from opfit.formats.onnx.load import load
from opfit.formats.onnx.pins import Pins, require_static
from opfit.session import Session

SIZES = {"batch": 1, "length": (24, 8)}
IMAGES = """(float[1, 3, height, width] x) => (float[1, 5] y) {
    a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w) b = Relu(a)
    c = GlobalAveragePool(b) d = Flatten(c) y = MatMul(d, head) }"""


def tokens(length):
    ids = np.random.default_rng(length).integers(0, 27, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def initializers(path):
    return {
        tensor.name: onnx.numpy_helper.to_array(tensor)
        for tensor in onnx.load(path).graph.initializer
    }


def accelerated(folder, key="file"):
    plan = json.loads((folder / "plan.json").read_text())
    return [folder / stage[key] for stage in plan["stages"] if stage["device"] == "accelerator"]


@pytest.mark.parametrize("target", ["sima", "spacemit", "synap", "snpe-htp", "rml-directml"])
def test_run_takes_the_smallest_variant_that_holds_the_input(tmp_path, target):
    result = opfit.fit(encoder_model(), target, tmp_path / "out", dims=SIZES)
    assert list(result.variants) == ["size-8", "size-24"]
    assert result.fits and not result.warnings
    original = Session(encoder_model().SerializeToString())
    for length, name in ((3, "size-8"), (8, "size-8"), (9, "size-24"), (24, "size-24")):
        ran = opfit.run(tmp_path / "out", tokens(length))
        assert all(file.startswith(f"stages/{name}-") for file in ran.files)
        assert decibels(original.run(tokens(length))["hidden"], ran["hidden"]) > 90
    with pytest.raises(opfit.OpfitError, match=r"is \[1, 25\].*has \[1, 8\] and \[1, 24\]"):
        opfit.run(tmp_path / "out", tokens(25))


def test_a_mask_that_the_model_does_not_heed_allows_no_padding(tmp_path):
    leaky = encoder_model()
    next(t for t in leaky.graph.initializer if t.name == "fill").float_data[0] = -1
    opfit.fit(leaky, "spacemit", tmp_path / "out", dims=SIZES)
    with pytest.raises(opfit.OpfitError, match="no mask makes padding exact"):
        opfit.run(tmp_path / "out", tokens(5))


def test_variants_from_text_share_their_weights_and_scales(tmp_path):
    (tmp_path / "tokenizer.json").write_text(tokenizer_json())
    (tmp_path / "text.txt").write_text(lines(48))
    out, text = tmp_path / "out", tmp_path / "text.txt"
    options = {"tokenizer": tmp_path / "tokenizer.json", "calibration": text}
    result = opfit.fit(encoder_model(), "synap", out, dims=SIZES, **options)
    assert not result.warnings
    assert all(each.quantization.passed for each in result.variants.values())
    small, large = map(initializers, accelerated(out, "quantized"))
    shared = [name for name in large if name.endswith(("scale", "zero_point", "stored"))]
    assert shared and all(np.array_equal(small[name], large[name]) for name in shared)
    (tmp_path / "short.txt").write_text("\ufeffabc\r\n\r\n")
    assert opfit.run(out, tmp_path / "short.txt")["hidden"].shape == (1, 1, 8, 32)


def test_weights_are_stored_once(tmp_path):
    weights = {"w": normal(256, 3, 3, 3), "head": normal(256, 5)}
    size = sum(array.nbytes for array in weights.values())
    shapes = [(1, 3, 16, 16), (1, 3, 12, 20)]
    for given, most in ((shapes[0], 1.2), (shapes, 1.4)):
        result = opfit.fit(model(IMAGES, **weights), "sima", tmp_path / "out", shapes={"x": given})
        files = [*(tmp_path / "out").glob("*.onnx"), *(tmp_path / "out/stages").iterdir()]
        assert size < sum(file.stat().st_size for file in files) < most * size
        for file in (file for file in files if file.suffix == ".onnx"):
            onnx.checker.check_model(file, full_check=True)
    assert list(result.variants) == ["size-12x20", "size-16x16"]
    with pytest.raises(opfit.OpfitError, match="no mask makes padding exact"):
        opfit.run(tmp_path / "out", normal(1, 3, 12, 12))


def test_a_size_that_is_spelled_into_a_constant_gets_stages_of_its_own(tmp_path):
    text = """(float[1, n, 4] x) => (float[1, n, 4] y) <int64 one = {1}> {
        s = Shape(x) count = Gather(s, one) f = Cast<to = 1>(count) a = Div(x, f)
        y = MatMul(a, w) }"""
    w = normal(4, 4)
    result = opfit.fit(model(text, w=w), "spacemit", tmp_path / "out", dims={"n": (2, 6)})
    assert "size-2 was compiled on its own" in result.warnings[0]
    x = normal(1, 2, 4)
    assert decibels(x / 2 @ w, opfit.run(tmp_path / "out", x)["y"]) > 100


def test_shapes_for_different_numbers_of_variants_are_refused(tmp_path):
    shapes = {"input_ids": [(1, 2), (1, 3)], "attention_mask": [(1, 2), (1, 3), (1, 4)]}
    with pytest.raises(opfit.OpfitError, match="one input 2 shapes and another 3"):
        opfit.fit(encoder_model(), "sima", tmp_path / "out", shapes=shapes)


def test_a_sum_of_dimensions_follows_from_its_parts():
    graph = load(decoder_model(), Pins(dims={"batch": 1, "length": 3, "past": 5})).graph
    assert graph.inputs["attention_mask"].shape == (1, 8)


def test_many_open_inputs_need_few_flags():
    with pytest.raises(opfit.OpfitError) as error:
        require_static(load(decoder_model(layers=30)).graph.inputs)
    assert "--dim batch=SIZE --dim length=SIZE --dim past=SIZE with" in str(error.value)
    assert len(str(error.value)) < 400


@pytest.mark.parametrize(
    "pins", [{}, {"dims": {"batch": 1}}, {"shapes": {"x": (1, 6, 4)}}, {"dims": {"n": (3, 6)}}]
)
def test_calibration_along_an_open_batch_is_samples_of_one(tmp_path, pins):
    proto = model(
        "(float[batch, n, 4] x) => (float[batch, n, 4] y) { y = MatMul(x, w) }", w=normal(4, 4)
    )
    result = opfit.fit(proto, "spacemit", tmp_path / "out", calibration=normal(32, 6, 4), **pins)
    assert result.quantization.held_out_samples == 8
    assert opfit.run(tmp_path / "out", normal(1, 6, 4))["y"].shape == (1, 6, 4)
