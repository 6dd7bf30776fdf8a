"""What `forward` would have returned for the whole, from what it did for the pieces."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from stepkit.distribute.replicas import row_count
from stepkit.optimize.gradients import widened
from stepkit.step.logs.terms import Mean, Weighted

_TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)


def joined(values: list[Any], rows: list[Any]) -> Any:
    """The first value is that of one piece. A later one may stand for several, with vectors for scalars and rows."""
    first = values[0]
    if isinstance(first, Mapping):
        return {key: joined([each[key] for each in values], rows) for key in first}
    if isinstance(first, list | tuple):
        return _like(first, [joined(list(each), rows) for each in zip(*values, strict=True)])
    if isinstance(first, Weighted):
        weights = [_one_a_row(each.weights, row_count(each.values)) for each in values]
        return Weighted(joined([each.values for each in values], rows), tf.concat(weights, 0))
    if isinstance(first, Mean):
        return Mean(joined([each.scalar for each in values], rows))
    if isinstance(first, tf.SparseTensor):
        return tf.sparse.concat(0, values)
    if not isinstance(first, _TENSORS):
        return first
    if first.shape.rank != 0:
        return tf.concat(values, 0)
    return _mean_by_rows(values, rows) if first.dtype != tf.string else first


def map_joinable(function: Callable[[tuple[Any, ...], Any], Any], value: Any, path: tuple[Any, ...] = ()) -> Any:
    """The value with `function(path, tensor)` in the place of each tensor that `joined` joins."""
    if isinstance(value, Mapping):
        return {key: map_joinable(function, each, (*path, key)) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return _like(value, [map_joinable(function, each, (*path, index)) for index, each in enumerate(value)])
    if isinstance(value, Weighted):
        return Weighted(
            *map_joinable(function, (value.values, _one_a_row(value.weights, row_count(value.values))), path)
        )
    if isinstance(value, Mean):
        return Mean(map_joinable(function, value.scalar, path))
    return function(path, value) if isinstance(value, _TENSORS) else value


def _like(sequence: Any, items: list[Any]) -> Any:
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


def _one_a_row(weights: Any, rows: Any) -> Any:
    if isinstance(weights, tf.RaggedTensor):
        return weights
    weights = tf.convert_to_tensor(weights)
    return tf.broadcast_to(weights, tf.concat([[rows], tf.shape(weights)[1:]], 0))


def _mean_by_rows(scalars: list[tf.Tensor], rows: list[Any]) -> tf.Tensor:
    stacked = widened(_in_a_row(scalars))
    weights = tf.cast(_in_a_row(rows), stacked.dtype)
    return tf.math.divide_no_nan(tf.reduce_sum(tf.math.multiply_no_nan(stacked, weights)), tf.reduce_sum(weights))


def _in_a_row(numbers: list[Any]) -> tf.Tensor:
    return tf.concat([tf.reshape(each, [-1]) for each in numbers], 0)
