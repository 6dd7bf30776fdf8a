"""What `watch` measures of each optimizer: the gradient, the weights, and the update against the weights."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.base.epoch import Values
from stepkit.compat.in_keras import keras_internals
from stepkit.compat.in_keras.nested_optimizers import updating_optimizers, with_inner_optimizers
from stepkit.optimize.monitoring.observing import Applied, Scratch, name_of, names_of_variables, values_of
from stepkit.step.state.inventory import Inventory, backing

_MEANS = ("grad_norm", "update_ratio")


class _Gauge:
    """The running means of one optimizer."""

    def __init__(self) -> None:
        self.totals = Scratch([len(_MEANS), 2], tf.float64)  # A sum and a count each.
        self.earlier = np.full(len(_MEANS), np.nan)  # They stand until there is a new measurement.

    def means(self) -> np.ndarray:
        sums, counts = self.totals.variable.numpy().T
        return np.divide(sums, counts, out=self.earlier.copy(), where=counts > 0)

    def add(self, values: list[tf.Tensor], counts: list[tf.Tensor]) -> None:
        pairs = tf.stack([tf.stack(values), tf.ones([len(values)], tf.float64)], 1)
        self.totals.variable.assign_add(tf.where(tf.stack(counts)[:, None], pairs, tf.zeros_like(pairs)))


class Gauges:
    def __init__(self, inventory: Inventory) -> None:
        self.keeps_gradients = False  # The latest of each variable, for histograms.
        self._inventory = inventory
        self._gauges: dict[str, _Gauge] = {}
        self._gradients: dict[int, tuple[tf.Variable, Scratch]] = {}

    @contextmanager
    def measuring(self, applied: Applied) -> Iterator[None]:
        """An `Observer`."""
        before = values_of(applied.variables)
        yield
        after = values_of(applied.variables)
        change = _norm(new - old for new, old in zip(after, before, strict=True))
        accumulates = any(each.gradient_accumulation_steps for each in updating_optimizers(applied.optimizer))
        has_updated = applied.is_taken & (tf.not_equal(change, 0) if accumulates else True)
        values = [_norm(applied.gradients), tf.math.divide_no_nan(change, _norm(after))]
        self._gauge(name_of(applied.optimizer, self._inventory)).add(values, [applied.is_taken, has_updated])
        for variable, gradient in zip(applied.variables, applied.gradients, strict=True):
            self._keep(variable, gradient)

    def read(self) -> Values:
        """An optimizer that has not been seen to update has only the norm of its weights."""
        values: Values = {}
        for name, variables in self._trained().items():
            means = zip(_MEANS, self._gauges[name].means().tolist(), strict=True) if name in self._gauges else ()
            values |= {f"{name}_{what}": mean for what, mean in means if not math.isnan(mean)}
            values[f"{name}_weight_norm"] = float(_norm(values_of(variables)))
        return values

    def tensors(self) -> Iterator[tuple[str, tf.Tensor]]:
        """Each trained variable, and its latest gradient."""
        names = names_of_variables(self._inventory)
        trained = {id(each): each for variables in self._trained().values() for each in variables if id(each) in names}
        shown = {f"weights/{names[identity]}": each for identity, each in trained.items()}
        kept = {identity: each for identity, (_, each) in self._gradients.items() if identity in trained}
        shown |= {f"gradients/{names[identity]}": each.variable for identity, each in kept.items()}
        return zip(shown, values_of(shown.values()), strict=True)

    def reset(self) -> None:
        for gauge in self._gauges.values():
            gauge.earlier = gauge.means()
            gauge.totals.variable.assign(np.zeros([len(_MEANS), 2]), read_value=False)

    def saved(self) -> dict[str, list[str]]:
        """As text, since JSON has no NaN."""
        numbers = {name: [*each.earlier, *each.totals.variable.numpy().flat] for name, each in self._gauges.items()}
        return {name: [repr(float(number)) for number in each] for name, each in numbers.items()}

    def resume(self, saved: dict[str, list[str]]) -> None:
        for name, numbers in saved.items():
            gauge = self._gauge(name)
            gauge.earlier, totals = np.split(np.array(numbers, np.float64), [len(_MEANS)])
            gauge.totals.variable.assign(totals.reshape(-1, 2))

    def clear(self) -> None:
        self._gauges.clear()

    def _gauge(self, name: str) -> _Gauge:
        if name not in self._gauges:
            self._gauges[name] = _Gauge()
        return self._gauges[name]

    def _keep(self, variable: tf.Variable, gradient: tf.Tensor) -> None:
        if not (self.keeps_gradients and variable.shape.is_fully_defined()):
            return
        if id(variable) not in self._gradients:
            kept = Scratch(variable.shape, gradient.dtype)
            with tf.init_scope():
                kept.variable.assign(tf.fill(variable.shape, tf.cast(np.nan, gradient.dtype)))  # It is not drawn.
            self._gradients[id(variable)] = variable, kept
        self._gradients[id(variable)][1].variable.assign(gradient, read_value=False)

    def _trained(self) -> dict[str, list[tf.Variable]]:
        """The variables of each optimizer that is not inside another, without those that are frozen now."""
        optimizers = [each for each in self._inventory.optimizers.values() if each.built]
        inner = {id(each) for outer in optimizers for each in with_inner_optimizers(outer)[1:]}
        return {
            name_of(optimizer, self._inventory): [
                backing(each) for each in keras_internals.trained_variables(optimizer) if each.trainable
            ]
            for optimizer in optimizers
            if id(optimizer) not in inner
        }


def _norm(tensors: Iterable[Any]) -> tf.Tensor:
    halves = list(map(tf.nn.l2_loss, tensors)) or [tf.zeros([])]
    if len({each.dtype for each in halves}) > 1:
        halves = [tf.cast(each, tf.float64) for each in halves]
    return tf.sqrt(2 * tf.cast(tf.add_n(halves), tf.float64))
