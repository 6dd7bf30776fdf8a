"""What every plan offers the driver."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from stepkit.data.specs import Specs
from stepkit.data.stream import Stream
from stepkit.plans.background import Background
from stepkit.plans.tracing.task import Task


class Plan(ABC):
    """Runs a task over a stream. How the steps are cut into calls of `advance` never changes their bits."""

    name: str

    def __init__(self, task: Task, stream: Stream) -> None:
        self.task = task
        self.stream = stream
        task.gets_own_rows = stream.holds_own_rows
        self.specs = Specs()
        self.done = 0  # Steps so far. It seeds the draws and answers `every`.
        self.traces = 0  # How often a call has had to trace.
        self.is_cold = True  # No step has run since the step last changed.
        self.waited = 0.0  # Seconds in which no step ran, for want of a batch.
        self.horizon = 0  # The step after which the user's code runs next, and may change the source.
        self._background = Background()

    def advance(self, n: int) -> int:
        """Runs `n` steps, or fewer if the pass ends first, and says how many.

        Meanwhile it loads the batches of later steps, as far as `horizon`.
        If the source raises, `done`, the sums and the stream stand after the last step that it had a batch for.
        """
        start, self.horizon = self.done, max(self.horizon, self.done + n)
        with self._loading():
            current = self.stream.upcoming()
        try:
            while (left := start + n - self.done) > 0 and not current.ended:
                steps = self._run_some(left)
                self.done += steps
                with self._loading():
                    self.stream.moved(steps, before_closing=self._background.wait)
                    if self.stream.reads_the_model and steps < left:
                        self.stream.look()
                    if not current.ended:
                        self._load_ahead(left - steps, n)
        finally:
            self._background.wait()
        self.is_cold = False
        return self.done - start

    def wait(self) -> None:
        """Until the devices have done all steps. Call it before a clock is read."""
        self.task.sums.totals.numpy()
        if tf.config.get_visible_devices("GPU"):
            tf.test.experimental.sync_devices()

    @abstractmethod
    def build(self, *, thoroughly: bool = False) -> None:
        """Makes the step create its variables, with no update, no moved statistic and no lost batch.

        A plan may put off those that the first step can make as well, unless it is to work `thoroughly`.
        """

    def forget(self) -> None:
        """Drops whatever has frozen the step's Python attributes."""
        self.is_cold = True

    @abstractmethod
    def _run_some(self, limit: int) -> int: ...

    def _load_ahead(self, left: int, n: int) -> None:  # noqa: B027
        """While the latest feed runs, with `left` of the call's `n` steps yet to be fed."""

    @contextmanager
    def _loading(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.waited += max(0.0, time.perf_counter() - max(began, self._background.idle_since))
