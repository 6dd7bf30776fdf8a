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

    def train_epoch(self) -> None:
        """Until the epoch's last step, the run's last step, or a request to leave."""
        progress = self._progress
        self._logs.restart()
        while not progress.epoch_is_trained:
            self._advance()
            if progress.epoch_is_trained:  # The end of the epoch logs and saves.
                return
            if self._logs.is_due(progress.iteration):
                self._narrator.log_point(self._trainee.training.task.read() | self._trainee.optimizer_values())
                self._logs.restart()
            if progress.is_over(self._job.options) or self._job.interrupts.request():
                return
            if self._keeper.cadence.is_due(progress.iteration):
                self._keeper.save_new_steps()

    def _advance(self) -> None:
        progress, total, length = self._progress, self._job.options.steps, self._job.options.steps_per_epoch
        steps = self.pace.advance(
            None if total is None else total - progress.iteration,
            None if length is None else max(1, length - progress.epoch_steps),
            self._keeper.cadence.steps_left(progress.iteration),
            self._logs.steps_left(progress.iteration),
        )
        progress.iteration += steps
        progress.epoch_steps += steps
        pass_has_ended = self._trainee.training.stream.current.ended
        progress.epoch_is_trained = pass_has_ended if length is None else progress.epoch_steps >= length
        self._keeper.watch()
        if self._job.wants_activity():
            self._narrator.training(self.pace.steps_per_second)
