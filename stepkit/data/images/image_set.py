"""Some images that have been found, and not yet read."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from stepkit.data.images.pixels import Shape


@dataclass(frozen=True)
class ImageSet:
    count: int
    shape: Shape  # The commonest.
    read: Callable[[int, Shape], np.ndarray]
    areas: np.ndarray  # The pixels of each, before scaling.
    labels: np.ndarray | None = None  # Numbers or names, or a row of numbers for each image.
    why_unlabelled: str = ""
    pixels: np.ndarray | None = None  # All of them, if they are held as uint8 in that shape.
    names: list[str] = field(default_factory=list)  # Of their files.


Splits = dict[str, ImageSet]  # "train", and "val" and "test" if the data has them.


def splits_to_read(present: Collection[str], asked: str) -> list[str]:
    """A test split beside a validation split is left alone until it is asked for."""
    return [each for each in present if each != "test" or asked == "test" or "val" not in present]
