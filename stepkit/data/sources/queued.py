"""A pass whose batches Python code makes, and which wait in a queue for their steps."""

import time
from abc import abstractmethod
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from stepkit.data.batches import FEED_BYTES, StackedFeed, components, spec_of
from stepkit.data.fault import Fault
from stepkit.data.passes import Ahead, Pass, Reading

_QUEUE_BYTES = 64 * 2**20
_QUEUE_BATCHES = 256  # Each may keep some random states.
_HANDOVER_SECONDS = 5e-4  # What is loaded sooner is not worth a second thread.


class Loaded(NamedTuple):
    batch: Any
    place: Any  # From before it was loaded.
    spec: Any
    arrays: list[np.ndarray]
    size: int

    @classmethod
    def of(cls, batch: Any, place: Any) -> "Loaded":
        arrays = [np.asarray(each) for each in components(batch)]
        return cls(batch, place, spec_of(batch), arrays, sum(each.nbytes for each in arrays))

    def stacks_with(self, other: "Loaded") -> bool:
        """Ragged batches of one spec may still differ."""
        shapes = zip(self.arrays, other.arrays, strict=True)
        return self.spec == other.spec and all(own.shape == its.shape for own, its in shapes)


class QueuedPass(Pass):
    """All loading is done in the caller's thread, so a source meets no other user of the global generators."""

    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self._reading = reading
        self._queue: deque[Loaded] = deque()
        self._last_used: Loaded | None = None
        self._is_spent = False
        self._fault_ahead = Fault()  # It waits behind the queue.
        self._load_seconds = 0.0
        # The batches of a feed and those that are loaded during it share an allowance.
        self._room = _QUEUE_BATCHES if reading.prefetch is None else max(1, (reading.prefetch + 1) // 2)

    @property
    def ended(self) -> bool:
        return self._is_spent and not self._queue

    def peek(self) -> Any:
        return self._head().batch

    def spec(self) -> Any:
        return self._head().spec

    def feed(self, limit: int) -> StackedFeed:
        first = self._head()
        # Workers must make the same calls, though their queues and their rows differ.
        limit = 1 if self._reading.is_on_workers else min(limit, FEED_BYTES // max(1, first.size))
        taken = [self._take().arrays]
        while len(taken) < limit and self._queue and first.stacks_with(self._queue[0]):
            taken.append(self._take().arrays)
        stacks = [np.stack(each) if each[1:] else each[0][None] for each in zip(*taken, strict=True)]
        return StackedFeed(first.spec, stacks, len(taken))

    def look(self) -> None:
        if not self._queue and self._can_load():
            with self._loading():
                self._load()
        self._face_the_fault()

    def gains_from_overlap(self, batches: int) -> bool:
        return self._can_load() and self._load_seconds * (batches + 1) > _HANDOVER_SECONDS

    def load_ahead(self, ahead: Ahead) -> None:
        most, size = min(ahead.most, self._room), sum(each.size for each in self._queue)

        def has_room() -> bool:
            is_in_time = not self._queue or self._load_seconds < ahead.seconds_left()
            return len(self._queue) < most and size < _QUEUE_BYTES and is_in_time and self._can_load()

        if has_room():
            with self._loading():
                while has_room():
                    size += self._load()
        self._face_the_fault()

    @abstractmethod
    def _next(self) -> Loaded | None:
        """It sets `_is_spent` as soon as it knows that no batch follows."""

    def _loading(self) -> AbstractContextManager[Any]:
        """Around any number of `_next`."""
        return nullcontext()

    def _can_load(self) -> bool:
        return not self._is_spent and self._fault_ahead.error is None

    def _load(self) -> int:
        began, loaded = time.perf_counter(), None
        with self._fault_ahead.deferred():
            loaded = self._next()
        if loaded is None:
            return 0
        self._queue.append(loaded)
        seconds = time.perf_counter() - began
        self._load_seconds = 0.7 * self._load_seconds + 0.3 * seconds if self._load_seconds else seconds
        return loaded.size

    def _face_the_fault(self) -> None:
        """Once the batches before it are used. An interrupt does not wait for that."""
        error = self._fault_ahead.error
        if error is not None and not (self._queue and isinstance(error, Exception)):
            self.fault.error = self.fault.error or error

    def _head(self) -> Loaded:
        self.look()
        if self._queue:
            return self._queue[0]
        self.fault.raise_if_any()
        assert self._last_used is not None
        return self._last_used

    def _take(self) -> Loaded:
        self._last_used = self._queue.popleft()
        return self._last_used
