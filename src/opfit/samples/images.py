"""Image files as samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

import numpy as np

from opfit.errors import OpfitError, suggest
from opfit.formats.preprocessing import Preprocessing
from opfit.ir.graph import FLOATS, Array, Dim, DType, Value

if TYPE_CHECKING:
    from PIL.Image import Image

Resize: TypeAlias = Literal["stretch", "crop", "letterbox"]
Channels: TypeAlias = Literal["rgb", "bgr"]
Layout: TypeAlias = Literal["nchw", "nhwc"]

# Named, so that a file with a false suffix never reaches a decoder that runs another program.
_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
# The last line is of photos that Pillow cannot read. They get an error, and are not just left out.
_SUFFIXES = frozenset(
    (
        *(".apng", ".avif", ".bmp", ".gif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
        *(".pbm", ".pgm", ".pjpeg", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
        *(".heic", ".heif", ".jxl"),
    )
)
_MODES: dict[Dim, str] = {1: "L", 3: "RGB", 4: "RGBA"}
_LETTERBOX_GREY = 114
_BLACK_AND_WHITE = np.array([[0], [255]])
_SATURATED_SHARE = 1 / 16


@dataclass(frozen=True, slots=True)
class ImageOptions:
    """How an image becomes a tensor: `(pixel - mean) * scale`, with pixels from 0 to 255."""

    resize: Resize = "stretch"
    """To the input's size: distort it, keep its centre, or pad it with grey."""
    mean: Sequence[float] = (0.0,)
    """One number, or one for each channel in the model's order. So is `scale`."""
    scale: Sequence[float] | None = None
    """By default 1/255 for a float input and 1 for an integer one."""
    channels: Channels = "rgb"
    layout: Layout | None = None
    """By default, channels are on the first of the two axes that has a size of 1, 3 or 4."""

    def __post_init__(self) -> None:
        for name, kind in (("resize", Resize), ("channels", Channels), ("layout", Layout)):
            given = getattr(self, name)
            if given is not None and given not in get_args(kind):
                raise OpfitError(f"{given!r} is no image {name}.", suggest(given, get_args(kind)))

    def scale_for(self, dtype: DType) -> Sequence[float]:
        return (1 / 255 if dtype in FLOATS else 1,) if self.scale is None else self.scale


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


class ImageDecoder:
    """Turns image files into one input. An open height or width is the first image's."""

    def __init__(self, declared: Value, options: ImageOptions, first: Path) -> None:
        dims = (None,) * 4 if declared.dims is None else declared.dims
        layout = layout_of(dims, options)
        self._channels_last = layout == "nhwc"
        sizes = [dim if isinstance(dim, int) else None for dim in dims[-3:]]
        if layout is None:
            raise OpfitError(
                f"Input {declared.name!r} has the shape {list(dims)}, which is not an image's.",
                "Give the image layout if it is one; otherwise pass .npy or .npz samples.",
            )
        channels = sizes.pop(-self._channels_last) or 3
        self._mode = _MODES[channels]
        height, width = sizes
        if not height or not width:
            own = _open(first, self._mode)
            height, width = height or own.height, width or own.width
        self._size = width, height
        self._options = options
        self._preprocessing = preprocessing_for(declared.dtype, channels, layout, options)
        batch = [dim if isinstance(dim, int) else 1 for dim in dims[:-3]]
        plane = (height, width, channels) if self._channels_last else (channels, height, width)
        self.shape = (*batch, *plane)
        """A fixed batch of several is filled with copies of the one image."""

    def decode(self, path: Path) -> Array:
        image = self._resized(_open(path, self._mode))
        pixels = np.atleast_3d(np.array(image, np.float32))
        if image.mode == "F":
            pixels = pixels.repeat(len(self._mode), axis=2)
            pixels[..., 3:] = 255
        require_room(self._preprocessing, pixels, f"The pixels of {str(path)!r}")
        return np.broadcast_to(self._preprocessing.apply(pixels), self.shape).copy()

    def _resized(self, image: Image) -> Image:
        from PIL import ImageOps
        from PIL.Image import Resampling

        if self._options.resize == "crop":
            return ImageOps.fit(image, self._size, Resampling.BILINEAR)
        if self._options.resize == "letterbox":
            grey = (_LETTERBOX_GREY,) * 3 if "RGB" in image.mode else _LETTERBOX_GREY
            return ImageOps.pad(image, self._size, Resampling.BILINEAR, grey)
        return image.resize(self._size, Resampling.BILINEAR)


