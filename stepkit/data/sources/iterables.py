"""Passes over batches that Python code makes: a `PyDataset`, a list, a loader of Grain's, any iterable."""

import copy
import itertools
from collections.abc import Generator, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import keras

from stepkit.base.events import is_stateful
from stepkit.compat.global_rng import IsolatedRng, keeping_global_randomness, seed_globals
from stepkit.data.batches import fingerprint, on_host
from stepkit.data.passes import CannotJump, Mark, Reading
from stepkit.data.sources.attributes import holds_an_iterator
from stepkit.data.sources.generators import Generators, States, changes, packed, unpacked
from stepkit.data.sources.loaders import batches_by_index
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
        with self._isolated_rng:
            _notify(source, "on_epoch_begin")
            self.length, self.endless = length_of(source)
            self._iterator: Iterator[Any] = self._from_index(0) if is_indexed(source) else iter(source)
            self._stateful: Any = next(filter(is_stateful, (self._iterator, source)), None)
            self._why_replayed = None if self._stateful is not None else _obstacle(source)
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
        if self._why_replayed:
            raise CannotJump(self._why_replayed)
        # A batch that was drawn before the last step may not come again, if the source reads the model.
        known = self._queue[0] if self._queue else self._last_used if self._reading.prefetch != 0 else None
        with self._isolated_rng:
            place = known.place if known else self._place()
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

    def release(self) -> None:
        """An iterator of the user's is only let go of: it may be read again."""
        if isinstance(self._iterator, Generator) and is_indexed(self._source):
            self._iterator.close()
        self._iterator = iter(())

    def close(self, drawn_by_its_end: bytes = b"") -> None:
        with self._isolated_rng:
            self.release()
            if self._generators is None:
                _notify(self._source, "on_epoch_end")
                return
            self._generators.write(unpacked(drawn_by_its_end))
            before = self._generators.read()
            _notify(self._source, "on_epoch_end")
            lasting = self._generators.own | changes(self._generators.read(), before).keys()
            drawn = changes(before, self._first_drawn)
            self.drawn_by_its_end = packed({name: state for name, state in drawn.items() if name in lasting})

    def _loading(self) -> IsolatedRng:
        return self._isolated_rng

    def _next(self) -> Loaded | None:
        place = self._place()
        if (batch := next(self._iterator, _END)) is _END:
            self._is_spent = True
            return None
        loaded = Loaded.of(on_host(batch, copy=True), place)  # The source may fill the same buffer again.
        self._count += 1
        self._is_spent = self._count == self.length and is_indexed(self._source)
        return loaded

    def _place(self) -> _Place | None:
        if self._generators is None:
            return None
        state = None if self._stateful is None else [copy.deepcopy(self._stateful.get_state())]
        return _Place(self._count, self._generators.read(), state)

    def _from_index(self, first: int) -> Generator[Any, None, None]:
        return batches_by_index(self._source, first, self.length, self._seed, in_turn=self._reading.prefetch == 0)


def pass_over(source: Any, passes: Iterable[tuple[int, bytes]]) -> None:
    """Does to a source all that whole passes do, but load. Each is its seed and what it had drawn by its end."""
    generators, is_iterated = Generators(source), not is_indexed(source)
    with keeping_global_randomness():
        for seed, drawn_by_its_end in passes:
            seed_globals(seed, "iterate")
            _notify(source, "on_epoch_begin")
            if is_iterated:
                iter(source)  # It may count its passes.
            generators.write(unpacked(drawn_by_its_end))
            _notify(source, "on_epoch_end")


def is_indexed(source: Any) -> bool:
    """Whether a pass is `source[0]`, `source[1]` and so on."""
    if isinstance(source, keras.utils.PyDataset):
        plain = getattr(keras.utils.PyDataset, "__iter__", None)
        return getattr(source, "workers", 1) > 1 or getattr(type(source), "__iter__", None) is plain
    has_items = isinstance(source, Sized) and hasattr(source, "__getitem__")
    return type(source) in (list, tuple) or (has_items and not isinstance(source, Iterable))


def length_of(source: Any) -> tuple[int | None, bool]:
    """The number of batches if it is known, and whether the source is known to be endless."""
    try:
        if isinstance(source, keras.utils.PyDataset):
            return source.num_batches, source.num_batches is None
        return len(source), False
    except NotImplementedError:  # Keras takes a PyDataset with no length as endless.
        return None, isinstance(source, keras.utils.PyDataset)
    except TypeError:
        return None, isinstance(source, itertools.count | itertools.cycle)


def _obstacle(source: Any) -> str | None:
    if not is_indexed(source):
        return "it has no index, and its iterator has no get_state and set_state"
    return "it holds an iterator, and has no get_state and set_state" if holds_an_iterator(source) else None


def _notify(source: Any, event: str) -> None:
    if callable(listener := getattr(source, event, None)):
        listener()
