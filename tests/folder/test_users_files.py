"""What users stored opens, and nothing of theirs is lost, misread or mixed up."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from quantizing import like, named

import opfit
from opfit.ir.graph import FLOAT32, Value
from opfit.samples.reader import read_samples

MODEL = "x[1,3,4,4] #w[2,3,1,1] | y = Conv(x, w)"
GREY = {"x": Value(FLOAT32, (1, 1, 4, 4))}
RAMP = np.arange(16).reshape(4, 4)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(named(MODEL)[0], "model.onnx")


def photos(folder, count, suffix="png"):
    Path(folder).mkdir()
    for index in range(count):
        pixels = np.random.default_rng(index).integers(0, 256, (4, 4, 3), "uint8")
        Image.fromarray(pixels).save(f"{folder}/{index}.{suffix}")


def test_a_folder_of_the_first_release_runs_as_it_did():
    folder = Path(__file__).with_name("format-1")
    seen = np.load(folder / "seen.npz")
    result = opfit.run(folder, {"x": seen["x"]})
    assert result.quantized and result["y"] == pytest.approx(seen["y"], abs=1e-6)


def test_run_reads_images_as_the_fit_did_unless_told_otherwise():
    photos("photos", 2)
    options = opfit.ImageOptions(mean=(120, 110, 100), scale=(1 / 58,), channels="bgr")
    opfit.fit("model.onnx", "sima", "out", inputs="photos", images=options)
    recorded, told, other = (
        opfit.run("out", "photos", images=images)["y"]
        for images in (None, options, opfit.ImageOptions(scale=(1,)))
    )
    assert np.array_equal(recorded, told) and not np.allclose(recorded, other)


def test_a_refit_moves_the_old_models_files_out_of_the_way():
    samples = like(named(MODEL)[1])
    opfit.fit("model.onnx", "synap", "out", calibration=samples)
    Path("out/vendor/stage-0/model.synap").write_text("compiled")
    result = opfit.fit("model.onnx", "synap", "out", calibration=samples)
    assert result.kept == ("kept-1/vendor/stage-0/model.synap",)
    assert [path.read_text() for path in Path("out").rglob("*.synap")] == ["compiled"]


@pytest.mark.parametrize("output", ["samples/a.npz", "elsewhere.npz", "model.onnx"])
def test_run_replaces_nothing_but_an_earlier_result(output):
    Path("samples").mkdir()
    for path in ("samples/a.npz", "elsewhere.npz"):
        np.savez(path, **named(MODEL)[1])
    opfit.fit("model.onnx", "sima", "out")
    before = Path(output).read_bytes()
    with pytest.raises(opfit.OpfitError, match="Name another file"):
        opfit.run("out", "samples", output)
    assert Path(output).read_bytes() == before
    for _ in range(2):
        opfit.run("out", "samples", "result.npz")


def test_a_model_that_is_replaced_in_mid_run_is_refused():
    def replace(*_):
        onnx.save(named(MODEL, seed=1)[0], "new.onnx")
        Path("new.onnx").replace("model.onnx")

    with pytest.raises(opfit.OpfitError, match="was changed while"):
        opfit.fit("model.onnx", "sima", "out", progress=replace)
    assert not Path("out").exists()


def test_the_loser_of_two_fits_is_told_of_the_other():
    def meanwhile(*_):
        if not Path("out").exists():
            opfit.fit("model.onnx", "synap", "out")

    with pytest.raises(opfit.OpfitError, match="Another run has written"):
        opfit.fit("model.onnx", "sima", "out", progress=meanwhile)
    assert opfit.run("out", named(MODEL)[1]).target == "synap"


@pytest.mark.parametrize("suffix", ["pgm", "png", "tif"])
def test_a_16_bit_image_keeps_its_levels(suffix):
    Image.fromarray(np.uint16(RAMP * 4369)).save(f"deep.{suffix}")
    (sample,) = read_samples(f"deep.{suffix}", GREY)
    assert sample["x"][0, 0] == pytest.approx(RAMP / 15, abs=1e-5)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_an_image_with_no_known_white_is_refused(dtype):
    Image.fromarray(RAMP.astype(dtype)).save("deep.tif")
    with pytest.raises(opfit.OpfitError, match="no value is known to be white"):
        list(read_samples("deep.tif", GREY))


def test_linked_folders_and_jfif_photos_are_read():
    photos("photos", 2, "jfif")
    photos("more", 3)
    Path("photos/linked").symlink_to("../more")
    Path("more/circle").symlink_to("../photos")
    assert len(read_samples("photos", GREY)) == 5


def test_an_object_array_that_no_input_needs_is_passed_over():
    np.savez("set.npz", x=np.ones((2, 1, 1, 4, 4), "f"), notes=np.array([{}, None]))
    assert [sample["x"].sum() for sample in read_samples("set.npz", GREY)] == [16, 16]
