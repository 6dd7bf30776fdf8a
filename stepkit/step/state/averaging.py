"""The averaged weights of optimizers with `use_ema`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from stepkit.compat.in_keras import keras_internals
from stepkit.compat.in_keras.nested_optimizers import updating_optimizers
from stepkit.step.record import record_of
from stepkit.step.state.inventory import Inventory, backing, replica_parts, rolled_back, snapshot_of


@contextmanager
def averaged(step: Any) -> Iterator[None]:
    """Gives a step's models their averaged weights for the length of a `with` block, as a hook may need.

    Only optimizers with `use_ema` keep averages. `evaluate`, `predict` and samples use them without this.

    Args:
        step: The step, from `run.step`, from `load` or from a hook's argument.

    Returns:
        A context manager. However the block ends, the models then hold their raw weights again.

    Raises:
        StepkitError: `step` is no step.

    Example:
        >>> def save_averaged(step, epoch):
        ...     with stepkit.averaged(step):
        ...         step.model.save_weights("averaged.weights.h5")
        >>> run = stepkit.train(stepkit.Recipe(Line, data, hooks=[save_averaged]))
    """
    inventory = Inventory(record_of(step))
    put_back = snapshot_of([variable for variable, _ in averages(inventory)])
    try:
        assign_averages(inventory)
        yield
    finally:
        put_back()


@contextmanager
def averaged_weights(inventory: Inventory) -> Iterator[None]:
    """Like `averaged`, and nothing that is assigned meanwhile leaves a trace."""
    with rolled_back(inventory):
        assign_averages(inventory)
        yield


def assign_averages(inventory: Inventory) -> None:
    for variable, average in averages(inventory):
        value = replica_parts(average)[0].read_value()
        for part in replica_parts(variable):
            part.assign(value, read_value=False)


def averages(inventory: Inventory) -> Iterator[tuple[tf.Variable, tf.Variable]]:
    """Each variable that has an average, with it."""
    for optimizer in (each for outer in inventory.optimizers.values() for each in updating_optimizers(outer)):
        # Before its first update an optimizer's averages are zeros.
        if optimizer.use_ema and optimizer.built and optimizer.iterations.numpy() > 0:
            yield from (
                (backing(each), backing(average)) for each, average in keras_internals.moving_averages(optimizer)
            )
