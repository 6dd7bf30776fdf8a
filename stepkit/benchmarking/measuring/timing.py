"""Times or profiles one setting, in the child process that it has to itself."""

import dataclasses
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import tensorflow as tf

from stepkit.base.options import Options
from stepkit.benchmarking.measuring import parts
from stepkit.children.child import Report
from stepkit.children.setting import Setting
from stepkit.data.sources.cached import CachedPass
from stepkit.distribute.replicas import row_count
from stepkit.driver.running import open_job
from stepkit.driver.startup.start import Start, start
from stepkit.driver.timing import CallSizer
from stepkit.plans.plan import Plan
from stepkit.training.resolving import resolve

_WARM_CALLS = 6  # Enough for a call to reach its full length.
_TWINS_TURN = 1 / 3  # Of the real step's.
_LEAD_IN = 1 / 5  # Of a turn.


@dataclass(frozen=True)
class Ready:
    devices: str
    replicas: int
    threads: int
    precision: str
    examples_per_step: float
    compile_seconds: float  # From building the step to the end of its first call.
    warmup_seconds: float
    is_compiled_model: bool
    why_no_time_shares: str | None = None


@dataclass(frozen=True)
class Timing:
    steps_per_second: float
    peak_host_bytes: int
    peak_gpu_bytes: int | None
    without: dict[str, float] = field(default_factory=dict)  # Steps a second without that part and those before it.
    waiting: float = 0.0  # The share of the time in which no step ran, for want of a batch.
    has_one_shape: bool = True


def time_setting(report: Report, setting: Setting, seconds: float) -> None:
    """Reports `Ready`, and then a `Timing` each turn."""
    with _warmed_up(setting, seconds) as (sizer, batch, ready):
        plan, twins = sizer.plan, {"input": _warm_up(parts.without_input(sizer.plan, batch), seconds * _TWINS_TURN)}
        before = peak_bytes()
        try:
            twins |= _without_updates(plan, batch, seconds * _TWINS_TURN)
        except Exception as error:  # The setting itself works, and keeps its speed.
            ready = dataclasses.replace(ready, why_no_time_shares=str(error) or repr(error))
        # Their graphs are no part of a run.
        host_extra, gpu_extra = ((now or 0) - (then or 0) for now, then in zip(peak_bytes(), before, strict=True))
        report(ready)
        while True:
            if untimed := lead_in(seconds, sizer.steps_per_second or 0):
                _speed(sizer, untimed)
            speed, waiting = _speed(sizer, seconds - untimed)
            without = {name: _speed(twin, seconds * _TWINS_TURN)[0] for name, twin in twins.items()}
            host, gpu = peak_bytes()
            report(
                Timing(speed, host - host_extra, gpu and gpu - gpu_extra, without, waiting, parts.has_one_shape(plan))
            )


def write_profile(report: Report, setting: Setting, seconds: float, folder: Path) -> None:
    with _warmed_up(setting, seconds) as (sizer, _, _):
        steps = max(1, min(20, int((sizer.steps_per_second or 0) * seconds)))
        with tf.profiler.experimental.Profile(str(folder)):
            for number in range(steps):
                with tf.profiler.experimental.Trace("train", step_num=number, _r=1):
                    sizer.advance(1)
        report(sizer.plan.done)


@contextmanager
def started_alone(setting: Setting) -> Iterator[Start]:
    """With no evaluation, hooks or folder."""
    recipe = dataclasses.replace(setting.recipe(), eval_data=None, hooks=())
    with open_job(resolve(recipe), without_a_run(recipe.options)) as job:
        yield start(job)


def without_a_run(options: Options) -> Options:
    return dataclasses.replace(options, run_dir=None, init_from=None, restore=None, steps=options.steps or 10**9)


def lead_in(seconds: float, steps_per_second: float) -> float:
    """The first seconds of a turn do not count: they use up the batches that were loaded between the turns."""
    return seconds * _LEAD_IN if seconds * _LEAD_IN * steps_per_second >= 1 else 0.0


def peak_bytes() -> tuple[int, int | None]:
    """Of this process, and of its fullest GPU."""
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    gpus = tf.config.list_logical_devices("GPU")
    return host, max((tf.config.experimental.get_memory_info(each.name)["peak"] for each in gpus), default=None)


@contextmanager
def _warmed_up(setting: Setting, seconds: float) -> Iterator[tuple[CallSizer, CachedPass, Ready]]:
    with started_alone(setting) as started:
        plan, metadata = started.runner.training, started.metadata
        current, sizer = plan.stream.upcoming(), CallSizer(plan)
        batch = CachedPass(current)  # The first, since a later one may be short.
        examples = current.examples / current.length if current.examples and current.length else None
        began = time.perf_counter()
        sizer.advance()
        compiled = time.perf_counter()
        _warm_up(sizer, seconds)
        ready = Ready(
            devices=metadata["devices"],
            replicas=plan.task.setup.strategy.num_replicas_in_sync,
            threads=metadata["threads"],
            precision=metadata["precision"],
            examples_per_step=examples or int(row_count(batch.peek())),
            compile_seconds=started.build_seconds + compiled - began,
            warmup_seconds=time.perf_counter() - compiled,
            is_compiled_model=started.runner.record.is_compiled_model,
        )
        yield sizer, batch, ready


def _without_updates(plan: Plan, batch: CachedPass, seconds: float) -> dict[str, CallSizer]:
    setup, twins = plan.task.setup, {}
    counts = [int(each.iterations.numpy()) for each in setup.inventory.optimizers.values()]
    if counts:
        twins["optimizer"] = _warm_up(parts.without_optimizer(plan, batch), seconds)
    if counts != [int(each.iterations.numpy()) for each in setup.inventory.optimizers.values()]:
        raise RuntimeError("the update is in a tf.function outside the step, where it cannot be left out")
    if setup.strategy.num_replicas_in_sync > 1:
        twins["all_reduce"] = _warm_up(parts.without_optimizer(plan, batch, all_reduces=False), seconds)
    return twins


def _warm_up(sizer: CallSizer, seconds: float) -> CallSizer:
    began = time.perf_counter()
    for call in range(_WARM_CALLS):
        if call < 2 or time.perf_counter() - began < seconds:
            sizer.advance()
    return sizer


def _speed(sizer: CallSizer, seconds: float) -> tuple[float, float]:
    """Steps a second, and the share of waiting. A call that meets a new shape is left out, since it traces."""
    plan, steps, spent, waited = sizer.plan, 0, 0.0, 0.0
    while spent < seconds:
        began, traces, waited_before = time.perf_counter(), plan.traces, plan.waited
        done = sizer.advance(max(1, round((sizer.steps_per_second or 0) * seconds)))
        if plan.traces == traces:
            steps, spent = steps + done, spent + time.perf_counter() - began
            waited += plan.waited - waited_before
    return steps / spent, min(1.0, waited / spent)
