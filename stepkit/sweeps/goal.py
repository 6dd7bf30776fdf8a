"""The metric by which trials are ranked."""

import math
from collections.abc import Iterable

from stepkit.base.epoch import ROW_KEYS, Row
from stepkit.base.errors import StepkitError, listing, suggestion
from stepkit.store.results.best import Best
from stepkit.sweeps.trial_run import TrialRun

_USUAL = ("val_loss", "loss")


class Goal:
    def __init__(self, best: str | None) -> None:
        direction, _, name = (best or "min:").partition(":")
        self.direction = direction
        self.sign = 1 if direction == "min" else -1  # With it, lower is better.
        self.metric = name.strip() or _USUAL[0]
        self._wanted = (self.metric,) if best else _USUAL
        self._is_given, self._was_seen = best is not None, False

    def require_known(self, runs: Iterable[TrialRun]) -> None:
        """Only an epoch tells which metrics there are, so this is asked until a trial has finished one."""
        if self._was_seen or not (names := {name for run in runs for row in run.rows for name in row} - {*ROW_KEYS}):
            return
        if (found := next((each for each in self._wanted if each in names), None)) is None:
            cause = f"--best watches '{self.metric}'" if self._is_given else "With no --best, the loss ranks the trials"
            near = suggestion(self.metric, names) if self._is_given else ""
            raise StepkitError(
                f"{cause}, but the metrics are: {listing(names)}.{near} Give --best min:NAME or max:NAME, and start "
                "again: the trials continue where they are."
            )
        self.metric, self._was_seen = found, True

    def best_row(self, run: TrialRun) -> Row | None:
        """The epoch whose checkpoint `--best` keeps."""
        return Best(f"{self.direction}:{self.metric}", None, run.rows, run.metadata.get("captions", {})).row

    def value(self, run: TrialRun) -> float | None:
        return None if (row := self.best_row(run)) is None else row[self.metric]

    def score(self, run: TrialRun) -> float | None:
        """Its value, if that is final."""
        return self.value(run) if run.has_result else None

    @property
    def worst(self) -> float:
        return self.sign * math.inf
