"""Which samples are pictures, how their values become pixels, and the PNG that stepkit knows again as its own."""

import hashlib
import io

import numpy as np
from PIL import Image, PngImagePlugin

from stepkit.base.log import logger

Range = tuple[float, float]

_MARK = "stepkit"
_SLACK = 0.25  # Of the range. An unbounded last layer overshoots a little.
_LEAST_SIDE = 4  # A smaller square is rather a matrix.
_LEAST_OF_BYTES = 16  # No picture in [0, 1] or [-1, 1] overshoots as far, and few in [0, 255] are darker.


def is_picture(rows: np.ndarray, *, is_promised: bool) -> bool:
    """Without a channel, a row may as well be a series of vectors, unless `samples()` has promised pictures."""
    if rows.dtype.kind not in "biuf" or not rows.size:
        return False
    if rows.ndim == 3:
        return is_promised or (rows.dtype.kind != "i" and rows.shape[1] == rows.shape[2] >= _LEAST_SIDE)
    return rows.ndim == 4 and rows.shape[-1] in (1, 3, 4)


def range_of(rows: np.ndarray, *, is_promised: bool) -> Range:
    """The values of black and white. `samples()` has promised [0, 1], so it takes more to doubt that."""
    finite = rows[np.isfinite(rows)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    if rows.dtype == np.uint8 or high > _LEAST_OF_BYTES:
        return 0, 255
    signs = (low < -_SLACK, -low > high / 2)  # Far below 0, or as much below as above, as after an untrained tanh.
    return (-1, 1) if (all if is_promised else any)(signs) else (0, 1)


class Scale:
    """Turns all the pictures of one name into pixels alike."""

    def __init__(self, name: str, black_and_white: Range) -> None:
        self._name = name
        self._black, self._white = black_and_white
        self._has_warned = False

    def pixels(self, rows: np.ndarray) -> np.ndarray:
        shares = (rows.astype(np.float32) - self._black) / (self._white - self._black)
        if not self._has_warned and not (np.abs(shares - 0.5) <= 0.5 + _SLACK).all():
            self._has_warned = True
            logger.warning(
                f"Some values of '{self._name}' lie far outside {self._black:g} to {self._white:g}, and were clipped. "
                "Set --pixel-range LOW HIGH, or end --out with .npz to keep them."
                if np.isfinite(shares).all()
                else f"Some values of '{self._name}' are NaN or infinite, and were made black or white."
            )
        return np.round(np.nan_to_num(shares).clip(0, 1) * 255).astype(np.uint8)


def marked_png(pixels: np.ndarray) -> bytes:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    text, png = PngImagePlugin.PngInfo(), io.BytesIO()
    text.add_text(_MARK, _digest(image))
    image.save(png, "PNG", pnginfo=text)
    return png.getvalue()


def is_marked(png: bytes) -> bool:
    """Whether it is a sample, and nobody has painted on it since."""
    try:
        with Image.open(io.BytesIO(png), formats=["PNG"]) as image:
            return _MARK in image.info and image.info[_MARK] == _digest(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False


def _digest(image: Image.Image) -> str:
    return hashlib.blake2b(repr((image.mode, image.size)).encode() + image.tobytes(), digest_size=16).hexdigest()
