"""A share of a batch, taken in pieces one after another."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.spans import is_count
from stepkit.distribute.replicas import part_of, replica_count, require_rows, row_count, sum_over_replicas
from stepkit.optimize.gradients import Gradients, added, tensors_in, times
from stepkit.step.logs.terms import Mean, Weighted


def pieces_of(batch: Any, count: Any) -> list[Any]:
    if not is_count(count):
        raise StepkitError(f"micro_batches is {count!r}. Give a Python whole number, 1 or more.")
    if count == 1:
        return [batch]
    require_rows(batch, "into micro-batches")
    # Replicas must make the same reductions, so none of several may leave its empty pieces out.
    if isinstance(rows := row_count(batch), int) and replica_count() == 1:
        count = max(1, min(count, rows))
    return [part_of(batch, index, int(count)) for index in range(count)]


def joined(values: list[Any], rows: list[Any]) -> Any:
    """What `forward` would have returned for the whole, from what it did for pieces of those sizes."""
    first = values[0]
    if isinstance(first, Mapping):
        return {key: joined([each[key] for each in values], rows) for key in first}
    if isinstance(first, list | tuple):
        items = [joined(list(each), rows) for each in zip(*values, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    if isinstance(first, Weighted):
        weights = [_one_a_row(each.weights, row_count(each.values)) for each in values]
        return Weighted(joined([each.values for each in values], rows), tf.concat(weights, 0))
    if isinstance(first, Mean):
        return Mean(joined([each.scalar for each in values], rows))
    if isinstance(first, tf.SparseTensor):
        return tf.sparse.concat(0, values)
    if not isinstance(first, tf.Tensor | tf.RaggedTensor):
        return first
    if first.shape.rank != 0:
        return tf.concat(values, 0)
    return _mean_by_rows(values, rows) if first.dtype != tf.string else first


def as_mean(term: Any) -> Mean | None:
    """The term as a mean that counts by its piece's rows, unless its weight can depend on the data."""
    if isinstance(term, Mean):
        return term
    if tf.is_symbolic_tensor(term) and term.shape.is_fully_defined() and term.dtype.is_floating:
        return Mean(tf.reduce_mean(_wide(term)))
    return None


class OpenMean:
    """A term whose total weight is known only after the last piece, so its gradients add up undivided."""

    def __init__(self, variable_count: int) -> None:
        self._sums: list[Any] = [0, 0]  # Of the values, and of the weights.
        self._gradients: list[Gradients] = [[None] * variable_count] * 2

    def add(self, sums: list[tf.Tensor], gradients: list[Gradients]) -> None:
        self._sums = [one + other for one, other in zip(self._sums, sums, strict=True)]
        self._gradients = [added(one, other) for one, other in zip(self._gradients, gradients, strict=True)]

    def tensors(self) -> list[tf.Tensor]:
        return [tensor for each in self._gradients for tensor in tensors_in(each)]

    def gradients(self) -> Gradients:
        """This replica's part, by the quotient rule: the weights may be learned too."""
        total, weight = sum_over_replicas(self._sums)
        of_total, of_weight = self._gradients
        numerator = added(of_total, times(of_weight, -tf.math.divide_no_nan(total, weight)))
        return times(numerator, tf.math.reciprocal_no_nan(weight))


def _one_a_row(weights: Any, rows: Any) -> Any:
    if isinstance(weights, tf.RaggedTensor):
        return weights
    weights = tf.convert_to_tensor(weights)
    return tf.broadcast_to(weights, tf.concat([[rows], tf.shape(weights)[1:]], 0))


def _mean_by_rows(scalars: list[tf.Tensor], rows: list[Any]) -> tf.Tensor:
    stacked = _wide(tf.stack(scalars))
    weights = tf.cast(tf.stack(rows), stacked.dtype)
    return tf.math.divide_no_nan(tf.reduce_sum(tf.math.multiply_no_nan(stacked, weights)), tf.reduce_sum(weights))


def _wide(tensor: tf.Tensor) -> tf.Tensor:
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)
