"""Losses and logged values. Each is a sum and a weight, so that parts of a batch or an epoch add up."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from stepkit.base.errors import StepkitError, kind_of


@dataclass(frozen=True, eq=False)
class Weighted:
    """A loss or a logged value whose elements count by their weights, such as tokens under a mask.

    It stands for the weighted sum over the total weight, both taken over all replicas.

    Attributes:
        values: A `[batch, ...]` tensor, dense or ragged. Where the weight is 0, a value may be anything, even NaN.
        weights: Numbers or booleans, in the shape of `values` or of its leading axes.

    Example:
        >>> weight, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)
        >>> def forward(x):
        ...     return {"loss": stepkit.Weighted(weight * x, x != 0)}  # Zeros are padding.
        >>> outputs = stepkit.minimize(forward, tf.constant([1.0, 3.0, 0.0]), {"loss": (weight, optimizer)})
        >>> float(weight)
        -2.0
    """

    values: Any
    weights: Any


@dataclass(frozen=True, eq=False)
class Mean:
    """Marks a scalar loss as a mean over this replica's share of the batch, or as independent of the data.

    `minimize` refuses a bare scalar, since nothing shows whether it was already divided by the number of devices.

    Attributes:
        scalar: The value. Each replica's counts by the number of its rows.

    Example:
        >>> weight, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)
        >>> def forward(x):
        ...     return {"loss": stepkit.Mean(tf.reduce_mean(weight * x))}
        >>> outputs = stepkit.minimize(forward, tf.constant([1.0, 3.0]), {"loss": (weight, optimizer)})
        >>> float(weight)
        -2.0
    """

    scalar: Any


def terms_of(value: Any) -> list[Any]:
    """A value as the terms that are added to give it."""
    if isinstance(value, list | tuple):
        return [term for part in value for term in terms_of(part)]
    return [value]


def is_bare_scalar(name: str, term: Any) -> bool:
    return not isinstance(term, Weighted | Mean) and _numbers(name, term).shape.rank == 0


def sum_and_weight(name: str, term: Any, rows: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """This replica's part of a term, each in float32 or wider. `rows` is the size of its share."""
    if isinstance(term, Weighted):
        values = _numbers(name, term.values)
        weights = _aligned(name, term, values)
        # A masked value may be anything, NaN included.
        return tf.reduce_sum(tf.math.multiply_no_nan(values, weights)), tf.reduce_sum(weights)
    if isinstance(term, Mean):
        scalar = _numbers(name, term.scalar)
        if scalar.shape.rank not in (0, None):
            raise StepkitError(
                f"'{name}' is a Mean of shape {scalar.shape}, but Mean takes a scalar. "
                "Return per-example values as they are."
            )
        weight = tf.cast(rows, scalar.dtype)
        return tf.math.multiply_no_nan(scalar, weight), weight  # The mean of an empty share is NaN.
    values = _numbers(name, term)
    return tf.reduce_sum(values), tf.cast(tf.size(values, tf.int64), tf.float64)


def _numbers(name: str, value: Any) -> tf.Tensor:
    if isinstance(value, tf.RaggedTensor):
        value = value.flat_values
    try:
        tensor = tf.convert_to_tensor(value)
    except (TypeError, ValueError):
        raise StepkitError(f"'{name}' is {kind_of(value)}. Return a number or a tensor of numbers.") from None
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool):
        raise StepkitError(f"'{name}' holds {tensor.dtype.name} values. Only real numbers can be averaged.")
    return tf.cast(tensor, tf.float32 if tensor.dtype.is_floating and tensor.dtype != tf.float64 else tf.float64)


def _aligned(name: str, term: Weighted, values: tf.Tensor) -> tf.Tensor:
    """The weights in the shape of the values. Axes match from the left, since the first is the batch."""
    weights = term.weights
    if isinstance(term.values, tf.RaggedTensor):
        weights = _padded_to_rank(weights, term.values.shape.rank)
        weights = tf.ones_like(term.values, weights.dtype) * weights
    weights = tf.cast(_numbers(name, weights), values.dtype)
    given, rank = weights.shape, values.shape.rank
    if given.rank is not None and rank is not None:
        if given.rank == rank + 1 and given[-1] == 1:
            weights = tf.squeeze(weights, -1)
        weights = _padded_to_rank(weights, rank)
        sizes = zip(weights.shape, values.shape, strict=False)
        if weights.shape.rank > rank or any(None not in pair and pair[0] not in (1, pair[1]) for pair in sizes):
            raise StepkitError(
                f"'{name}' has values of shape {values.shape} and weights of shape {given}. "
                "Give the weights the shape of the values, or of their leading axes."
            )
    return tf.broadcast_to(weights, tf.shape(values))


def _padded_to_rank(weights: Any, rank: int) -> Any:
    if not isinstance(weights, tf.RaggedTensor):
        weights = tf.convert_to_tensor(weights)
    for _ in range(rank - weights.shape.rank):
        weights = tf.expand_dims(weights, -1)
    return weights
