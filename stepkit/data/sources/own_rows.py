"""Data of which each worker loads only the rows that it trains on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from stepkit.base.errors import StepkitError, kind_of
from stepkit.compat.functions import inlined, unconverted
from stepkit.compat.global_rng import IsolatedRng
from stepkit.data.batches import StackedFeed, feed_of_one, on_host
from stepkit.data.passes import Pass
from stepkit.distribute.replicas import ReplicaRange, part_of, require_rows, row_count, rows_of


@dataclass(frozen=True)
class OwnRows:
    """Data of which each worker of a cluster loads only the rows that it trains on. It works in one process too.

    Attributes:
        batches: Any source of global batches that are cheap to make, such as file names or row numbers.
        load: Called as `load(rows)` with this worker's rows of a batch, and returns one real row for each. It is
            traced, as in `map`, if `batches` is a `tf.data.Dataset`, and otherwise gets NumPy arrays.

    Raises:
        StepkitError: `load` is not callable.

    Example:
        >>> def read_files(names):
        ...     return np.stack([np.load(name) for name in names])
        >>> np.save("a.npy", np.zeros(3))
        >>> source = stepkit.OwnRows([np.array(["a.npy", "a.npy"])], read_files)
        >>> next(stepkit.endless(source, seed=0)).shape
        (2, 3)
    """

    batches: Any
    load: Callable[[Any], Any]

    def __post_init__(self) -> None:
        if not callable(self.load):
            raise StepkitError(f"OwnRows was given {kind_of(self.load)} to load with. Give it a function of the rows.")


def loaded_dataset(source: OwnRows, replica_range: ReplicaRange) -> tf.data.Dataset:
    is_tuple = type(source.batches.element_spec) is tuple  # `map` unpacks those.

    @unconverted
    def load(*parts: Any) -> Any:
        return _load_own(parts if is_tuple else parts[0], inlined(source.load), replica_range)

    return source.batches.map(load).prefetch(2)


class LoadedPass(Pass):
    """It skips without loading, since each batch is loaded with random states of its own."""

    holds_own_rows = True

    def __init__(self, light: Pass, load: Callable[[Any], Any], replica_range: ReplicaRange, seed: int) -> None:
        super().__init__()
        self.length, self.examples = light.length, light.examples
        self.endless, self.skips_freely = light.endless, light.skips_freely
        self.fault = light.fault
        self._light = light
        self._load = load
        self._replica_range = replica_range
        self._seed = seed
        self._loaded: Any = None

    @property
    def ended(self) -> bool:
        return self._light.ended

    def peek(self) -> Any:
        if self._loaded is None:
            with self.fault.deferred(), IsolatedRng(self._seed, "load", self._light.offset, self._replica_range.first):
                self._loaded = _load_own(self._light.peek(), self._on_host, self._replica_range)
            self.fault.raise_if_any()
        return self._loaded

    def feed(self, limit: int) -> StackedFeed:
        """One step a call. Workers must make the same calls, though their rows differ in shape."""
        feed = feed_of_one(self.peek())
        self.skip(1)
        return feed

    def skip(self, limit: int) -> int:
        skipped = self._light.skip(limit)
        self._light.offset += skipped
        self._loaded = None
        return skipped

    def close(self) -> None:
        self._light.close()

    def _on_host(self, rows: Any) -> Any:
        return on_host(self._load(rows), copy=False)


def _load_own(batch: Any, load: Callable[[Any], Any], replica_range: ReplicaRange) -> Any:
    """A worker with no rows loads another's and drops it, since few functions can load nothing."""
    if replica_range.span == replica_range.count:
        return load(batch)
    require_rows(batch, "over workers")
    own = part_of(batch, replica_range.first, replica_range.count, replica_range.span)
    count = row_count(own)
    if isinstance(count, int) and count:
        return load(own)
    stand_in = _first_rows(batch, 1)
    rows = stand_in if isinstance(count, int) else tf.cond(count > 0, lambda: own, lambda: stand_in)
    return _first_rows(load(rows), count)


def _first_rows(batch: Any, count: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: rows_of(leaf, 0, count), batch)
