"""What a metric keeps of one set's features.

Each replica keeps the same, so reading it takes no collective, and a checkpoint fits any number of devices. The shapes
come with the first batch and go with a reset, so a metric at rest adds nothing to a checkpoint. Nothing here may ask
for those shapes in a graph: TensorFlow's optimiser takes a variable's for that of the value that is assigned to it.
"""

from abc import ABC, abstractmethod

import tensorflow as tf


class Summary(ABC):
    def __init__(self, *ranks: int) -> None:
        self._parts = [_growing(rank) for rank in ranks]

    def read(self) -> list[tf.Tensor]:
        return [part.read_value() for part in self._parts]

    def add(self, features: tf.Tensor, count: tf.Tensor) -> None:
        """`count` is the number of rows that came before."""
        old, own = self.read(), self._of(features)
        rows = tf.cast(tf.shape(features)[0], tf.float64)
        values = tf.cond(count > 0, lambda: self._joined(old, count, own, rows), lambda: own)
        for part, value in zip(self._parts, tf.nest.flatten(values), strict=True):
            part.assign(value)

    def clear(self) -> None:
        for part in self._parts:
            part.assign(tf.zeros([0] * part.shape.rank, tf.float64))

    @abstractmethod
    def _of(self, features: tf.Tensor) -> list[tf.Tensor]: ...

    @abstractmethod
    def _joined(self, old: list[tf.Tensor], count: tf.Tensor, new: list[tf.Tensor], rows: tf.Tensor) -> list[tf.Tensor]:
        """The summary of two sets, from theirs and their lengths."""


class Moments(Summary):
    """The mean, and the summed products of the deviations from it. Sums of raw products would lose a small spread."""

    def __init__(self) -> None:
        super().__init__(1, 2)

    def _of(self, features: tf.Tensor) -> list[tf.Tensor]:
        mean = tf.math.divide_no_nan(tf.reduce_sum(features, 0), tf.cast(tf.shape(features)[0], tf.float64))
        return [mean, tf.matmul(features - mean, features - mean, transpose_a=True)]

    def _joined(self, old: list[tf.Tensor], count: tf.Tensor, new: list[tf.Tensor], rows: tf.Tensor) -> list[tf.Tensor]:
        gap, share = new[0] - old[0], rows / (count + rows)
        return [old[0] + share * gap, old[1] + new[1] + count * share * gap[:, None] * gap]


class Rows(Summary):
    """All the features."""

    def __init__(self) -> None:
        super().__init__(2)

    def _of(self, features: tf.Tensor) -> list[tf.Tensor]:
        return [features]

    def _joined(self, old: list[tf.Tensor], count: tf.Tensor, new: list[tf.Tensor], rows: tf.Tensor) -> list[tf.Tensor]:
        return [tf.concat(old + new, 0)]


def _growing(rank: int) -> tf.Variable:
    return tf.Variable(
        tf.zeros([0] * rank, tf.float64),
        trainable=False,
        shape=[None] * rank,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
    )
