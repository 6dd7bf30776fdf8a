"""Some images that have been found, and not yet read."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from stepkit.data.images.pixels import Shape


@dataclass(frozen=True)
class Album:
    count: int
    shape: Shape  # The commonest.
    read: Callable[[int, Shape], np.ndarray]
    labels: np.ndarray | None = None  # Numbers or names.
    why_unlabelled: str = ""
    pixels: np.ndarray | None = None  # All of them, if they are held as uint8 in that shape.
    names: list[str] = field(default_factory=list)  # Of their files.


Splits = dict[str, Album]  # "train", and "test" if the data has one of its own.
