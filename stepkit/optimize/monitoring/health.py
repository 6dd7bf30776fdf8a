"""Finds weights that training has turned non-finite, and optimizers that no longer update."""

import math

import tensorflow as tf

from stepkit.optimize.loss_scale import SKIP_LIMIT, scaling_of
from stepkit.step.state.inventory import Inventory, Key


class Health:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._began_finite: dict[Key, bool] = {}

    def admit_new(self) -> None:
        """Call it before new variables are trained. One that begins as inf or NaN is meant to, like a mask."""
        for key, variable in self._weights().items():
            if key not in self._began_finite:
                self._began_finite[key] = _is_finite(variable)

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
    sums = [_sum(each) for each in variables.values()]  # All are under way before the first is waited for.
    suspects = (key for key, total in zip(variables, sums, strict=True) if not math.isfinite(total.numpy()))
    return next((key for key in suspects if not _is_finite(variables[key])), None)


def _sum(variable: tf.Variable) -> tf.Tensor:
    """Of squares, in one op with no temporary. If it is finite that settles it; an overflow needs a closer look."""
    return tf.raw_ops.L2Loss(t=variable.read_value())


def _is_finite(variable: tf.Variable) -> bool:
    return math.isfinite(_sum(variable).numpy()) or bool(tf.reduce_all(tf.math.is_finite(variable)))
