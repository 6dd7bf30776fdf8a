"""Passes over batches that Python code makes: a `PyDataset`, a list, any iterable."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import keras
import numpy as np

from stepkit.compat.global_rng import IsolatedRng
from stepkit.data.batches import FEED_BYTES, StackedFeed, components, on_host, spec_of
from stepkit.data.passes import Pass

_END = object()


class IterablePass(Pass):
    """Stays one batch ahead, to see the end. Its code draws from random states that belong to the pass."""

    def __init__(self, source: Any, seed: int) -> None:
        super().__init__()
        self._source = source
        self._isolated_rng = IsolatedRng(seed, "iterate")
        self._next: Any = None
        self._ended = False
        with self._isolated_rng:
            self._notify("on_epoch_begin")
            self.length, self.endless = _length(source)
            self._batches = _batches(source, self.length)
            self._pull()
        self.fault.raise_if_any()

    @property
    def ended(self) -> bool:
        return self._ended

    def peek(self) -> Any:
        return self._next

    def feed(self, limit: int) -> StackedFeed:
        spec, first = spec_of(self._next), _arrays(self._next)
        limit = min(limit, FEED_BYTES // max(1, sum(each.nbytes for each in first)))
        shapes, taken = [each.shape for each in first], [first]
        with self._isolated_rng:
            self._pull()
            while len(taken) < limit and self._has_more() and spec_of(self._next) == spec:
                arrays = _arrays(self._next)
                if [each.shape for each in arrays] != shapes:  # Ragged batches of one spec.
                    break
                taken.append(arrays)
                self._pull()
        return StackedFeed(spec, [np.stack(each) for each in zip(*taken, strict=True)], len(taken))

    def skip(self, limit: int) -> int:
        count = 0
        with self._isolated_rng:
            while count < limit and self._has_more():
                self._pull()
                count += 1
        return count

    def close(self) -> None:
        with self._isolated_rng:
            self._batches.close()
            self._notify("on_epoch_end")

    def _has_more(self) -> bool:
        return not self._ended and self.fault.error is None

    def _pull(self) -> None:
        with self.fault.deferred():
            batch = next(self._batches, _END)
            self._ended = batch is _END
            if not self._ended:
                self._next = on_host(batch, copy=True)  # The source may fill the same buffer again.

    def _notify(self, event: str) -> None:
        if callable(listener := getattr(self._source, event, None)):
            listener()


def is_indexed(source: Any) -> bool:
    return isinstance(source, Sized) and hasattr(source, "__getitem__") and not isinstance(source, Iterable)


def _arrays(batch: Any) -> list[np.ndarray]:
    return [np.asarray(each) for each in components(batch)]


def _length(source: Any) -> tuple[int | None, bool]:
    """The number of batches if it is known, and whether the source is known to be endless."""
    try:
        if isinstance(source, keras.utils.PyDataset):
            return source.num_batches, source.num_batches is None
        return len(source), False
    except NotImplementedError:  # Keras takes a PyDataset with no length as endless.
        return None, isinstance(source, keras.utils.PyDataset)
    except TypeError:
        return None, isinstance(source, itertools.count | itertools.cycle)


def _batches(source: Any, length: int | None) -> Generator[Any, None, None]:
    indices = itertools.count() if length is None else range(length)
    if isinstance(source, keras.utils.PyDataset) and getattr(source, "workers", 1) > 1:
        yield from _loaded_in_threads(source, indices)
    elif is_indexed(source):
        yield from (source[index] for index in indices)
    else:
        # `yield from` would close a generator of the user's along with this one.
        for batch in source:  # noqa: UP028
            yield batch


def _loaded_in_threads(source: keras.utils.PyDataset, indices: Iterable[int]) -> Iterator[Any]:
    with ThreadPoolExecutor(source.workers) as pool:
        loading: deque[Future[Any]] = deque()
        for index in indices:
            loading.append(pool.submit(source.__getitem__, index))
            if len(loading) > max(source.workers, source.max_queue_size):
                yield loading.popleft().result()
        yield from (each.result() for each in loading)
