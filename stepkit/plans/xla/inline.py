"""Runs the loop around a compiled step on the thread that calls it.

TensorFlow would hand each step to some thread of its pool. That takes time, and XLA's memory would be mapped anew for
each step, since to keep it in every thread would take too much.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from stepkit.base.process.memory import keeping_large_blocks
from stepkit.compat.in_tensorflow import tf_runtime
from stepkit.distribute.devices import first_gpu
from stepkit.plans.loops import Call, Loop


def can_run_inline(strategy: tf.distribute.Strategy, variables: Iterable[tf.Variable]) -> bool:
    """That executor takes no graph that spans devices."""
    is_plain = tf_runtime.is_default_strategy(strategy) and first_gpu(strategy) is None
    return is_plain and all(each.device.endswith("CPU:0") for each in variables)


def inline(make_loop: Callable[[], Loop]) -> Loop:
    with _single_threaded():  # It also decides how a loop is traced.
        loop = make_loop()

    def run(feed: Any, call: Call) -> tuple[int, tf.Tensor]:
        with _single_threaded(), keeping_large_blocks():
            return loop(feed, call)

    return run


def _single_threaded() -> AbstractContextManager[None]:
    return tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR")
