"""Puts a run's progress into words."""

import math
import time
from pathlib import Path
from typing import Any

from stepkit.base.epoch import Row, Values
from stepkit.base.log import logger
from stepkit.base.options import Options
from stepkit.base.urls import without_secrets
from stepkit.data.sources.nothing import NoDataPass
from stepkit.distribute.devices import thread_count
from stepkit.driver.epoch.hooks import metrics_of
from stepkit.driver.interrupts import Request
from stepkit.driver.progress import Progress
from stepkit.driver.step_runner import StepRunner
from stepkit.driver.timing import CallSizer
from stepkit.optimize.learning_rates import optimizer_values
from stepkit.optimize.updates import distinct, layers_in_module
from stepkit.report import text
from stepkit.report.displays.display import Activity
from stepkit.report.reporter import Reporter
from stepkit.step.logs.metrics import Captions


class ProgressLogger:
    def __init__(self, reporter: Reporter, runner: StepRunner, progress: Progress, options: Options) -> None:
        self._reporter = reporter
        self._runner = runner
        self._progress = progress
        self._options = options
        self._measured_length: int | None = None  # Of the last epoch, for data that does not tell its own.
        self._epoch_began = time.monotonic()
        self._rates = optimizer_values(runner.record)
        self._captions = Captions(runner.record.step, runner.record.members("metrics"))

    def summary(
        self,
        metadata: dict[str, Any],
        why_this_plan: str | None,
        why_these_threads: str | None,
        run_dir: Path | str | None,
    ) -> None:
        options = self._options
        totals = [(options.epochs, "epoch"), (options.steps, "step")]
        rows = [
            ("devices", f"{metadata['devices']}, {text.counted(thread_count(), 'thread')}{_aside(why_these_threads)}"),
            ("plan", metadata["plan"] + _aside(why_this_plan)),
            *([("precision", metadata["precision"])] if metadata["precision"] != "float32" else []),
            *((name, self._parameters(name)) for name in self._runner.record.members("models")),
            ("data", self._data()),
            ("until", " or ".join(text.counted(count, noun) for count, noun in totals if count is not None)),
            ("folder", "none, so nothing is saved" if run_dir is None else without_secrets(str(run_dir))),
        ]
        self._reporter.summary(rows)

    def training(self, sizer: CallSizer) -> None:
        progress, left, steps_per_second = self._progress, self._steps_left(), sizer.steps_per_second
        ends = [self._epoch_length(), None if left is None else progress.epoch_steps + left]
        total = min(filter(None, ends), default=None)
        seconds = left / steps_per_second if left is not None and steps_per_second else None
        values = self._runner.training.task.read()
        title = self._epoch_title(progress.epochs + 1)
        share = None if left is None else progress.iteration / max(1, progress.iteration + left)
        activity = Activity(title, progress.epoch_steps, total, steps_per_second, seconds, values, share, sizer.waiting)
        self._reporter.display.activity(activity)

    def log_point(self, values: Values) -> None:
        self._reporter.point(
            f"step {self._progress.iteration:,}", values, self._progress.iteration, "", self._steady(values)
        )

    def epoch(self, row: Row, steps: int, sizer: CallSizer) -> None:
        seconds, self._epoch_began = time.monotonic() - self._epoch_began, time.monotonic()
        self._measured_length = steps
        notes = ((text.duration, seconds), (text.rate, sizer.steps_per_second), (text.waiting, sizer.waiting))
        note = ", ".join(self._captions.of(row) + [in_words(value) for in_words, value in notes if value is not None])
        title = f"{self._epoch_title(row['epoch'])}  step {row['iteration']:,}"
        self._reporter.point(title, metrics_of(row), row["iteration"], f"({note})", self._steady(row))

    def part_of_epoch(self, values: Values) -> None:
        title = f"part of epoch {self._progress.epochs + 1}  step {self._progress.iteration:,}"
        note = " ".join(f"({each})" for each in self._captions.of(values))
        self._reporter.point(title, values, self._progress.iteration, note, self._steady(values))

    def ending(self, request: Request | None, *, trained: bool) -> None:
        self._reporter.display.close()
        progress, is_saved = self._progress, self._options.run_dir is not None
        where = f"step {progress.iteration:,}, after {text.counted(progress.epochs, 'epoch')}"
        if request is not None:
            advice = "It is saved: start it again to continue." if is_saved else "With no run_dir, nothing is saved."
            logger.info(f"{request.status.capitalize()} by {request.cause} at {where}. {advice}")
        elif progress.stop_reason is not None:
            advice = " It stays stopped. To go on, start a new run with --init-from this one." * (not trained)
            logger.info(f"Stopped early at {where}: {progress.stop_reason}.{advice}")
        elif trained or not progress.iteration:
            logger.info(f"Finished at {where}.")
        else:
            logger.info(
                f"This run is already finished, at {where}. Raise --epochs or --steps to go on, "
                "or pass --fresh to start over."
            )

    def _steady(self, values: Values) -> set[str]:
        """The optimizers' values that have not changed since the last line. They would only crowd the screen."""
        before, self._rates = self._rates, {name: values[name] for name in self._rates if name in values}
        return {name for name, rate in self._rates.items() if rate == before[name]}

    def _epoch_title(self, number: int) -> str:
        return f"epoch {number}" if self._options.epochs is None else f"epoch {number}/{self._options.epochs}"

    def _epoch_length(self) -> int | None:
        return self._options.steps_per_epoch or self._runner.training.stream.current.length or self._measured_length

    def _steps_left(self) -> int | None:
        options, progress, length = self._options, self._progress, self._epoch_length()
        lefts = [] if options.steps is None else [options.steps - progress.iteration]
        if options.epochs is not None and length is not None:
            lefts.append(max(0, (options.epochs - progress.epochs) * length - progress.epoch_steps))
        return min(lefts, default=None)

    def _parameters(self, name: str) -> str:
        model = self._runner.record.members("models")[name]
        if not getattr(model, "built", True):
            return "not built yet"
        parts = [model, *layers_in_module(model)]
        weights = distinct(each for part in parts for each in getattr(part, "weights", part.variables))
        training = distinct(each for part in parts for each in part.trainable_variables)
        total, trainable = (sum(math.prod(variable.shape) for variable in each) for each in (weights, training))
        return text.counted(total, "parameter") + (f", {trainable:,} trainable" if trainable != total else "")

    def _data(self) -> str:
        current, length = self._runner.training.stream.current, self._epoch_length()
        details = ["none" if isinstance(current, NoDataPass) else "endless"] if current.endless else []
        if current.examples is not None:
            details.append(text.counted(current.examples, "example"))
        if length is not None:
            details.append(f"{text.counted(length, 'step')} an epoch")
        return ", ".join(details) or "its length shows after the first pass"


def _aside(remark: str | None) -> str:
    return f" ({remark})" if remark else ""
