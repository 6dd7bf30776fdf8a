"""One evaluation: every batch once, with averaged weights, and no trace left in the step."""

import time
from contextlib import nullcontext

from stepkit.base.epoch import Values
from stepkit.driver.epoch.batch_events import BatchEvents
from stepkit.driver.job import Job
from stepkit.driver.timing import CallSizer
from stepkit.plans.plan import Plan
from stepkit.report.displays.display import Activity
from stepkit.step.state.averaging import averaged_weights

_GRACE_SECONDS = 0.5  # An evaluation that ends this soon is not given up for a signal.
EVAL_STEPS_FIX = "Set eval_steps to the number of batches to evaluate."


class Evaluation:
    def __init__(self, job: Job, plan: Plan) -> None:
        self._plan = plan
        self._sizer = CallSizer(plan)
        self._steps = job.options.eval_steps
        self._display = job.reporter.display
        self._interrupts = job.interrupts
        self._coordinator = job.coordinator
        self._listener = job.parts.listener
        self._batches = BatchEvents(self._listener, "evaluate")

    def run(self) -> Values | None:
        """The values, or None if a signal cut it short."""
        plan, listener = self._plan, self._listener
        listener.on_evaluation_start()
        with nullcontext() if listener.evaluates_in_place else averaged_weights(plan.task.setup.inventory):
            plan.done = 0
            plan.task.reset()
            if not self._go_through_batches():
                return None
            values = plan.task.read()
        plan.stream.rewind()
        listener.on_evaluation_end(values)
        return values

    def _go_through_batches(self) -> bool:
        plan, grace_ends, is_last = self._plan, time.monotonic() + _GRACE_SECONDS, False
        if plan.stream.reads_the_model and self._steps is None:
            plan.stream.upcoming()
            plan.stream.require_an_end(EVAL_STEPS_FIX)
        while not is_last:
            if self._interrupts.signal() and self._coordinator.from_chief("the clock", time.monotonic() > grace_ends):
                return False
            self._sizer.advance(self._steps and self._steps - plan.done, self._batches.before_call(plan.done))
            if plan.done != self._steps:
                plan.stream.find_the_end()
            ended = plan.stream.current.ended
            is_last = self._batches.after_call(
                plan.done, is_last=ended or plan.done == self._steps, pass_has_ended=ended
            )
            self._show()
        return True

    def _show(self) -> None:
        if self._display.wants_activity():
            total = min(filter(None, [self._steps, self._plan.stream.current.length]), default=None)
            speed, waiting = self._sizer.steps_per_second, self._sizer.waiting
            self._display.activity(Activity("evaluating", self._plan.done, total, speed, waiting=waiting))


def as_validation(values: Values) -> Values:
    """Named `val_<name>`, with no second prefix."""
    return {
        name if name.startswith("val_") and name[4:] not in values else f"val_{name}": value
        for name, value in values.items()
    }
