"""A batch of images as one picture."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from stepkit.base.errors import StepkitError, kind_of
from stepkit.base.log import logger

_GAP = 2
_GAP_SHADE = 96
_RANGE_SLACK = 0.25  # An unbounded last layer overshoots a little; tanh or 0 to 255 by far more.


@dataclass(frozen=True)
class Grid:
    png: bytes
    height: int
    width: int


def grids_of(samples: Any) -> dict[str, Grid]:
    if not isinstance(samples, Mapping):
        raise StepkitError(f"samples() returned {kind_of(samples)}. Return a dict, as in {{'generated': images}}.")
    return {str(name): _grid(_pixels(str(name), images)) for name, images in samples.items()}


def _pixels(name: str, images: Any) -> np.ndarray:
    given = np.asarray(images)
    array = given[..., None] if given.ndim == 3 else given
    if array.ndim != 4 or array.shape[-1] not in (1, 3, 4) or not array.size or array.dtype.kind in "OSU":
        raise StepkitError(
            f"The samples '{name}' have shape {given.shape}. Return a batch of images in [0, 1]: "
            "[count, height, width], or that with 1, 3 or 4 channels last."
        )
    if array.dtype == np.uint8:
        return array
    array = np.nan_to_num(array.astype(np.float32), posinf=1, neginf=0)
    if array.min() < -_RANGE_SLACK or array.max() > 1 + _RANGE_SLACK:
        logger.warning(
            f"The samples '{name}' lie outside [0, 1] and were clipped. Scale them in samples(): "
            "(x + 1) / 2 after tanh, or x / 255."
        )
    return np.round(array.clip(0, 1) * 255).astype(np.uint8)


def _grid(pixels: np.ndarray) -> Grid:
    count, height, width, channels = pixels.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    sheet = np.full((rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, channels), _GAP_SHADE, np.uint8)
    for index, image in enumerate(pixels):
        top, left = index // columns * (height + _GAP), index % columns * (width + _GAP)
        sheet[top : top + height, left : left + width] = image
    png = io.BytesIO()
    Image.fromarray(sheet[..., 0] if channels == 1 else sheet).save(png, "PNG")
    return Grid(png.getvalue(), *sheet.shape[:2])
