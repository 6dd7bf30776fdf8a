"""Before TensorFlow 2.22, `tf.nn.moments` has a wrong second derivative, which a gradient penalty trains on."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf

from stepkit.base.process.borrowing import patched
from stepkit.compat.functions import unconverted
from stepkit.compat.versions import minor_version

_tensorflows_moments = tf.nn.moments


def with_right_second_derivatives() -> AbstractContextManager[None]:
    """Of Keras's normalisation layers too. It holds in all threads."""
    return patched(tf.nn, "moments", _moments) if minor_version(tf) < (2, 22) else nullcontext()


@unconverted
def _moments(*args: Any, **kwargs: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Its variance treats the mean as a constant. The term that this loses is 0, and so is its first derivative."""
    mean, variance = _tensorflows_moments(*args, **kwargs)
    return mean, variance - tf.square(mean - tf.stop_gradient(mean))
