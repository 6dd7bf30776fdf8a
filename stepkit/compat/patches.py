"""Private TensorFlow and Keras functions that stepkit wraps, each for as long as its context is open.

Meanwhile they act as they always do in other threads, and on other optimizers.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.stateless_scope import in_stateless_scope
from tensorflow.python.framework import func_graph
from tensorflow.python.ops import custom_gradient, gen_array_ops, gen_nn_ops

from stepkit.base.process.borrowing import patched
from stepkit.compat.functions import shadowed

ALL_REDUCE = "_all_reduce_sum_gradients"

_this_thread = threading.local()
_keras_add_loss = keras.Layer.add_loss
_keras_moments = keras.layers.BatchNormalization._moments
_custom_gradients = {
    name: getattr(custom_gradient, name) for name in ("_graph_mode_decorator", "_eager_mode_decorator")
}
_image_ops = {(gen_array_ops, "mirror_pad"): gen_array_ops.mirror_pad} | {
    (gen_nn_ops, name): getattr(gen_nn_ops, name)
    for name in ("conv2d", "conv3d", "depthwise_conv2d_native", "max_pool", "max_pool3d")
}


@contextmanager
def _in_this_thread(name: str, value: Any) -> Iterator[None]:
    outer = getattr(_this_thread, name, None)
    setattr(_this_thread, name, value)
    try:
        yield
    finally:
        setattr(_this_thread, name, outer)


@functools.wraps(_keras_add_loss)
def _add_loss(layer: Any, loss: Any) -> None:
    _keras_add_loss(layer, loss)
    terms = getattr(_this_thread, "terms", None)
    if terms is not None and not in_stateless_scope():  # That scope is Keras inferring shapes.
        terms.extend((layer, term) for term in tf.nest.flatten(loss))


@contextmanager
def collecting_added_losses() -> Iterator[list[tuple[Any, Any]]]:
    """Gathers each (layer, term) added in this thread: `layer.losses` only holds those of the last call."""
    with patched(keras.Layer, "add_loss", _add_loss), _in_this_thread("terms", []):
        yield _this_thread.terms


def _moments(layer: Any, inputs: Any, mask: Any) -> Any:
    own = None if in_stateless_scope() else getattr(_this_thread, "moments", None)
    return (own or _keras_moments)(layer, inputs, mask)


@contextmanager
def computing_moments_with(moments: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """BatchNorm takes its mean and variance from `moments(layer, inputs, mask)` in this thread, unless it has one."""
    outermost = getattr(_this_thread, "moments", None) or moments
    with patched(keras.layers.BatchNormalization, "_moments", _moments), _in_this_thread("moments", outermost):
        yield


def has_other_moments() -> bool:
    return in_stateless_scope() or getattr(_this_thread, "moments", None) is not None


def _image_op(op: Callable[..., Any], input: Any, *args: Any, **kwargs: Any) -> Any:
    caller = getattr(_this_thread, "image_op_caller", None)
    return op(input, *args, **kwargs) if caller is None else caller(lambda x: op(x, *args, **kwargs), input)


@contextmanager
def calling_image_ops_with(caller: Callable[[Callable[[Any], Any], Any], Any]) -> Iterator[None]:
    """Convolutions, max-pooling and reflect padding become `caller(op, images)` in this thread."""
    with _in_this_thread("image_op_caller", caller), ExitStack() as stack:
        for (module, name), op in _image_ops.items():
            stack.enter_context(patched(module, name, functools.partial(_image_op, op)))
        yield


def _with_custom_gradient(decorator: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
    wrap = getattr(_this_thread, "recomputed", None)
    is_recomputed = getattr(function, "__qualname__", "").startswith("recompute_grad.")
    return decorator(wrap(function) if wrap and is_recomputed else function, args, kwargs)


@contextmanager
def wrapping_recomputed(wrap: Callable[[Any], Any]) -> Iterator[None]:
    """In this thread `tf.recompute_grad` runs `wrap(function)`, where both return (result, gradient function).

    It acts when such a function is called, since it may have been decorated long before.
    """
    with _in_this_thread("recomputed", wrap), ExitStack() as stack:
        for name, decorator in _custom_gradients.items():
            stack.enter_context(patched(custom_gradient, name, functools.partial(_with_custom_gradient, decorator)))
        yield


def gradients_are_summed(optimizer: keras.Optimizer) -> bool:
    return ALL_REDUCE in vars(optimizer)


@contextmanager
def applying_summed_gradients(
    optimizers: Iterable[keras.Optimizer], strategy: tf.distribute.Strategy, *, branches: bool
) -> Iterator[None]:
    """These do not sum over replicas meanwhile. One that `branches` updates each replica's copy on its own."""
    with ExitStack() as stack:
        for optimizer in optimizers:
            stack.enter_context(_replaced(optimizer, ALL_REDUCE, lambda pairs: pairs))
        if branches and tf.distribute.has_strategy():
            stack.enter_context(_replaced(strategy.extended, "_use_merge_call", lambda: False))
        yield


def _replaced(target: Any, method: str, other: Callable[..., Any]) -> AbstractContextManager[None]:
    getattr(target, method)  # To shadow a method that is gone would do nothing, in silence.
    return shadowed(target, {method: other})


@contextmanager
def noting_traces() -> Iterator[list[str]]:
    """Gathers the name of each function that any thread traces meanwhile."""
    names: list[str] = []
    construct = func_graph.FuncGraph.__init__

    def noting(graph: Any, name: str, *args: Any, **kwargs: Any) -> None:
        names.append(name)
        construct(graph, name, *args, **kwargs)

    with patched(func_graph.FuncGraph, "__init__", noting):
        yield names
