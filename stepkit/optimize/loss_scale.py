"""Loss scaling for float16. Its state is an attribute of each optimizer, and is saved and restored with it."""

from typing import Any

import keras
import tensorflow as tf

ATTRIBUTE = "loss_scaling"
SKIP_LIMIT = 50  # In a row. The scale needs 15 to fall from its start to its least.

_FIRST, _LEAST, _GREATEST = 2.0**15, 1.0, 2.0**30
_STEPS_TO_DOUBLE = 2000


class Skips:
    """Counts the updates that an overflow has cost. Keras's LossScaleOptimizer keeps the scale itself."""

    def __init__(self) -> None:
        self.skipped = _variable(0, tf.int64, "skipped")
        self.in_a_row = _variable(0, tf.int64, "in_a_row")

    def note(self, is_finite: tf.Tensor) -> None:
        overflow = 1 - tf.cast(is_finite, tf.int64)
        self.skipped.assign_add(overflow)
        # It stays at the limit, so that the driver sees it however seldom it looks.
        self.in_a_row.assign(tf.where(self.in_a_row >= SKIP_LIMIT, self.in_a_row, (self.in_a_row + 1) * overflow))


class LossScale(Skips):
    """Halves at each overflow, and doubles after many steps without one."""

    def __init__(self) -> None:
        super().__init__()
        self.scale = _variable(_FIRST, tf.float32, "scale")
        self.steady_steps = _variable(0, tf.int64, "steady_steps")

    def note(self, is_finite: tf.Tensor) -> None:
        super().note(is_finite)
        steady = (self.steady_steps + 1) * tf.cast(is_finite, tf.int64)
        grows = steady >= _STEPS_TO_DOUBLE
        factor = tf.where(grows, 2.0, tf.where(is_finite, 1.0, 0.5))
        self.scale.assign(tf.clip_by_value(self.scale * factor, _LEAST, _GREATEST))
        self.steady_steps.assign(steady * tf.cast(~grows, tf.int64))


def scaling_of(optimizer: keras.Optimizer) -> Skips | None:
    return vars(optimizer).get(ATTRIBUTE)


def scales_by_itself(optimizer: keras.Optimizer) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or optimizer.loss_scale_factor is not None


def provide_scaling(optimizer: keras.Optimizer, *, in_float16: bool) -> None:
    if scaling_of(optimizer) is not None:
        return
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        vars(optimizer)[ATTRIBUTE] = Skips()
    elif in_float16 and not scales_by_itself(optimizer):
        vars(optimizer)[ATTRIBUTE] = LossScale()


def scaled(optimizer: keras.Optimizer, loss: tf.Tensor) -> tf.Tensor:
    scaling = scaling_of(optimizer)
    return loss * tf.cast(scaling.scale, loss.dtype) if isinstance(scaling, LossScale) else optimizer.scale_loss(loss)


def scaling_values(optimizer: keras.Optimizer) -> dict[str, float]:
    """What is logged of it."""
    if (scaling := scaling_of(optimizer)) is None:
        return {}
    scale = scaling.scale if isinstance(scaling, LossScale) else optimizer.dynamic_scale
    return {"loss_scale": float(scale.numpy()), "skipped_steps": float(scaling.skipped.numpy())}


def _variable(value: Any, dtype: tf.DType, name: str) -> tf.Variable:
    with tf.init_scope():
        return tf.Variable(value, dtype=dtype, trainable=False, name=name)
