"""Keras callbacks as a listener of the driver: called in the order of `Model.fit`, with its logs."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback, SwapEMAWeights, TensorBoard

from stepkit.base.epoch import ROW_KEYS, Values
from stepkit.base.errors import listing
from stepkit.base.events import Listener
from stepkit.base.log import logger
from stepkit.base.options import Options
from stepkit.compat.global_rng import seed_globals
from stepkit.compat.in_keras import keras_training
from stepkit.driver.saving.python_state import by_class_name
from stepkit.driver.step_runner import StepRunner
from stepkit.step.logs.metrics import unflattened
from stepkit.training.callback_state import CallbackState
from stepkit.training.model_changes import ModelChanges

_BATCH_METHODS = {
    "train": ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end"),
    "evaluate": ("on_test_batch_begin", "on_test_batch_end"),
}


class KerasCallbacks(Listener):
    is_active = True

    def __init__(self, callbacks: Iterable[Callback], *, first_epoch: int = 0, verbose: Any = "auto") -> None:
        self.callbacks = list(callbacks)
        self.evaluates_in_place = any(isinstance(each, SwapEMAWeights) for each in self.callbacks)
        self._first_epoch = first_epoch  # Keras's number, from 0, for the run's first.
        self._verbose = verbose
        self._last_logs: dict[str, Any] = {}
        self._states = {name: CallbackState(each) for name, each in by_class_name(self.callbacks).items()}
        self._of_batches = {task: [each for each in self.callbacks if _hears(each, task)] for task in _BATCH_METHODS}
        self._saved: dict[str, Any] | None = None
        self._has_begun_an_epoch = False

    def get_state(self) -> dict[str, Any]:
        return {
            "first_epoch": self._first_epoch,
            "stop_training": bool(self._model.stop_training),
            "last_logs": self._last_logs,
            "model": self._changes.kept,
            "callbacks": {name: each.read() for name, each in self._states.items()},
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._saved = state  # Until `on_train_begin` is over, which would reset it.

    def _restore(self, state: dict[str, Any]) -> None:
        self._first_epoch, self._last_logs = state["first_epoch"], state["last_logs"]
        self._model.stop_training = state["stop_training"]
        self._changes.restore(state["model"])
        for name in self._states.keys() & state["callbacks"].keys():
            self._states[name].write(state["callbacks"][name])

    def on_run_start(self, runner: StepRunner, options: Options) -> None:
        self._runner, self._model, self._seed = runner, runner.record.step, options.seed
        self._changes = ModelChanges(runner, is_watching=any(map(_is_users, self.callbacks)))
        self._epochs = None if options.epochs is None else self._first_epoch + options.epochs
        steps = options.steps_per_epoch or runner.training.stream.length
        saved = self._saved["callbacks"] if self._saved else {}
        for each in self.callbacks:
            each.set_model(self._model)
            each.set_params({"verbose": self._verbose, "epochs": self._epochs, "steps": steps})
        self._model.stop_training = False
        self._warn_of_waits()
        seed_globals(self._seed, "on_train_begin")
        for name, state in self._states.items():
            state.begin_training(saved.get(name), runner.inventory)
        runner.inventory.refresh()
        self._first_epoch = keras_training.restored_epoch(self._model) or self._first_epoch
        if self._saved is not None:
            self._restore(self._saved)

    def on_epoch_start(self, number: int) -> None:
        if not self._has_begun_an_epoch:  # The model may have been evaluated before. Later the driver resets.
            self._runner.training.task.reset()
            self._has_begun_an_epoch = True
        with self._changes.watching(is_before_first_step=number == 1):
            self._call("on_epoch_begin", self._first_epoch + number - 1, {})

    def batch_stride(self, task: str) -> int | None:
        return getattr(self._model, "steps_per_execution", 1) if self._of_batches[task] else None

    def on_batch_start(self, task: str, index: int) -> None:
        self._call_for_batch(task, _BATCH_METHODS[task][0], index, {})

    def on_batch_end(self, task: str, index: int) -> None:
        plan = next(each for each in self._runner.plans if each.task.name == task)
        logs = _logs(plan.task.sums.read() if self._runner.record.is_compiled_model else plan.task.read())
        last = keras_training.index_at_batch_end(index, self.batch_stride(task) or 1)
        self._call_for_batch(task, _BATCH_METHODS[task][1], last, logs)

    def cuts_short(self, task: str, *, pass_has_ended: bool) -> bool:
        return bool(self._model.stop_training if task == "train" else self._model.stop_evaluating)

    def on_evaluation_start(self) -> None:
        self._model.stop_evaluating = False
        self._call("on_test_begin", {})

    def on_evaluation_end(self, values: Values) -> None:
        self._call("on_test_end", _logs(values))

    def on_epoch_end(self, number: int, training: Values, validation: Values) -> Mapping[str, float]:
        given = self._last_logs = _logs(training | {f"val_{name}": value for name, value in validation.items()})
        logs = dict(given)
        with self._changes.watching(is_before_first_step=False):
            self._call("on_epoch_end", self._first_epoch + number - 1, logs)
        self.stop_reason = "a callback has set stop_training" if self._model.stop_training else None
        added = ((name, value) for name, value in logs.items() if value is not given.get(name) and name not in ROW_KEYS)
        return {name: float(value) for name, value in added if _is_number(value)}

    def on_run_end(self) -> None:
        self._call("on_train_end", dict(self._last_logs))

    def _call(self, method: str, *arguments: Any) -> None:
        """What callbacks draw depends on the place in the run alone."""
        seed_globals(self._seed, method, self._runner.training.done)
        for each in self.callbacks:
            getattr(each, method)(*arguments)

    def _call_for_batch(self, task: str, method: str, index: int, logs: dict[str, Any]) -> None:
        seed_globals(self._seed, method, self._runner.training.done, index)
        for each in self._of_batches[task]:
            getattr(each, method)(index, logs=logs)

    def _warn_of_waits(self) -> None:
        if names := {type(each).__name__ for plan in self._runner.plans for each in self._of_batches[plan.task.name]}:
            logger.warning(
                f"For the batch methods of {listing(names)}, the host waits for each step. That costs a few "
                "milliseconds a step, which makes a small model several times slower. Use on_epoch_end or log_every, "
                "or compile with a larger steps_per_execution."
            )


def _logs(values: Values) -> dict[str, Any]:
    return dict(sorted(unflattened(values).items()))


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (keras.ops.is_tensor(value) and np.ndim(value) == 0)


def _is_users(callback: Callback) -> bool:
    return not type(callback).__module__.startswith("keras.") or isinstance(callback, keras.callbacks.LambdaCallback)


def _hears(callback: Callback, task: str) -> bool:
    """Some of Keras's own override a batch method that does nothing as they are set."""
    is_idle = getattr(callback, "save_freq", None) == "epoch" or (
        isinstance(callback, TensorBoard)
        and callback.update_freq == "epoch"
        and not keras_training.is_profiling(callback)
    )
    methods = {name: getattr(callback, name) for name in _BATCH_METHODS[task]}
    overridden = [
        each for name, each in methods.items() if getattr(each, "__func__", each) is not getattr(Callback, name)
    ]
    return any(not (is_idle and getattr(each, "__module__", "").startswith("keras.")) for each in overridden)
