"""Sees what a step all-reduces, or leaves that out. On CPUs its trace holds no collective op to look for."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from stepkit.base.process.borrowing import patched
from stepkit.compat.functions import unconverted


def noting_all_reduces(note: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Calls `note` with each value first. It holds in all threads, since each replica has its own."""
    all_reduce = tf.distribute.ReplicaContext.all_reduce

    @unconverted
    def noting(context: Any, reduce_op: Any, value: Any, options: Any = None) -> Any:
        note(value)
        return all_reduce(context, reduce_op, value, options)

    return patched(tf.distribute.ReplicaContext, "all_reduce", noting)


def skipping_all_reduces() -> AbstractContextManager[None]:
    """Each replica keeps its own value. The results are wrong, and serve only to be timed."""

    @unconverted
    def skipping(context: Any, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return value

    return patched(tf.distribute.ReplicaContext, "all_reduce", skipping)
