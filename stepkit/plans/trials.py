"""`auto`: times the plans on the real step, and takes the fastest. Trials leave no trace in the run."""

import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow as tf

from stepkit.base.errors import listing
from stepkit.base.log import logger
from stepkit.compat.in_tensorflow import tf_graphs
from stepkit.compat.versions import trying_speed_up
from stepkit.plans.compiled import CannotCompile, FusedPlan, XlaPlan
from stepkit.plans.graph import GraphPlan

_SHARE = 0.05  # Of the expected run.
_LEAST_STEPS = 200  # The share of fewer would not pay for the few that a trial needs.
_CALL_SECONDS = 0.1
_ROUNDS = 15
_HOPELESS, _BEHIND = 0.6, 0.85  # Of the leader's speed.
_MARGIN = 1.03  # What XLA must gain, for the checks that it drops.
# What a candidate is expected to cost: compiling, against tracing; and its first steps, which may be far slower.
_COMPILING, _FIRST_STEPS = 1.5, 25
_UNDOABLE_OP = re.compile("(Assign|Read).*VariableOp|Var.*|Resource.*|Rng.*|Stateful.*|If|Case|While")
_TOO_SHORT = "the run is too short for trials"


class Choice(NamedTuple):
    plan: GraphPlan
    why: str


@dataclass
class _Trial:
    plan: GraphPlan
    length: int = 1  # Of a call.
    speeds: list[float] = field(default_factory=list)

    def call(self) -> float:
        """Steps a second."""
        began, steps = time.perf_counter(), 0
        while steps < self.length:
            steps += self.plan.advance(self.length - steps)
        self.plan.wait()
        return steps / (time.perf_counter() - began)

    def settle(self, is_enough: Callable[[float], bool]) -> float:
        """Lengthens its calls until their own cost no longer counts, or until the speed so far decides."""
        while not is_enough(speed := self.call()) and self.length < speed * _CALL_SECONDS / 2:
            self.length = int(speed * _CALL_SECONDS)
        return speed


def choose(graph: GraphPlan, steps: int, seconds: float, is_cut_short: Callable[[], bool]) -> Choice:
    """The plan for a run of that many steps or seconds, whichever ends first. `graph` has not run yet."""
    obstacle: str | None = "stepkit cannot tell what a trial would repeat"
    with trying_speed_up("XLA"):
        obstacle = _obstacle(graph, steps)
    if obstacle:
        return Choice(graph, obstacle)
    real, totals, undo = graph.stream, graph.task.sums.totals, graph.first_trace().snapshot()
    graph.stream = real.stand_in()
    try:
        choice = _race(graph, steps, seconds, is_cut_short)
    finally:
        undo()
        graph.task.sums.totals = totals
    choice.plan.stream, choice.plan.done, choice.plan.is_cold = real, 0, True
    return choice


def _obstacle(graph: GraphPlan, steps: int) -> str | None:
    traced = graph.first_trace()
    if graph.task.setup.strategy.num_replicas_in_sync > 1:
        return "XLA takes one device"
    if steps < _LEAST_STEPS:
        return _TOO_SHORT
    if effects := {op for op in traced.op_types if tf_graphs.is_stateful(op) and not _UNDOABLE_OP.fullmatch(op)}:
        return f"a trial would repeat, or XLA drop, the step's {listing(effects)}"
    if graph.stream.current.stand_in() is None:
        return "the batches may change shape, and XLA compiles for each"
    return None


def _race(graph: GraphPlan, steps: int, seconds: float, is_cut_short: Callable[[], bool]) -> Choice:
    trials = [_Trial(graph)]
    compiling = _COMPILING * (graph.first_trace().seconds + 1 / trials[0].call())

    def budget(speed: float) -> float:
        return _SHARE * min(steps / speed, seconds)

    began = time.perf_counter()
    speed = trials[0].settle(lambda speed: budget(speed) < compiling)
    deadline, cost = began + budget(speed), compiling + _FIRST_STEPS / speed + 3 * _CALL_SECONDS
    if time.perf_counter() + cost > deadline:
        return Choice(graph, _TOO_SHORT)
    for kind in (FusedPlan, XlaPlan) if graph.stream.current.fits_on_device else (XlaPlan,):
        if time.perf_counter() + cost > deadline or is_cut_short():
            break
        logger.info(f"Trying the plan {kind.name}.")
        try:
            trials += _enter(kind, graph, speed)
        except (CannotCompile, tf.errors.ResourceExhaustedError) as error:
            logger.info(f"Passing over XLA: {getattr(error, 'reason', 'it runs out of memory')}.")
            break
    return _final(trials, lambda: time.perf_counter() > deadline or is_cut_short())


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


def _final(trials: list[_Trial], is_late: Callable[[], bool]) -> Choice:
    """In turns, since a machine's speed drifts."""
    graph = trials[0]
    if len(trials) == 1:
        return Choice(graph.plan, "by trial")

    def gain(trial: _Trial) -> float:
        return statistics.median(own / its for own, its in zip(trial.speeds, graph.speeds, strict=False))

    for done in range(1, _ROUNDS + 1):
        for trial in trials:
            trial.speeds.append(trial.call())
        *_, second, first = sorted(map(gain, trials))
        if is_late() or (done >= 3 and second < _HOPELESS * first) or (done >= 7 and second < _BEHIND * first):
            break
    best = max(trials[1:], key=gain)
    if gain(best) < _MARGIN:
        return Choice(graph.plan, f"by trial: {best.plan.name} ran at {gain(best):.2f} times its speed")
    return Choice(best.plan, f"by trial: {gain(best):.2f} times as fast as graph")
