"""Arrays as the plan `fused` reads them: a copy on a GPU, and on a CPU the rows of a few steps at a time."""

from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.data.batches import FEED_BYTES, DeviceFeed
from stepkit.data.buffers import taken

_SMALL_BYTES = 2 * FEED_BYTES  # Feeds of that many would take as much as the copy.


def stays_on_the_host(arrays: list[np.ndarray]) -> bool:
    """TensorFlow cannot read an array in place, which is not aligned as it needs."""
    return sum(each.nbytes for each in arrays) > _SMALL_BYTES and not tf.config.get_visible_devices("GPU")


def copy_of(spec: Any, arrays: list[np.ndarray], order: np.ndarray) -> DeviceFeed:
    """For all batches, with the rows of one in each row of `order`."""
    return DeviceFeed(spec, list(map(tf.convert_to_tensor, arrays)), tf.constant(order, tf.int32), 0, len(order))


def window_on(spec: Any, arrays: list[np.ndarray], order: np.ndarray, length: int) -> DeviceFeed:
    """For at most `length` batches, and always with room for as many, since XLA compiles for each shape."""
    steps, size = order[:length].shape
    rows = [tf.convert_to_tensor(taken(each, order[:steps].ravel(), length * size)) for each in arrays]
    return DeviceFeed(spec, rows, tf.constant(np.arange(length * size, dtype=np.int32).reshape(length, size)), 0, steps)
