"""Private names for the state of a process: whether TensorFlow has started, determinism and the global seeds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import tensorflow as tf
from keras.src.backend.common import global_state
from tensorflow.python import pywrap_tfe
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context
from tensorflow.python.framework import config
from tensorflow.python.ops import resource_variable_ops

from stepkit.base.process.borrowing import borrowing

_KERAS_GENERATOR = "global_seed_generator"


def runtime_has_started() -> bool:
    return context.context()._context_handle is not None


@contextmanager
def op_determinism() -> Iterator[None]:
    def switch(on: bool) -> None:
        config.enable_op_determinism() if on else config.disable_op_determinism()

    with borrowing("op determinism", config.is_op_determinism_enabled, switch):
        switch(True)
        yield


def is_op_determinism_on() -> bool:
    return bool(config.is_op_determinism_enabled())


def swap_global_randomness(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    """Exchanges TensorFlow's global seed, the source of its op seeds and Keras's global generator."""
    before = (*global_tensorflow_seed(), swap_keras_generator(state[2]))
    put_back_tensorflow_seed(state[:2])
    return before


def global_tensorflow_seed() -> tuple[Any, Any]:
    runtime = context.context()
    return runtime._seed, getattr(runtime, "_rng", None)


def put_back_tensorflow_seed(state: tuple[Any, Any]) -> None:
    """`tf.random.set_seed` would also drop every cached kernel, restarting the random ops of traced graphs."""
    runtime = context.context()
    runtime._seed, runtime._rng = state


def keras_generator() -> Any:
    """None until this thread first draws from it."""
    return global_state.get_global_attribute(_KERAS_GENERATOR)


def swap_keras_generator(generator: Any) -> Any:
    """Exchanges what `keras.random.*(seed=None)` draws from, in this thread."""
    before = keras_generator()
    global_state.set_global_attribute(_KERAS_GENERATOR, generator)
    return before


def replace_running_ops(instead: Callable[..., NoReturn]) -> None:
    """For good, in a forked process: it has none of TensorFlow's threads, and would wait for them for ever."""
    pywrap_tfe.TFE_Py_Execute = pywrap_tfe.TFE_Py_FastPathExecute = instead


def is_default_strategy(strategy: tf.distribute.Strategy) -> bool:
    """The one that holds outside any scope. It names no devices."""
    return strategy is distribute_lib._get_default_strategy()


def unmirrored_variable(value: Any, dtype: tf.DType, name: str) -> tf.Variable:
    """On the current device alone, even in a strategy's scope."""
    return resource_variable_ops.ResourceVariable(value, dtype=dtype, trainable=False, name=name)
