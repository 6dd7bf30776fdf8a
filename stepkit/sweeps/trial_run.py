"""A trial in its folder. How far it has come is read from that run, so a sweep has no progress of its own to lose."""

from pathlib import Path
from typing import Any, Literal

from stepkit.base.epoch import Row
from stepkit.report.tensorboard import stored_scalars
from stepkit.store.commits import CHECKPOINTS, Commits
from stepkit.store.metadata import glance_at
from stepkit.store.results.history import stored_rows
from stepkit.sweeps.causes import error_in
from stepkit.sweeps.folder import OUTPUT, SweepFolder
from stepkit.sweeps.space.trial import Trial

Status = Literal["waiting", "running", "paused", "finished", "stopped", "pruned", "diverged", "failed"]


class TrialRun:
    def __init__(self, trial: Trial, folder: SweepFolder) -> None:
        self.trial = trial
        self.name = folder.name_of(trial)
        self.path: Path = folder.path / self.name
        self.output: Path = folder.path / OUTPUT / f"{self.name}.txt"
        self.status: Status = "failed" if trial.refusal else "waiting"
        self.cause = trial.refusal
        self.metadata: dict[str, Any] = {}
        self.rows: list[Row] = []  # Up to the trial's totals, though the run may have gone further.
        self.is_pruned = self.had_bad_input = False
        if trial.refusal is None:
            self.read()

    @property
    def has_result(self) -> bool:
        return self.status in ("finished", "stopped")

    @property
    def is_left(self) -> bool:
        """Whether it has more to train."""
        return self.status in ("waiting", "running", "paused")

    def prune(self) -> None:
        self.is_pruned = True
        if self.status in ("waiting", "paused"):
            self.status = "pruned"

    def is_last(self, row: Row) -> bool:
        epochs, steps = self.trial.options.epochs, self.trial.options.steps
        return (epochs is not None and row["epoch"] >= epochs) or (steps is not None and row["iteration"] >= steps)

    def read_rows(self) -> None:
        epochs, steps = self.trial.options.epochs, self.trial.options.steps
        rows = (row for row in stored_rows(self.path) if epochs is None or row["epoch"] <= epochs)
        self.rows = [row for row in rows if steps is None or row["iteration"] <= steps]

    def read(self) -> None:
        """While no process has the run. The status stays as it is unless the run is over."""
        self.metadata = glance_at(self.path)
        self.read_rows()
        stored, steps = self.metadata.get("status"), self.trial.options.steps
        saved = max(Commits(self.path / CHECKPOINTS).whole(), default=0)
        is_far_enough = any(self.is_last(row) and row["iteration"] <= saved for row in self.rows)
        is_far_enough |= steps is not None and (saved > steps or (saved == steps and stored == "finished"))
        # A run that was killed after its last save has yet to be marked, which its next start does.
        if is_far_enough and stored not in (None, "running", "failed"):
            self.status = "finished"
        elif stored in ("stopped", "diverged"):
            self.status = stored
            self.cause = error_in(self.output) if stored == "diverged" else None
        if self.has_result and saved == steps and not any(map(self.is_last, self.rows)):
            self._read_part_of_epoch(saved)

    def _read_part_of_epoch(self, iteration: int) -> None:
        """It is in no history. The events have it."""
        events = self.path / "tensorboard"
        if events.is_dir() and (values := stored_scalars(events).get(iteration)):
            self.rows.append({**values, "epoch": len(self.rows) + 1, "iteration": iteration})
