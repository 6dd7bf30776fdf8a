"""Times a recipe under several numbers of threads, each in a child process and under its own fastest plan."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.recipe import Recipe
from stepkit.children.child import Child, ChildFailed, Report
from stepkit.children.request import Request
from stepkit.children.setting import Setting
from stepkit.compat.in_tensorflow import tf_iterators
from stepkit.data.sources.arrays import Arrays
from stepkit.data.sources.opening import batches_of, is_single_use
from stepkit.distribute.devices import core_count, default_threads
from stepkit.driver.fitting import host_memory
from stepkit.driver.progress import planned_steps
from stepkit.driver.running import open_job
from stepkit.driver.startup.planning import length_of
from stepkit.driver.startup.start import Start, start
from stepkit.driver.timing import CallSizer
from stepkit.plans.trials import Length
from stepkit.training.resolving import resolve

_SHARE = 0.1  # Of the run. It is paid once for a step and a machine.
_IMPORT_SECONDS = 3
_TURN_SECONDS, _ROUNDS = 0.25, 9
_MARGIN, _CLEAR_LEAD = 1.03, 1.25
_PATIENCE_SECONDS = 900  # A child may wait for a pipe or a lock.
_SAMPLE_BATCHES = 256


class Pace(NamedTuple):
    """What one start tells of a step."""

    speed: float  # Steps a second.
    start_seconds: float
    batches: int | None  # In a pass.

    def affords_a_contest(self, length: Length) -> bool:
        return _SHARE * length.seconds_at(self.speed) > 2 * (self.start_seconds + _IMPORT_SECONDS)


class Outcome(NamedTuple):
    pace: Pace | None
    threads: int | None = None  # None if the run is too short to find out.


def pace_of(started: Start) -> Pace | None:
    speed = started.settled.speed
    stream = started.runner.training.stream
    return Pace(speed, started.build_seconds, stream.length) if speed and _can_be_shared(stream.source) else None


def _can_be_shared(source: object) -> bool:
    """A child might use up a generator, and would leave the lock of a cache behind."""
    batches = batches_of(source)
    is_cached = isinstance(batches, tf.data.Dataset) and tf_iterators.caches_to_a_file(batches)
    return not (is_cached or is_single_use(source))


def hold_contest(
    recipe: Recipe, source: Path | None, *, is_afforded: bool, is_cut_short: Callable[[], bool]
) -> Outcome:
    """It raises `ChildFailed` if the usual number cannot be timed."""
    request = Request("", recipe, {}, source)
    changes, sample = _without_a_run(recipe), _sample_of(recipe.data)
    with request.source(data=sample, eval_data=None, hooks=()) as loaded, ExitStack() as children:

        def enter(threads: int) -> Child:
            child = Child(_take_turns, Setting(loaded, changes | {"threads": threads}), from_scratch=True)
            child.gives_up = functools.partial(_is_over, time.monotonic() + _PATIENCE_SECONDS, is_cut_short)
            return children.enter_context(closing(child))

        best = usual = default_threads()
        free, pace = _free_bytes(), (holder := enter(usual)).turn()
        if not is_afforded and not (pace and pace.affords_a_contest(length_of(recipe.options, _batches(recipe, pace)))):
            return Outcome(pace and pace._replace(batches=_batches(recipe, pace)))
        if _free_bytes() < free / 2:
            return Outcome(pace, usual)  # A second child would not fit beside the first.
        for threads in dict.fromkeys(each for each in (core_count(), 1) if each != usual):
            with suppress(ChildFailed):
                (rival := enter(threads)).turn()
                if _gain(rival, holder) >= _MARGIN:
                    best = threads
                    break
                rival.close()
    return Outcome(pace, best)


def _is_over(deadline: float, is_cut_short: Callable[[], bool]) -> bool:
    return time.monotonic() > deadline or is_cut_short()


def _free_bytes() -> float:
    return host_memory.free_bytes() if host_memory.is_measurable() else math.inf


def _gain(rival: Child, holder: Child) -> float:
    """They take turns, since a machine's speed drifts."""
    ratios: list[float] = []
    while len(ratios) < _ROUNDS and not (len(ratios) >= 3 and _is_decided(ratios)):
        ratios.append(rival.turn() / holder.turn())
    return statistics.median(ratios)


def _is_decided(ratios: list[float]) -> bool:
    return min(ratios) > _CLEAR_LEAD or max(ratios) < 1 / _CLEAR_LEAD


def _without_a_run(recipe: Recipe) -> dict[str, object]:
    """The options, with the length of the real run where the children get only a sample of its data."""
    options = recipe.options
    changes = {each.name: getattr(options, each.name) for each in dataclasses.fields(options)}
    if isinstance(recipe.data, Arrays):
        changes |= {"epochs": None, "steps": planned_steps(options, options.steps_per_epoch or len(recipe.data))}
    return changes | {"run_dir": None, "init_from": None, "restore": None, "best": None, "patience": None}


def _sample_of(data: object) -> object:
    if not isinstance(data, Arrays):
        return data
    first = tf.nest.map_structure(
        lambda each: None if each is None else each[: _SAMPLE_BATCHES * data.batch_size], data.arrays
    )
    return Arrays(first, data.batch_size, shuffle=data.shuffle, drop_remainder=data.drop_remainder)


def _batches(recipe: Recipe, pace: Pace) -> int | None:
    return len(recipe.data) if isinstance(recipe.data, Arrays) else pace.batches


def _take_turns(report: Report, setting: Setting) -> None:
    """Reports its `Pace`, and then its steps a second in each turn. It trains on a stand-in for the data."""
    recipe = dataclasses.replace(setting.recipe(), eval_data=None, hooks=())
    parts = resolve(recipe)

    def make_data() -> object:
        if not _can_be_shared(data := parts.make_data()):
            raise StepkitError("its data can be read by one process only")
        return data

    with open_job(dataclasses.replace(parts, make_data=make_data), recipe.options) as job:
        started = start(job)
        report(pace_of(started))
        sizer = CallSizer(plan := started.runner.training)
        plan.stream = plan.stream.stand_in()
        _speed(sizer)
        while True:
            report(_speed(sizer))


def _speed(sizer: CallSizer) -> float:
    began, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < _TURN_SECONDS:
        steps += sizer.advance()
    return steps / seconds
