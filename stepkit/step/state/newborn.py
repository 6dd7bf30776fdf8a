"""Undoes a step in the variables that it creates, of which no snapshot can know."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from stepkit.step.state.inventory import backing, replica_parts

FirstValues = dict[int, tuple[tf.Variable, tf.Tensor]]

_first_values: ContextVar[FirstValues | None] = ContextVar("first_values", default=None)


@contextmanager
def new_variables_rolled_back() -> Iterator[None]:
    first_values: FirstValues = {}
    with noting_new_variables(first_values):
        yield
    for part, value in first_values.values():
        part.assign(value)


@contextmanager
def noting_new_variables(first_values: FirstValues) -> Iterator[None]:
    def create(next_creator: Callable[..., Any], **arguments: Any) -> Any:
        variable = next_creator(**arguments)
        first_values.update((id(part), (part, part.read_value())) for part in replica_parts(variable))
        return variable

    token = _first_values.set(first_values)
    try:
        with tf.variable_creator_scope(create):
            yield
    finally:
        _first_values.reset(token)


def note_first_values(variables: Iterable[Any]) -> None:
    """For variables that have just joined the step, and may have been assigned as a part of their making."""
    if (first_values := _first_values.get()) is not None:
        parts = (part for each in variables for part in replica_parts(backing(each)))
        first_values.update({id(part): (part, part.read_value()) for part in parts})
