"""One batch again and again, at no cost: what a step would reach if its input were free."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from stepkit.data.batches import FEED_BYTES, DeviceFeed, StackedFeed, components
from stepkit.data.passes import Pass

_MOST_STEPS = 4096  # Of one feed.


class CachedPass(Pass):
    endless = True

    def __init__(self, real: Pass) -> None:
        super().__init__()
        self.fits_on_device = real.fits_on_device
        self._batch, self._spec = real.peek(), real.spec()
        parts = list(map(np.asarray, components(self._batch)))
        steps = min(_MOST_STEPS, math.ceil(FEED_BYTES / max(1, sum(map(_bytes_in, parts)))))
        self._feed = StackedFeed(self._spec, [tf.constant(np.stack([each] * steps)) for each in parts], steps)
        if self.fits_on_device:
            order = tf.tile(tf.range(len(parts[0]))[None], [_MOST_STEPS, 1])
            # XLA would see that one row is the same in each step, and move the work on it out of the loop.
            arrays = [tf.constant(np.concatenate([each] * 2) if len(each) == 1 else each) for each in parts]
            self._device_feed = DeviceFeed(self._spec, arrays, order, 0, _MOST_STEPS)

    @property
    def ended(self) -> bool:
        return False

    def peek(self) -> object:
        return self._batch

    def spec(self) -> object:
        return self._spec

    def feed(self, limit: int) -> StackedFeed:
        return dataclasses.replace(self._feed, steps=min(limit, self._feed.steps))

    def device_feed(self, limit: int) -> DeviceFeed | None:
        return dataclasses.replace(self._device_feed, steps=min(limit, _MOST_STEPS)) if self.fits_on_device else None

    def skip(self, limit: int) -> int:
        return limit


def _bytes_in(array: np.ndarray) -> int:
    return array.nbytes + (sum(map(len, array.flat)) if array.dtype.hasobject else 0)
