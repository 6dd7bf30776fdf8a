"""The threads of a new run under `auto`: as an earlier contest found, by a new one, or half the cores."""

import dataclasses
import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from stepkit.base.errors import StepkitError, first_line
from stepkit.base.log import logger
from stepkit.base.recipe import Recipe
from stepkit.children.child import ChildFailed
from stepkit.data.sources import opening
from stepkit.distribute import devices
from stepkit.driver.progress import planned_steps
from stepkit.driver.startup.planning import length_of
from stepkit.driver.startup.start import Start
from stepkit.plans.auto import fingerprint
from stepkit.plans.graph import GraphPlan
from stepkit.store.choices import Remembered
from stepkit.training.threads.contest import Pace, hold_contest, pace_of
from stepkit.training.threads.identity import identity_of

# A script cannot start again, and a look at its step costs a child's start. So a first run has to look this long.
_LOOKS_LONG, _GUESSED_EPOCH = 500, 25


class WorthARestart(Exception):
    """The run is long enough for a contest, which only a new process can profit from."""


@dataclass(frozen=True)
class _Finding:
    pace: Pace | None = None
    threads: int | None = None
    trace: str | None = None  # The fingerprint of the step that it holds for.


class ThreadChoice:
    def __init__(self, recipe: Recipe, source: Path | None, *, can_restart: Callable[[], bool]) -> None:
        self._recipe, self._source, self._can_restart = recipe, source, can_restart
        self._memory: Remembered[_Finding] | None = None  # Only where there is something to choose.
        self._found = _Finding()
        self._how: str | None = None
        self._is_cut_short: Callable[[], bool] = lambda: False

    def choose(self, is_cut_short: Callable[[], bool]) -> int | None:
        """Before TensorFlow starts, for a run on one machine that has no threads of its own yet."""
        options = self._recipe.options
        is_on_cpu = not devices.visible_gpus() or str(options.devices).lower().startswith("cpu")
        if options.plan != "auto" or not is_on_cpu or not devices.threads_are_open():
            return None
        self._memory, self._is_cut_short = Remembered(_Finding, identity_of(self._recipe)), is_cut_short
        known = self._memory.read()
        self._found = known or self._found
        if self._found.threads is not None:
            self._how = "by an earlier trial"
        elif multiprocessing.current_process().daemon:  # As a pool's worker is. It may have no children.
            self._memory = None
        elif self._is_afforded() or (known is None and self._source is None and self._looks_long()):
            self._hold_contest()
        return self._found.threads

    def review(self, started: Start) -> Start:
        """Once the step is traced. It notes what the next start should know."""
        plan = started.runner.training
        if self._memory is None or not isinstance(plan, GraphPlan):
            return started
        trace, pace = fingerprint(plan), pace_of(started)
        if self._found.trace not in (None, trace):
            self._found, self._how = _Finding(), "as for an earlier version of the step" if self._how else None
        self._found = _Finding(pace or self._found.pace, self._found.threads, trace)
        if self._found.pace or self._found.threads:
            self._memory.write(self._found)
        if self._found.threads is None and self._is_afforded() and self._memory.read() == self._found:
            # A callback has already heard of this start.
            if self._can_restart() and not (self._recipe.callbacks or self._is_cut_short()):
                raise WorthARestart
            self._how = "the next new run of this step will try other numbers"
        return dataclasses.replace(started, why_these_threads=self._how)

    def _is_afforded(self) -> bool:
        pace = self._found.pace
        return pace is not None and pace.affords_a_contest(length_of(self._recipe.options, pace.batches))

    def _looks_long(self) -> bool:
        options, data = self._recipe.options, self._recipe.data
        batches = options.steps_per_epoch or (None if callable(data) else opening.extent_unread(data)[0])
        return (planned_steps(options, batches or _GUESSED_EPOCH) or 0) >= _LOOKS_LONG

    def _hold_contest(self) -> None:
        assert self._memory is not None
        logger.info("Timing the step in child processes, to choose its threads. That is done once on a machine.")
        try:
            found = hold_contest(
                self._recipe, self._source, is_afforded=self._is_afforded(), is_cut_short=self._is_cut_short
            )
        except (ChildFailed, StepkitError, OSError) as error:
            # If the fault is the recipe's, the run meets it again and tells its line.
            self._how = f"others cannot be tried: {first_line(error)}"
            self._memory = None
            return
        if self._is_cut_short():
            self._memory = None
            return
        self._found, self._how = _Finding(*found), "by trial" if found.threads else None
        self._memory.write(self._found)
