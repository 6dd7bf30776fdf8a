"""A check of values, which a graph can make only as it runs."""

from contextlib import AbstractContextManager

import tensorflow as tf

from stepkit.base.errors import StepkitError


def requiring(holds: tf.Tensor, message: str) -> AbstractContextManager[None]:
    """The ops that are made inside wait for the check."""
    if tf.executing_eagerly() and not holds:
        raise StepkitError(message)
    return tf.control_dependencies([tf.Assert(holds, [message])])
