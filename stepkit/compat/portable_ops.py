"""Puts ops that LiteRT and ONNX have in the place of some that they lack, while a model is converted."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf
from keras.src import backend
from tensorflow.python.framework.func_graph import FuncGraph

from stepkit.base.process.borrowing import patched

_this_thread = threading.local()
_tensorflow_gelu, _tensorflow_capture, _tensorflow_index = tf.nn.gelu, FuncGraph.capture, tf.Tensor.__getitem__


def _normal(shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, **_: Any) -> tf.Tensor:
    drawn = tf.raw_ops.RandomStandardNormal(shape=tf.cast(shape, tf.int32), dtype=tf.float32)
    return tf.cast(drawn * tf.cast(stddev, tf.float32) + tf.cast(mean, tf.float32), dtype or tf.float32)


def _uniform(shape: Any, minval: Any = 0.0, maxval: Any = None, dtype: Any = None, **_: Any) -> tf.Tensor:
    least, limit = tf.cast(minval, tf.float32), tf.cast(1 if maxval is None else maxval, tf.float32)
    drawn = least + (limit - least) * tf.raw_ops.RandomUniform(shape=tf.cast(shape, tf.int32), dtype=tf.float32)
    dtype = tf.as_dtype(dtype or tf.float32)
    return tf.cast(tf.floor(drawn) if dtype.is_integer else drawn, dtype)


def _dropout(inputs: Any, rate: float, noise_shape: Any = None, **_: Any) -> tf.Tensor:
    sizes = tf.unstack(tf.shape(inputs))
    shape = sizes if noise_shape is None else [own or sizes[axis] for axis, own in enumerate(noise_shape)]
    return inputs * tf.cast(_uniform(shape) >= rate, inputs.dtype) / ((1 - rate) or 1)


def _gelu(features: Any, approximate: bool = False, name: str | None = None) -> tf.Tensor:
    """TensorFlow writes it with Erfc, which ONNX lacks."""
    if approximate:
        return _tensorflow_gelu(features, True, name)
    return 0.5 * features * (1.0 + tf.math.erf(features * 0.5**0.5))


def _capture(graph: Any, tensor: Any, *arguments: Any, **keywords: Any) -> Any:
    """tf2onnx would make an input of a tensor that a layer holds, such as the mean of a `Normalization`."""
    if tf.is_symbolic_tensor(tensor) or tensor.dtype in (tf.resource, tf.variant):
        return _tensorflow_capture(graph, tensor, *arguments, **keywords)
    with graph.as_default():
        return tf.constant(tensor.numpy(), tensor.dtype)


def _index(tensor: tf.Tensor, index: Any, *arguments: Any, **keywords: Any) -> tf.Tensor:
    """LiteRT cannot add an axis by `x[..., None]` where the sizes of two others are open."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if tensor.shape.rank is None or not all(each is None or each is ... or _is_whole(each) for each in parts):
        return _tensorflow_index(tensor, index, *arguments, **keywords)
    skipped = [slice(None)] * (tensor.shape.rank - sum(map(_is_whole, parts)))
    axes = [axis for each in parts for axis in (skipped if each is ... else [each])]
    return functools.reduce(tf.expand_dims, (at for at, axis in enumerate(axes) if axis is None), tensor)


def _is_whole(part: Any) -> bool:
    return isinstance(part, slice) and all(each is None for each in (part.start, part.stop, part.step))


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arguments, **keywords: function(*arguments, **keywords)


def _either(original: Callable[..., Any], portable: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def either(*arguments: Any, **keywords: Any) -> Any:
        is_fixed = isinstance(keywords.get("seed"), int)  # Keras then draws the same numbers each time.
        chosen = portable if getattr(_this_thread, "is_converting", False) and not is_fixed else original
        return chosen(*arguments, **keywords)

    return either


def _replacements() -> dict[tuple[Any, str], Callable[..., Any]]:
    random, numpy = backend.random, getattr(backend, "ops", backend).numpy  # An older Keras has no `ops` there.
    return {
        (FuncGraph, "capture"): _capture,
        (tf.Tensor, "__getitem__"): _index,
        (tf.nn, "gelu"): _gelu,
        (numpy, "signbit"): lambda x: x < 0,  # For its sake argmax and argmin would read the bits of a float.
        # These draw with stateless ops, from a state in a variable.
        (random, "normal"): _normal,
        (random, "uniform"): _uniform,
        (random, "randint"): _uniform,
        (random, "dropout"): _dropout,
        (tf.random.Generator, "normal"): _as_method(_normal),
        (tf.random.Generator, "uniform"): _as_method(_uniform),
    }


@contextmanager
def using_portable_ops() -> Iterator[None]:
    """It holds in this thread."""
    with ExitStack() as stack:
        for (owner, name), portable in _replacements().items():
            stack.enter_context(patched(owner, name, _either(getattr(owner, name), portable)))
        stack.callback(setattr, _this_thread, "is_converting", False)
        _this_thread.is_converting = True
        yield
