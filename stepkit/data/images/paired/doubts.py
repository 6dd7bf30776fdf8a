"""Warns of paired folders that can be read, but probably not as they were meant."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from stepkit.base.log import logger
from stepkit.data.images.masks import numbering_of
from stepkit.data.images.pixels import Header, Shape, opened
from stepkit.data.images.query import Key

Value = TypeVar("Value")

_SAMPLE = 16


def sampled(paths: list[Path], look: Callable[[Image.Image], Value]) -> dict[Path, Value]:
    """Of a few files from all over the list, since to decode every one would take as long as an epoch."""

    def looked_at(path: Path) -> Value:
        with warnings.catch_warnings(action="ignore"), opened(path) as image:
            return look(image)

    return {path: looked_at(path) for path in paths[:: len(paths) // _SAMPLE + 1]}


def warn_of_proportions(pairs: list[tuple[Path, Path]], headers: dict[Path, Header]) -> None:
    if unlike := [pair for pair in pairs if not _has_same_proportions(*(headers[each].shape for each in pair))]:
        one, other = (f"{each} is {headers[each].shape.width} x {headers[each].shape.height}" for each in unlike[0])
        logger.warning(
            f"{len(unlike):,} of {len(pairs):,} pairs differ in their proportions: {one}, and {other}. Each image is "
            "taken to show the whole of its partner's scene. Check that neither is cropped or turned."
        )


def warn_of_masks(paths: list[Path], headers: dict[Path, Header], channels: int) -> None:
    if lossy := [each for each in paths if headers[each].is_jpeg]:
        logger.warning(
            f"{lossy[0]} is a mask saved as a JPEG, which makes up other values along each edge. Round them in the "
            "step, as with `mask > 127`, or save the masks as PNG."
        )
    first_seen: dict[bytes, tuple[int, Path]] = {}
    for path, numbering in sampled(paths if channels == 1 else [], numbering_of).items():
        for number, colour in sorted(numbering):
            other_number, other = first_seen.setdefault(colour, (number, path))
            if other_number != number and other != path and (other_number, colour) not in numbering:
                logger.warning(
                    f"The colour #{colour.hex()} is stored as {other_number} in {other} and as {number} in {path}, so "
                    "these masks number their classes differently. Save all alike, or give their folder 3 channels."
                )
                return


def warn_of_unnamed_masks(folder: Path, key: Key, paths: list[Path], headers: dict[Path, Header]) -> None:
    fix = f"For their class numbers, pass masks={key!r} to images"
    if paths and all(headers[each].mode == "P" for each in paths):
        logger.warning(
            f"The images of {folder} have a palette, and are read as its colours. {fix}; to keep the colours, masks=[]."
        )
    deep = [each for each in paths if headers[each].mode.startswith("I")]
    if deep and 0 < max(sampled(deep, _largest).values()) < 256:
        logger.warning(f"The images of {folder} have 16 bits or more but values under 256, which become black. {fix}.")


def _largest(image: Image.Image) -> Any:
    return np.asarray(image).max()


def _has_same_proportions(one: Shape, other: Shape) -> bool:
    """To within the rounding of the smaller one's sides."""
    return abs(one.height * other.width - one.width * other.height) <= max(*one[:2], *other[:2])
