"""Passes over a `tf.data.Dataset`."""

from typing import Any

import tensorflow as tf

from stepkit.compat import tf_data
from stepkit.compat.functions import unconverted
from stepkit.data.passes import IteratorFeed, Pass


class DatasetPass(Pass):
    """With `repeat`, the passes after it continue its iterator.

    A new iterator would repeat the random draws of a `map`, and so freeze augmentation.
    """

    def __init__(self, dataset: tf.data.Dataset, *, repeat: bool, after: Pass | None = None) -> None:
        super().__init__()
        self.dataset = dataset
        cardinality = int(dataset.cardinality())
        self.length = cardinality if cardinality >= 0 else None
        self.endless = tf_data.dataset_is_endless(dataset)
        if isinstance(after, DatasetPass):
            self._feed: IteratorFeed = after._feed
        else:
            marked = dataset.enumerate()
            self._feed = IteratorFeed(_batch_spec(dataset), iter(marked.repeat() if repeat else marked), None, -1)
            self._pull()
        self.fault = self._feed.fault
        self.fault.raise_if_any()

    @property
    def ended(self) -> bool:
        has_failed_in_the_next = self.fault.error is not None and self.offset == self.length
        return self._feed.index != self.offset or has_failed_in_the_next

    def peek(self) -> Any:
        return self._feed.batch

    def spec(self) -> Any:
        return self._feed.spec

    def feed(self, limit: int) -> IteratorFeed:
        return self._feed

    def skip(self, limit: int) -> int:
        for count in range(1, limit + 1):
            self._pull()
            if self._feed.index <= 0 or self.fault.error is not None:
                return count
        return limit

    def stand_in(self) -> tf.data.Dataset | None:
        specs = tf.nest.flatten(self._feed.spec)
        is_fixed = all(isinstance(each, tf.TensorSpec) and each.shape[1:].is_fully_defined() for each in specs)
        return repeated(self._feed.batch, self._feed.spec) if is_fixed else None

    def _pull(self) -> None:
        self._feed.index += 1  # A batch that fails counts as one of this pass.
        with self._feed.fault.deferred():
            index, self._feed.batch = next(self._feed.iterator, (-1, self._feed.batch))
            self._feed.index = int(index)


def _batch_spec(dataset: tf.data.Dataset) -> Any:
    """With None for a leaf that is None, as for any other source."""
    of_none = tf.type_spec_from_value(None)
    return tf.nest.map_structure(lambda leaf: None if leaf == of_none else leaf, dataset.element_spec)


def repeated(batch: Any, spec: Any) -> tf.data.Dataset:
    """One batch without end. It keeps the open axes of `spec`, so that the same graph serves it."""

    def opened(leaf: Any, its_spec: Any) -> Any:
        is_dense = isinstance(its_spec, tf.TensorSpec)
        return tf.compat.v1.placeholder_with_default(leaf, its_spec.shape) if is_dense else leaf

    once = tf.data.Dataset.from_tensors([0]).map(unconverted(lambda _: tf.nest.map_structure(opened, batch, spec)))
    return once.cache().repeat()
