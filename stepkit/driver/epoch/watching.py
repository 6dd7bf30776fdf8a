"""`watch`: has the optimizers measured without changing a bit of the run, and sends histograms to the records."""

import itertools

from stepkit.base.epoch import Values
from stepkit.base.typed.spans import parse_interval
from stepkit.driver.job import Job
from stepkit.driver.step_runner import StepRunner
from stepkit.plans.xla.compiled import XlaPlan
from stepkit.plans.xla.understudy import Understudy
from stepkit.step.state.inventory import snapshot_of

_FIRST_STEPS = 20  # Under XLA all of these are measured,
_LEAST_STRIDE, _SAMPLES_AN_EPOCH = 64, 8  # and then a sample.
_HISTOGRAM_STEPS = 100  # The least between two within an epoch.


class Watch:
    """This one measures nothing."""

    def before_call(self) -> int | None:
        """Gives the most steps that the call may take."""
        return None

    def values(self) -> Values:
        return {}

    def write_histograms(self, *, is_within_epoch: bool = False) -> None:
        pass


class _EachStep(Watch):
    """The measuring is part of the step. With no compiler, an op rounds alike whoever else reads its result."""

    def __init__(self, job: Job, runner: StepRunner) -> None:
        self._records, self._plan, self._gauges = job.reporter.records, runner.training, runner.gauges
        self._gauges.keeps_gradients = job.is_saved
        self._drawn_at = self._plan.done
        self._attach()

    def values(self) -> Values:
        return self._gauges.read()

    def write_histograms(self, *, is_within_epoch: bool = False) -> None:
        done = self._plan.done
        is_due = not is_within_epoch or done // _HISTOGRAM_STEPS > self._drawn_at // _HISTOGRAM_STEPS
        if is_due and self._records is not None:
            self._records.histograms(self._gauges.tensors(), done)
            self._drawn_at = done

    def _attach(self) -> None:
        plan = self._plan
        plan.task.observer = self._gauges.measuring
        plan.forget()
        if plan.name != "eager":
            done, plan.done = plan.done, 0  # What Python draws in a trace must be what it drew in the first.
            with plan.task.counters.repeating(plan.task.counters):
                plan.build()
            plan.done = done


class _Sampled(_EachStep):
    """XLA fuses ops by who reads them, and then rounds otherwise. So a copy runs some steps first, and is undone."""

    _plan: XlaPlan

    def __init__(self, job: Job, runner: StepRunner) -> None:
        super().__init__(job, runner)
        epoch = job.options.steps_per_epoch or self._plan.stream.length or 0
        spans = (epoch and 1 + epoch // _SAMPLES_AN_EPOCH, parse_interval("log_every", job.options.log_every).steps)
        self._stride = min(filter(None, spans), default=0)

    def before_call(self) -> int | None:
        plan = self._plan
        if plan.is_cold:
            self._understudy.forget()
        if self._next_after(plan.done) == plan.done + 1:
            batch, inventory = plan.stream.upcoming().peek(), plan.task.setup.inventory
            variables = [*inventory.distinct_variables(), *plan.first_trace().variables.values()]
            undo = snapshot_of(variables, inventory.tables.values())  # In memory, since it is taken so often.
            try:
                self._understudy.run(batch, plan.done)
            finally:
                undo()
        return self._next_after(plan.done + 1) - plan.done - 1

    def _attach(self) -> None:
        self._understudy = Understudy(self._plan, self._gauges.measuring)

    def _next_after(self, step: int) -> int:
        """In each stride, the first step that is due for each period of `every`, and the first that is for none."""
        if step < _FIRST_STEPS:
            return step + 1
        periods = [each for each in self._plan.first_trace().periods if each > 1]
        stride = max(self._stride, _LEAST_STRIDE * (1 + len(periods)))
        starts = (step // stride * stride, (step // stride + 1) * stride)
        return min(each for start in starts for each in _one_of_each_kind(start, periods) if each > step)


def _one_of_each_kind(after: int, periods: list[int]) -> list[int]:
    plain = next(step for step in itertools.count(after + 1) if all(step % each for each in periods))
    return [plain, *((after // each + 1) * each for each in periods)]


def open_watch(job: Job, runner: StepRunner) -> Watch:
    """Once the plan is settled, since trials share their traces with XLA."""
    if not job.options.watch:
        runner.gauges.clear()
        return Watch()
    return (_Sampled if isinstance(runner.training, XlaPlan) else _EachStep)(job, runner)
