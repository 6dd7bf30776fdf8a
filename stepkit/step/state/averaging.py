"""The averaged weights of optimizers with `use_ema`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from stepkit.compat import keras_internals
from stepkit.compat.nested_optimizers import updating_optimizers
from stepkit.step.record import record_of
from stepkit.step.state.inventory import Inventory, backing, replica_parts, rolled_back, snapshot_of


@contextmanager
def averaged(step: Any) -> Iterator[None]:
    """Inside `with`, the step's models hold their averaged weights. Afterwards they hold the raw ones again."""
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
