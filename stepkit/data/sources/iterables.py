"""Passes over batches that Python code makes: a `PyDataset`, a list, a loader of Grain's, any iterable."""

import copy
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from stepkit.base.errors import in_brief
from stepkit.base.events import is_stateful
from stepkit.compat.global_rng import IsolatedRng
from stepkit.data.batches import fingerprint, on_host
from stepkit.data.passes import CannotJump, Mark, Reading
from stepkit.data.sources.generators import Generators, States, changes, packed, unpacked
from stepkit.data.sources.loaders import batches_by_index
from stepkit.data.sources.python_sources import is_indexed, length_of, notify, obstacle
from stepkit.data.sources.queued import Loaded, QueuedPass

_END = object()


class _Place(NamedTuple):
    batches: int  # Before it.
    drawn: States
    state: list[Any] | None  # Of the iterator or of the source, as the one item.


class IterablePass(QueuedPass):
    """Stays a batch ahead, to see the end. Its code draws from random states that belong to the pass."""

    def __init__(self, source: Any, seed: int, reading: Reading) -> None:
        super().__init__(reading)
        self._source, self._seed = source, seed
        self._isolated_rng = IsolatedRng(seed, "iterate")
        self._count = 0  # Of the batches that are loaded.
        self._last_place: _Place | None = None  # From before a fault, the end or `on_epoch_end` moved the source on.
        with self._isolated_rng:
            notify(source, "on_epoch_begin")
            self.length, self.endless = length_of(source)
            self._iterator: Iterator[Any] = self._from_index(0) if is_indexed(source) else iter(source)
            self._stateful: Any = next(filter(is_stateful, (self._iterator, source)), None)
            self._why_replayed = None if self._stateful is not None else obstacle(source)
            self._generators = Generators(source) if reading.is_saved and not self._why_replayed else None
            self._first_drawn = self._generators.read() if self._generators else {}
        self._is_spent = is_indexed(source) and self.length == 0

    def skip(self, limit: int) -> int:
        with self._isolated_rng:
            for count in range(limit):
                if not self._queue and self._can_load():
                    self._load()
                if not self._queue:
                    return count
                self._take()
        return limit

    def moved(self) -> None:
        if self._reading.prefetch != 0:
            self.look()

    def mark(self, *, is_last: bool = False) -> Mark:
        # A batch that was drawn before the last step may not come again, if the source reads the model.
        known = self._queue[0] if self._queue else self._last_used if self._reading.prefetch != 0 else None
        with self._isolated_rng:
            place = known.place if known else self._last_place or self._place()
        if self._why_replayed:
            raise CannotJump(self._why_replayed)
        assert place is not None
        drawn = packed(changes(place.drawn, self._first_drawn))
        return {
            "index": place.batches,
            "batch": known and fingerprint(known.batch),
            "drawn": drawn,
            "state": place.state,
        }

    def jump(self, mark: Mark) -> bool:
        if self._generators is None or (mark["state"] is None) != (self._stateful is None):
            raise CannotJump(self._why_replayed or "it is of another kind than when it was saved")
        self._queue.clear()
        self.offset = self._count = mark["index"]
        with self._isolated_rng:
            if is_indexed(self._source):
                self.release()
                self._iterator = self._from_index(self._count)
            if self._stateful is not None:
                self._stateful.set_state(copy.deepcopy(*mark["state"]))
            self._generators.write(self._first_drawn | unpacked(mark["drawn"]))
        self._is_spent = is_indexed(self._source) and self.length is not None and self._count >= self.length
        if mark["batch"] is None:
            return True
        self.look()
        return bool(self._queue) and fingerprint(self._queue[0].batch) == mark["batch"]

    def latest_draws(self) -> Mark | None:
        if self._generators is None or self._fault_ahead.error is not None:
            return None
        own = self._generators.own
        place = self._queue[1].place if len(self._queue) > 1 else _Place(self._count, self._generators.read(own), None)
        return {"index": place.batches, "drawn": packed({name: place.drawn[name] for name in sorted(own)})}

    def generators_in_use(self) -> set[object]:
        latest = self._queue[-1] if self._queue else self._last_used
        if self._generators is None or latest is None:
            return set()
        moved = changes(self._generators.read(self._generators.own), latest.place.drawn)
        return set(self._generators.identities(moved))

    def catch_up(self, latest: Mark) -> None:
        if self._generators is not None and latest["index"] == self._count:
            self._generators.write(unpacked(latest["drawn"]))

    def release(self) -> None:
        """An iterator of the user's is only let go of: it may be read again."""
        if isinstance(self._iterator, Generator) and is_indexed(self._source):
            self._iterator.close()
        self._iterator = iter(())

    def close(self, drawn_by_its_end: bytes = b"") -> None:
        with self._isolated_rng:
            if self._reading.prefetch == 0:
                self._last_place = self._last_place or self._place()
            self.release()
            if self._generators is None:
                notify(self._source, "on_epoch_end")
                return
            self._generators.write(unpacked(drawn_by_its_end))
            before = self._generators.read()
            notify(self._source, "on_epoch_end")
            used, own = changes(self._generators.read(), before).keys(), self._generators.own
            # One of its own may have been moved by another between the passes.
            kept = (changes(before, self._first_drawn).keys() & (own | used)) | (own & used)
            self.drawn_by_its_end = packed({name: state for name, state in before.items() if name in kept})

    def _loading(self) -> IsolatedRng:
        return self._isolated_rng

    def _next(self) -> Loaded | None:
        place = self._last_place = self._place()
        if (batch := next(self._iterator, _END)) is _END:
            self._is_spent = True
            return None
        loaded = Loaded.of(on_host(batch, copy=True), place)  # The source may fill the same buffer again.
        self._count, self._last_place = self._count + 1, None
        self._is_spent = self._count == self.length and is_indexed(self._source)
        return loaded

    def _place(self) -> _Place | None:
        if self._generators is None:
            return None
        try:
            state = None if self._stateful is None else [copy.deepcopy(self._stateful.get_state())]
        except Exception as error:  # Training needs no state, and some iterators have the method only to refuse.
            self._generators, self._why_replayed = None, f"its get_state raises {in_brief(error)}"
            return None
        return _Place(self._count, self._generators.read(), state)

    def _from_index(self, first: int) -> Generator[Any, None, None]:
        return batches_by_index(self._source, first, self.length, self._seed, in_turn=self._reading.prefetch == 0)
