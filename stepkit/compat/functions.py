"""Runs the user's functions as part of the driver's own graph."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import tensorflow as tf

from stepkit.base.process.borrowing import borrowing
from stepkit.compat.in_tensorflow import tf_graphs

Function = TypeVar("Function", bound=Callable[..., Any])


def unconverted(function: Function) -> Function:
    """For stepkit's own functions, where AutoGraph would reach them from the user's code or from a strategy."""
    return tf.autograph.experimental.do_not_convert(function)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` without a `tf.function` of its own, inside which no update can reach other replicas."""
    function = getattr(function, "python_function", function)
    return function if tf.executing_eagerly() else tf_graphs.with_autograph(function)


@contextmanager
def helpers_inlined(step: Any) -> Iterator[None]:
    """Inlines the step's other `tf.function`s too: their traces would outlive a change of its attributes."""
    helpers = {
        name: getattr(step, name)
        for name in dir(step)
        if isinstance(inspect.getattr_static(step, name, None), tf.types.experimental.PolymorphicFunction)
    }
    uncompiled = {name: inlined(each) for name, each in helpers.items() if not tf_graphs.is_xla_compiled(each)}
    with shadowed(step, uncompiled):
        yield


@contextmanager
def functions_run_eagerly() -> Iterator[None]:
    with borrowing("eager functions", tf.config.functions_run_eagerly, tf.config.run_functions_eagerly):
        tf.config.run_functions_eagerly(True)
        yield


@contextmanager
def shadowed(target: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    """Sets attributes on one object for a while, unseen by its `__setattr__`."""
    own = getattr(target, "__dict__", {})
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            del own[name]
        own.update(before)
