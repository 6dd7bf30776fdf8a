"""Private TensorFlow and Keras functions that stepkit wraps. Outside these contexts, they act as they always do.

Most wrappers stay in place, since replicas enter and leave in their own threads, out of step with each other.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from tensorflow.python.framework import func_graph
from tensorflow.python.ops import gen_array_ops, gen_nn_ops

_this_thread = threading.local()
_applying = SimpleNamespace(summed_gradients=False)  # For all threads: an optimizer may start its own replicas.
_keras_add_loss = keras.Layer.add_loss
_keras_moments = keras.layers.BatchNormalization._moments
_keras_sum_gradients = TFOptimizer._all_reduce_sum_gradients
_image_ops = {(gen_array_ops, "mirror_pad"): gen_array_ops.mirror_pad} | {
    (gen_nn_ops, name): getattr(gen_nn_ops, name)
    for name in ("conv2d", "conv3d", "depthwise_conv2d_native", "max_pool", "max_pool3d")
}


@contextmanager
def _setting(holder: Any, name: str, value: Any) -> Iterator[None]:
    outer = getattr(holder, name, None)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, outer)


@functools.wraps(_keras_add_loss)
def _add_loss(layer: Any, loss: Any) -> None:
    _keras_add_loss(layer, loss)
    terms = getattr(_this_thread, "terms", None)
    if terms is not None and not in_stateless_scope():  # That scope is Keras inferring shapes.
        terms.extend((layer, term) for term in tf.nest.flatten(loss))


@contextmanager
def collecting_added_losses() -> Iterator[list[tuple[Any, Any]]]:
    """Gathers each (layer, term) added in this thread: `layer.losses` only holds those of the last call."""
    keras.Layer.add_loss = _add_loss
    with _setting(_this_thread, "terms", []):
        yield _this_thread.terms


def _moments(layer: Any, inputs: Any, mask: Any) -> Any:
    own = None if in_stateless_scope() else getattr(_this_thread, "moments", None)
    return (own or _keras_moments)(layer, inputs, mask)


@contextmanager
def computing_moments_with(moments: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """BatchNorm takes its mean and variance from `moments(layer, inputs, mask)` in this thread, unless it has one."""
    keras.layers.BatchNormalization._moments = _moments
    with _setting(_this_thread, "moments", getattr(_this_thread, "moments", None) or moments):
        yield


def has_other_moments() -> bool:
    return in_stateless_scope() or getattr(_this_thread, "moments", None) is not None


def _image_op(op: Callable[..., Any], input: Any, *args: Any, **kwargs: Any) -> Any:
    caller = getattr(_this_thread, "image_op_caller", None)
    return op(input, *args, **kwargs) if caller is None else caller(lambda x: op(x, *args, **kwargs), input)


def calling_image_ops_with(caller: Callable[[Callable[[Any], Any], Any], Any]) -> AbstractContextManager[None]:
    """Convolutions, max-pooling and reflect padding become `caller(op, images)` in this thread."""
    for (module, name), op in _image_ops.items():
        setattr(module, name, functools.partial(_image_op, op))
    return _setting(_this_thread, "image_op_caller", caller)


def _sum_gradients(optimizer: Any, pairs: Any) -> Any:
    return pairs if gradients_are_summed() else _keras_sum_gradients(optimizer, pairs)


def gradients_are_summed() -> bool:
    return bool(_applying.summed_gradients)


@contextmanager
def applying_summed_gradients(strategy: tf.distribute.Strategy, *, branches: bool) -> Iterator[None]:
    """No optimizer sums over replicas meanwhile. One that `branches` updates each replica's copy on its own."""
    TFOptimizer._all_reduce_sum_gradients = _sum_gradients
    with _setting(_applying, "summed_gradients", True), ExitStack() as stack:
        if branches:
            stack.enter_context(_setting(strategy.extended, "_use_merge_call", lambda: False))
        yield


@contextmanager
def noting_traces() -> Iterator[list[str]]:
    """Gathers the name of each function that any thread traces meanwhile."""
    names: list[str] = []
    construct = func_graph.FuncGraph.__init__

    def noting(graph: Any, name: str, *args: Any, **kwargs: Any) -> None:
        names.append(name)
        construct(graph, name, *args, **kwargs)

    with _setting(func_graph.FuncGraph, "__init__", noting):
        yield names
