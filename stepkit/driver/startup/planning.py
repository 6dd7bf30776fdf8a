"""Which plan a run takes: the one that was asked for, the one that it had, or the fastest."""

import math
from typing import NamedTuple

from stepkit.base.options import Options
from stepkit.base.typed.spans import parse_duration
from stepkit.driver.job import Job
from stepkit.driver.progress import Progress, planned_steps
from stepkit.driver.step_runner import StepRunner
from stepkit.plans.auto import choose
from stepkit.plans.graph import GraphPlan
from stepkit.plans.trials import Length
from stepkit.plans.xla.compiled import XlaEvaluation, XlaPlan
from stepkit.plans.xla.fused import FusedPlan

_GUESSED_EPOCH = 200  # Steps, for data that does not tell its length.


class Settled(NamedTuple):
    why: str | None = None  # A remark on the plan.
    speed: float | None = None  # Steps a second, if `auto` knows.


def kept_plan(job: Job, progress: Progress, saved_plan: str) -> str:
    """The plan to build with. XLA draws other numbers, so `auto` keeps that of a run, unless it was debugging."""
    if job.options.plan != "auto":
        return job.options.plan
    return saved_plan if progress.iteration and saved_plan != "eager" else "graph"


def settle_plan(job: Job, runner: StepRunner, progress: Progress) -> Settled:
    """For a step that is built and restored."""
    options, plan, settled = job.options, runner.training, Settled()
    if options.plan == "auto" and progress.iteration:
        settled = Settled("as before" if isinstance(plan, XlaPlan) else None)
    elif options.plan == "auto" and isinstance(plan, GraphPlan):
        # Each worker may have a `max_time` of its own.
        steps, seconds = length_of(options, plan.stream.current.length)
        length = Length(steps, min(map(float, job.coordinator.gather("the time limits", str(seconds)))))
        choice = choose(plan, length, lambda: job.interrupts.signal() is not None)
        runner.training, settled = choice.plan, Settled(choice.why, choice.speed)
    elif isinstance(plan, FusedPlan) and job.strategy.num_replicas_in_sync > 1:
        settled = Settled("it runs as xla, since XLA cannot compile a loop over several devices")
    elif isinstance(plan, FusedPlan) and not plan.stream.current.fits_on_device:
        settled = Settled("it runs as xla, since only numeric Arrays of up to 1 GiB stay on the device")
    if isinstance(runner.training, XlaPlan):
        runner.training.may_fall_back = options.plan == "auto"
        if isinstance(runner.evaluation, GraphPlan) and plan.task.setup.rewrites:
            runner.evaluation = XlaEvaluation(runner.evaluation)
    return settled


def length_of(options: Options, batches: int | None) -> Length:
    """Of a run over data with that many batches in a pass."""
    steps = planned_steps(options, options.steps_per_epoch or batches or _GUESSED_EPOCH) or 0
    return Length(steps, parse_duration("max_time", options.max_time) or math.inf)
