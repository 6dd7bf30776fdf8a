"""A second plan of the same kind, which repeats single steps for an observer and leaves the run's own graphs alone."""

import dataclasses
from typing import Any

from stepkit.data.sources.nothing import NoData
from stepkit.data.stream import Stream
from stepkit.optimize.monitoring.observing import Observer
from stepkit.plans.plan import Plan
from stepkit.plans.tracing.task import Task
from stepkit.plans.xla.compiled import XlaPlan


class Understudy:
    def __init__(self, plan: Plan, observer: Observer) -> None:
        setup = dataclasses.replace(plan.task.setup, is_saved=False)
        self.task = Task(setup, "train", plan.task.record.train)
        self.task.observer = observer
        self._counters = plan.task.counters
        kind = XlaPlan if isinstance(plan, XlaPlan) else type(plan)  # XLA draws other numbers than the rest.
        self._plan = kind(self.task, self._stream_of(None))
        self.task.gets_own_rows = plan.task.gets_own_rows
        if isinstance(self._plan, XlaPlan):
            self._plan.may_fall_back = self._plan.has_checked = True

    def run(self, batch: Any, done: int) -> None:
        """The step that follows `done` steps. The caller undoes it."""
        self._plan.stream, self._plan.done = self._stream_of(batch), done
        with self.task.counters.repeating(self._counters):
            self._plan.advance(1)

    def forget(self) -> None:
        self._plan.forget()

    def _stream_of(self, batch: Any) -> Stream:
        return Stream(NoData() if batch is None else [batch], self.task.setup.seed, for_training=True)
