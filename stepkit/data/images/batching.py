"""Makes batches of some rows of image sets: from memory, or decoded batch by batch if they are large."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from stepkit.base.log import with_progress
from stepkit.data.images.image_set import ImageSet
from stepkit.data.images.pixels import PIXEL_LIMIT, Shape
from stepkit.data.sources.arrays import Arrays
from stepkit.data.sources.own_rows import OwnRows

_MEMORY_BYTES = 2**28  # Images that would take more are decoded batch by batch.
_CHUNK = 256
_DECODERS = 8


class Column(NamedTuple):
    """One array of a batch."""

    images: ImageSet
    shape: Shape

    @property
    def ready(self) -> np.ndarray | None:
        return self.images.pixels if self.shape == self.images.shape else None

    def read(self, rows: np.ndarray) -> np.ndarray:
        if self.ready is not None:
            return self.ready[rows]
        with ThreadPoolExecutor(_decoders_for(self.images.areas[rows])) as pool:
            return np.stack(list(pool.map(lambda row: self.images.read(row, self.shape), rows)))

    def read_whole(self, rows: np.ndarray) -> np.ndarray:
        pixels = np.empty((len(rows), *self.shape), np.uint8)
        for start in with_progress("reading images", range(0, len(rows), _CHUNK), len(rows), stride=_CHUNK):
            pixels[start : start + _CHUNK] = self.read(rows[start : start + _CHUNK])
        return pixels


def source_of(
    columns: list[Column],
    rows: np.ndarray,
    pack: Callable[[list[Any], np.ndarray], Any],
    batched: Callable[[Any], Arrays],
) -> Arrays | OwnRows:
    """`pack` makes a batch of the columns' pixels and their row numbers."""
    if all(each.ready is not None and len(rows) == each.images.count for each in columns):
        return batched(pack([each.ready for each in columns], rows))
    if len(rows) * sum(math.prod(each.shape) for each in columns) > _MEMORY_BYTES:
        return OwnRows(batched(rows), lambda rows: pack([each.read(rows) for each in columns], rows))
    return batched(pack([each.read_whole(rows) for each in columns], rows))


def _decoders_for(areas: np.ndarray) -> int:
    """Fewer threads for large images. A lock would not do, since the allocator keeps what each thread has freed."""
    return max(1, min(_DECODERS, PIXEL_LIMIT // int(areas.max(initial=1))))
