"""A place in the data, which moves on from pass to pass."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stepkit.base.errors import StepkitError
from stepkit.compat.global_rng import derive_seed
from stepkit.data.batches import fingerprint
from stepkit.data.passes import Mark, Pass, Reading
from stepkit.data.sources import opening
from stepkit.data.sources.cached import CachedPass
from stepkit.data.sources.nothing import NoData


@dataclass(frozen=True)
class Position:
    passes: int = 0  # Before the current one.
    offset: int = 0  # Batches used of the current one.
    ended: bool = False
    fingerprint: str | None = None  # Of the batch found there, unless the source failed or may read the model.


class Stream:
    def __init__(self, source: Any, seed: int, reading: Reading | None = None, *, for_training: bool) -> None:
        self.name = "The training data" if for_training else "The evaluation data"
        self.source = opening.checked_source(source, self.name)
        self.reading = reading or Reading()
        self.takes_the_step = opening.takes_the_step(self.source)
        if self.takes_the_step and self.reading.prefetch is None:
            self.reading = dataclasses.replace(self.reading, prefetch=0)
        self.step: Any = None  # For a source that takes it.
        self.put_back_source: Callable[[], None] = lambda: None  # As it was before the run read it.
        self.passes_are_independent = opening.passes_are_independent(source)
        self.passes = 0  # Before the current one. Every evaluation is pass 0.
        self.opened: Pass | None = None
        # What a resume needs in order to skip, if the stream is saved.
        self.drawn_by_each_end: list[bytes] = []
        self.first_batches: dict[int, str] = {}  # The fingerprints of a few passes, by how many were closed before.
        self.ends_to_repeat: list[bytes] = []  # What an earlier start had drawn by each end, for a replay.
        self._seed = seed
        self._for_training = for_training
        self._is_closed = self._was_read = False

    @property
    def current(self) -> Pass:
        """The pass that the stream is in, which may have ended."""
        return self.opened or self.open(self.passes)

    @property
    def reads_the_model(self) -> bool:
        """Or may. Then it is not opened before the step is built and restored."""
        return self.reading.prefetch == 0 or self.takes_the_step

    @property
    def length(self) -> int | None:
        is_early = self.reads_the_model and self.opened is None
        return opening.extent_unread(self.source)[0] if is_early else self.current.length

    @property
    def holds_own_rows(self) -> bool:
        return self.reading.is_on_workers and self.current.holds_own_rows

    def upcoming(self) -> Pass:
        """The pass that holds the next batch."""
        current = self.current
        if self.reads_the_model:
            self.look()
        if current.ended and current.fault.error is None:
            with current.fault.deferred():
                return self.open(self.passes + 1)
        current.fault.raise_if_any()
        return current

    def moved(self, batches: int, before_closing: Callable[[], None] = lambda: None) -> None:
        """Then it raises what the source has raised meanwhile."""
        current = self.current
        current.offset += batches
        current.moved()
        if current.ended:
            before_closing()
            with current.fault.deferred():
                self.close()
        current.fault.raise_if_any()

    def look(self) -> None:
        """Draws the next batch, or closes the pass if it has none."""
        self.current.look()
        self.moved(0)

    def find_the_end(self) -> None:
        """Makes `current.ended` true if it is. A source that reads the model has not been asked yet."""
        if self.reads_the_model and self.current.offset >= (self.current.length or 0):
            self.look()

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
        self.close()
        self.opened = None

    def release(self) -> None:
        """Ends the threads and processes of a pass that is left unfinished."""
        if self.opened is not None:
            self.opened.release()

    def stand_in(self) -> "Stream":
        source = self.current.stand_in()
        return Stream(CachedPass(self.current) if source is None else source, self._seed, for_training=True)

    def require_an_end(self, fix: str) -> None:
        if isinstance(self.source, NoData):
            raise StepkitError(f"The recipe has no data, so nothing tells when an epoch ends. {fix}")
        if self._is_endless():
            raise StepkitError(f"{self.name} is endless. {fix}")
        if opening.is_single_use(self.source):
            raise StepkitError(
                f"{self.name} is a generator or an iterator: it is spent after one pass, and may be endless. "
                f"Wrap the function that makes it in stepkit.EachPass(lambda seed: ...). If it is endless: {fix}"
            )

    def position(self) -> Position:
        current, mark = self.current, None
        if current.fault.error is None and not self.reads_the_model:
            with self.holding_back_its_fault():  # A batch that cannot be loaded must not cost the save.
                mark = fingerprint(current.peek())
        return Position(self.passes, current.offset, current.ended, mark)

    def seed_of(self, number: int) -> int:
        return derive_seed(self._seed, "training" if self._for_training else "evaluation", number)

    def open(self, number: int, mark: Mark | None = None) -> Pass:
        """With a `mark` to jump to, it loads nothing that it can help."""
        seed, repeat = self.seed_of(number), self._for_training
        opened = opening.open_pass(self.source, seed, self.reading, repeat=repeat, after=self.opened, step=self.step)
        if mark is None:
            opened.look()
            opened.fault.raise_if_any()
            if opened.ended:
                raise StepkitError(self._why_empty())
            self._note_first_batch(opened)
        self.opened, self.passes, self._was_read, self._is_closed = opened, number, True, False
        return opened

    def close(self, drawn_by_its_end: bytes = b"") -> None:
        if self.opened is not None and not self._is_closed:
            self._is_closed = True
            earlier = self.ends_to_repeat[len(self.drawn_by_each_end) :][:1]
            self.opened.close(drawn_by_its_end or b"".join(earlier))
            if self.reading.is_saved and not self.passes_are_independent:
                self.drawn_by_each_end.append(self.opened.drawn_by_its_end)

    def _is_endless(self) -> bool:
        """As far as that is known. Only an `EachPass` has to be opened for it, which is too early for some."""
        if self.opened is None and not isinstance(self.source, opening.EachPass):
            return opening.extent_unread(self.source)[1]
        return not (self.opened is None and self.reads_the_model) and self.current.endless

    def _note_first_batch(self, opened: Pass) -> None:
        """Of training's first pass, unless each stands alone; and of the last two evaluations."""
        closed = len(self.drawn_by_each_end)
        if self.reading.is_saved and not opened.skips_freely and not (self._for_training and closed):
            self.first_batches[closed] = fingerprint(opened.peek())
            self.first_batches.pop(closed - 2, None)

    def _why_empty(self) -> str:
        if self._was_read or opening.is_single_use(self.source):
            return (
                f"{self.name} has no batches left: it seems to read a generator that is spent. Make a new one for "
                "each pass, as in stepkit.EachPass(lambda seed: make_batches(seed))."
            )
        return f"{self.name} has no batches. Check its files and filters, and that drop_remainder leaves a batch."
