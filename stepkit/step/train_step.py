"""The base class of a training step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.spans import is_count
from stepkit.compat.functions import unconverted
from stepkit.step.state.walk import is_container, walk


@dataclass(frozen=True)
class BuildContext:
    """What the driver knows before a step is built, and its `__init__` may read."""

    total_steps: int | None = None
    rng: tf.random.Generator | None = None


_build_context: ContextVar[BuildContext | None] = ContextVar("build_context", default=None)


@contextmanager
def building_with(context: BuildContext) -> Iterator[None]:
    token = _build_context.set(context)
    try:
        yield
    finally:
        _build_context.reset(token)


class _Members:
    """The attributes of some types, by name. An attribute that the step assigns hides this descriptor."""

    def __init__(self, *types: type) -> None:
        self.types = types

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, step: Any, owner: type) -> dict[str, Any]:
        if step is None:
            return {}
        # The same dict each time, so that `self.metrics["name"] = ...` holds.
        members = vars(step).setdefault("_members", {}).setdefault(self.name, {})
        attributes = {name: value for name, value in vars(step).items() if name != "_members"}
        for path, value in walk(attributes, is_container):
            if isinstance(value, self.types) and not any(value is member for member in members.values()):
                members[".".join(path)] = value
        return members


class TrainStep:
    """One iteration of training, and the models, optimizers, losses and metrics that it needs.

    Define `train(batch)`. These are optional:

    - `evaluate(batch)` returns values to log as `val_<name>`;
    - `predict(batch)` returns tensors with one row an example, for `stepkit.predict`;
    - `samples()` returns a dict of image batches in [0, 1], which are written as grids;
    - `start_epoch(number)` runs as plain Python before each epoch, and again on resume.
    """

    models: Any = _Members(keras.Layer, tf.Module)
    optimizers: Any = _Members(keras.Optimizer)
    losses: Any = _Members(keras.losses.Loss)
    metrics: Any = _Members(keras.Metric)

    # Set while the driver runs or traces the step.
    _answer_every: Callable[[int], bool] | None = None

    def __init__(self) -> None:
        context = _build_context.get() or BuildContext()
        self.total_steps = context.total_steps
        self.rng = context.rng or tf.random.Generator.from_seed(0, alg="philox")
        self.iteration = tf.Variable(0, dtype=tf.int64, trainable=False, name="iteration")

    def train(self, batch: Any, /) -> Any:
        """One iteration on one replica's share of a batch. It may return a dict of values to log."""
        raise NotImplementedError

    @unconverted
    def every(self, k: int) -> bool:
        """Whether this is a k-th step, as a Python bool: `if self.every(5):` may hold an update."""
        if not is_count(k) or k >= 2**31:
            raise StepkitError(f"every() was given {k!r}. Give it a Python whole number, 1 or more.")
        if self._answer_every is not None:
            return self._answer_every(int(k))
        return (int(self.iteration) + 1) % int(k) == 0 if tf.executing_eagerly() else refuse_every(int(k))


def refuse_every(k: int) -> bool:
    raise StepkitError(f"every({k}) counts training steps, so it only works inside train, as the driver runs it.")


@contextmanager
def answering_every(step: Any, answer: Callable[[int], bool]) -> Iterator[None]:
    if not isinstance(step, TrainStep):
        yield
        return
    step._answer_every = answer
    try:
        yield
    finally:
        del step._answer_every
