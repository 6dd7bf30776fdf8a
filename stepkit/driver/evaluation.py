"""One evaluation: every batch once, with averaged weights, and no trace left in the step."""

import time

from stepkit.base.epoch import Values
from stepkit.driver.job import Job
from stepkit.driver.timing import CallSizer
from stepkit.plans.plan import Plan
from stepkit.report.display import Activity
from stepkit.step.state.averaging import averaged_weights

_GRACE_SECONDS = 0.5  # An evaluation that ends this soon is not given up for a signal.


class Evaluation:
    def __init__(self, job: Job, plan: Plan) -> None:
        self._plan = plan
        self._sizer = CallSizer(plan)
        self._steps = job.options.eval_steps
        self._display = job.reporter.display
        self._interrupts = job.interrupts
        self._coordinator = job.coordinator

    def run(self) -> Values | None:
        """The values as `val_<name>`, or None if a signal cut it short."""
        plan, grace_ends = self._plan, time.monotonic() + _GRACE_SECONDS
        plan.done = 0
        with averaged_weights(plan.task.setup.inventory):
            plan.task.reset()
            while not (plan.done == self._steps or plan.stream.current.ended):
                if self._interrupts.signal() and self._coordinator.from_chief(
                    "the clock", time.monotonic() > grace_ends
                ):
                    return None
                self._sizer.advance(self._steps and self._steps - plan.done)
                self._show()
            values = plan.task.read()
        plan.stream.rewind()
        return {
            name if name.startswith("val_") and name[4:] not in values else f"val_{name}": value
            for name, value in values.items()
        }

    def _show(self) -> None:
        if self._display.wants_activity():
            total = min(filter(None, [self._steps, self._plan.stream.current.length]), default=None)
            self._display.activity(Activity("evaluating", self._plan.done, total, self._sizer.steps_per_second))
