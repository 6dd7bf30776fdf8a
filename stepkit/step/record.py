"""Turns each kind of step into one record. Nothing else probes a step's attributes."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError, kind_of, suggestion
from stepkit.step.keras_model import ModelMetrics, ModelStep, is_keras_model
from stepkit.step.logs.metrics import Metrics
from stepkit.step.state.walk import VARIABLE_TYPES
from stepkit.step.train_step import TrainStep

_MEMBER_TYPES: dict[str, tuple[Any, str]] = {
    "models": ((keras.Layer, tf.Module), "a Keras model or layer"),
    "optimizers": (keras.Optimizer, "a Keras 3 optimizer"),
    "losses": (object, ""),
    "metrics": (keras.Metric, "a Keras metric"),
}


@dataclass(frozen=True)
class StepRecord:
    step: Any  # As the user gave it.
    adapted: Any  # What has the methods and members: the step itself, or its adapter.
    train: Callable[[Any], Any]
    evaluate: Callable[[Any], Any] | None
    samples: Callable[[], Any] | None
    start_epoch: Callable[[int], Any] | None
    iteration: Any  # The step's counter, if it has one.
    counts_itself: bool
    rng: tf.random.Generator | None  # The generator that the driver seeds.

    @property
    def name(self) -> str:
        return type(self.step).__name__

    @property
    def is_compiled_model(self) -> bool:
        return isinstance(self.adapted, ModelStep)

    def method(self, name: str) -> Callable[[Any], Any] | None:
        """One that takes a batch. Training does not call `predict`, so its form is checked only here."""
        return _method(self.adapted, name, "batch")

    def members(self, kind: str) -> dict[str, Any]:
        """The step's models, optimizers or metrics as they are now: it may add some as it goes."""
        return {str(name): member for name, member in (getattr(self.adapted, kind, None) or {}).items()}

    def open_metrics(self) -> Metrics:
        """Training and evaluation each have their own."""
        return ModelMetrics(self.step) if self.is_compiled_model else Metrics(lambda: self.members("metrics"))


def record_of(step: Any) -> StepRecord:
    """Refuses a step that lacks something, with the fix."""
    if step is None or isinstance(step, type):
        raise StepkitError(f"The recipe's step function returned {step!r}. Return the built step from it.")
    step = ModelStep(step) if is_keras_model(step) else step
    is_train_step = isinstance(step, TrainStep)
    if is_train_step and not {"iteration", "rng", "total_steps"} <= vars(step).keys():
        raise StepkitError(f"{type(step).__name__} is not set up. Begin its __init__ with super().__init__().")
    train = _train_method(step)
    for kind in _MEMBER_TYPES:
        _check_members(step, kind)
    return StepRecord(
        step=step.model if isinstance(step, ModelStep) else step,
        adapted=step,
        train=train,
        evaluate=_method(step, "evaluate", "batch"),
        samples=_method(step, "samples"),
        start_epoch=_method(step, "start_epoch", "number"),
        iteration=_counter(step),
        counts_itself=not is_train_step,
        rng=step.rng if is_train_step else None,
    )


def _train_method(step: Any) -> Callable[[Any], Any]:
    train = _method(step, "train", "batch")
    if getattr(train, "__func__", None) is TrainStep.train:
        train = None
    elif train is None:
        train = _method(step, "__call__", "batch")
    if train is None:
        methods = [name for name in vars(type(step)) if name != "train"]
        near = suggestion("train", methods).replace("Did you mean", "Should it be the method now named")
        raise StepkitError(
            f"{type(step).__name__} has no train method. Add `def train(self, batch)`, which does one iteration.{near}"
        )
    return train


def _method(step: Any, name: str, *arguments: str) -> Any:
    method = getattr(step, name, None)
    if not callable(method) or (name != "__call__" and isinstance(method, keras.Layer)):
        return None
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        signature = ", ".join(["self", *arguments])
        raise StepkitError(
            f"{type(step).__name__}.{name} takes other arguments than stepkit gives it. "
            f"Write it as `def {name}({signature})`."
        ) from None
    return method


def _check_members(step: Any, kind: str) -> None:
    owner, members = type(step).__name__, getattr(step, kind, None)
    if members is None and kind in ("losses", "metrics"):
        return
    if not isinstance(members, Mapping):
        cause = f"{owner} has no `{kind}`" if members is None else f"{owner}.{kind} is {kind_of(members)}"
        raise StepkitError(
            f"{cause}. Make it a dict by name, as in self.{kind} = {{'name': ...}}. "
            f"A subclass of stepkit.TrainStep need not set it: its {kind} are found from its attributes."
        )
    expected, description = _MEMBER_TYPES[kind]
    for name, member in members.items():
        if not isinstance(member, expected):
            raise StepkitError(f"{owner}.{kind}[{name!r}] is {kind_of(member)}. Make it {description}.")


def _counter(step: Any) -> Any:
    counter = getattr(step, "iteration", None)
    if counter is None or isinstance(counter, VARIABLE_TYPES):
        return counter
    fix = (
        "Leave it as TrainStep sets it: the driver advances it."
        if isinstance(step, TrainStep)
        else "Make it tf.Variable(0, dtype=tf.int64, trainable=False), and advance it with assign_add(1)."
    )
    raise StepkitError(
        f"{type(step).__name__}.iteration is {kind_of(counter)}, which a graph would freeze and a checkpoint "
        f"would miss. {fix}"
    )
