"""What every plan offers the driver."""

from abc import ABC, abstractmethod

import tensorflow as tf

from stepkit.data.specs import Specs
from stepkit.data.stream import Stream
from stepkit.plans.task import Task


class Plan(ABC):
    """Runs a task over a stream. How the steps are cut into calls of `advance` never changes their bits."""

    name: str

    def __init__(self, task: Task, stream: Stream) -> None:
        self.task = task
        self.stream = stream
        task.gets_own_rows = stream.current.holds_own_rows
        self.specs = Specs()
        self.done = 0  # Steps so far. It seeds the draws and answers `every`.
        self.traces = 0  # How often a call has had to trace.
        self.is_cold = True  # No step has run since the step last changed.

    def advance(self, n: int) -> int:
        """Runs `n` steps, or fewer if the pass ends first, and says how many.

        If the source raises, `done`, the sums and the stream stand after the last step that it had a batch for.
        """
        start, current = self.done, self.stream.upcoming()
        while self.done - start < n and not current.ended:
            steps = self._run_some(n - (self.done - start))
            self.done += steps
            self.stream.moved(steps)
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
