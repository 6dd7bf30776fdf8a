"""Times or profiles one setting, in the child process that it has to itself."""

import dataclasses
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tensorflow as tf

from stepkit.base.options import Options
from stepkit.children.child import Report
from stepkit.children.setting import Setting
from stepkit.data.sources.cached import CachedPass
from stepkit.data.stream import Stream
from stepkit.distribute.replicas import row_count
from stepkit.driver.running import open_job
from stepkit.driver.startup.start import start
from stepkit.driver.timing import CallSizer
from stepkit.plans.graph import GraphPlan
from stepkit.plans.plan import Plan
from stepkit.training.resolving import resolve

_WARM_CALLS = 6  # Enough for a call to reach its full length.


@dataclass(frozen=True)
class Ready:
    devices: str
    replicas: int
    threads: int
    precision: str
    examples_per_step: float
    compile_seconds: float  # From building the step to the end of its first call.
    warmup_seconds: float


@dataclass(frozen=True)
class Timing:
    steps_per_second: float
    cached_steps_per_second: float
    peak_host_bytes: int
    peak_gpu_bytes: int | None


def time_setting(report: Report, setting: Setting, seconds: float) -> None:
    """Reports `Ready`, and then a `Timing` each turn."""
    with _warmed_up(setting, seconds) as (plan, sizer, ready):
        cached = CallSizer(_on_one_batch(plan))
        _warm_up(cached, seconds)
        report(ready)
        while True:
            speeds = _speed(sizer, seconds), _speed(cached, seconds / 2)
            report(Timing(*speeds, _peak_host_bytes(), _peak_gpu_bytes()))


def write_profile(report: Report, setting: Setting, seconds: float, folder: Path) -> None:
    with _warmed_up(setting, seconds) as (plan, sizer, _):
        steps = max(1, min(20, int((sizer.steps_per_second or 0) * seconds)))
        with tf.profiler.experimental.Profile(str(folder)):
            for number in range(steps):
                with tf.profiler.experimental.Trace("train", step_num=number, _r=1):
                    sizer.advance(1)
        report(plan.done)


@contextmanager
def _warmed_up(setting: Setting, seconds: float) -> Iterator[tuple[Plan, CallSizer, Ready]]:
    recipe = dataclasses.replace(setting.recipe(), eval_data=None, hooks=())
    with open_job(resolve(recipe), _without_a_run(recipe.options)) as job:
        started = start(job)
        plan, metadata = started.runner.training, started.metadata
        current, sizer = plan.stream.current, CallSizer(plan)
        examples = current.examples / current.length if current.examples and current.length else None
        examples = examples or int(row_count(current.peek()))
        began = time.perf_counter()
        sizer.advance()
        compiled = time.perf_counter()
        _warm_up(sizer, seconds)
        times = started.build_seconds + compiled - began, time.perf_counter() - compiled
        replicas = job.strategy.num_replicas_in_sync
        ready = Ready(metadata["devices"], replicas, metadata["threads"], metadata["precision"], examples, *times)
        yield plan, sizer, ready


def _without_a_run(options: Options) -> Options:
    return dataclasses.replace(options, run_dir=None, init_from=None, restore=None, steps=options.steps or 10**9)


def _on_one_batch(plan: Plan) -> Plan:
    twin = type(plan)(plan.task, Stream(CachedPass(plan.stream.upcoming()), 0, for_training=True))
    if isinstance(twin, GraphPlan) and isinstance(plan, GraphPlan):
        twin.share_traces_of(plan)
    return twin


def _warm_up(sizer: CallSizer, seconds: float) -> None:
    began = time.perf_counter()
    for call in range(_WARM_CALLS):
        if call < 2 or time.perf_counter() - began < seconds:
            sizer.advance()


def _speed(sizer: CallSizer, seconds: float) -> float:
    """A call that meets a new shape is left out, since it traces."""
    plan, steps, spent = sizer.plan, 0, 0.0
    while spent < seconds:
        began, traces = time.perf_counter(), plan.traces
        done = sizer.advance(max(1, round((sizer.steps_per_second or 0) * seconds)))
        if plan.traces == traces:
            steps, spent = steps + done, spent + time.perf_counter() - began
    return steps / spent


def _peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _peak_gpu_bytes() -> int | None:
    gpus = tf.config.list_logical_devices("GPU")
    return max((tf.config.experimental.get_memory_info(each.name)["peak"] for each in gpus), default=None)
