"""Tells of the layers that a step calls and the ops that it runs, and changes neither.

Keras also calls a model just to learn its shapes, in a stateless scope and with made-up sizes. That is passed over.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope

from stepkit.base.process.borrowing import patched
from stepkit.compat.in_tensorflow import tf_graphs

_RESOLVE = "_resolve_and_populate_arg"
_keras_resolve: Any = getattr(keras.Layer, _RESOLVE, None)
_layer_watchers: list[Callable[[keras.Layer, Any], None]] = []  # Of all threads, since each replica has its own.


def _resolve(layer: Any, name: str, spec: Any, context: Any, keywords: dict[str, Any]) -> None:
    """Where Keras settles a call's `training`. A wrapper of `__call__` would stand in each of the user's tracebacks."""
    _keras_resolve(layer, name, spec, context, keywords)
    if name == "training" and not in_stateless_scope():
        for watch in tuple(_layer_watchers):
            watch(layer, keywords.get(name, context.get_value(name)))


@contextmanager
def watching_layers(watch: Callable[[keras.Layer, Any], None]) -> Iterator[None]:
    """Calls `watch(layer, training)` as any layer is called, with the value that it gets or inherits."""
    getattr(keras.Layer, _RESOLVE)  # So that the error is this folder's, if it is gone.
    with patched(keras.Layer, _RESOLVE, _resolve):
        _layer_watchers.append(watch)
        try:
            yield
        finally:
            _layer_watchers.remove(watch)


@contextmanager
def watching_real_ops(watch: Callable[[str, Sequence[Any], Sequence[Any]], None]) -> Iterator[None]:
    """Calls `watch(type, inputs, outputs)` after each op of this thread and its replicas, in inner graphs too."""

    def after_op(op_type: str, inputs: Any, outputs: Any, is_traced: bool) -> None:
        if not in_stateless_scope():
            watch(op_type, inputs, outputs)

    with tf_graphs.watching_ops(after_op):
        yield


def current_frames() -> list[tuple[str, int]]:
    """The file and line of each frame of the stack, as they were before AutoGraph converted them."""
    from tensorflow.python.util import tf_stack

    return [(each.filename, each.lineno) for each in tf_stack.extract_stack()]


def is_inferring_shapes() -> bool:
    return in_stateless_scope()
