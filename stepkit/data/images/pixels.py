"""From an image in any mode to uint8 pixels of one size."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageMode, ImageOps, UnidentifiedImageError

from stepkit.base.errors import StepkitError

PIXEL_LIMIT = 80_000_000
# Not all that Pillow opens: some of its formats start another program.
_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TGA", "TIFF", "WEBP")
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS}
_OPENED = [name for name in _FORMATS if name in Image.OPEN]


class Shape(NamedTuple):
    height: int
    width: int
    channels: int


def shape_of_file(path: Path) -> Shape:
    """From its header alone, before any rotation."""
    with warnings.catch_warnings(action="ignore"), _opened(path) as image:
        return Shape(image.height, image.width, 1 if ImageMode.getmode(image.mode).basemode == "L" else 3)


def pixels_of_file(path: Path, shape: Shape) -> np.ndarray:
    with _opened(path) as image:
        image.draft(None, (2 * max(shape[:2]),) * 2)  # A JPEG can be decoded at a part of its size.
        ImageOps.exif_transpose(image, in_place=True)
        return _fitted(image, shape)


def pixels_of_array(pixels: np.ndarray, shape: Shape) -> np.ndarray:
    return _fitted(Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels), shape)


def as_bytes(values: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = values.astype(np.float32)  # The only copy at four bytes a value.
    scaled -= black
    scaled *= 255 / (white - black)
    return scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)


def _fitted(image: Image.Image, shape: Shape) -> np.ndarray:
    """Scaled to cover the shape, and cropped about its centre. What is transparent becomes white."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
        values = np.asarray(image)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray(as_bytes(values, 0, white))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), _in_mode(image, "RGBA"))
    if image.mode != (mode := "L" if shape.channels == 1 else "RGB"):
        image = _in_mode(_in_mode(image, "RGB"), mode)
    if image.size != (shape.width, shape.height):
        image = ImageOps.fit(image, (shape.width, shape.height), Image.Resampling.LANCZOS)
    return np.asarray(image).reshape(shape)


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)  # `convert` would make a copy.


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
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
