"""`auto`: the plan that an earlier trial found for this step and machine, or else the fastest in a new trial."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from stepkit.base.errors import listing
from stepkit.compat.versions import trying_speed_up
from stepkit.distribute.devices import describe, thread_count
from stepkit.plans.graph import GraphPlan
from stepkit.plans.trials import Length, Verdict, try_plans
from stepkit.plans.xla.compiled import XlaPlan
from stepkit.plans.xla.fused import FusedPlan
from stepkit.store.choices import Remembered, digest

_LEAST_STEPS = 200  # A share of fewer would not pay for the few that a trial needs.
_TOO_SHORT = "the run is too short for trials"
_COMPILED = {each.name: each for each in (XlaPlan, FusedPlan)}


class Choice(NamedTuple):
    plan: GraphPlan
    why: str | None
    speed: float | None = None  # Steps a second, if this step has been timed.


def choose(graph: GraphPlan, length: Length, is_cut_short: Callable[[], bool]) -> Choice:
    """`graph` has not run yet."""
    obstacle: str | None = "stepkit cannot tell what a trial would repeat"
    with trying_speed_up("XLA"):
        obstacle = _obstacle(graph)
    if obstacle:
        return Choice(graph, obstacle)
    setup = graph.task.setup
    memory = Remembered(Verdict, (fingerprint(graph), describe(setup.strategy), thread_count()))
    saved = setup.coordinator.from_chief("earlier trials", (own := memory.read()) and dataclasses.asdict(own))
    known = Verdict(**saved) if isinstance(saved, dict) else None
    if known and (length.steps < _LEAST_STEPS or not _can_learn_more(known, length)):
        return _as_remembered(graph, known, length)
    if length.steps < _LEAST_STEPS:
        return Choice(graph, _TOO_SHORT)
    plan, verdict = try_plans(graph, length, is_cut_short)
    if setup.coordinator.is_chief:
        memory.write(verdict)
    return _choice(plan, verdict, "by trial")


def fingerprint(plan: GraphPlan) -> str:
    """Of all that sets the step's speed: its ops, its shapes and the way of its data. A learning rate is not in it."""
    traced, current = plan.first_trace(), plan.stream.current
    variables = sorted((str(each.shape), each.dtype.name) for each in traced.variables.values())
    source = type(current).__name__, current.fits_on_device
    return digest((sorted(traced.op_counts.items()), variables, traced.spec, traced.periods, source))


def _obstacle(graph: GraphPlan) -> str | None:
    if graph.task.gets_own_rows and graph.task.setup.coordinator.size > 1:
        return "each worker loads its own rows"
    effects = graph.first_trace().effects()
    return f"a trial would repeat, or XLA drop, the step's {listing(effects)}" if effects else None


def _can_learn_more(known: Verdict, length: Length) -> bool:
    return known.retry_from is not None and length.seconds_at(known.graph_speed) >= known.retry_from


def _as_remembered(graph: GraphPlan, known: Verdict, length: Length) -> Choice:
    if (kind := _COMPILED.get(known.plan)) is None:
        return _choice(graph, known, "by an earlier trial")
    if length.seconds_at(known.graph_speed) * (1 - 1 / known.gain) < known.compile_seconds:
        return Choice(graph, "the run is too short to gain from compiling", known.graph_speed)
    plan = kind(graph.task, graph.stream)
    plan.share_traces_of(graph)
    return _choice(plan, known, "by an earlier trial")


def _choice(plan: GraphPlan, verdict: Verdict, how: str) -> Choice:
    if not verdict.has_raced:
        return Choice(plan, _TOO_SHORT, verdict.graph_speed)
    if plan.name != "graph":
        return Choice(plan, f"{how}: {verdict.gain:.2f} times as fast as graph", verdict.graph_speed * verdict.gain)
    margin = f": {verdict.rival} ran at {verdict.gain:.2f} times its speed" if verdict.rival else ""
    return Choice(plan, how + margin, verdict.graph_speed)
