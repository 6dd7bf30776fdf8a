"""Saves a run, and never one whose weights are not finite."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from stepkit.base.errors import Diverged
from stepkit.base.spans import parse_interval
from stepkit.driver.job import Job
from stepkit.driver.progress import Progress
from stepkit.driver.sharing import parts_of_other_workers
from stepkit.driver.timing import Cadence
from stepkit.driver.trainee import Trainee
from stepkit.step.inventory import snapshot
from stepkit.step.loss_scale import SKIP_LIMIT


class Keeper:
    def __init__(self, job: Job, trainee: Trainee, progress: Progress) -> None:
        self.cadence = Cadence(parse_interval("save_every", job.options.save_every), job.team)
        self._job = job
        self._saver = None if job.storage is None else job.storage.saver
        self._trainee = trainee
        self._progress = progress
        self._saved_at = progress.iteration

    def watch(self) -> None:
        """Raises what has gone wrong meanwhile. It is cheap while nothing has."""
        if not all(map(math.isfinite, self._trainee.training.task.sums.read().values())):
            self.require_finite()
        self._require_few_skips()
        if self._saver is not None:
            self._saver.raise_failure()

    def require_finite(self) -> None:
        bad = self._trainee.health.first_bad()
        if (weight := self._job.team.first("the weights", bad and str(bad))) is None:
            return
        values = self._trainee.training.task.read().items()
        logged = next((f", and '{name}' is {value}" for name, value in values if not math.isfinite(value)), "")
        kept = " The checkpoints from before that are kept." if self._saved_at else ""
        raise Diverged(
            f"Training diverged by step {self._progress.iteration:,}: {weight} is not finite{logged}.{kept} "
            "Lower the learning rate, clip the gradients, or look for NaN in the data."
        )

    def save_new_steps(self) -> None:
        if self._job.is_saved and self._progress.iteration != self._saved_at:
            self.require_finite()
            self.save()

    @contextmanager
    def saving_on_a_fault(self, *, undo: bool = False) -> Iterator[None]:
        """So that a fault in the user's code costs no training. With `undo`, what it assigned is not saved."""
        put_back = snapshot(self._trainee.inventory) if undo and self._job.is_saved else None
        try:
            with self._job.team.together():
                yield
        except Exception as error:
            if self._job.team.can_save_after(error):
                if put_back is not None:
                    put_back()
                self.save()
            raise

    def save(self) -> None:
        """For weights that are known to be finite."""
        if not self._job.is_saved:
            return
        self._trainee.note_in(self._progress)
        elsewhere = parts_of_other_workers(self._job.team, self._trainee.inventory)
        if self._saver is not None:
            self._saver.save(self._trainee.inventory, self._progress.as_json(), elsewhere)
        self._saved_at = self._progress.iteration
        self.cadence.restart()

    def _require_few_skips(self) -> None:
        if (name := self._trainee.health.first_stalled()) is not None:
            raise Diverged(
                f"By step {self._progress.iteration:,}, '{name}' has skipped {SKIP_LIMIT} updates in a row, since its "
                "gradients were not finite at any loss scale. Look for NaN in the data or the loss, compute large "
                "values in float32, or set precision to mixed_bfloat16."
            )
