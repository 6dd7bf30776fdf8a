"""Data of which each worker loads only the rows that it trains on."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from stepkit.base.errors import StepkitError, kind_of
from stepkit.compat.functions import inlined, unconverted
from stepkit.compat.global_rng import IsolatedRng
from stepkit.data.batches import on_host, spec_of
from stepkit.data.passes import CannotJump, Mark, Pass, Reading
from stepkit.data.sources.queued import Loaded, QueuedPass
from stepkit.distribute.replicas import ReplicaRange, first_rows, part_of, require_rows, row_count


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

    def __iter__(self) -> Iterator[Any]:
        """The loaded batches of one pass, to look at. A run shuffles by its own seed."""
        from stepkit.data.endless import one_pass  # It knows every kind of source, this one too.

        return one_pass(self)


def loaded_dataset(source: OwnRows, reading: Reading) -> tf.data.Dataset:
    is_tuple = type(source.batches.element_spec) is tuple  # `map` unpacks those.

    @unconverted
    def load(*parts: Any) -> Any:
        return _load_own(parts if is_tuple else parts[0], inlined(source.load), reading.replica_range)

    loaded = source.batches.map(load)
    return loaded.prefetch(2) if reading.prefetch is None else loaded


class LoadedPass(QueuedPass):
    """It skips without loading, since each batch is loaded with random states of its own."""

    holds_own_rows = True

    def __init__(self, light: Pass, load: Callable[[Any], Any], reading: Reading, seed: int) -> None:
        super().__init__(reading)
        self.length, self.examples = light.length, light.examples
        self.endless, self.skips_freely = light.endless, light.skips_freely
        self._light = light
        self._load_rows = load
        self._seed = seed

    def peek(self) -> Any:
        return self._loaded() if self.ended else super().peek()

    def spec(self) -> Any:
        return spec_of(self.peek()) if self.ended and self._last_used is None else super().spec()

    def skip(self, limit: int) -> int:
        waiting = [self._take() for _ in range(min(limit, len(self._queue)))]
        return len(waiting) + (self._skip_light(limit - len(waiting)) if limit > len(waiting) else 0)

    def moved(self) -> None:
        self._face_the_fault()

    def mark(self, *, is_last: bool = False) -> Mark:
        return (self._queue[0].place if self._queue else None) or self._light.mark()

    def jump(self, mark: Mark) -> bool:
        self._queue.clear()
        is_exact = self._light.jump(mark)
        self.offset, self._is_spent = self._light.offset, self._light.ended
        return is_exact

    def release(self) -> None:
        self._light.release()

    def close(self, drawn_by_its_end: bytes = b"") -> None:
        self._light.close(drawn_by_its_end)
        self.drawn_by_its_end = self._light.drawn_by_its_end

    def _next(self) -> Loaded | None:
        self._light.look()
        if self._light.ended:
            self._is_spent = True
            return None
        place = None
        with suppress(CannotJump):
            place = self._light.mark() if self._reading.is_saved else None
        loaded = Loaded.of(self._loaded(), place)
        self._skip_light(1)
        return loaded

    def _skip_light(self, limit: int) -> int:
        light = self._light
        skipped = light.skip(limit)
        light.offset += skipped
        light.moved()
        self._is_spent, self._fault_ahead.error = light.ended, self._fault_ahead.error or light.fault.error
        return skipped

    def _loaded(self) -> Any:
        rows, replica_range = self._light.peek(), self._reading.replica_range
        with IsolatedRng(self._seed, "load", self._light.offset, replica_range.first):
            return _load_own(rows, self._on_host, replica_range)

    def _on_host(self, rows: Any) -> Any:
        return on_host(self._load_rows(rows), copy=True)  # It may fill the same buffer again.


def _load_own(batch: Any, load: Callable[[Any], Any], replica_range: ReplicaRange) -> Any:
    """A worker with no rows loads another's and drops it, since few functions can load nothing."""
    if replica_range.span == replica_range.count:
        return load(batch)
    require_rows(batch, "over workers")
    own = part_of(batch, replica_range.first, replica_range.count, replica_range.span)
    count = row_count(own)
    if isinstance(count, int) and count:
        return load(own)
    stand_in = first_rows(batch, 1)
    rows = stand_in if isinstance(count, int) else tf.cond(count > 0, lambda: own, lambda: stand_in)
    return first_rows(load(rows), count)
