"""Lets a model that is built on its first call be built while that call is traced."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from stepkit.compat.functions import shadowed
from stepkit.compat.in_keras import keras_internals
from stepkit.step.state.inventory import Inventory


@contextmanager
def building_outside_the_graph(inventory: Inventory) -> Iterator[None]:
    """Inside the graph, a tensor made in `build` would be lost to the next trace, and no variable could be mirrored."""
    with ExitStack() as stack:
        stack.enter_context(tf.variable_creator_scope(_create_eagerly))
        _lift_builds(inventory.layers.values(), stack)
        yield


def _lift_builds(layers: Iterable[keras.Layer], stack: ExitStack) -> None:
    for layer in layers:
        if not layer.built:
            stack.enter_context(shadowed(layer, {"build": _lifted_build(layer, stack)}))


def _lifted_build(layer: keras.Layer, stack: ExitStack) -> Callable[..., None]:
    build = layer.build

    @functools.wraps(build)
    def lifted(*args: Any, **kwargs: Any) -> None:
        with tf.init_scope():
            build(*args, **kwargs)
        _lift_builds(keras_internals.sublayers(layer), stack)  # It may have made layers that are not built yet.

    return lifted


def _create_eagerly(next_creator: Callable[..., Any], **arguments: Any) -> Any:
    if tf.is_symbolic_tensor(arguments["initial_value"]):
        if (value := tf.get_static_value(arguments["initial_value"])) is None:
            return next_creator(**arguments)
        arguments["initial_value"] = value
    with tf.init_scope():
        return next_creator(**arguments)
