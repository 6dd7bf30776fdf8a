"""From an image in any mode to uint8 pixels of one size."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageMode, ImageOps, UnidentifiedImageError

from stepkit.base.errors import StepkitError
from stepkit.data.images.masks import class_numbers

PIXEL_LIMIT = 80_000_000
# Not all that Pillow opens: some of its formats start another program.
_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TGA", "TIFF", "WEBP")
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS}
_OPENED = [name for name in _FORMATS if name in Image.OPEN]
_FEW_COLOURS = 32
_ON_ITS_SIDE = (5, 6, 7, 8)  # EXIF orientations.
_TAGS = {"exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"}  # Where Pillow looks for one.

Frame = tuple[float, float]  # The shares of an image's height and width that a crop about its centre keeps.
Content = Literal["picture", "mask", "either"]


class Shape(NamedTuple):
    height: int
    width: int
    channels: int


class Header(NamedTuple):
    shape: Shape  # When it stands upright.
    mode: str
    is_jpeg: bool


def shape_of_file(path: Path) -> Shape:
    """From its header alone, before any rotation."""
    with warnings.catch_warnings(action="ignore"), opened(path) as image:
        return _shape_of(image)


def header_of_file(path: Path) -> Header:
    with warnings.catch_warnings(action="ignore"), opened(path) as image:
        height, width, channels = _shape_of(image)
        # To look for EXIF in a PNG would decode it, and Pillow has turned a TIFF already.
        is_tagged = image.format != "TIFF" and image.info.keys() & _TAGS
        if is_tagged and image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE:
            height, width = width, height
        return Header(Shape(height, width, channels), image.mode, is_jpeg=image.format in ("JPEG", "MPO"))


def pixels_of_file(path: Path, shape: Shape) -> np.ndarray:
    with opened(path) as image:
        image.draft(None, (2 * max(shape[:2]),) * 2)  # A JPEG can be decoded at a part of its size.
        ImageOps.exif_transpose(image, in_place=True)
        return _fitted(image, shape)


def pixels_in_frame(path: Path, shape: Shape, frame: Frame, content: Content) -> np.ndarray:
    """For the images of a pair, which must show the same part of their scene."""
    with opened(path) as image:
        is_flat = content == "either" and image.format != "JPEG" and _has_few_colours(image)
        if content != "mask":
            image.draft(None, (2 * max(shape[:2]),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        whole = class_numbers(image, path, shape.channels) if content == "mask" else _in_channels(image, shape.channels)
        top, left = whole.height * (1 - frame[0]) / 2, whole.width * (1 - frame[1]) / 2
        blending = Image.Resampling.NEAREST if content == "mask" or is_flat else Image.Resampling.LANCZOS
        box = (left, top, whole.width - left, whole.height - top)
        return np.asarray(whole.resize((shape.width, shape.height), blending, box)).reshape(shape)


def frame_for(found: Shape, wanted: Shape) -> Frame:
    excess = (found.height * wanted.width) / (found.width * wanted.height)
    return (1 / excess, 1) if excess > 1 else (1, excess)


def pixels_of_array(pixels: np.ndarray, shape: Shape) -> np.ndarray:
    return _fitted(Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels), shape)


def as_bytes(values: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = values.astype(np.float32)  # The only copy at four bytes a value.
    scaled -= black
    scaled *= 255 / (white - black)
    return scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)


def _fitted(image: Image.Image, shape: Shape) -> np.ndarray:
    """Scaled to cover the shape, and cropped about its centre."""
    image = _in_channels(image, shape.channels)
    if image.size != (shape.width, shape.height):
        image = ImageOps.fit(image, (shape.width, shape.height), Image.Resampling.LANCZOS)
    return np.asarray(image).reshape(shape)


def _shape_of(image: Image.Image) -> Shape:
    return Shape(image.height, image.width, 1 if ImageMode.getmode(image.mode).basemode == "L" else 3)


def _has_few_colours(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") and image.getcolors(_FEW_COLOURS) is not None


def _in_channels(image: Image.Image, channels: int) -> Image.Image:
    """As 8 bits of grey or of colour. What is transparent becomes white."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
        values = np.asarray(image)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray(as_bytes(values, 0, white))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), _in_mode(image, "RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else _in_mode(_in_mode(image, "RGB"), mode)


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)  # `convert` would make a copy.


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    too_large = StepkitError(f"{path} has more than {PIXEL_LIMIT:,} pixels, the limit. Scale it down, or move it away.")
    try:
        with Image.open(path, formats=_OPENED) as image:
            if image.width * image.height > PIXEL_LIMIT:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = "it is no image" if isinstance(error, UnidentifiedImageError) else getattr(error, "strerror", None)
        raise StepkitError(f"{path} cannot be read: {cause or error}. Replace it, or move it away.") from None
