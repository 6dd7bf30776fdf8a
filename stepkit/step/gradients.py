"""Hands gradients to an optimizer so that it does what it would do on one device."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.step import upstream
from stepkit.step.replicas import replica_count, sum_over_replicas


def build_optimizer(optimizer: keras.Optimizer, needed: Sequence[Any], possible: Sequence[Any]) -> None:
    """Builds on frozen variables too, since an optimizer refuses any that it was not built on."""
    if not optimizer.built:
        optimizer.build(list(possible))
    for variable in needed:
        if not upstream.knows_variable(optimizer, variable):
            raise StepkitError(
                f"The optimizer '{optimizer.name}' was built without {getattr(variable, 'path', variable.name)}, "
                "and cannot take it on. Give each call of minimize its own optimizer, or call "
                "optimizer.build(variables) in __init__ with all that it will ever train."
            )


def add_gradients(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    return tf.convert_to_tensor(first) + tf.convert_to_tensor(second)


def apply_gradients(optimizer: keras.Optimizer, gradients: list[Any], variables: Sequence[Any]) -> None:
    present = [index for index, gradient in enumerate(gradients) if gradient is not None]
    values = [gradients[index] for index in present]
    if replica_count() > 1 and _needs_the_whole_gradient(optimizer, values):
        # The optimizer sums over replicas only after it has looked, so one replica brings the whole sum.
        is_first = tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)
        values = [tf.math.scalar_mul(tf.cast(is_first, each.dtype), each) for each in sum_over_replicas(values)]
    merged = dict(zip(present, map(_without_repeated_rows, values), strict=True))
    optimizer.apply([merged.get(index) for index in range(len(variables))], variables)


def _needs_the_whole_gradient(optimizer: keras.Optimizer, gradients: list[Any]) -> bool:
    clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    checks_overflow = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return bool(clips) or checks_overflow or any(isinstance(each, tf.IndexedSlices) for each in gradients)


def _without_repeated_rows(gradient: Any) -> Any:
    """Norms and squares of a sparse gradient are wrong while a row stands in it twice."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, positions = tf.unique(gradient.indices)
    sums = tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(rows))
    return tf.IndexedSlices(sums, rows, gradient.dense_shape)
