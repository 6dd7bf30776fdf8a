"""The outer loop: train an epoch, evaluate, call the hooks, report, save."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from stepkit.base.epoch import Row, Values
from stepkit.base.errors import Diverged, RunFailed
from stepkit.base.spans import parse_interval
from stepkit.driver.best import Best
from stepkit.driver.evaluation import Evaluation
from stepkit.driver.hooks import call_hooks
from stepkit.driver.interrupts import Request
from stepkit.driver.job import Job
from stepkit.driver.narrator import Narrator
from stepkit.driver.progress import Progress
from stepkit.driver.timing import Cadence, Pace
from stepkit.driver.trainee import Trainee
from stepkit.report.grids import grids_of
from stepkit.store.history import append_history


class Loop:
    def __init__(self, job: Job, trainee: Trainee, progress: Progress, history: list[Row]) -> None:
        self.job, self.options, self.trainee, self.progress, self.history = (
            job,
            job.options,
            trainee,
            progress,
            history,
        )
        self.narrator = Narrator(job.reporter, trainee, progress, job.options)
        self._plan = trainee.training
        self._pace = Pace(trainee.training)
        self._saves = Cadence(parse_interval("save_every", self.options.save_every))
        self._logs = Cadence(parse_interval("log_every", self.options.log_every))
        self._best = Best(self.options.best, self.options.patience, history) if self.options.best else None
        self._evaluation = trainee.evaluation and Evaluation(
            trainee.evaluation, self.options.eval_steps, job.reporter.display, job.interrupts
        )
        self._saved_at = progress.iteration

    def run(self) -> Request | None:
        """From the first epoch that is left, which has been started. Gives what cut the run short, if anything."""
        interrupts = self.job.interrupts
        while True:
            self._train_epoch()
            if not self.progress.epoch_is_trained and self.progress.is_over(self.options):
                self._end_within_epoch()
                return None
            values = self._evaluated() if self.progress.epoch_is_trained else None
            if values is None:
                self._save_within_epoch()
                return interrupts.request()
            self._finish_epoch(values)
            if self.progress.is_over(self.options):
                return None
            if request := interrupts.request():
                return request
            self.trainee.start_epoch(self.progress.epochs + 1)
            self.trainee.build()

    def _train_epoch(self) -> None:
        """Until the epoch's last step, the run's last step, or a request to leave."""
        progress = self.progress
        while not (progress.epoch_is_trained or progress.is_over(self.options)):
            self._advance()
            if progress.epoch_is_trained:  # The end of the epoch logs and saves.
                return
            if self._logs.is_due(progress.iteration):
                self.narrator.log_point(self._values())
                self._logs.restart()
            if progress.is_over(self.options) or self.job.interrupts.request():
                return
            if self._saves.is_due(progress.iteration):
                self._save_within_epoch()

    def _advance(self) -> None:
        options, progress = self.options, self.progress
        steps = self._pace.advance(
            options.steps and options.steps - progress.iteration,
            options.steps_per_epoch and max(1, options.steps_per_epoch - progress.epoch_steps),
            self._saves.steps_left(progress.iteration),
            self._logs.steps_left(progress.iteration),
        )
        progress.iteration += steps
        progress.epoch_steps += steps
        length = options.steps_per_epoch
        progress.epoch_is_trained = progress.epoch_steps >= length if length else self._plan.stream.current.ended
        if not all(map(math.isfinite, self._plan.task.sums.read().values())):
            self._require_finite()
        if self.job.storage is not None:
            self.job.storage.saver.raise_failure()
        self.narrator.training(self._pace.steps_per_second)

    def _finish_epoch(self, values: Values) -> None:
        progress, steps = self.progress, self.progress.epoch_steps
        row: Row = {"epoch": progress.epochs + 1, "iteration": progress.iteration, **values}
        self._call_hooks(row)
        self.history.append(row)
        if self._best is not None:
            self._best.observe(row)
            progress.best_iteration = self._best.iteration
            progress.stop_reason = progress.stop_reason or self._best.stop_reason()
        progress.epochs, progress.epoch_steps, progress.epoch_is_trained = row["epoch"], 0, False
        self._plan.task.reset()
        if self.job.storage is not None:
            append_history(self.job.storage.path, row)
        with self._saved_after():
            self.narrator.epoch(row, steps, self._pace.steps_per_second)
            self._logs.restart()
            self._write_samples()
        if self._best is not None:
            self._best.require_seen(row)

    def _end_within_epoch(self) -> None:
        self._require_finite()
        with self._saved_after():
            self.narrator.part_of_epoch(self._evaluated() or self._values())
            self._write_samples()

    def _call_hooks(self, row: Row) -> None:
        if hooks := self.job.recipe.hooks:
            with self.trainee.open_to_change("hooks", row["epoch"]):
                stop = call_hooks(hooks, self.trainee.record.step, row, self.history, self.job.run_dir)
            self.progress.stop_reason = None if stop is None else str(stop.reason)
            self._require_finite()

    def _values(self) -> Values:
        return self._plan.task.read() | self.trainee.learning_rates()

    def _evaluated(self) -> Values | None:
        """All the metrics of the epoch so far, or None if a signal cut the evaluation short."""
        self._require_finite()
        training = self._plan.task.read()
        validation = self._evaluation.run() if self._evaluation else {}
        return None if validation is None else training | validation | self.trainee.learning_rates()

    def _write_samples(self) -> None:
        if self.job.reporter.records is not None and self.trainee.record.samples is not None:
            self.job.reporter.records.pictures(grids_of(self.trainee.samples()), self.progress.iteration)

    def _require_finite(self) -> None:
        if (bad := self.trainee.health.first_bad()) is None:
            return
        logged = [
            f" '{name}' is {value}." for name, value in self._plan.task.read().items() if not math.isfinite(value)
        ]
        kept = " The checkpoints from before that are kept." if self.job.storage and self._saved_at else ""
        raise Diverged(
            f"Training diverged by step {self.progress.iteration:,}: {bad} is not finite.{''.join(logged[:1])}{kept} "
            "Lower the learning rate, clip the gradients, or look for NaN in the data."
        )

    @contextmanager
    def _saved_after(self) -> Iterator[None]:
        """The records come first, so that no saved step lacks them. A fault in a logger costs no training."""
        try:
            yield
        except RunFailed:
            raise
        except Exception:
            self.save()
            raise
        self.save()

    def _save_within_epoch(self) -> None:
        if self.job.storage is not None and self.progress.iteration != self._saved_at:
            self._require_finite()
            self.save()

    def save(self) -> None:
        if self.job.storage is None:
            return
        progress, saver = self.progress, self.job.storage.saver
        self.trainee.note_in(progress)
        saver.save(self.trainee.inventory, progress.as_json(), progress.iteration, progress.best_iteration)
        self._saved_at = progress.iteration
        self._saves.restart()
