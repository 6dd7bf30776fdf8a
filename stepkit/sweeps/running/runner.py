"""Keeps the slots busy with trials, until none is left or the sweep has to leave."""

import time
from collections.abc import Sequence
from typing import Protocol

from stepkit.base.errors import StepkitError
from stepkit.driver.interrupts import Interrupts, Request
from stepkit.store.lock import is_in_use
from stepkit.sweeps.folder import SweepFolder
from stepkit.sweeps.goal import Goal
from stepkit.sweeps.running.news import News
from stepkit.sweeps.running.process import TrainCommand, TrialProcess
from stepkit.sweeps.running.refusals import most_telling, shared_refusal
from stepkit.sweeps.running.slots import Slots
from stepkit.sweeps.trial_run import TrialRun

_POLL_SECONDS = 0.2
_A_MOMENT = 0.001  # With so little time, a trial still makes its first steps.


class Source(Protocol):
    """Where the trials come from: a grid or a search."""

    runs: list[TrialRun]  # All that are known so far.
    total: int

    def more(self) -> Sequence[TrialRun]:
        """The next to train. Empty once there are none."""

    def review(self) -> None:
        """After each look at the runs. It may prune some."""


class Runner:
    def __init__(
        self,
        source: Source,
        goal: Goal,
        folder: SweepFolder,
        command: TrainCommand,
        slots: Slots,
        seconds: float | None,
    ) -> None:
        self._source, self._goal, self._folder, self._command, self._slots = source, goal, folder, command, slots
        self._deadline = None if seconds is None else time.monotonic() + seconds
        self._interrupts = Interrupts(None)
        self._news = News(goal)
        self._queue: list[TrialRun] = []
        self._busy: dict[int, TrialProcess] = {}  # By slot.
        self._has_begun = False  # To train a trial, or to wait for one. Only then does the deadline count.
        self._is_out_of_time = False

    def run(self) -> Request | None:
        """Gives what cut it short, if anything. No trial outlives it."""
        self._interrupts.has_work_to_save = True
        with self._interrupts.listening():
            try:
                self._train_all()
            finally:
                self._let_all_save()
        return self._interrupts.signalled or (Request("paused", "max_time") if self._is_out_of_time else None)

    def _train_all(self) -> None:
        while not self._interrupts.signalled:
            self._look()
            if not (refusal := shared_refusal(self._source.runs, are_all=False)):
                self._fill_slots()
            if not self._busy and (refusal or self._is_out_of_time or not self._queue):
                self._require_sound_input()
                return
            self._news.progress(self._source.runs, self._source.total)
            time.sleep(_POLL_SECONDS)

    def _require_sound_input(self) -> None:
        are_all = not (self._queue or self._is_out_of_time or self._interrupts.signalled)
        if refusal := shared_refusal(self._source.runs, are_all=are_all):
            raise StepkitError(f"Each trial that was started met the same error, so the sweep ends. {refusal}")

    def _look(self) -> None:
        ended = [slot for slot, each in self._busy.items() if each.has_ended]
        if self._interrupts.signalled:  # It may have ended them too, which is no failure of theirs.
            return
        settled = [self._busy.pop(slot) for slot in ended]
        for process in settled:
            process.settle()
        for process in self._busy.values():
            process.run.read_rows()
        self._goal.require_known(self._source.runs)
        self._source.review()
        for process in settled:
            self._news.ended(process.run, time.monotonic() - process.began)
        for process in (each for each in self._busy.values() if each.run.is_pruned):
            process.ask_to_leave()

    def _fill_slots(self) -> None:
        seconds = None if self._deadline is None else self._deadline - time.monotonic()
        if seconds is not None and seconds <= 0 and self._has_begun:
            self._is_out_of_time = True
            return
        for slot in (each for each in range(self._slots.count) if each not in self._busy):
            if self._interrupts.signalled or (run := self._next()) is None:
                return
            self._folder.enter(run.name, run.trial)
            environment = self._slots.environment_of(slot, run.trial.options)
            limit = None if seconds is None else max(seconds, _A_MOMENT)
            self._busy[slot], self._has_begun = TrialProcess(run, self._command, environment, limit), True
            self._news.started(run, self._slots.gpu_of(slot, run.trial.options))

    def _next(self) -> TrialRun | None:
        """A run that is in use keeps its slot: it is most likely a killed sweep's, still saving on that device."""
        while self._queue or (more := self._source.more()):
            self._queue = self._queue or list(more)
            if is_in_use((run := most_telling(self._queue, self._source.runs)).path):
                self._news.in_use(run)
                self._has_begun = True
                return None
            self._queue.remove(run)
            if run.status == "waiting":
                run.read()
                if run.status == "waiting":
                    return run
                self._goal.require_known([run])
                self._source.review()
        return None

    def _let_all_save(self) -> None:
        try:
            if self._busy and not self._interrupts.is_leaving_at_once:
                self._news.leaving(len(self._busy))
                for process in self._busy.values():
                    process.ask_to_leave()
                while not all(each.has_ended for each in self._busy.values()):
                    time.sleep(_POLL_SECONDS / 4)
        finally:
            for process in self._busy.values():
                process.kill()
        for process in self._busy.values():
            process.settle()
