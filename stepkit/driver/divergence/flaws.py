"""Sees which gradients of a step were not finite, and which weights an update has made so."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import tensorflow as tf

from stepkit.optimize.monitoring.observing import Applied, Scratch, name_of, names_of_variables, values_of
from stepkit.step.state.inventory import Inventory


class Flaw(NamedTuple):
    is_in_gradient: bool  # Or else in the update.
    optimizer: str
    variables: list[str]


class Flaws:
    def __init__(self, inventory: Inventory, *, counts_skipped: bool) -> None:
        self._inventory = inventory
        self._counts_skipped = counts_skipped  # An overflow that float16 skips is otherwise harmless.
        self._updates = Scratch([], tf.float32)  # How many have run.
        # For each gradient, and then each weight, the number of the first update in which it was flawed.
        self._firsts: dict[tuple[str, tuple[int, ...]], Scratch] = {}

    @contextmanager
    def noting(self, applied: Applied) -> Iterator[None]:
        """An `Observer`."""
        was_finite = ~_are_flawed(values_of(applied.variables))  # A mask may hold -inf from the start.
        yield
        in_gradients = _are_flawed(applied.gradients) & (applied.is_taken | self._counts_skipped)
        in_weights = _are_flawed(values_of(applied.variables)) & was_finite
        key = (name_of(applied.optimizer, self._inventory), tuple(map(id, applied.variables)))
        if key not in self._firsts:
            self._firsts[key] = Scratch([2, len(applied.variables)], tf.float32)
        firsts, number = self._firsts[key].variable, self._updates.variable.assign_add(1.0)
        firsts.assign(tf.where(tf.stack([in_gradients, in_weights]) & tf.equal(firsts, 0), number, firsts))

    def take_first(self) -> Flaw | None:
        """Of the steps since the last call."""
        names, found = names_of_variables(self._inventory), []
        for (optimizer, ids), firsts in self._firsts.items():
            for is_in_gradient, row in zip((True, False), firsts.variable.numpy().tolist(), strict=True):
                if first := min(filter(None, row), default=0):
                    flawed = [names.get(each, "a variable") for each, at in zip(ids, row, strict=True) if at == first]
                    found.append((first, Flaw(is_in_gradient, optimizer, flawed)))
            firsts.variable.assign(tf.zeros_like(firsts.variable))
        return min(found, key=lambda each: each[0])[1] if found else None


def _are_flawed(tensors: list[tf.Tensor]) -> tf.Tensor:
    return ~tf.stack([tf.reduce_all(tf.math.is_finite(each)) for each in tensors])
