"""What `Model.fit` does around its callbacks: the history, `validation_freq`, and averaged weights at the end."""

from collections.abc import Mapping
from typing import Any

import keras
from keras.callbacks import Callback, CallbackList, History, TerminateOnNaN

from stepkit.base.epoch import Values
from stepkit.base.errors import StepkitError, kind_of
from stepkit.base.options import Options
from stepkit.distribute.replicas import row_count
from stepkit.driver.step_runner import StepRunner
from stepkit.training.callbacks import KerasCallbacks


class FitCallbacks(KerasCallbacks):
    def __init__(self, model: keras.Model, given: Any, *, first_epoch: int, verbose: Any, validation_freq: Any) -> None:
        callbacks = list(given.callbacks) if isinstance(given, CallbackList) else keras.tree.flatten(given or [])
        if wrong := [each for each in callbacks if not isinstance(each, Callback)]:
            raise StepkitError(f"callbacks holds {kind_of(wrong[0])}. Give instances of keras.callbacks.Callback.")
        own = [each for each in callbacks if isinstance(each, History)]
        self._history = model.history = own[-1] if own else History()
        super().__init__(callbacks if own else [*callbacks, self._history], first_epoch=first_epoch, verbose=verbose)
        self.evaluates_in_place = True
        self._validation_freq = validation_freq
        self._planned_first_epoch = first_epoch

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "first_rows": self._runner.record.adapted.first_rows}

    def on_run_start(self, runner: StepRunner, options: Options) -> None:
        saved = (self._saved or {}).get("first_rows", {})
        # The first batch of evaluation data that reads the model would be drawn an epoch early.
        plans = (plan for plan in runner.plans if plan is runner.training or not plan.stream.reads_the_model)
        unknown = (plan for plan in plans if plan.task.name not in saved)
        first_rows = {plan.task.name: int(row_count(plan.stream.current.peek())) for plan in unknown}
        runner.record.adapted.first_rows = first_rows | saved
        super().on_run_start(runner, options)

    def cuts_short(self, task: str, *, pass_has_ended: bool) -> bool:
        """An epoch of `fit` ends with the data, even before its `steps_per_epoch`."""
        return pass_has_ended or super().cuts_short(task, pass_has_ended=pass_has_ended)

    def wants_evaluation(self, number: int) -> bool:
        epoch, due = self._first_epoch + number, self._validation_freq
        return epoch in due if isinstance(due, list | tuple | set | range) else epoch % due == 0

    def on_epoch_end(self, number: int, training: Values, validation: Values) -> Mapping[str, float]:
        added = super().on_epoch_end(number, training, validation)
        if self._first_epoch != self._planned_first_epoch and self._first_epoch + number == self._epochs:
            self.stop_reason = "the epochs that BackupAndRestore left to do are done"
        return added

    def on_run_end(self) -> None:
        optimizer = self._model.optimizer
        if isinstance(optimizer, keras.Optimizer) and optimizer.built and optimizer.iterations.numpy() > 0:
            optimizer.finalize_variable_values(self._model.trainable_weights)
        super().on_run_end()

    def ends_on_divergence(self) -> bool:
        """Ends the epoch and the training as `fit` does, if a callback is there for that."""
        if not (self._model.stop_training or any(isinstance(each, TerminateOnNaN) for each in self.callbacks)):
            return False
        self.on_epoch_end(len(self._history.epoch) + 1, self._runner.training.task.read(), {})
        self.on_run_end()
        return True

    def history_between(self, first: int, end: int | None) -> History:
        """The run may have more epochs than this call asks for, when a script with several calls is run again."""
        history = self._history
        kept = [first <= epoch and (end is None or epoch < end) for epoch in history.epoch]
        if not all(kept):
            history.epoch = [epoch for epoch, is_kept in zip(history.epoch, kept, strict=True) if is_kept]
            for name, values in history.history.items():
                if len(values) == len(kept):
                    history.history[name] = [value for value, is_kept in zip(values, kept, strict=True) if is_kept]
        return history
