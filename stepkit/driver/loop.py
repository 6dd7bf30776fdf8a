"""The outer loop: train an epoch, evaluate, call the hooks, report, save."""

from stepkit.base.epoch import Row, Values
from stepkit.base.errors import listing
from stepkit.base.notices import notices
from stepkit.driver.best import Best
from stepkit.driver.evaluation import Evaluation
from stepkit.driver.hooks import call_hooks
from stepkit.driver.interrupts import Request
from stepkit.driver.job import Job
from stepkit.driver.keeper import Keeper
from stepkit.driver.narrator import Narrator
from stepkit.driver.progress import Progress
from stepkit.driver.sharing import following_the_chief
from stepkit.driver.stepper import Stepper
from stepkit.driver.trainee import Trainee
from stepkit.report.grids import grids_of
from stepkit.store.history import append_history


class Loop:
    def __init__(self, job: Job, trainee: Trainee, progress: Progress, history: list[Row]) -> None:
        self.job = job
        self.trainee = trainee
        self.progress = progress
        self.history = history
        self.narrator = Narrator(job.reporter, trainee, progress, job.options)
        self.keeper = Keeper(job, trainee, progress)
        self._stepper = Stepper(job, trainee, progress, self.keeper, self.narrator)
        self._evaluation = None if trainee.evaluation is None else Evaluation(job, trainee.evaluation)
        self._best = None if job.options.best is None else Best(job.options.best, job.options.patience, history)

    def run(self) -> Request | None:
        """From the first epoch that is left, which has been started. Gives what cut the run short, if anything."""
        job, progress = self.job, self.progress
        while True:
            self._stepper.train_epoch()
            if progress.epoch_is_trained and (values := self._evaluated()) is not None:
                self._finish_epoch(values)
            elif progress.is_over(job.options):
                return self._end_within_epoch()
            if progress.is_over(job.options):
                return None
            self.keeper.require_folder()
            if request := job.interrupts.request():
                self.keeper.save_new_steps()
                return request
            self.trainee.start_epoch(progress.epochs + 1)
            self.trainee.build()

    def _finish_epoch(self, values: Values) -> None:
        progress, steps = self.progress, self.progress.epoch_steps
        row: Row = {"epoch": progress.epochs + 1, "iteration": progress.iteration, **values}
        with self.keeper.saving_on_a_fault(undo=bool(self.job.recipe.hooks)):
            stop_reason = self._call_hooks(row)
            if self.job.storage is not None:
                append_history(self.job.storage.folder, row)
        progress.stop_reason = stop_reason
        self._add_to_history(row)
        progress.epochs, progress.epoch_steps, progress.epoch_is_trained = row["epoch"], 0, False
        self.trainee.training.task.reset()
        with self.keeper.saving_on_a_fault():  # The records come first, so that no saved step lacks them.
            self.narrator.epoch(row, steps, self._stepper.pace.steps_per_second)
            self._write_samples()
        self.keeper.save()
        if self._best is not None:
            self._best.require_seen(row)

    def _end_within_epoch(self) -> Request | None:
        """Gives the signal that cut the evaluation short, if one did."""
        if (values := self._evaluated()) is not None:
            with self.keeper.saving_on_a_fault():
                self.narrator.part_of_epoch(values)
                self._write_samples()
        self.keeper.save_new_steps()
        return self.job.interrupts.signal() if values is None else None

    def _evaluated(self) -> Values | None:
        """All the metrics of the epoch so far, or None if a signal cut the evaluation short."""
        self.keeper.require_finite()
        with self.keeper.saving_on_a_fault():
            training = self.trainee.training.task.read()
            validation = {} if self._evaluation is None else self._evaluation.run()
            return None if validation is None else training | validation | self.trainee.optimizer_values()

    def _call_hooks(self, row: Row) -> str | None:
        """Gives their reason to stop, if they have one."""
        if not (hooks := self.job.recipe.hooks):
            return None
        team, before = self.job.team, self.trainee.inventory.parts()
        with following_the_chief(team, self.trainee.inventory), self.trainee.open_to_change("hooks", row["epoch"]):
            stop = call_hooks(hooks, self.trainee.record.step, row, self.history, self.job.run_dir)
        if self.job.storage is not None and (replaced := self.trainee.inventory.replaced_since(before)):
            notices.warning(
                f"A hook has replaced {listing(owner.name for owner in replaced)}, which a resume cannot "
                "repeat. Assign variables in hooks, and replace models or optimizers in start_epoch."
            )
        for its_row in reversed(team.gather("the hooks' metrics", row)):  # The chief's value wins.
            row.update(its_row)
        self.keeper.require_finite()
        return team.first("the hooks' answer", None if stop is None else str(stop.reason))

    def _add_to_history(self, row: Row) -> None:
        self.history.append(row)
        if self._best is not None:
            self._best.observe(row)
            # A mistyped metric has no best, and must not cost the run the one that it had.
            self.progress.best_iteration = self._best.iteration or self.progress.best_iteration
            self.progress.stop_reason = self.progress.stop_reason or self._best.stop_reason()

    def _write_samples(self) -> None:
        if self.job.is_saved and self.trainee.record.samples is not None:
            samples = self.trainee.samples()  # On every worker, since it may build a model or read a metric.
            if self.job.reporter.records is not None:
                self.job.reporter.records.pictures(grids_of(samples), self.progress.iteration)
