"""Data in memory: `Arrays`, and a pass over them."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError, shown
from stepkit.base.typed.spans import is_count
from stepkit.data.batches import FEED_BYTES, DeviceFeed, StackedFeed, components, feed_of_one, on_host
from stepkit.data.buffers import taken
from stepkit.data.device_feeds import copy_of, stays_on_the_host, window_on
from stepkit.data.passes import Ahead, Pass

# A fixed size, so that a resumed run decides alike. Beside more data, a step is seldom short enough to gain.
_DEVICE_BYTES = 2**30


class Arrays:
    """Batches from arrays in memory. The arrays are read where they are, and a resume is immediate.

    Args:
        arrays: An array, or any nest of tuples, lists and dicts of equally long ones, with one row an example.
            They may be memory-mapped or ragged. A batch has the same structure and dtypes.
        batch_size: The examples in a batch, over all devices.
        shuffle: Whether each pass has a new order, which follows from the run's seed.
        drop_remainder: Whether to leave out a last batch that is short.

    Raises:
        StepkitError: The arrays differ in length, are scalars or sparse, or give no batch; or `batch_size` is no
            whole number above 0.

    Example:
        >>> x = np.linspace(-1, 1, 10, dtype="float32")[:, None]
        >>> data = stepkit.Arrays((x, 3 * x), batch_size=4)
        >>> len(data)  # Batches in a pass.
        3
        >>> [len(inputs) for inputs, targets in data]
        [4, 4, 2]
    """

    def __init__(self, arrays: Any, batch_size: int, *, shuffle: bool = True, drop_remainder: bool = False) -> None:
        if not is_count(batch_size):
            raise StepkitError(f"batch_size is {shown(batch_size)}. Give a whole number, 1 or more.")
        self.arrays = on_host(arrays, copy=False)
        self.batch_size = int(batch_size)
        self.shuffle = shuffle
        self.drop_remainder = drop_remainder
        self._examples = _common_length(self.arrays)
        if len(self) == 0:
            raise StepkitError(
                f"Arrays has no batches: {self._examples} examples do not fill one of {batch_size}, and "
                "drop_remainder drops the rest. Lower batch_size, or keep the remainder."
                if self._examples
                else "Arrays has no batches, since its arrays are empty. Check how they were loaded or filtered."
            )

    def __len__(self) -> int:
        """The number of batches in a pass."""
        full, rest = divmod(self._examples, self.batch_size)
        return full + (rest > 0 and not self.drop_remainder)

    def __iter__(self) -> Iterator[Any]:
        """The batches of one pass, to look at. A run shuffles by its own seed."""
        one = ArraysPass(self, seed=0)
        for one.offset in range(len(self)):
            yield one.peek()


class ArraysPass(Pass):
    """Gathers the rows of many steps at once, on the host."""

    length: int
    examples: int
    skips_freely = True

    def __init__(self, source: Arrays, seed: int) -> None:
        super().__init__()
        self._source = source
        self.length = len(source)
        self.examples = min(source._examples, self.length * source.batch_size)
        self._full_batches = self.examples // source.batch_size
        order = np.random.default_rng(seed).permutation if source.shuffle else np.arange
        self._order = order(source._examples)[: self.examples]
        leaves = [leaf for leaf in tf.nest.flatten(source.arrays) if leaf is not None]
        self._is_dense = all(isinstance(leaf, np.ndarray) for leaf in leaves)
        row_bytes = sum(leaf.nbytes // len(leaf) for leaf in leaves) if self._is_dense else 0
        self._feed_steps = math.ceil(FEED_BYTES / max(1, row_bytes * source.batch_size))
        is_numeric = self._is_dense and all(leaf.dtype.kind not in "USO" for leaf in leaves)
        self.fits_on_device = is_numeric and row_bytes * source._examples <= _DEVICE_BYTES
        self._on_device: DeviceFeed | None = None
        self._gathered: tuple[int, StackedFeed] | None = None  # For that offset.

    @property
    def ended(self) -> bool:
        return self.offset >= self.length

    def next_examples(self) -> np.ndarray:
        """The index in the arrays of each row of the next batch."""
        size = self._source.batch_size
        return self._order[min(self.offset, self.length - 1) * size :][:size]

    def peek(self) -> Any:
        indices = self.next_examples()
        return tf.nest.map_structure(lambda leaf: _take(leaf, indices), self._source.arrays)

    def feed(self, limit: int) -> StackedFeed:
        (offset, ready), self._gathered = self._gathered or (-1, None), None
        if ready is None or offset != self.offset:
            return self._gather(limit)
        return dataclasses.replace(ready, steps=min(limit, ready.steps))

    def gains_from_overlap(self, batches: int) -> bool:
        return batches > 0

    def load_ahead(self, ahead: Ahead) -> None:
        if steps := min(ahead.feed, ahead.most):
            self._gathered = self.offset, self._gather(steps)

    def _gather(self, limit: int) -> StackedFeed:
        steps = max(1, min(limit, self._full_batches - self.offset, self._feed_steps))
        if steps == 1 or not self._is_dense:
            return feed_of_one(self.peek())
        size = self._source.batch_size
        indices = self._order[self.offset * size :][: steps * size].reshape(steps, size)
        return StackedFeed(self.spec(), [taken(each, indices) for each in components(self._source.arrays)], steps)

    def device_feed(self, limit: int) -> DeviceFeed | None:
        """Only full batches. A copy lasts one pass, as a hook may change the arrays."""
        size, full = self._source.batch_size, self._full_batches
        if not self.fits_on_device or self.offset >= full:
            return None
        arrays, order = components(self._source.arrays), self._order[: full * size].reshape(full, size)
        if stays_on_the_host(arrays):
            return window_on(self.spec(), arrays, order[self.offset :][:limit], min(full, self._feed_steps))
        self._on_device = self._on_device or copy_of(self.spec(), arrays, order)
        return dataclasses.replace(self._on_device, first=self.offset, steps=min(limit, full - self.offset))

    def stand_in(self) -> Arrays | None:
        source = self._source
        size = min(source.batch_size, source._examples)  # A short last batch would need a trace of its own.
        return Arrays(source.arrays, size, shuffle=source.shuffle, drop_remainder=True) if self._is_dense else None

    def close(self, drawn_by_its_end: bytes = b"") -> None:
        self._on_device = self._gathered = None

    def skip(self, limit: int) -> int:
        return min(limit, self.length - self.offset)


def _take(leaf: Any, indices: np.ndarray) -> Any:
    if isinstance(leaf, tf.RaggedTensor):
        return tf.gather(leaf, indices)
    return None if leaf is None else leaf[indices]


def _common_length(arrays: Any) -> int:
    leaves = [leaf for leaf in tf.nest.flatten(arrays) if leaf is not None]
    if any(isinstance(leaf, tf.SparseTensor) for leaf in leaves):
        raise StepkitError("Arrays takes no sparse tensors. Batch them with tf.data.Dataset.from_tensor_slices.")
    if not leaves or any(len(leaf.shape) == 0 for leaf in leaves):
        raise StepkitError("Arrays was given a scalar, or nothing. Give it arrays with one row an example.")
    if len({leaf.shape[0] for leaf in leaves}) > 1:
        lengths = tf.nest.map_structure(lambda leaf: leaf if leaf is None else leaf.shape[0], arrays)
        raise StepkitError(
            f"The arrays differ in length: {lengths}. Give each one row an example. "
            "For unpaired data, zip two tf.data datasets."
        )
    return int(leaves[0].shape[0])
