"""Replaces a step's random draws with patterns that do not depend on how the batch is split."""

import re
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import tensorflow as tf

from stepkit.compat.in_tensorflow import tf_graphs

_PRIME = 65521
_AXIS_FACTORS = (7919, 30011, 15013, 50021, 42013, 22003, 60013, 11003)
_DRAW = re.compile(r"(?:State(?:less|ful))?(?:Random|Parameterized)?(?P<kind>\w*?)(?:V\d)?")
_KINDS = (
    "Uniform UniformInt UniformFullInt Normal StandardNormal TruncatedNormal Multinomial Shuffle Gamma Poisson Binomial"
)


class Pattern(NamedTuple):
    """Along every axis it repeats after `period`, so that a share of that many rows draws its part of the whole."""

    period: int
    differs_by_op: bool  # Which needs the same ops in the same order, and so fails for micro-batches.


class TamedDraws:
    def __init__(self) -> None:
        self._pattern = tf.Variable([1, 0], dtype=tf.int64, trainable=False)
        self._ops_so_far: Counter[Any] = Counter()  # In each replica of each trace.

    def tracing(self) -> AbstractContextManager[None]:
        return tf_graphs.watching_ops(self._replace)

    def use(self, pattern: Pattern) -> None:
        """It needs no new trace."""
        self._pattern.assign(list(map(int, pattern)))

    def _replace(self, op_type: str, inputs: Any, outputs: Any, is_traced: bool) -> list[tf.Tensor] | None:
        if is_traced and op_type.endswith("CandidateSampler"):  # The ids, then their expected counts.
            return [tf.zeros_like(outputs[0]), *map(tf.ones_like, outputs[1:])]
        kind = _DRAW.fullmatch(op_type)["kind"]  # type: ignore[index]
        if not is_traced or kind not in _KINDS.split() or outputs[0].shape.rank is None:
            return None
        (drawn,) = outputs
        value = inputs[0] if kind == "Shuffle" else _distributed_as(kind, self._fractions(drawn), inputs)
        return [tf.ensure_shape(tf.cast(value, drawn.dtype), drawn.shape)]

    def _fractions(self, drawn: tf.Tensor) -> tf.Tensor:
        replica = tf.distribute.get_replica_context()
        self._ops_so_far[replica] += 1
        period, differs_by_op = tf.unstack(self._pattern.read_value())
        shape, rank = tf.shape(drawn, tf.int64), drawn.shape.rank
        key = 1 + differs_by_op * self._ops_so_far[replica] * 101
        for axis in range(rank):
            along = tf.range(shape[axis]) % period * _AXIS_FACTORS[axis % len(_AXIS_FACTORS)]
            key = (key + tf.reshape(along, [-1] + [1] * (rank - axis - 1))) % _PRIME
        fractions = (tf.cast(key * key % _PRIME * (key + 12345) % _PRIME, tf.float64) + 0.5) / _PRIME
        # One value for a whole tensor must be high, or dropout would drop everything.
        return tf.where(period == 1, 0.55 + 0.4 * fractions, fractions)


def _distributed_as(kind: str, fractions: tf.Tensor, inputs: Any) -> tf.Tensor:
    """Roughly: enough for the step to work as it usually does."""
    if kind == "UniformInt":
        least, limit = (tf.cast(each, tf.float64) for each in inputs[-2:])
        return tf.floor(least + fractions * (limit - least))
    if kind == "Multinomial":
        return fractions * 0 + tf.cast(tf.argmax(inputs[0], axis=1), tf.float64)[:, None]
    if kind.endswith("Normal"):
        return 3.5 * (fractions - 0.5)
    return {"Uniform": 1, "UniformFullInt": _PRIME}.get(kind, 2) * fractions
