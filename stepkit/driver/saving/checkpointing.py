"""Saves a run, and never one whose weights are not finite."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stepkit.base.errors import Diverged, RunFailed
from stepkit.base.log import logger
from stepkit.base.typed.spans import parse_interval
from stepkit.driver.job import Job
from stepkit.driver.multi_worker import parts_of_other_workers
from stepkit.driver.progress import Progress, as_saved
from stepkit.driver.saving.data_state import data_states
from stepkit.driver.saving.python_state import read_states, stateful_parts
from stepkit.driver.step_runner import StepRunner
from stepkit.driver.timing import Cadence
from stepkit.optimize.loss_scale import SKIP_LIMIT
from stepkit.step.state.inventory import snapshot

GENERAL_FIX = " Lower the learning rate, clip the gradients, or look for NaN in the data."


class Checkpointer:
    def __init__(self, job: Job, runner: StepRunner, progress: Progress, startup_state: dict[str, Any]) -> None:
        self.cadence = Cadence(parse_interval("save_every", job.options.save_every), job.coordinator)
        self._job = job
        self._saver = None if job.storage is None else job.storage.saver
        self._runner = runner
        self._progress = progress
        self._startup_state = startup_state
        self._stateful = stateful_parts(job.parts) | runner.stateful if job.is_saved else {}
        self._states_before: dict[str, Any] = {}  # Of what was undone.
        self._saved_at = progress.iteration
        self._saved_epochs = progress.epochs

    def watch(self) -> None:
        """Raises what has gone wrong meanwhile. It is cheap while nothing has."""
        if not all(map(math.isfinite, self._runner.training.task.sums.read().values())):
            self.require_finite()
        self._require_few_skips()
        if self._saver is not None:
            self._saver.raise_failure()

    def require_finite(self) -> None:
        bad = self._runner.health.first_bad()
        if (weight := self._job.coordinator.first("the weights", bad and str(bad))) is None:
            return
        values = self._runner.training.task.read().items()
        logged = next((f", and '{name}' is {value}" for name, value in values if not math.isfinite(value)), "")
        kept = " The checkpoints from before that are kept." if self._saved_at else ""
        raise Diverged(
            f"Training diverged by step {self._progress.iteration:,}: {weight} is not finite{logged}.{kept}"
            + GENERAL_FIX
        )

    def require_folder(self) -> None:
        """Ends a run whose folder was renamed or removed, after a save where the folder is now or beside it."""
        storage, coordinator = self._job.storage, self._job.coordinator
        if self._job.is_saved and coordinator.from_chief(
            "the folder", storage is not None and storage.folder.has_moved
        ):
            self.require_finite()
            self.save()
            whereabouts = coordinator.from_chief("the folder's place", storage and storage.whereabouts())
            raise RunFailed(f"{whereabouts} To continue, give that folder as --run-dir.")

    def save_new_steps(self) -> None:
        if self._has_unsaved_work():
            self.require_finite()
            self.save()

    def snapshot(self) -> Callable[[], None]:
        """Its result puts back the variables, for a run that then ends. Its last save has the present Python state."""
        put_back, states = snapshot(self._runner.inventory), read_states(self._stateful)

        def undo() -> None:
            put_back()
            self._states_before = states

        return undo

    @contextmanager
    def saving_on_a_fault(
        self, *, undo: Callable[[], None] | None = None, first: Callable[[], None] | None = None
    ) -> Iterator[None]:
        """Around whatever runs between two steps, so that no fault there costs training.

        Before such a save, `undo` takes back what must not be saved, and `first` is called.
        """
        try:
            with self._job.coordinator.together():
                yield
        except BaseException as error:
            if self._has_unsaved_work() and self._can_save_after(error):
                if undo is not None:
                    undo()
                if first is not None:
                    with suppress(Exception):  # The first error is the one to tell.
                        first()
                self._save_on_the_way_out()
            raise

    def save(self) -> None:
        """For weights that are known to be finite."""
        if not self._job.is_saved:
            return
        state = as_saved(self._progress, self._runner.get_state()) | self._startup_state
        elsewhere = parts_of_other_workers(self._job.coordinator, self._runner.inventory)
        if self._saver is not None:
            is_last = self._progress.is_over(self._job.options) or self._job.interrupts.signalled is not None
            of_data = data_states(self._runner, is_last=is_last)
            self._saver.save(
                self._runner.inventory, state, elsewhere, (self._states_before or read_states(self._stateful)) | of_data
            )
        self._saved_at, self._saved_epochs = self._progress.iteration, self._progress.epochs
        self.cadence.restart()

    def _has_unsaved_work(self) -> bool:
        """What `start_epoch` has assigned is none: a resume calls it again."""
        now = (self._progress.iteration, self._progress.epochs)
        return self._job.is_saved and now != (self._saved_at, self._saved_epochs)

    def _can_save_after(self, error: BaseException) -> bool:
        coordinator = self._job.coordinator
        if isinstance(error, Diverged) or self._job.interrupts.is_leaving_at_once:
            return False
        if coordinator.size == 1:
            return True
        are_all_here = isinstance(error, Exception) and coordinator.can_save_after(error)
        return are_all_here and len(set(coordinator.gather("the steps done", self._progress.iteration))) == 1

    def _save_on_the_way_out(self) -> None:
        with suppress(RunFailed):  # The log may be what fails.
            try:
                self.require_finite()
                self.save()
                if self._saver is not None:
                    self._saver.wait()
            except RunFailed as failure:
                logger.warning(f"The last steps could not be saved. {failure}")
            else:
                logger.info(f"Saved at step {self._progress.iteration:,}, before the error.")
            if self._job.storage is not None and self._job.storage.folder.has_moved:
                logger.warning(self._job.storage.whereabouts())

    def _require_few_skips(self) -> None:
        if (name := self._runner.health.first_stalled()) is not None:
            raise Diverged(
                f"By step {self._progress.iteration:,}, '{name}' has skipped {SKIP_LIMIT} updates in a row, since its "
                "gradients were not finite at any loss scale. Look for NaN in the data or the loss, compute large "
                "values in float32, or set precision to mixed_bfloat16."
            )
