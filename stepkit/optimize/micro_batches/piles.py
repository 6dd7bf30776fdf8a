"""Tensors of any kind that a loop makes one after another, and that are then joined along their first axis."""

from typing import Any

import tensorflow as tf


def dense_parts(value: Any) -> list[tf.Tensor]:
    """Each can be joined with that of another piece along its first axis."""
    if isinstance(value, tf.IndexedSlices):
        return [value.values, tf.cast(value.indices, tf.int64)]
    if isinstance(value, tf.RaggedTensor):
        return [value.flat_values, *value.nested_row_lengths()]
    if isinstance(value, tf.SparseTensor):
        return [value.values, value.indices, value.dense_shape[:1], tf.shape(value.values)]
    return [value[None] if value.shape.rank == 0 else value]


class Pile:
    """For values like `first`. Its lists go round the loop."""

    def __init__(self, first: Any, size: Any) -> None:
        self._first, self._size, self._parts = first, size, dense_parts(first)
        self._shapes: list[tf.TensorShape] = []  # Of the parts in the loop.
        self.lists = [tf.TensorArray(part.dtype, size, infer_shape=False) for part in self._parts]

    def takes(self, value: Any) -> bool:
        return _kind(value) == _kind(self._first)

    def written(self, lists: list[tf.TensorArray], index: tf.Tensor, value: Any) -> list[tf.TensorArray]:
        parts = dense_parts(value)
        self._shapes = [part.shape for part in parts]
        return [each.write(index, part) for each, part in zip(lists, parts, strict=True)]

    def emptied(self, lists: list[tf.TensorArray]) -> list[tf.Tensor]:
        return list(map(self._concatenated, lists, self._parts, self._shapes))

    def joined(self, emptied: list[tf.Tensor]) -> Any:
        values, *others = emptied
        if isinstance(self._first, tf.IndexedSlices):
            return tf.IndexedSlices(values, others[0], self._first.dense_shape)
        if isinstance(self._first, tf.RaggedTensor):
            return tf.RaggedTensor.from_nested_row_lengths(values, others, validate=False)
        if isinstance(self._first, tf.SparseTensor):
            return _sparse(values, others, self._first.dense_shape)
        return values

    def _concatenated(self, pieces: tf.TensorArray, first: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        """The array's own `concat` cannot tell the shape of a row if the loop never ran."""
        whole, _ = tf.raw_ops.TensorListConcatV2(
            input_handle=pieces.flow,
            element_shape=tf.concat([[-1], tf.shape(first)[1:]], 0),
            leading_dims=tf.zeros([0], tf.int64),
            element_dtype=first.dtype,
        )
        if shape.rank is None:
            return whole
        is_known = isinstance(self._size, int) and shape[0] is not None
        return tf.ensure_shape(whole, [self._size * shape[0] if is_known else None, *shape[1:]])


def _kind(value: Any) -> Any:
    composites = (tf.IndexedSlices, tf.RaggedTensor, tf.SparseTensor)
    return [isinstance(value, each) for each in composites], value.dtype, getattr(value, "ragged_rank", None)


def _sparse(values: tf.Tensor, others: list[tf.Tensor], shape: tf.Tensor) -> tf.SparseTensor:
    indices, rows, entries = others
    offsets = tf.repeat(tf.cumsum(rows, exclusive=True), entries)
    moved = tf.concat([indices[:, :1] + offsets[:, None], indices[:, 1:]], 1)
    return tf.SparseTensor(moved, values, tf.concat([[tf.reduce_sum(rows)], shape[1:]], 0))
