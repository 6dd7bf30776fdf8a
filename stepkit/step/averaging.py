"""Looks at a step with its averaged weights, and leaves no trace in it."""

from collections.abc import Iterator
from contextlib import contextmanager

from stepkit.step import upstream
from stepkit.step.inventory import Inventory, backing, replica_parts, rolled_back


@contextmanager
def averaged_weights(inventory: Inventory) -> Iterator[None]:
    with rolled_back(inventory):
        for outer in inventory.optimizers.values():
            optimizer = getattr(outer, "inner_optimizer", outer)
            # Before its first update an optimizer's averages are zeros.
            if optimizer.use_ema and optimizer.built and optimizer.iterations.numpy() > 0:
                for variable, average in upstream.moving_averages(optimizer):
                    value = replica_parts(backing(average))[0].read_value()
                    for part in replica_parts(backing(variable)):
                        part.assign(value, read_value=False)
        yield
