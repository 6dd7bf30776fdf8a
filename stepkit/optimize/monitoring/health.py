"""Finds weights that training has turned non-finite, and optimizers that no longer update."""

import math
from collections.abc import Iterable, Iterator

import tensorflow as tf

from stepkit.compat.in_tensorflow.tf_variables import read_all
from stepkit.optimize.loss_scale import SKIP_LIMIT, scaling_of
from stepkit.step.state.inventory import Inventory, Key


class Health:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._began_finite: dict[Key, bool] = {}

    def admit_new(self) -> None:
        """Call it before new variables are trained. One that begins as inf or NaN is meant to, like a mask."""
        new = {key: each for key, each in self._weights().items() if key not in self._began_finite}
        self._began_finite |= zip(new, _are_finite(new.values()), strict=True)

    def first_bad(self) -> Key | None:
        return first_not_finite(self.weights())

    def weights(self) -> dict[Key, tf.Variable]:
        """Those that are meant to be finite."""
        return {key: each for key, each in self._weights().items() if self._began_finite.get(key, True)}

    def first_stalled(self) -> str | None:
        for key, optimizer in self._inventory.optimizers.items():
            if (scaling := scaling_of(optimizer)) is not None and scaling.in_a_row.numpy() >= SKIP_LIMIT:
                return key.owner.name
        return None

    def _weights(self) -> dict[Key, tf.Variable]:
        return {
            key: variable
            for key, variable in self._inventory.variables.items()
            if variable.dtype.is_floating
            and (key.owner.kind == "models" or (key.owner.kind == "variables" and variable.trainable))
        }


def first_not_finite(variables: dict[Key, tf.Variable]) -> Key | None:
    verdicts = zip(variables, _are_finite(variables.values()), strict=True)
    return next((key for key, is_finite in verdicts if not is_finite), None)


def _are_finite(variables: Iterable[tf.Variable]) -> Iterator[bool]:
    """A finite sum of squares settles it, in one op with no temporary. An overflow needs a closer look."""
    values = read_all(variables)
    sums = [tf.raw_ops.L2Loss(t=each) for each in values]  # All are under way before the first is waited for.
    for value, total in zip(values, sums, strict=True):
        yield math.isfinite(total.numpy()) or bool(tf.reduce_all(tf.math.is_finite(value)))
