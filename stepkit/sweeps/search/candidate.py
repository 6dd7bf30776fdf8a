"""One proposal of the search, with a run for each seed."""

import math
import statistics
from typing import Any

from stepkit.sweeps.goal import Goal
from stepkit.sweeps.search.study import Values
from stepkit.sweeps.trial_run import TrialRun

Verdict = tuple[str, float | None]  # A state of Optuna's by its name, and the value.


class Candidate:
    def __init__(self, values: Values, runs: list[TrialRun]) -> None:
        self.values, self.runs = values, runs
        self.trial: Any = None  # Optuna's, while the candidate is open.
        self.verdict: Verdict | None = None
        self._reported = 0  # Epochs.

    def open(self, trial: Any, reported: int = 0) -> None:
        self.trial, self._reported = trial, reported

    def prune(self) -> None:
        for run in self.runs:
            run.prune()

    def judge(self, goal: Goal, *, prunes: bool) -> Verdict | None:
        """Reports its new epochs. Gives None while it has to go on."""
        if self._report(goal, prunes):
            return "PRUNED", None
        if any(run.is_left for run in self.runs):
            return None
        if self.has_to_be_tried_again:
            return "FAIL", None
        scores = [score for run in self.runs if (score := goal.score(run)) is not None]
        # Optuna ignores a trial that fails, and would keep proposing values that diverge.
        return "COMPLETE", statistics.fmean(scores) if len(scores) == len(self.runs) else goal.worst

    @property
    def has_to_be_tried_again(self) -> bool:
        return any(run.status == "failed" and run.trial.refusal is None for run in self.runs)

    def _report(self, goal: Goal, prunes: bool) -> bool:
        """Of the first seed, one epoch at a time, so that it does not matter how many have passed since last time."""
        lead = self.runs[0]
        for row in (each for each in lead.rows if each["epoch"] >= self._reported and goal.metric in each):
            if row["epoch"] > self._reported:  # The last one is judged again, since a kill may have come between.
                self.trial.report(row[goal.metric] if math.isfinite(row[goal.metric]) else math.nan, row["epoch"])
                self._reported = row["epoch"]
            if prunes and not lead.is_last(row) and lead.status != "diverged" and self.trial.should_prune():
                return True
        return False
