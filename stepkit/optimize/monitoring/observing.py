"""Lets something look at each update of a step, whoever calls the optimizer. It assigns nothing of the step's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from stepkit.compat.in_keras import keras_internals
from stepkit.compat.in_tensorflow.tf_runtime import unmirrored_variable
from stepkit.compat.in_tensorflow.tf_variables import read_all
from stepkit.optimize.gradients import Gradients, widened
from stepkit.optimize.loss_scale import scales_by_itself
from stepkit.step.state.inventory import Inventory, backing, replica_parts

_SCRATCH = "stepkit_scratch"


class Applied(NamedTuple):
    """One call of an optimizer, as the first replica sees it."""

    optimizer: keras.Optimizer
    variables: list[tf.Variable]  # Those that have a gradient.
    gradients: list[tf.Tensor]  # Of the global batch: dense, with no loss scale, and not yet clipped.
    is_taken: tf.Tensor  # False if the update is skipped for an overflow.


Observer = Callable[[Applied], AbstractContextManager[None]]  # Entered before the update, and left after it.

_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextmanager
def observed_by(observer: Observer | None) -> Iterator[None]:
    """Around a step, or its trace."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def showing(
    optimizer: keras.Optimizer, gradients: Gradients, variables: Sequence[Any] | None, is_taken: Any
) -> AbstractContextManager[None]:
    """Around an update, outside the replicas."""
    if (observer := _observer.get()) is None:
        return nullcontext()
    first_of = tf.distribute.get_strategy().experimental_local_results
    given = zip(variables or keras_internals.trained_variables(optimizer), gradients, strict=False)
    pairs = [(backing(variable), first_of(each)[0]) for variable, each in given if each is not None]
    dense = [widened(tf.convert_to_tensor(each)) for _, each in pairs]
    if scales_by_itself(optimizer):
        scale = optimizer.scale_loss(tf.constant(1.0))
        dense = [each / tf.cast(scale, each.dtype) for each in dense]
    is_taken = tf.constant(True) if is_taken is None else is_taken
    return observer(Applied(optimizer, [variable for variable, _ in pairs], dense, is_taken))


def values_of(variables: Iterable[tf.Variable]) -> list[tf.Tensor]:
    """On the first replica."""
    return list(map(widened, read_all(replica_parts(each)[0] for each in variables)))


def name_of(optimizer: keras.Optimizer, inventory: Inventory) -> str:
    return next((key.owner.name for key, each in inventory.optimizers.items() if each is optimizer), optimizer.name)


def names_of_variables(inventory: Inventory) -> dict[int, str]:
    """By id. One that two models share has its first name."""
    return {id(variable): str(key) for key, variable in reversed(inventory.variables.items())}


class Scratch:
    """Where an observer keeps what it has seen. Unlike a tensor, that gets out of a branch or a loop of the step."""

    def __init__(self, shape: Any, dtype: tf.DType) -> None:
        # Made behind the back of tf.function, which would trace the step once more for a new variable.
        devices = tf.distribute.get_strategy().extended.worker_devices if tf.distribute.has_strategy() else ()
        with tf.init_scope(), tf.device(devices[0]) if devices else nullcontext():
            self.variable = unmirrored_variable(tf.zeros(shape, dtype), dtype, _SCRATCH)


def is_scratch(variable: tf.Variable) -> bool:
    return _SCRATCH in variable.name
