"""How a loss's terms count in a micro-batch: by its rows, or by a weight that is known only after the last."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from stepkit.distribute.replicas import sum_over_replicas
from stepkit.optimize.gradients import Gradients, added, times, widened
from stepkit.step.logs.terms import Mean


def as_mean(term: Any) -> Mean | None:
    """The term as a mean that counts by its piece's rows, unless its weight can depend on the data."""
    if isinstance(term, Mean):
        return term
    if tf.is_symbolic_tensor(term) and term.shape.is_fully_defined() and term.dtype.is_floating:
        return Mean(tf.reduce_mean(widened(term)))
    return None


class OpenMean:
    """A term whose total weight is known only after the last piece, so its gradients add up undivided."""

    def __init__(self, variable_count: int) -> None:
        self._sums: list[Any] = [0, 0]  # Of the values, and of the weights.
        self._gradients: list[Gradients] = [[None] * variable_count] * 2

    def add(self, sums: list[tf.Tensor], gradients: list[Gradients]) -> None:
        self._sums = [one + other for one, other in zip(self._sums, sums, strict=True)]
        self._gradients = [added(one, other) for one, other in zip(self._gradients, gradients, strict=True)]

    def totals(self) -> Gradients:
        return [*self._sums, *(gradient for each in self._gradients for gradient in each)]

    def set_totals(self, totals: Iterator[Any]) -> None:
        self._sums = [next(totals) for _ in self._sums]
        self._gradients = [[next(totals) for _ in each] for each in self._gradients]

    def gradients(self) -> Gradients:
        """This replica's part, by the quotient rule: the weights may be learned too."""
        total, weight = sum_over_replicas(self._sums)
        of_total, of_weight = self._gradients
        numerator = added(of_total, times(of_weight, -tf.math.divide_no_nan(total, weight)))
        return times(numerator, tf.math.reciprocal_no_nan(weight))
