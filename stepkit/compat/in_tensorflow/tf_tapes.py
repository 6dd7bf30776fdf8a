"""Private names with which a tape that watches only some variables learns of new ones."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import tape
from tensorflow.python.framework import ops

from stepkit.base.process.borrowing import patched

_this_thread = threading.local()
_variable_accessed = tape.variable_accessed


def _noting(variable: Any) -> None:
    for since, note in getattr(_this_thread, "listeners", ()):
        if getattr(variable.handle, "_id", since) >= since:
            note(variable)
    _variable_accessed(variable)


@contextmanager
def noting_reads_of_new_variables(note: Callable[[tf.Variable], None], *, and_of_old: bool = False) -> Iterator[None]:
    """Calls `note` before this thread reads a trainable variable that any thread has made meanwhile."""
    outer = getattr(_this_thread, "listeners", ())
    since = 0 if and_of_old else ops.uid()  # Tensors are numbered in the order of their making.
    _this_thread.listeners = (*outer, (since, note))
    try:
        with patched(tape, "variable_accessed", _noting):
            yield
    finally:
        _this_thread.listeners = outer


def is_recording() -> bool:
    """Tapes pause in `tf.init_scope`."""
    return not pywrap_tfe.TFE_Py_TapeSetIsStopped()


def watchable(variable: Any) -> tf.Variable | None:
    """None until it is initialised. Within a layer's call, the public `value` of a Keras variable may be a cast."""
    return variable._value if isinstance(variable, keras.Variable) else variable
