import numpy as np
import pytest
from PIL import Image

from opfit.errors import OpfitError
from opfit.ir.graph import FLOAT32, Value
from opfit.samples.images import ImageOptions
from opfit.samples.reader import read_samples

PIXELS = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3)
UINT8 = np.dtype("uint8")


@pytest.fixture
def read(tmp_path):
    def read(dims, pixels=PIXELS, dtype=UINT8, exif=b"", **options):
        Image.fromarray(pixels).save(tmp_path / "photo.PNG", exif=exif)
        [sample] = read_samples(tmp_path, {"x": Value(dtype, dims)}, ImageOptions(**options))
        return sample["x"]

    return read


def test_a_float_input_gets_zero_to_one_with_channels_first(read):
    found = read((1, 3, 4, 6), dtype=FLOAT32)
    np.testing.assert_allclose(found, PIXELS.transpose(2, 0, 1)[None] / 255, rtol=1e-6)
    assert found.dtype == FLOAT32


def test_mean_and_scale_follow_the_channel_order(read):
    found = read((4, 6, 3), dtype=FLOAT32, layout="nhwc", channels="bgr", mean=(1, 2, 3), scale=[2])
    np.testing.assert_array_equal(found, (PIXELS[..., ::-1] - np.array([1, 2, 3])) * 2)


def test_open_sizes_are_the_first_images(read):
    np.testing.assert_array_equal(read(("N", "H", "W", 3)), PIXELS[None], strict=True)


def test_crop_keeps_the_centre(read):
    np.testing.assert_array_equal(
        read((1, 4, 4, 3), resize="crop", layout="nhwc")[0], PIXELS[:, 1:5]
    )


def test_letterbox_pads_with_grey(read):
    expected = np.pad(PIXELS, ((1, 1), (0, 0), (0, 0)), constant_values=114)
    np.testing.assert_array_equal(read((1, 6, 6, 3), resize="letterbox")[0], expected)


def test_stretch(read):
    stripes = np.tile(np.array([0, 0, 0, 200, 200, 200], np.uint8), (4, 1))
    found = read((1, 1, 2, 12), stripes)[0, 0]
    assert found[:, [0, 4, 7, 11]].tolist() == [[0, 0, 200, 200]] * 2


def test_a_photo_is_turned_upright(read):
    exif = Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(read((1, "H", "W", 3), exif=exif)[0], np.rot90(PIXELS, -1))


@pytest.mark.parametrize(
    "stored",
    [
        np.full((4, 6), 77, np.uint8),
        np.full((4, 6), 77 * 257, np.uint16),
        np.full((4, 6, 4), [77, 77, 77, 255], np.uint8),
    ],
    ids=["grey", "16-bit", "alpha"],
)
def test_other_kinds_of_image(read, stored):
    np.testing.assert_array_equal(read((1, 3, 4, 6), stored), np.full((1, 3, 4, 6), 77))


@pytest.mark.parametrize(
    ("dims", "options", "message"),
    [
        ((1, 100), {}, "not an image's"),
        ((1, 8, 8, 8), {}, "not an image's"),
        ((1, 3, 8, 8), {"layout": "nhwc"}, "not an image's"),
        ((1, 3, 8, 8), {"mean": (1, 2)}, "no image mean for 3 channels"),
        ((1, 3, 8, 8), {"mean": (128,)}, "do not fit the input's type"),
        ((1, 3, 8, 8), {"resize": "leterbox"}, "Did you mean 'letterbox'"),
    ],
)
def test_what_does_not_fit_is_named(read, dims, options, message):
    with pytest.raises(OpfitError, match=message):
        read(dims, **options)


def test_a_damaged_image_is_named(tmp_path):
    (tmp_path / "broken.jpg").write_bytes(b"\xff\xd8\xff nothing more")
    with pytest.raises(OpfitError, match=r"Cannot read the image .*broken\.jpg"):
        list(read_samples(tmp_path, {"x": Value(FLOAT32, (1, 3, 8, 8))}))
