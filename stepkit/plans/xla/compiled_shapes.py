"""XLA compiles anew for each shape of batch. So it gets the first few shapes, and the others run uncompiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from stepkit.compat.in_tensorflow import tf_data, tf_graphs, tf_runtime
from stepkit.data.batches import components
from stepkit.data.passes import Pass
from stepkit.data.sources.datasets import DatasetPass
from stepkit.plans.loops import Step

MOST_SHAPES = 8
_BASE, _MODULUS = 1_000_003, 2**40


class CompiledShapes:
    """The graph decides, since it reads a dataset by itself. The two ways round differently, so the list is saved."""

    def __init__(self) -> None:
        with tf.init_scope(), tf.device("CPU:0"):
            self._table = tf_runtime.unmirrored_variable([0] * MOST_SHAPES, tf.int64, "compiled_shapes")

    @contextmanager
    def adding_to(self, known: list[int]) -> Iterator[None]:
        """Around a call of the graph."""
        self._table.assign([*known, *[0] * (MOST_SHAPES - len(known))])
        try:
            yield
        finally:
            known[:] = [int(each) for each in self._table.numpy() if each]

    def choosing(self, compiled: Step, uncompiled: Step) -> Step:
        def step(batch: Any, *call: tf.Tensor) -> tf.Tensor:
            return tf_graphs.branching(
                self._admits(batch), lambda: compiled(batch, *call), lambda: uncompiled(batch, *call)
            )

        return step

    def _admits(self, batch: Any) -> tf.Tensor:
        with tf.device("CPU:0"):
            table, key = self._table.read_value(), _key_of(batch)
            takes = tf.equal(table, key) | tf.equal(table, 0)  # The free places come last.
            is_first = takes & tf.equal(tf.cumsum(tf.cast(takes, tf.int64)), 1)
            self._table.assign(tf.where(is_first, key, table))
            return tf.reduce_any(takes)


def may_vary(spec: Any, current: Pass) -> bool:
    """A dataset's `batch` leaves the first axis open for the sake of one short batch."""
    is_dense = all(isinstance(each, tf.TensorSpec | None) for each in tf.nest.flatten(spec))
    fixed_from = int(is_dense and isinstance(current, DatasetPass) and tf_data.ends_in_batches(current.dataset))
    return not all(each.shape[fixed_from:].is_fully_defined() for each in components(spec) if each.shape != [])


def _key_of(batch: Any) -> tf.Tensor:
    key = tf.constant(0, tf.int64)
    for part in components(batch):
        for size in tf.unstack(tf.shape(part, tf.int64)) if part.shape.rank else [tf.size(part, tf.int64)]:
            key = (key * _BASE + size) % _MODULUS
    return key + 1
