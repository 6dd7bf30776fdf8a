"""The iterator of a `tf.data.Dataset` in a checkpoint, shuffle buffers and places in files included."""

import functools
import time

import numpy as np
import tensorflow as tf

from stepkit.base.errors import listing
from stepkit.compat.in_tensorflow import tf_iterators, tf_shuffles
from stepkit.data.batches import components, fingerprint, from_components
from stepkit.data.passes import CannotJump, IteratorFeed, Mark, Reading

_MOST_BYTES = 2**30
_QUICK_SECONDS = 0.05
_SLOW_SHARE = 0.03  # Of the run, for a save that is not quick. Until the next, a resume replays from the one before.


class IteratorSaver:
    """For all the passes that one iterator makes. It must be made before that iterator."""

    def __init__(self, dataset: tf.data.Dataset, reading: Reading, *, holds_own_rows: bool) -> None:
        self._dataset = dataset
        self._why_not = _obstacle(dataset, reading, holds_own_rows=holds_own_rows)
        is_needed = self._why_not is None and tf_iterators.repeats(dataset)
        self._seed_counts = tf_shuffles.SeedCounts(dataset) if is_needed else None
        self._latest: Mark | None = None
        self._next_due = 0.0

    def follow(self, feed: IteratorFeed, one_pass: tf.data.Dataset) -> None:
        """Once it is at its first batch."""
        self._feed, self._first_batch, self._one_pass = feed, feed.batch, one_pass

    def mark(self, place: Mark, *, is_last: bool) -> Mark:
        """Of `place`, where the feed is now, or else an earlier one."""
        self._require_savable()
        is_between_passes = self._feed.index == 0 and place["index"] > 0
        if is_between_passes and self._seed_counts and tf_iterators.opens_each_shuffle_once(self._one_pass):
            # That takes no buffer, which is at its fullest here.
            seeds = self._seed_counts.after(place["passes"] + 1)
            self._latest = self._marked(place, seeds, next_batch=fingerprint(self._feed.batch))
        elif self._feed.fault.error is None and (is_last or time.monotonic() >= self._next_due):
            self._renew(place)
        if self._latest is None:
            raise CannotJump(self._why_not or "its iterator could not be saved at that step")
        return self._latest

    def restore(self, mark: Mark) -> bool:
        """Gives the feed a new iterator. False if the dataset does not repeat, and so cannot be exact."""
        self._require_savable()
        if mark.get("tensorflow") != tf.__version__:
            raise CannotJump("its iterator was not saved by this version of TensorFlow")
        is_same = mark["beginning"] == self._beginning
        is_unrepeatable = tf_shuffles.has_unseeded_shuffle(self._dataset) or tf_iterators.gives_any_order(self._dataset)
        if not (is_same or is_unrepeatable):
            raise CannotJump("it begins otherwise than when it was saved")
        self._feed.iterator = None  # First, or its threads could go on to take a seed from a shuffle.
        try:
            self._latest = mark
            return (self._deserialize(mark) if "iterator" in mark else self._open_the_next_pass(mark)) and is_same
        except tf.errors.OpError:
            raise CannotJump("its saved iterator does not fit it") from None

    def _deserialize(self, mark: Mark) -> bool:
        self._renew_iterator()
        tf_iterators.deserialize(self._feed.iterator, mark["iterator"].tobytes())
        self._feed.batch, self._feed.index = from_components(self._feed.spec, mark["batch"]), mark["next"]
        if self._seed_counts is not None:
            self._seed_counts.write(mark["seeds"])
        return True

    def _open_the_next_pass(self, mark: Mark) -> bool:
        assert self._seed_counts is not None
        self._seed_counts.write(mark["seeds"])
        self._renew_iterator()
        self._feed.index, self._feed.batch = 0, next(self._feed.iterator)[1]
        return bool(fingerprint(self._feed.batch) == mark["next_batch"])

    def _renew_iterator(self) -> None:
        options = tf.data.Options()
        options.experimental_warm_start = False  # Its threads would take seeds before the counts are set.
        self._feed.iterator = iter(self._dataset.with_options(options))

    def _marked(self, place: Mark, seeds: list[int], **rest: object) -> Mark:
        return {**place, "seeds": seeds, "beginning": self._beginning, "tensorflow": tf.__version__, **rest}

    @functools.cached_property
    def _beginning(self) -> list[object]:
        return [fingerprint(self._first_batch), int(self._one_pass.cardinality())]

    def _require_savable(self) -> None:
        if self._why_not:
            raise CannotJump(self._why_not)

    def _serialized(self) -> tuple[bytes, list[int]]:
        """With the seed counts of that moment. The threads that fill its buffers may begin a pass meanwhile."""
        read = list if self._seed_counts is None else self._seed_counts.read
        while True:
            counts, state = read(), tf_iterators.serialized(self._feed.iterator)
            if counts == read():
                return state, counts

    def _renew(self, place: Mark) -> None:
        began = time.monotonic()
        try:
            state, counts = self._serialized()
        except tf.errors.OpError as error:
            self._why_not = f"TensorFlow cannot save its iterator ({error.message.splitlines()[0][-120:]})"
            self._latest = None
            return
        if (seconds := time.monotonic() - began) > _QUICK_SECONDS:
            self._next_due = began + seconds / _SLOW_SHARE
        if not 0 < len(state) <= _MOST_BYTES:
            self._why_not, self._latest = "its buffers and caches hold more than 1 GiB", None
        elif tf_iterators.holds_every_mixture(state, self._dataset):
            batch, saved = components(self._feed.batch), np.frombuffer(state, np.uint8)
            self._latest = self._marked(place, counts, next=self._feed.index, batch=batch, iterator=saved)


def _obstacle(dataset: tf.data.Dataset, reading: Reading, *, holds_own_rows: bool) -> str | None:
    if not reading.is_saved:
        return "it is not saved"
    if holds_own_rows and reading.is_on_workers:
        return "each worker reads other rows"
    if ops := tf_iterators.ops_with_state(dataset):
        return f"TensorFlow cannot save the state of its {listing(sorted(ops))}"
    if tf_iterators.reads_datasets_out_of_sight(dataset):
        return "it reads datasets that were built outside its flat_map or interleave"
    return "it caches to a file" if tf_iterators.caches_to_a_file(dataset) else None
