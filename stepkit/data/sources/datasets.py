"""Passes over a `tf.data.Dataset`."""

from typing import Any

import tensorflow as tf

from stepkit.compat.functions import unconverted
from stepkit.compat.in_tensorflow import tf_data
from stepkit.data.passes import IteratorFeed, Mark, Pass, Reading
from stepkit.data.sources.saved_iterators import IteratorSaver


class DatasetPass(Pass):
    """With `repeat`, the passes after it continue its iterator.

    A new iterator would repeat the random draws of a `map`, and so freeze augmentation.
    """

    def __init__(
        self,
        dataset: tf.data.Dataset,
        reading: Reading,
        *,
        repeat: bool,
        after: Pass | None = None,
        holds_own_rows: bool = False,
    ) -> None:
        super().__init__()
        self.dataset, self.holds_own_rows = dataset, holds_own_rows
        self.length, self.endless = extent_of(dataset)
        if isinstance(after, DatasetPass):
            self._feed: IteratorFeed = after._feed
            self._saver: IteratorSaver = after._saver
            self._place: Mark = {"passes": after._place["passes"] + 1}
        else:
            read = _read_ahead(dataset.enumerate().repeat() if repeat else dataset.enumerate(), reading.prefetch)
            self._saver = IteratorSaver(read, reading, holds_own_rows=holds_own_rows)
            self._feed = IteratorFeed(_batch_spec(dataset), iter(read), None, -1)
            self._pull()
            self._saver.follow(self._feed, dataset)
            self._place = {"passes": 0} if repeat else {}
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

    def mark(self, *, is_last: bool = False) -> Mark:
        return self._saver.mark({**self._place, "index": self.offset}, is_last=is_last)

    def jump(self, mark: Mark) -> bool:
        is_exact = self._saver.restore(mark)
        self.offset, self._place = mark["index"], {name: mark[name] for name in self._place}
        return is_exact

    def stand_in(self) -> tf.data.Dataset:
        return repeated(self._feed.batch, self._feed.spec)

    def _pull(self) -> None:
        self._feed.index += 1  # A batch that fails counts as one of this pass.
        with self._feed.fault.deferred():
            index, self._feed.batch = next(self._feed.iterator, (-1, self._feed.batch))
            self._feed.index = int(index)


def extent_of(dataset: tf.data.Dataset) -> tuple[int | None, bool]:
    """The number of batches if it is known, and whether it is endless."""
    cardinality = int(dataset.cardinality())
    return cardinality if cardinality >= 0 else None, tf_data.dataset_is_endless(dataset)


def _read_ahead(dataset: tf.data.Dataset, prefetch: int | None) -> tf.data.Dataset:
    """Left to itself, TensorFlow adds a buffer at the end and tunes its size. The feed holds one batch more."""
    if prefetch is None:
        return dataset
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False  # A parallel map reads ahead as well.
    options.experimental_optimization.map_and_batch_fusion = False
    return (dataset.prefetch(prefetch - 1) if prefetch > 1 else dataset).with_options(options)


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
