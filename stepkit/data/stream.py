"""A place in the data, which moves on from pass to pass."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stepkit.base.errors import StepkitError
from stepkit.compat.global_rng import derive_seed
from stepkit.data.batches import fingerprint
from stepkit.data.passes import Pass
from stepkit.data.sources.opening import EachPass, checked_source, is_single_use, open_pass, passes_are_independent
from stepkit.distribute.replicas import ReplicaRange

_REPLAY_STRIDE = 16


@dataclass(frozen=True)
class Position:
    passes: int = 0  # Before the current one.
    offset: int = 0  # Batches used of the current one.
    ended: bool = False
    fingerprint: str | None = None  # Of the batch found there, unless the source failed.


class Stream:
    def __init__(
        self, source: Any, seed: int, replica_range: ReplicaRange | None = None, *, for_training: bool
    ) -> None:
        self.name = "The training data" if for_training else "The evaluation data"
        self._source = checked_source(source, self.name)
        self._replica_range = replica_range or ReplicaRange()
        self._seed = seed
        self._for_training = for_training
        self._passes = 0
        self._pass: Pass | None = None
        self._was_read = False
        self._sought: Position | None = None
        self.passes_are_independent = passes_are_independent(source)

    @property
    def current(self) -> Pass:
        """The pass that the stream is in, which may have ended."""
        return self._pass or self._open(self._passes)

    def upcoming(self) -> Pass:
        """The pass that holds the next batch."""
        current = self.current
        if current.ended and current.fault.error is None:
            with current.fault.deferred():
                return self._open(self._passes + 1)
        current.fault.raise_if_any()
        return current

    def moved(self, batches: int) -> None:
        """Then it raises what the source has raised meanwhile."""
        current = self.current
        current.offset += batches
        if current.ended:
            with current.fault.deferred():
                current.close()
        current.fault.raise_if_any()

    @contextmanager
    def holding_back_its_fault(self) -> Iterator[None]:
        """What the source raises inside stays in `current.fault`. Any other error passes."""
        try:
            yield
        except BaseException as error:
            if error is not self.current.fault.error:
                raise

    def rewind(self) -> None:
        """Back to the first batch, for the next evaluation."""
        if self._pass is not None and not self._pass.ended:
            self._pass.close()
        self._pass = None

    def stand_in(self) -> "Stream":
        return Stream(self.current.stand_in(), self._seed, for_training=True)

    def replay_evaluations(self, count: int, batches: int | None) -> Iterator[int]:
        """A source that shuffles by itself must be read as often as the run has read it. Yields like `seek`."""
        if self.passes_are_independent or not count:
            return
        first = self.position()
        for done in range(count):
            if done == 1 and self.position() == first:  # It starts alike each time.
                return
            yield from self._skip(batches or sys.maxsize)
            self.rewind()

    def require_an_end(self, fix: str) -> None:
        if self.current.endless:
            raise StepkitError(f"{self.name} is endless. {fix}")
        if is_single_use(self._source):
            raise StepkitError(
                f"{self.name} is a generator or an iterator: it is spent after one pass, and may be endless. "
                f"Wrap the function that makes it in stepkit.EachPass(lambda seed: ...). If it is endless: {fix}"
            )

    def position(self) -> Position:
        current, mark = self.current, None
        if current.fault.error is None:
            with self.holding_back_its_fault():  # A batch that cannot be loaded must not cost the save.
                mark = fingerprint(current.peek())
        return Position(self._passes, current.offset, current.ended, mark)

    def seek(self, target: Position) -> Iterator[int]:
        """Moves a new stream to `target`. It yields the number of batches replayed, again and again."""
        self._sought = target
        if target.ended and isinstance(self._source, EachPass):
            self._open(target.passes + 1)
            return
        if self.passes_are_independent:
            self._open(target.passes)
        while self._passes < target.passes:
            yield from self._skip(sys.maxsize)
            self._open(self._passes + 1)
        yield from self._skip(sys.maxsize if target.ended and not self.current.endless else target.offset)

    def is_at(self, target: Position) -> bool:
        place = (self._passes, self.current.offset)
        if place == (target.passes + 1, 0):
            return True
        return place == (target.passes, target.offset) if target.fingerprint is None else self.position() == target

    @property
    def has_turned_out_ended(self) -> bool:
        """After `seek`. A source that failed could not tell whether the batch before was its last."""
        target = self._sought
        return target is not None and target.fingerprint is None and self.current.ended and self.is_at(target)

    def _skip(self, batches: int) -> Iterator[int]:
        while batches and not self.current.ended:
            skipped = self.current.skip(batches if self.current.skips_freely else min(batches, _REPLAY_STRIDE))
            self.moved(skipped)
            batches -= skipped
            yield skipped

    def _open(self, number: int) -> Pass:
        seed = derive_seed(self._seed, "training" if self._for_training else "evaluation", number)
        opened = open_pass(self._source, seed, self._replica_range, repeat=self._for_training, after=self._pass)
        if opened.ended:
            raise StepkitError(self._why_empty())
        self._pass, self._passes, self._was_read = opened, number, True
        return opened

    def _why_empty(self) -> str:
        if self._was_read or is_single_use(self._source):
            return (
                f"{self.name} has no batches left: it seems to read a generator that is spent. Make a new one for "
                "each pass, as in stepkit.EachPass(lambda seed: make_batches(seed))."
            )
        return f"{self.name} has no batches. Check its files and filters, and that drop_remainder leaves a batch."
