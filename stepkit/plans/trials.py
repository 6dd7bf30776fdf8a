"""Times the plans on the real step. Trials leave no trace in the run."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow as tf

from stepkit.base.log import logger
from stepkit.plans.graph import GraphPlan
from stepkit.plans.xla.compiled import CannotCompile, XlaPlan
from stepkit.plans.xla.fused import FusedPlan

_SHARE = 0.05  # Of the expected run.
_CALL_SECONDS = 0.1
_ROUNDS = 15
_HOPELESS, _BEHIND = 0.6, 0.85  # Of the leader's speed.
_MARGIN = 1.03  # What XLA must gain, for the checks that it drops.
# What a candidate is expected to cost: compiling, against tracing; and its first steps, which may be far slower.
_COMPILING, _FIRST_STEPS = 1.5, 25


class Length(NamedTuple):
    """Of a run, which ends at whichever comes first."""

    steps: float
    seconds: float = math.inf

    def seconds_at(self, speed: float) -> float:
        return min(self.steps / speed, self.seconds)


@dataclass(frozen=True)
class Verdict:
    graph_speed: float  # Steps a second.
    retry_from: float | None = None  # The seconds of a run that could afford more trials. None if none is left.
    rival: str | None = None  # The fastest of the compiled plans, if one came near.
    gain: float = 0.0  # Its speed against the graph plan's.
    compile_seconds: float = 0.0
    has_raced: bool = True

    @property
    def plan(self) -> str:
        return self.rival if self.rival and self.gain >= _MARGIN else "graph"


@dataclass
class _Trial:
    plan: GraphPlan
    length: int = 1  # Of a call.
    speeds: list[float] = field(default_factory=list)
    first_seconds: float = 0.0

    def now(self) -> float:
        """The chief's clock, so that all workers decide alike."""
        return self.plan.task.setup.coordinator.from_chief("the clock", time.perf_counter())

    def call(self) -> float:
        """Steps a second."""
        began, steps = self.now(), 0
        while steps < self.length:
            steps += self.plan.advance(self.length - steps)
        self.plan.wait()
        seconds = self.now() - began
        self.first_seconds = self.first_seconds or seconds
        return steps / seconds

    def settle(self, is_enough: Callable[[float], bool]) -> float:
        """Lengthens its calls until their own cost no longer counts, or until the speed so far decides."""
        while not is_enough(speed := self.call()) and self.length < speed * _CALL_SECONDS / 2:
            self.length = int(speed * _CALL_SECONDS)
        return speed


def try_plans(graph: GraphPlan, length: Length, is_cut_short: Callable[[], bool]) -> tuple[GraphPlan, Verdict]:
    """The fastest plan that a run of that length can afford to find. `graph` has not run yet."""
    real, totals, undo = graph.stream, graph.task.sums.totals, graph.first_trace().snapshot()
    trials = [_Trial(graph)]
    graph.stream = real.stand_in()
    try:
        verdict = _race(trials, length, is_cut_short)
    finally:
        undo()
        graph.task.sums.totals = totals
        graph.specs.compiled_shapes.clear()
    plan = next(each.plan for each in trials if each.plan.name == verdict.plan)
    plan.stream, plan.done, plan.is_cold = real, 0, True
    return plan, verdict


def _race(trials: list[_Trial], length: Length, is_cut_short: Callable[[], bool]) -> Verdict:
    (first,), graph, setup = trials, trials[0].plan, trials[0].plan.task.setup
    tracing = setup.coordinator.from_chief("the clock", graph.first_trace().seconds)
    compiling = _COMPILING * (tracing + 1 / first.call())
    began = first.now()
    speed = first.settle(lambda speed: _SHARE * length.seconds_at(speed) < compiling)
    seconds, cost = length.seconds_at(speed), compiling + _FIRST_STEPS / speed + 3 * _CALL_SECONDS
    deadline, retry_from = began + _SHARE * seconds, None
    if (now := first.now()) + cost > deadline:
        return Verdict(speed, retry_from=(now - began + cost) / _SHARE, has_raced=False)
    can_fuse = graph.stream.current.fits_on_device and setup.strategy.num_replicas_in_sync == 1
    for kind in (FusedPlan, XlaPlan) if can_fuse else (XlaPlan,):
        if (is_cut := is_cut_short()) or first.now() + cost > deadline:
            retry_from = 0 if is_cut else 2 * seconds
            break
        logger.info(f"Trying the plan {kind.name}.")
        try:
            trials += _enter(kind, graph, speed)
        except (CannotCompile, tf.errors.ResourceExhaustedError) as error:
            logger.info(f"Passing over XLA: {getattr(error, 'reason', 'it runs out of memory')}.")
            break
    if len(trials) == 1:
        return Verdict(speed, retry_from)
    best, gain = _final(trials, lambda: first.now() > deadline or is_cut_short())
    return Verdict(statistics.median(first.speeds), retry_from, best.plan.name, gain, best.first_seconds)


def _enter(kind: type[XlaPlan], graph: GraphPlan, speed_to_beat: float) -> list[_Trial]:
    """A slow `fused` says nothing of `xla`: on a CPU, XLA's convolutions are ten times slower inside its loops."""
    plan = kind(graph.task, graph.stream)
    plan.share_traces_of(graph)
    plan.has_checked = True
    trial = _Trial(plan)
    trial.call()
    if (speed := trial.settle(lambda _: False)) < _HOPELESS * speed_to_beat:
        logger.info(f"Passing over {kind.name}: it runs at {speed / speed_to_beat:.0%} of the graph plan's speed.")
        return []
    return [trial]


def _final(trials: list[_Trial], is_late: Callable[[], bool]) -> tuple[_Trial, float]:
    """The best of the compiled plans, and its gain. They take turns, since a machine's speed drifts."""

    def gain(trial: _Trial) -> float:
        return statistics.median(own / its for own, its in zip(trial.speeds, trials[0].speeds, strict=False))

    for done in range(1, _ROUNDS + 1):
        for trial in trials:
            trial.speeds.append(trial.call())
        *_, second, first = sorted(map(gain, trials))
        if is_late() or (done >= 3 and second < _HOPELESS * first) or (done >= 7 and second < _BEHIND * first):
            break
    best = max(trials[1:], key=gain)
    return best, gain(best)
