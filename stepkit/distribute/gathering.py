"""`gather` and `share`: from each replica's rows to those of the global batch, and back."""

from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.compat.functions import unconverted
from stepkit.distribute.replicas import is_apart, part_of, reducible, replica_count, sum_over_replicas

_UNEQUAL_ROWS = "The rows to gather have another shape on each replica. Pad them to one shape."
_BYTES = [bytes([code]) for code in range(256)]


@unconverted
def gather(x: Any) -> Any:
    """The rows of `x` from all replicas, for a loss that couples examples. Gradients flow through it.

    Call it inside a step, on every replica. On one device it returns its argument.

    Args:
        x: This replica's rows: a tensor of any dtype, or a nest of them. The number of rows may differ between
            replicas, but not the shape of a row.

    Returns:
        The same structure, with the rows of the global batch in their order.

    Raises:
        StepkitError: On several replicas, `x` is a scalar.

    Example:
        >>> queries, keys = tf.ones([4, 8]), tf.ones([4, 8])  # This replica's.
        >>> tf.matmul(queries, stepkit.gather(keys), transpose_b=True).shape  # Each against the whole batch.
        TensorShape([4, 4])
    """
    return x if replica_count() == 1 else tf.nest.map_structure(_gather, x)


@unconverted
def share(x: Any) -> Any:
    """This replica's rows of a global batch: the reverse of `gather`.

    Call it inside a step. On one device it returns its argument.

    Args:
        x: A tensor, or a nest of them, with one row for each example of the global batch. Scalars stay as they are.

    Returns:
        The same structure, cut as the batch itself was.

    Example:
        >>> all_keys = stepkit.gather(tf.ones([4, 8]))
        >>> stepkit.share(tf.range(len(all_keys))).numpy().tolist()  # Where this replica's keys stand among them.
        [0, 1, 2, 3]
    """
    replicas = replica_count()
    return x if replicas == 1 else part_of(x, tf.distribute.get_replica_context().replica_id_in_sync_group, replicas)


def _gather(x: Any) -> tf.Tensor:
    if (x := tf.convert_to_tensor(x)).shape.rank == 0:
        raise StepkitError("stepkit.gather was given a scalar, which has no rows. Give it x[None] for one a replica.")
    if is_apart():  # Only the size counts.
        return tf.concat([x] * replica_count(), 0)
    if x.dtype == tf.string:
        return _gather_strings(x)
    if x.dtype.is_complex:
        return tf.complex(_gather(tf.math.real(x)), _gather(tf.math.imag(x)))
    wide = tf.float32 if x.dtype.size < 4 else reducible(x.dtype)  # It holds the narrow types exactly.
    return tf.cast(_gather_numbers(tf.cast(x, wide)), x.dtype)


def _gather_strings(x: tf.Tensor) -> tf.Tensor:
    """As their lengths and their bytes."""
    lengths = _gather(tf.strings.length(x))
    codes = _gather(tf.io.decode_raw(tf.strings.reduce_join(tf.reshape(x, [-1])), tf.uint8))
    characters, count = tf.gather(tf.constant(_BYTES), tf.cast(codes, tf.int32)), tf.size(lengths)
    owners = tf.repeat(tf.range(count), tf.reshape(lengths, [-1]))
    strings = tf.strings.unsorted_segment_join(characters, owners, count)
    return tf.ensure_shape(tf.reshape(strings, tf.shape(lengths)), lengths.shape)


def _gather_numbers(x: tf.Tensor) -> tf.Tensor:
    """As a sum of padded shares. TensorFlow's all-gather takes five dtypes, and its gradient assumes equal shares."""
    replica = tf.distribute.get_replica_context().replica_id_in_sync_group
    own = tf.one_hot(replica, replica_count(), dtype=tf.int64)[:, None] * tf.shape(x, tf.int64)
    shapes = tf.cast(sum_over_replicas(own), tf.int32)
    sizes = tf.reduce_prod(shapes, axis=1)
    # To add 0.0 would turn -0.0 into it. It is an array, since TensorFlow's cache of scalars takes the two for one.
    nothing = tf.constant(np.array(-0.0, x.dtype.as_numpy_dtype))
    before, after = (tf.fill([tf.reduce_sum(each)], nothing) for each in (sizes[:replica], sizes[replica + 1 :]))
    flat = sum_over_replicas(tf.concat([before, tf.reshape(x, [-1]), after], 0))
    if not tf.executing_eagerly() and x.shape[1:].is_fully_defined():
        return tf.reshape(flat, [tf.reduce_sum(shapes[:, 0]), *x.shape[1:]])
    joined = tf.reshape(flat, _joined_shape(shapes))
    return joined if tf.executing_eagerly() else tf.ensure_shape(joined, tf.TensorShape([None]) + x.shape[1:])


def _joined_shape(shapes: tf.Tensor) -> tf.Tensor:
    """An empty share has no say in the shape of a row: padded to its longest, it has a length of 0."""
    rows, of_a_row = shapes[:, :1], shapes[:, 1:]
    common = tf.reduce_max(of_a_row * tf.cast((rows > 0) | (tf.reduce_sum(rows) == 0), tf.int32), axis=0)
    with tf.control_dependencies([tf.Assert(tf.reduce_all((of_a_row == common) | (rows == 0)), [_UNEQUAL_ROWS])]):
        return tf.concat([tf.reduce_sum(rows, axis=0), common], axis=0)
