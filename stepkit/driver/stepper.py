"""The steps of an epoch, cut into calls at each place where something is to be logged or saved."""

from stepkit.base.spans import parse_interval
from stepkit.driver.job import Job
from stepkit.driver.keeper import Keeper
from stepkit.driver.narrator import Narrator
from stepkit.driver.progress import Progress
from stepkit.driver.timing import Cadence, Pace
from stepkit.driver.trainee import Trainee


class Stepper:
    def __init__(self, job: Job, trainee: Trainee, progress: Progress, keeper: Keeper, narrator: Narrator) -> None:
        self.pace = Pace(trainee.training)
        self._job = job
        self._trainee = trainee
        self._progress = progress
        self._keeper = keeper
        self._narrator = narrator
        self._logs = Cadence(parse_interval("log_every", job.options.log_every), job.team)
        self._logged_at = progress.iteration

    def train_epoch(self) -> None:
        """Until the epoch's last step, the run's last step, or a request to leave."""
        progress = self._progress
        self._logs.restart()
        while not (progress.epoch_is_trained or progress.is_over(self._job.options)):
            self._advance()
            self._report()
            if progress.epoch_is_trained or progress.is_over(self._job.options):  # Either end logs and saves.
                return
            self._keeper.require_folder()
            if self._job.interrupts.request():
                return
            if self._keeper.cadence.is_due(progress.iteration):
                self._keeper.save_new_steps()

    def _advance(self) -> None:
        """A fault inside a step leaves from here, unsaved, since its update may be half made."""
        progress, total, length = self._progress, self._job.options.steps, self._job.options.steps_per_epoch
        plan = self._trainee.training
        before = plan.done
        with plan.stream.holding_back_its_fault():
            self.pace.advance(
                None if total is None else total - progress.iteration,
                None if length is None else max(1, length - progress.epoch_steps),
                self._keeper.cadence.steps_left(progress.iteration),
                self._logs.steps_left(progress.iteration),
            )
        if steps := plan.done - before:
            progress.iteration += steps
            progress.epoch_steps += steps
            progress.epoch_is_trained = plan.stream.current.ended if length is None else progress.epoch_steps >= length

    def _report(self) -> None:
        with self._keeper.saving_on_a_fault(first=self._log_if_due):
            self._trainee.training.stream.current.fault.raise_if_any()
            self._keeper.watch()
            if self._job.wants_activity():
                self._narrator.training(self.pace.steps_per_second)
            self._log_if_due()

    def _log_if_due(self) -> None:
        progress = self._progress
        if progress.epoch_is_trained or progress.is_over(self._job.options) or progress.iteration == self._logged_at:
            return
        if self._logs.is_due(progress.iteration):
            self._logged_at = progress.iteration
            self._narrator.log_point(self._trainee.training.task.read() | self._trainee.optimizer_values())
            self._logs.restart()