def layout_of(dims: Sequence[Dim], options: ImageOptions) -> Layout | None:
    """None if the shape is not an image's."""
    if len(dims) not in (3, 4):
        return None
    if options.layout:
        channels = dims[-1 if options.layout == "nhwc" else -3]
        return options.layout if channels in _MODES or not isinstance(channels, int) else None
    return "nchw" if dims[-3] in _MODES else "nhwc" if dims[-1] in _MODES else None


def preprocessing_for(
    dtype: DType, channels: int, layout: Layout, options: ImageOptions
) -> Preprocessing:
    order = list(range(channels))
    if options.channels == "bgr":
        order[:3] = order[:3][::-1]
    mean = _for_each_channel("mean", options.mean, channels)
    scale = _for_each_channel("scale", options.scale_for(dtype), channels)
    return Preprocessing(dtype, tuple(order), mean, scale, layout == "nchw")


def in_codes(options: ImageOptions, dtype: DType, step: float, zero_point: int) -> ImageOptions:
    """The options that give a quantized input its codes.

    They may be meant for the codes or for the numbers that those stand for. The reading that fills
    the range better is taken. Without any, black is the least code and white the greatest.
    """
    limits = np.iinfo(dtype)
    ends = np.array([[limits.min], [limits.max]])
    whole = replace(
        options, mean=(-limits.min / (span := (limits.max - limits.min) / 255),), scale=(span,)
    )
    mean, scale = (
        np.ravel(each).astype(float) for each in (options.mean, options.scale_for(dtype))
    )
    if options.scale is None and not mean.any():
        return whole
    if (mean.size != scale.size and min(mean.size, scale.size) != 1) or not scale.all():
        return options  # Whatever reads them says what is wrong.
    readings = [(mean, scale), (mean - zero_point * step / scale, scale / step)]
    misses = [abs((_BLACK_AND_WHITE - m) * s - ends).max() for m, s in readings]
    mean, scale = readings[int(np.argmin(misses))]
    # Within a code of the whole range, as when 127.5 would make every pixel a tie.
    return (
        whole
        if min(misses) <= span
        else replace(options, mean=(*mean.tolist(),), scale=(*scale.tolist(),))
    )


def require_room(preprocessing: Preprocessing, pixels: Array, what: str) -> None:
    """An integer input may saturate a little, as a calibrated range does, and no more."""
    if preprocessing.dtype.kind in "iu":
        limits = np.iinfo(preprocessing.dtype)
        values = (pixels[..., preprocessing.channels] - preprocessing.mean) * preprocessing.scale
        slack = (limits.max - limits.min) * _SATURATED_SHARE
        if values.min() < limits.min - slack or values.max() > limits.max + slack:
            raise OpfitError(
                f"{what} do not fit the input's type, {preprocessing.dtype}.",
                "Give an image mean and scale that bring them into its range.",
            )


def _for_each_channel(what: str, given: Sequence[float], channels: int) -> Array:
    numbers = np.asarray(given, np.float32).ravel()
    if numbers.size not in (1, channels) or not np.isfinite(numbers).all():
        raise OpfitError(
            f"{numbers.tolist()} is no image {what} for {channels} channels.",
            "Give one finite number, or one for each channel.",
        )
    return numbers


def _open(path: Path, mode: str) -> Image:
    """In the mode asked for, but 16-bit grey as floats from 0 to 255, which lose no level."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path, formats=_FORMATS) as stored:
            image = ImageOps.exif_transpose(stored)
            # Pillow stretches a deep PGM to 16 bits, and hands it out as 32.
            if image.mode.startswith("I;16") or (image.mode, stored.format) == ("I", "PPM"):
                return Image.fromarray(np.asarray(image, np.float32) / 257)
            if image.mode in ("F", "I"):
                raise OpfitError(
                    f"The image {str(path)!r} has signed, 32-bit or float pixels, for which no "
                    "value is known to be white.",
                    "Save it with 8 or 16 bits, or pass the prepared input as .npy.",
                )
            return image.convert(mode)
    except UnidentifiedImageError:
        raise OpfitError(
            f"Cannot read the image {str(path)!r}: it is damaged, or in an unknown format.",
            "Save it as JPEG or PNG, or take it out.",
        ) from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise OpfitError(
            f"Cannot read the image {str(path)!r}: {error}.", "Mend it or take it out."
        ) from None
