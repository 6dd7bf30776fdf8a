"""Which plan a run takes: the one that was asked for, the one that it had, or the fastest."""

import math

from stepkit.base.spans import parse_duration
from stepkit.distribute.devices import core_count, describe, thread_count
from stepkit.driver.job import Job
from stepkit.driver.progress import Progress, planned_steps
from stepkit.driver.step_runner import StepRunner
from stepkit.plans.compiled import FusedPlan, XlaPlan
from stepkit.plans.graph import GraphPlan
from stepkit.plans.trials import choose

_GUESSED_EPOCH = 200  # Steps, for data that does not tell its length.


def kept_plan(job: Job, progress: Progress, saved_plan: str) -> str:
    """The plan to build with. XLA draws other numbers, so `auto` keeps that of a run, unless it was debugging."""
    if job.options.plan != "auto":
        return job.options.plan
    can_keep = progress.iteration and saved_plan != "eager" and job.strategy.num_replicas_in_sync == 1
    return saved_plan if can_keep else "graph"


def settle_plan(job: Job, runner: StepRunner, progress: Progress) -> str | None:
    """For a step that is built and restored. Gives a remark on the plan that it has then."""
    options, plan, why = job.options, runner.training, None
    if options.plan == "auto" and progress.iteration:
        why = "as before" if isinstance(plan, XlaPlan) else None
    elif options.plan == "auto" and isinstance(plan, GraphPlan):
        steps = planned_steps(options, options.steps_per_epoch or plan.stream.current.length or _GUESSED_EPOCH) or 0
        seconds = parse_duration("max_time", options.max_time) or math.inf
        runner.training, why = choose(plan, steps, seconds, lambda: job.interrupts.signalled is not None)
        if isinstance(runner.training, XlaPlan) and options.threads is None and _has_idle_cores(job):
            why += f"; a large step may gain from --threads {core_count()}"
    elif isinstance(plan, FusedPlan) and not plan.stream.current.fits_on_device:
        why = "it runs as xla, since only numeric Arrays of up to 1 GiB stay on the device"
    if isinstance(runner.training, XlaPlan):
        runner.training.may_fall_back = options.plan == "auto"
    return why


def _has_idle_cores(job: Job) -> bool:
    """XLA runs few ops at once."""
    return describe(job.strategy) == "cpu" and thread_count() < core_count()
