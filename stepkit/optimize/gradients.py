"""Arithmetic on gradients, any of which may be sparse or missing."""

from typing import Any

import tensorflow as tf

Gradients = list[Any]  # One for each variable: a tensor, IndexedSlices or None.
_LONGEST_TABLE = 2**18  # Rows. Such a table is filled at each step.


def added(first: Gradients, second: Gradients) -> Gradients:
    return [_sum(one, other) for one, other in zip(first, second, strict=True)]


def times(gradients: Gradients, factor: Any) -> Gradients:
    return [None if each is None else tf.math.scalar_mul(tf.cast(factor, each.dtype), each) for each in gradients]


def tensors_in(gradients: Gradients) -> list[tf.Tensor]:
    return [each.values if isinstance(each, tf.IndexedSlices) else each for each in gradients if each is not None]


def are_finite(gradients: Gradients) -> tf.Tensor:
    return tf.reduce_all([tf.reduce_all(tf.math.is_finite(each)) for each in tensors_in(gradients)])


def without_repeated_rows(gradient: Any, variable: Any) -> Any:
    """Norms and squares of a sparse gradient are wrong while a row stands in it twice."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, positions = unique_rows(gradient.indices, variable.shape[0])
    sums = tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(rows))
    return tf.IndexedSlices(sums, rows, gradient.dense_shape)


def unique_rows(indices: tf.Tensor, row_count: int | None) -> tuple[tf.Tensor, tf.Tensor]:
    """What `tf.unique` gives. XLA's form of that op compares each pair, and can take as long as a whole step."""
    if row_count is None or row_count > _LONGEST_TABLE:
        return tf.unique(indices)
    countdown = tf.range(size := tf.size(indices), 0, -1)
    at_first_use = tf.gather(tf.math.unsorted_segment_max(countdown, indices, row_count), indices)
    at_first_use = tf.maximum(at_first_use, countdown)  # A GPU gathers 0 for an index that is out of range.
    is_first = tf.equal(at_first_use, countdown)
    places = tf.cumsum(tf.cast(is_first, tf.int32), exclusive=True)
    return tf.gather(indices, tf.where(is_first)[:, 0]), tf.gather(places, size - at_first_use)


def _sum(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, tf.IndexedSlices) and isinstance(second, tf.IndexedSlices):
        rows = tf.concat([tf.cast(each.indices, tf.int64) for each in (first, second)], 0)
        return tf.IndexedSlices(tf.concat([first.values, second.values], 0), rows, first.dense_shape)
    return tf.convert_to_tensor(first) + tf.convert_to_tensor(second)


def widened(tensor: tf.Tensor) -> tf.Tensor:
    """In float32 at least, so that a sum or a norm of it does not overflow."""
    return tensor if tensor.dtype in (tf.float32, tf.float64) else tf.cast(tensor, tf.float32)
