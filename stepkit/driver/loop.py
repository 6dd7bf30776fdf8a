"""The outer loop: train an epoch, evaluate, call the hooks, report, save."""

from collections.abc import Callable
from typing import Any

from stepkit.base.epoch import Row, Values
from stepkit.base.errors import listing
from stepkit.base.log import logger
from stepkit.data.sharing import also_undoing_draws
from stepkit.driver.divergence.witness import Witness
from stepkit.driver.epoch.evaluation import Evaluation, as_validation
from stepkit.driver.epoch.hooks import call_hooks
from stepkit.driver.epoch.stepper import Stepper
from stepkit.driver.fitting.settling import settle_micro_batches
from stepkit.driver.interrupts import Request
from stepkit.driver.job import Job
from stepkit.driver.multi_worker import following_the_chief
from stepkit.driver.progress import Progress
from stepkit.driver.progress_logger import ProgressLogger
from stepkit.driver.saving.checkpointing import Checkpointer
from stepkit.driver.step_runner import StepRunner
from stepkit.optimize.learning_rates import optimizer_values
from stepkit.report.grids import grids_of
from stepkit.store.results.best import Best
from stepkit.store.results.captions import Spans
from stepkit.store.results.history import append_history


class Loop:
    def __init__(
        self,
        job: Job,
        runner: StepRunner,
        progress: Progress,
        history: list[Row],
        startup_state: dict[str, Any],
        captions: Spans,
    ) -> None:
        self.job = job
        self.runner = runner
        self.progress = progress
        self.history = history
        self.progress_logger = ProgressLogger(job.reporter, runner, progress, job.options)
        self.checkpointer = Checkpointer(job, runner, progress, startup_state)
        self._witness = Witness(job, runner, startup_state)
        self._stepper = Stepper(job, runner, progress, self.checkpointer, self.progress_logger, self._witness)
        self._evaluation = None if runner.evaluation is None else Evaluation(job, runner.evaluation)
        best = job.options.best
        self._best = None if best is None else Best(best, job.options.patience, history, captions)

    def run(self) -> Request | None:
        """From the first epoch that is left, which has been started. Gives what cut the run short, if anything."""
        with self._witness.explaining():
            return self._run_epochs()

    def _run_epochs(self) -> Request | None:
        job, progress = self.job, self.progress
        while True:
            if not progress.epoch_steps:
                job.parts.listener.on_epoch_start(progress.epochs + 1)
            self._stepper.train_epoch()
            if progress.epoch_is_trained:
                self._finish_epoch()
            elif progress.is_over(job.options):
                return self._end_within_epoch()
            if progress.is_over(job.options):
                return None
            self.checkpointer.require_folder()
            if request := job.interrupts.request():
                self.checkpointer.save_new_steps()
                return request
            self.runner.start_epoch(progress.epochs + 1)
            self.runner.build()
            settle_micro_batches(self.runner.training)

    def _finish_epoch(self) -> None:
        """Unless a signal cuts the evaluation short."""
        progress, steps, undo = self.progress, self.progress.epoch_steps, self._snapshot()
        with self.checkpointer.saving_on_a_fault(undo=undo):
            if (values := self._evaluated()) is None:
                undo()
                return
            row: Row = {"epoch": progress.epochs + 1, "iteration": progress.iteration, **self._joined(*values)}
            stop_reason = self._call_hooks(row, *values)
            if self.job.storage is not None:
                append_history(self.job.storage.folder, row)
        del undo  # Or the next step would have to copy every variable.
        progress.stop_reason = stop_reason
        self._add_to_history(row)
        progress.epochs, progress.epoch_steps, progress.epoch_is_trained = row["epoch"], 0, False
        self.runner.training.task.reset()
        # The records come first, so that no saved step lacks them.
        with self.checkpointer.saving_on_a_fault(), self.job.reporter.audience.samples_first():
            self.progress_logger.epoch(row, steps, self._stepper.sizer)
            self._stepper.watch.write_histograms()
            self._write_samples()
        self.checkpointer.save()
        if self._best is not None:
            self._best.require_seen(row)

    def _end_within_epoch(self) -> Request | None:
        """Gives the signal that cut the evaluation short, if one did."""
        undo = self._snapshot()
        with self.checkpointer.saving_on_a_fault(undo=undo):
            values = self._evaluated()
        undo()  # A run that is extended must not differ from one that went on.
        if values is not None:
            with self.checkpointer.saving_on_a_fault(), self.job.reporter.audience.samples_first():
                self.progress_logger.part_of_epoch(self._joined(*values))
                self._stepper.watch.write_histograms()
                self._write_samples()
        self.checkpointer.save_new_steps()
        return self.job.interrupts.signal() if values is None else None

    def _snapshot(self) -> Callable[[], None]:
        """Of a step whose weights are finite. With no hook and no listener, the end of an epoch changes nothing."""
        self.checkpointer.require_finite()
        self._witness.acquit_steps()
        parts = self.job.parts
        undo = self.checkpointer.snapshot() if parts.hooks or parts.listener.is_active else lambda: None
        return also_undoing_draws(undo, self.runner.training.stream)

    def _evaluated(self) -> tuple[Values, Values] | None:
        """The values of training so far and of the evaluation, or None if a signal cut that short."""
        training = self.runner.training.task.read()
        if self._evaluation is None or not self.job.parts.listener.wants_evaluation(self.progress.epochs + 1):
            return training, {}
        return None if (validation := self._evaluation.run()) is None else (training, validation)

    def _joined(self, training: Values, validation: Values) -> Values:
        of_optimizers = optimizer_values(self.runner.record) | self._stepper.watch.values()
        return training | as_validation(validation) | of_optimizers

    def _call_hooks(self, row: Row, training: Values, validation: Values) -> str | None:
        """The listener comes first. Gives their reason to stop, if they have one."""
        parts, coordinator, inventory = self.job.parts, self.job.coordinator, self.runner.inventory
        if not (parts.hooks or parts.listener.is_active):
            return None
        before, stop = inventory.parts(), None
        with following_the_chief(coordinator, inventory):
            row.update(parts.listener.on_epoch_end(row["epoch"], training, validation))
            if parts.hooks:
                with self.runner.open_to_change("hooks", row["epoch"]):
                    stop = call_hooks(parts.hooks, self.runner.record.step, row, self.history, self.job.run_dir)
        if self.job.storage is not None and (replaced := inventory.replaced_since(before)):
            logger.warning(
                f"A hook has replaced {listing(owner.name for owner in replaced)}, which a resume cannot "
                "repeat. Assign variables in hooks, and replace models or optimizers in start_epoch."
            )
        for its_row in reversed(coordinator.gather("the hooks' metrics", row)):  # The chief's value wins.
            row.update(its_row)
        self.checkpointer.require_finite()
        return coordinator.first("the hooks' answer", parts.listener.stop_reason if stop is None else str(stop.reason))

    def _add_to_history(self, row: Row) -> None:
        self.history.append(row)
        if self._best is not None:
            self._best.observe(row)
            # A mistyped metric has no best, and must not cost the run the one that it had.
            self.progress.best_iteration = self._best.iteration or self.progress.best_iteration
            self.progress.stop_reason = self.progress.stop_reason or self._best.stop_reason()

    def _write_samples(self) -> None:
        if self.runner.record.samples is not None and self.job.wants_samples():
            samples = self.runner.samples()  # On every worker, since it may build a model or read a metric.
            if self.job.coordinator.is_chief:
                self.job.reporter.pictures(grids_of(samples), self.progress.iteration)
