"""Fixed patterns in place of random numbers, so that two training loops can be compared."""

from contextlib import contextmanager
from unittest import mock

import keras
import tensorflow as tf


def pattern(shape, stride, dtype):
    """Spread over (0, 1). It depends on the shape alone, since loops differ in how often they trace and call."""
    index = tf.range(tf.reduce_prod(shape))
    return tf.reshape(tf.cast((index * stride + 11) % 64 * 2 + 1, dtype or "float32") / 128, shape)


@tf.autograph.experimental.do_not_convert
def normal(shape, mean=0.0, stddev=1.0, dtype=None, seed=None, name=None):
    return mean + stddev * (pattern(shape, 27, dtype) - 0.5) * 3.5


@tf.autograph.experimental.do_not_convert
def uniform(shape, minval=0.0, maxval=1.0, dtype=None, seed=None, name=None):
    return minval + (maxval - minval) * pattern(shape, 39, dtype)


@contextmanager
def without_noise():
    """Replace `normal` and `uniform` (of floats) in `tf.random` and `keras.random`. Initializers stay random.

    A graph keeps what it was traced with, so the model's first `fit` must be inside the block.
    """
    with (
        mock.patch.multiple(tf.random, normal=normal, uniform=uniform),
        mock.patch.multiple(keras.random, normal=normal, uniform=uniform),
    ):
        yield
