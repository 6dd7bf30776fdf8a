"""Kernels that go wrong on zero rows, which is what a share or a micro-batch may have.

oneDNN's convolutions give the wrong shape and its max-pooling aborts. Without oneDNN, the gradient of a depthwise
filter is left as whatever the memory held. Reflect padding refuses.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from stepkit.compat import patches
from stepkit.distribute.batch_norm import batch_statistics


@contextmanager
def taking_empty_batches(*, syncs_batch_norm: bool) -> Iterator[None]:
    """Holds in this thread, so enter it in each replica."""
    with batch_statistics(synced=syncs_batch_norm), patches.calling_image_ops_with(_on_a_row_at_least):
        yield


def _on_a_row_at_least(op: Callable[[Any], tf.Tensor], x: Any) -> tf.Tensor:
    """An empty `x` gets a row of zeros, whose result is dropped. Any other passes through with no copy."""
    if (x := tf.convert_to_tensor(x)).shape.rank == 0 or x.shape[0]:
        return op(x)
    added = tf.cast(tf.equal(tf.shape(x)[0], 0), tf.int32)
    paddings = tf.pad([[0, added]], [[0, tf.rank(x) - 1], [0, 0]])  # A gradient's rank may be unknown.
    # As an op, this also keeps oneDNN from merging the padding into a convolution, which would drop the row.
    y = op(tf.ensure_shape(tf.pad(x, paddings), tf.TensorShape([None]).concatenate(x.shape[1:])))
    return y[: tf.shape(y)[0] - added]
