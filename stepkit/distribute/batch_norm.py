"""BatchNorm's statistics for a batch that is cut into shares or micro-batches, any of which may be empty.

Keras's own synchronised ones ignore a mask, make three reductions, and lose their digits when the mean is large.
"""

import functools
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from stepkit.compat import patches
from stepkit.distribute.replicas import sum_over_replicas


def batch_statistics(*, synced: bool) -> AbstractContextManager[None]:
    """Holds in this thread, so enter it in each replica. Of nested ones, the outermost counts."""
    return patches.computing_moments_with(functools.partial(_moments, synced=synced))


def _moments(layer: Any, x: tf.Tensor, mask: Any, *, synced: bool) -> tuple[tf.Tensor, tf.Tensor]:
    sums = _power_sums(x, mask, [axis for axis in range(x.shape.rank) if axis != layer.axis % x.shape.rank])
    rows, count, total, squares = tf.unstack(sum_over_replicas(sums) if synced or layer.synchronized else sums, 4)
    mean = tf.math.divide_no_nan(total, count)
    variance = tf.maximum(tf.math.divide_no_nan(squares, count) - tf.square(mean), 0)
    # With no example to go by, the moving statistics stay where they are.
    return (
        tf.where(rows > 0, tf.cast(mean, x.dtype), tf.cast(layer.moving_mean, x.dtype)),
        tf.where(rows > 0, tf.cast(variance, x.dtype), tf.cast(layer.moving_variance, x.dtype)),
    )


def _power_sums(x: tf.Tensor, mask: Any, axes: list[int]) -> tf.Tensor:
    """For each channel the rows, count, sum and sum of squares, in float64. They are taken about the local mean."""

    def total(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(values, axes, keepdims=True)

    def valid(values: tf.Tensor) -> tf.Tensor:
        return values if mask is None else tf.where(tf.cast(mask, tf.bool)[..., None], values, 0)

    rough = total(valid(x))
    if mask is None:
        count = tf.ones_like(rough) * tf.cast(tf.reduce_prod(tf.gather(tf.shape(x, tf.int64), axes)), x.dtype)
    else:
        count = total(valid(tf.ones_like(x)))
    shift = tf.stop_gradient(tf.math.divide_no_nan(rough, count))
    centred = valid(x - shift)
    n, shift, first, second = (
        tf.cast(tf.reshape(each, [-1]), tf.float64)
        for each in (count, shift, total(centred), total(tf.square(centred)))
    )
    rows = tf.ones_like(n) * tf.cast(tf.shape(x)[0], tf.float64)
    return tf.stack([rows, n, first + n * shift, second + (2 * first + n * shift) * shift])
