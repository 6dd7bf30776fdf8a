"""The steps of an epoch, cut into calls at each place where something is to be logged or saved."""

from stepkit.base.typed.spans import parse_interval
from stepkit.driver.divergence.witness import Witness
from stepkit.driver.epoch.batch_events import BatchEvents
from stepkit.driver.epoch.watching import open_watch
from stepkit.driver.job import Job
from stepkit.driver.progress import Progress
from stepkit.driver.progress_logger import ProgressLogger
from stepkit.driver.saving.checkpointing import Checkpointer
from stepkit.driver.step_runner import StepRunner
from stepkit.driver.timing import Cadence, CallSizer
from stepkit.optimize.learning_rates import optimizer_values


class Stepper:
    def __init__(
        self,
        job: Job,
        runner: StepRunner,
        progress: Progress,
        checkpointer: Checkpointer,
        progress_logger: ProgressLogger,
        witness: Witness,
    ) -> None:
        self.watch = open_watch(job, runner)
        self.sizer = CallSizer(runner.training)
        self._job = job
        self._runner = runner
        self._progress = progress
        self._checkpointer = checkpointer
        self._progress_logger = progress_logger
        self._witness = witness
        self._logs = Cadence(parse_interval("log_every", job.options.log_every), job.coordinator)
        self._logged_at = progress.iteration
        self._batches = BatchEvents(job.parts.listener, "train")

    def train_epoch(self) -> None:
        """Until the epoch's last step, the run's last step, or a request to leave."""
        progress = self._progress
        self._logs.restart()
        if not progress.epoch_steps:
            self._runner.gauges.reset()
        self._witness.note_state()
        while not (progress.epoch_is_trained or progress.is_over(self._job.options)):
            self._advance()
            self._report()
            if progress.epoch_is_trained or progress.is_over(self._job.options):  # Either end logs and saves.
                return
            self._checkpointer.require_folder()
            if self._job.interrupts.request():
                return
            if self._checkpointer.cadence.is_due(progress.iteration):
                self._checkpointer.save_new_steps()
                self._witness.note_state()

    def _advance(self) -> None:
        """A fault inside a step leaves from here, unsaved, since its update may be half made.

        So does one in a batch event, which a resume would not repeat.
        """
        progress, total, length = self._progress, self._job.options.steps, self._job.options.steps_per_epoch
        plan = self._runner.training
        before, until_event = plan.done, self._batches.before_call(progress.epoch_steps)
        with self._witness.seeing_a_call(), plan.stream.holding_back_its_fault():
            self.sizer.advance(
                None if total is None else total - progress.iteration,
                None if length is None else max(1, length - progress.epoch_steps),
                self._checkpointer.cadence.steps_left(progress.iteration),
                self._logs.steps_left(progress.iteration),
                until_event,
                self.watch.before_call(),
            )
            is_counted_out = length is not None and progress.epoch_steps + plan.done - before >= length
            if not is_counted_out:  # Otherwise the next batch waits for the hooks.
                plan.stream.find_the_end()
        if steps := plan.done - before:
            progress.iteration += steps
            progress.epoch_steps += steps
            ended = plan.stream.current.ended
            is_last = ended if length is None else progress.epoch_steps >= length
            progress.epoch_is_trained = self._batches.after_call(
                progress.epoch_steps, is_last=is_last, pass_has_ended=ended
            )

    def _report(self) -> None:
        with self._checkpointer.saving_on_a_fault(first=self._log_if_due):
            self._runner.training.stream.current.fault.raise_if_any()
            self._checkpointer.watch()
            if self._job.wants_activity():
                self._progress_logger.training(self.sizer)
            self._log_if_due()

    def _log_if_due(self) -> None:
        progress = self._progress
        if progress.epoch_is_trained or progress.is_over(self._job.options) or progress.iteration == self._logged_at:
            return
        if self._logs.is_due(progress.iteration):
            self._logged_at = progress.iteration
            values = self._runner.training.task.read() | optimizer_values(self._runner.record)
            self._progress_logger.log_point(values | self.watch.values())
            self.watch.write_histograms(is_within_epoch=True)
            self._logs.restart()
