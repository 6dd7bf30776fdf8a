"""LSTM and GRU on zero rows, which a share or a micro-batch may have, and which cuDNN refuses."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from stepkit.compat.functions import shadowed, unconverted


@contextmanager
def rnns_taking_empty_batches(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """Holds in all threads, so enter it around the replicas."""
    with ExitStack() as stack:
        for layer in filter(_may_use_cudnn, layers):
            stack.enter_context(shadowed(layer, {"call": _on_a_row_at_least(layer.call)}))
        yield


def _may_use_cudnn(layer: keras.Layer) -> bool:
    """A stateful layer has a fixed number of rows, and a `call` of the user's may take other arguments."""
    is_keras_call = getattr(layer.call, "__func__", None) in (keras.layers.LSTM.call, keras.layers.GRU.call)
    return is_keras_call and bool(layer.use_cudnn) and not layer.stateful and _has_gpu()


def _has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def _on_a_row_at_least(keras_call: Callable[..., Any]) -> Callable[..., Any]:
    """An empty batch gets a row, whose result is dropped. Any other passes through with no copy."""

    @unconverted
    @functools.wraps(keras_call)
    def call(sequences: Any, initial_state: Any = None, mask: Any = None, training: Any = False) -> Any:
        if not isinstance(sequences, tf.Tensor) or sequences.shape[0]:
            return keras_call(sequences, initial_state=initial_state, mask=mask, training=training)
        added = tf.cast(tf.equal(tf.shape(sequences)[0], 0), tf.int32)
        given = (sequences, initial_state, mask)
        sequences, initial_state, mask = keras.tree.map_structure(functools.partial(_with_rows_of_ones, added), given)
        outputs = keras_call(sequences, initial_state=initial_state, mask=mask, training=training)
        return keras.tree.map_structure(lambda each: each[: tf.shape(each)[0] - added], outputs)

    return call


def _with_rows_of_ones(count: tf.Tensor, x: Any) -> tf.Tensor | None:
    """Not zeros, since cuDNN also refuses a sequence that is wholly masked."""
    if x is None:
        return None
    x = tf.convert_to_tensor(x)
    padded = tf.pad(x, [[0, count], *[[0, 0]] * (x.shape.rank - 1)], constant_values=tf.ones([], x.dtype))
    return tf.ensure_shape(padded, [None, *x.shape[1:]])
