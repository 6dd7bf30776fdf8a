"""One pass over some data, and the feeds through which it hands batches to a graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepkit.data.batches import DeviceFeed, StackedFeed, spec_of
from stepkit.data.fault import Fault
from stepkit.distribute.replicas import ReplicaRange

Mark = dict[str, Any]  # What brings a new pass to the batch at `mark["index"]`. A checkpoint can hold it.


class CannotJump(Exception):
    """The data has to be replayed. The message is the reason, as a clause."""


@dataclass(frozen=True)
class Reading:
    """How a stream reads its source."""

    replica_range: ReplicaRange = field(default_factory=ReplicaRange)
    prefetch: int | None = None
    is_saved: bool = False  # Its passes keep marks.

    @property
    def is_on_workers(self) -> bool:
        return self.replica_range.span < self.replica_range.count


class Ahead(NamedTuple):
    """How far a pass may load while steps run."""

    feed: int  # The batches that the next feed will be asked for.
    most: int
    seconds_left: Callable[[], float]


@dataclass
class IteratorFeed:
    """A tf.data iterator that a graph reads by itself. It is one batch ahead, to see the end of a pass."""

    spec: Any  # Of one batch.
    iterator: Any  # Of (index in the pass, batch).
    batch: Any  # The next one to train on.
    index: int  # Its index: 0 once the next pass has begun, and -1 if there is none.
    fault: Fault = field(default_factory=Fault)
    waited: float = 0.0  # Seconds that the last call has spent on the iterator.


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
        self.drawn_by_its_end = b""  # After `close`: the random states that `on_epoch_end` went on from.

    @property
    @abstractmethod
    def ended(self) -> bool:
        """True as soon as the last batch is used. With a `prefetch` of 0, it may take a `look` to tell."""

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
        """A source for trials, which feeds like this one and uses none of it. None if one batch will do."""
        return None

    def look(self) -> None:  # noqa: B027
        """Loads the next batch, or finds that there is none."""

    def moved(self) -> None:  # noqa: B027
        """Called when `offset` has grown."""

    def gains_from_overlap(self, batches: int) -> bool:
        """Whether it has enough to load meanwhile, if that many batches may follow those of the last feed."""
        return False

    def load_ahead(self, ahead: Ahead) -> None:  # noqa: B027
        """Uses the time in which steps run."""

    def mark(self, *, is_last: bool = False) -> Mark:
        """Of the next batch, or of one before it. The run's last is worth more time. It may raise `CannotJump`."""
        return {"index": self.offset}

    def jump(self, mark: Mark) -> bool:
        """Goes to that batch without making those before it, and says whether it is the one that was marked."""
        self.offset = mark["index"]
        return True

    def latest_draws(self) -> Mark | None:
        """Of the source's own generators, which evaluation data, a hook or the step may share."""
        return None

    def generators_in_use(self) -> set[object]:
        """The identities of those that have moved since it began to load its latest batch."""
        return set()

    def catch_up(self, latest: Mark) -> None:  # noqa: B027
        """Sets them to `latest_draws`, once it is at the place where those were read."""

    def release(self) -> None:  # noqa: B027
        """Ends its threads and processes, when the run ends within it."""

    def close(self, drawn_by_its_end: bytes = b"") -> None:  # noqa: B027
        """Called once, when the pass is left. With the states of an earlier start, as if it had been read as then."""
