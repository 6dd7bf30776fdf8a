"""Saves a run, and never one whose weights are not finite."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from stepkit.base.errors import Diverged, RunFailed
from stepkit.base.notices import notices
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
        self._saved_epochs = progress.epochs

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

    def require_folder(self) -> None:
        """Ends a run whose folder was renamed or removed, after a save where the folder is now or beside it."""
        storage, team = self._job.storage, self._job.team
        if self._job.is_saved and team.from_chief("the folder", storage is not None and storage.folder.has_moved):
            self.require_finite()
            self.save()
            whereabouts = team.from_chief("the folder's place", storage and storage.whereabouts())
            raise RunFailed(f"{whereabouts} To continue, give that folder as --run-dir.")

    def save_new_steps(self) -> None:
        if self._has_unsaved_work():
            self.require_finite()
            self.save()

    @contextmanager
    def saving_on_a_fault(self, *, undo: bool = False, first: Callable[[], None] | None = None) -> Iterator[None]:
        """Around whatever runs between two steps, so that no fault there costs training.

        With `undo`, what it assigned is not saved. `first` is called before such a save.
        """
        put_back = snapshot(self._trainee.inventory) if undo and self._job.is_saved else None
        try:
            with self._job.team.together():
                yield
        except BaseException as error:
            if self._has_unsaved_work() and self._can_save_after(error):
                if put_back is not None:
                    put_back()
                if first is not None:
                    with suppress(Exception):  # The first error is the one to tell.
                        first()
                self._save_on_the_way_out()
            raise

    def save(self) -> None:
        """For weights that are known to be finite."""
        if not self._job.is_saved:
            return
        self._trainee.note_in(self._progress)
        elsewhere = parts_of_other_workers(self._job.team, self._trainee.inventory)
        if self._saver is not None:
            self._saver.save(self._trainee.inventory, self._progress.as_json(), elsewhere)
        self._saved_at, self._saved_epochs = self._progress.iteration, self._progress.epochs
        self.cadence.restart()

    def _has_unsaved_work(self) -> bool:
        """What `start_epoch` has assigned is none: a resume calls it again."""
        now = (self._progress.iteration, self._progress.epochs)
        return self._job.is_saved and now != (self._saved_at, self._saved_epochs)

    def _can_save_after(self, error: BaseException) -> bool:
        team = self._job.team
        if isinstance(error, Diverged) or self._job.interrupts.is_leaving_at_once:
            return False
        if team.size == 1:
            return True
        are_all_here = isinstance(error, Exception) and team.can_save_after(error)
        return are_all_here and len(set(team.gather("the steps done", self._progress.iteration))) == 1

    def _save_on_the_way_out(self) -> None:
        with suppress(RunFailed):  # The log may be what fails.
            try:
                self.require_finite()
                self.save()
                if self._saver is not None:
                    self._saver.wait()
            except RunFailed as failure:
                notices.warning(f"The last steps could not be saved. {failure}")
            else:
                notices.info(f"Saved at step {self._progress.iteration:,}, before the error.")
            if self._job.storage is not None and self._job.storage.folder.has_moved:
                notices.warning(self._job.storage.whereabouts())

    def _require_few_skips(self) -> None:
        if (name := self._trainee.health.first_stalled()) is not None:
            raise Diverged(
                f"By step {self._progress.iteration:,}, '{name}' has skipped {SKIP_LIMIT} updates in a row, since its "
                "gradients were not finite at any loss scale. Look for NaN in the data or the loss, compute large "
                "values in float32, or set precision to mixed_bfloat16."
            )
