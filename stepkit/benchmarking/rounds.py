"""Runs every setting in a process of its own, in turns, so that a drift in the machine's speed hits all alike."""

import numbers
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from stepkit.base.errors import StepkitError, shown
from stepkit.base.typed.spans import is_count
from stepkit.benchmarking.measuring.timing import time_setting
from stepkit.children.child import Child, ChildFailed
from stepkit.children.setting import Setting

_MAX_ROUNDS = 10_000
_MAX_SECONDS = 86_400


@dataclass(frozen=True)
class Turns:
    rounds: int
    seconds: float

    def __post_init__(self) -> None:
        if not (is_count(self.rounds) and self.rounds <= _MAX_ROUNDS):
            raise StepkitError(f"rounds is {shown(self.rounds)}. Give a whole number above 0, at most {_MAX_ROUNDS:,}.")
        if not (isinstance(self.seconds, numbers.Real) and 0 < float(self.seconds) <= _MAX_SECONDS):
            raise StepkitError(f"seconds is {shown(self.seconds)}. Give a number above 0, at most {_MAX_SECONDS:,}.")


@dataclass(eq=False)
class Measured:
    """A child that runs `work(report, setting, seconds)`, and what it reports: first `ready`, then a timing a turn."""

    setting: Any
    work: Callable[..., None] = time_setting
    group: int = 1  # Those of one group are in memory together.
    ready: Any = None
    timings: list[Any] = field(default_factory=list)
    error: str | None = None


Peers = Callable[[Measured], list[Measured]]  # What is to take turns with one that has warmed up, and does not yet.


def measure(
    settings: list[Setting], rounds: int, seconds: float, tell: Callable[[str], None], peers: Peers = lambda _: []
) -> list[Measured]:
    """The settings, then their peers. One that runs out of memory beside others moves to a later group."""
    everything: list[Measured] = []
    waiting = [Measured(each) for each in settings]
    while waiting:
        _run_group(waiting, rounds, seconds, tell, peers)
        everything += [each for each in waiting if each not in everything]
        crowded_out = [each for each in waiting if (each.error or "").startswith("Out of memory")]
        has_had_company = any(each.ready for each in waiting) and len(waiting) > 1
        waiting = crowded_out[len(crowded_out) == len(waiting) :] if has_had_company else []
        for each in waiting:
            each.group, each.ready, each.timings, each.error = each.group + 1, None, [], None
    return everything


def _run_group(group: list[Measured], rounds: int, seconds: float, tell: Callable[[str], None], peers: Peers) -> None:
    """Peers join the group."""
    with ExitStack() as stack:
        running = []
        for number, each in enumerate(group, 1):
            tell(f"warming up {number}/{len(group)}")
            child = stack.enter_context(closing(Child(each.work, each.setting, seconds)))
            try:
                each.ready = child.turn()
                running.append((each, child))
                group += peers(each)
            except ChildFailed as error:
                each.error = str(error)
        for number in range(1, rounds + 1):
            tell(f"round {number}/{rounds}")
            for each, child in (pair for pair in running if pair[0].error is None):
                try:
                    each.timings.append(child.turn())
                except ChildFailed as error:
                    each.error = str(error)
