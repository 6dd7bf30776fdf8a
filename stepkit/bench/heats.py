"""Runs every setting in a process of its own, in turns, so that a drift in the machine's speed hits all alike."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from stepkit.bench.laps import Lap, Ready, run_laps
from stepkit.children.child import Child, ChildFailed
from stepkit.children.setting import Setting


@dataclass
class Measured:
    setting: Setting
    heat: int = 1
    ready: Ready | None = None
    laps: list[Lap] = field(default_factory=list)
    error: str | None = None


def measure(settings: list[Setting], rounds: int, seconds: float, tell: Callable[[str], None]) -> list[Measured]:
    """A setting that runs out of memory beside others gets a later heat."""
    everything = waiting = [Measured(each) for each in settings]
    while waiting:
        _run_heat(waiting, rounds, seconds, tell)
        crowded_out = [each for each in waiting if (each.error or "").startswith("Out of memory")]
        has_had_company = any(each.ready for each in waiting) and len(waiting) > 1
        waiting = crowded_out[len(crowded_out) == len(waiting) :] if has_had_company else []
        for each in waiting:
            each.heat, each.ready, each.laps, each.error = each.heat + 1, None, [], None
    return everything


def _run_heat(entrants: list[Measured], rounds: int, seconds: float, tell: Callable[[str], None]) -> None:
    with ExitStack() as stack:
        running = []
        for number, each in enumerate(entrants, 1):
            tell(f"warming up {number}/{len(entrants)}")
            child = stack.enter_context(closing(Child(run_laps, each.setting, seconds)))
            try:
                each.ready = child.turn()
                running.append((each, child))
            except ChildFailed as error:
                each.error = str(error)
        for number in range(1, rounds + 1):
            tell(f"round {number}/{rounds}")
            for each, child in (pair for pair in running if pair[0].error is None):
                try:
                    each.laps.append(child.turn())
                except ChildFailed as error:
                    each.error = str(error)
