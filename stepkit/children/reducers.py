"""How the objects that a recipe may refer to are pickled, where their own way fails or wastes memory."""

import marshal
import mmap
import pickle
from collections.abc import Callable
from types import CodeType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError, first_line
from stepkit.compat.in_tensorflow import tf_copies
from stepkit.step.state.walk import walk

Reduced = tuple[Callable[..., Any], tuple[Any, ...]]

_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


class Unreachable(StepkitError):
    """Something that the recipe refers to cannot get into a child process."""


def reduced(value: Any) -> Reduced | None:
    if isinstance(value, CodeType):  # cloudpickle drops the name of its file, by which AutoGraph finds the source.
        return marshal.loads, (marshal.dumps(value),)
    if isinstance(value, tf.data.Dataset):
        return _dataset, (_graph_of(value), value.element_spec)
    if isinstance(value, tf.types.experimental.PolymorphicFunction):
        return _function, (value.python_function, tf_copies.function_settings(value))
    if isinstance(value, keras.Model):
        return _model, (value.name, pickle.dumps(value), _custom_objects(value))
    if isinstance(value, np.ndarray) and value.size and (whole := _read_only_map(value)) is not None:
        start = value.ctypes.data - whole.ctypes.data
        return _mapped, (whole.filename, whole.offset, whole.nbytes, value.shape, value.dtype, start, value.strides)
    return None


def _graph_of(dataset: tf.data.Dataset) -> bytes:
    ignoring_state = tf.data.experimental.ExternalStatePolicy.IGNORE.value
    graph = tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(dataset),
        external_state_policy=ignoring_state,
        strip_device_assignment=True,
    ).numpy()
    functions = tf.compat.v1.GraphDef.FromString(graph).library.function
    if any(node.op in _PYTHON_OPS for each in functions for node in each.node_def):
        raise TypeError("it calls Python, through a generator or a py_function")
    return graph


def _dataset(graph: bytes, spec: Any) -> tf.data.Dataset:
    with tf.device("/cpu:0"):
        return tf.data.experimental.from_variant(tf.raw_ops.DatasetFromGraph(graph_def=graph), spec)


def _function(python_function: Callable[..., Any], settings: dict[str, Any]) -> Any:
    return tf.function(python_function, **settings)


def _custom_objects(model: keras.Model) -> dict[str, Any]:
    """Keras pickles a model as a saved file, which names the user's classes and functions but does not hold them."""
    held = [each for _, each in walk([model, getattr(model, "loss", None)])]
    named = [each if hasattr(each, "__qualname__") else type(each) for each in held if callable(each)]
    return {each.__name__: each for each in named if not str(each.__module__).startswith(("keras.", "tensorflow."))}


def _model(name: str, pickled: bytes, custom_objects: dict[str, Any]) -> keras.Model:
    try:
        with keras.saving.custom_object_scope(custom_objects):
            return pickle.loads(pickled)
    except (TypeError, ValueError) as error:
        raise Unreachable(
            f"The recipe uses the ready-made model '{name}', which Keras cannot rebuild in a child process. Make it "
            f"inside the recipe's step, or give it a get_config. Keras says: {first_line(error)}."
        ) from error


def _read_only_map(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    is_map = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)
    return array if is_map and array.filename and array.mode != "c" else None


def _mapped(file: str, offset: int, size: int, shape: Any, dtype: Any, start: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(file, np.uint8, "r", offset, size), start, strides)
