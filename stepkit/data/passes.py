"""One pass over some data, and the feeds through which it hands batches to a graph."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from stepkit.data.batches import DeviceFeed, StackedFeed, spec_of
from stepkit.data.fault import Fault


@dataclass
class IteratorFeed:
    """A tf.data iterator that a graph reads by itself. It is one batch ahead, to see the end of a pass."""

    spec: Any  # Of one batch.
    iterator: Any  # Of (index in the pass, batch).
    batch: Any  # The next one to train on.
    index: int  # Its index: 0 once the next pass has begun, and -1 if there is none.
    fault: Fault = field(default_factory=Fault)


class Pass(ABC):
    length: int | None = None  # In batches, where that is known.
    examples: int | None = None
    endless = False
    fits_on_device = False  # It gives a `device_feed`.
    skips_freely = False  # Without making the batches.
    holds_own_rows = False  # Its batches are this worker's part of the global ones.

    def __init__(self) -> None:
        self.offset = 0  # Batches used.
        self.fault = Fault()  # `feed` and `skip` stop at one, and the stream raises it once it has moved.

    @property
    @abstractmethod
    def ended(self) -> bool:
        """True as soon as the last batch is used."""

    @abstractmethod
    def peek(self) -> Any:
        """The next batch. Once the pass has ended, some batch that marks that place in the data."""

    def spec(self) -> Any:
        return spec_of(self.peek())

    @abstractmethod
    def feed(self, limit: int) -> StackedFeed | IteratorFeed:
        """Up to `limit` batches for a graph to run on. The caller then adds to `offset`."""

    @abstractmethod
    def skip(self, limit: int) -> int:
        """Drops up to `limit` batches, and says how many. The caller then adds to `offset`."""

    def device_feed(self, limit: int) -> DeviceFeed | None:
        """Like `feed`, from data that stays on the device. None where a batch has to be fed."""
        return None

    def stand_in(self) -> Any:
        """A source for trials, which feeds like this one and uses none of it. None if the shapes may vary."""
        return None

    def close(self) -> None:  # noqa: B027
        """Called once, when the pass is left."""
