"""Compares saved tensors, and shares them out among the replicas of a variable."""

from typing import Any

import tensorflow as tf

from stepkit.distribute.replicas import replicas_holding


def for_local_replicas(variable: tf.Variable, saved: list[tf.Tensor]) -> list[tf.Tensor]:
    replicas = replicas_holding(variable)
    return _for_each_replica(variable, saved, replicas.count)[replicas.first :][: replicas.span]


def are_equal(first: list[tf.Tensor], second: list[tf.Tensor]) -> bool:
    pairs = zip(first, second, strict=False)
    return all(one is other or tf.io.serialize_tensor(one) == tf.io.serialize_tensor(other) for one, other in pairs)


def describe(value: Any) -> str:
    return f"{value.dtype.name} of shape {value.shape}"


def _for_each_replica(variable: tf.Variable, saved: list[tf.Tensor], count: int) -> list[tf.Tensor]:
    if len(saved) == count:
        return saved
    if (variable.synchronization.name, variable.aggregation.name) == ("ON_READ", "SUM"):
        # Spread over replicas, a count of 7 would round down to 6.
        return [tf.add_n(saved), *[tf.zeros_like(saved[0])] * (count - 1)]
    rows, saved_rows = ((shape[0] if shape.rank else 0) or 0 for shape in (variable.shape, saved[0].shape))
    if not variable.trainable and rows * count == saved_rows * len(saved) > 0:
        return tf.split(tf.concat(saved, 0), count)  # A row an example, as in the state of an RNN.
    return [saved[0]] * count
