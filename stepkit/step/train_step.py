"""The base class of a training step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.typed.spans import is_count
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

    Subclass it, call `super().__init__()`, keep models and optimizers in attributes, and define `train(batch)`.
    These methods are optional:

    - `evaluate(batch)` returns values to log as `val_<name>`;
    - `predict(batch)` returns tensors with one row an example, for `stepkit.predict`;
    - `samples()` returns a dict of image batches in [0, 1], which are written as grids;
    - `start_epoch(number)` runs as plain Python before each epoch, from 1, and again on resume.

    Attributes:
        models: The layers, models and `tf.Module`s in the step's attributes, lists and dicts, by name:
            `self.blocks[0]` is `blocks.0`. Assign a dict to set it yourself, as for the next three.
        optimizers: The Keras optimizers, by name.
        losses: The Keras loss objects, by name.
        metrics: The Keras metrics, by name. They are logged, and reset after each epoch.
        iteration: An int64 variable with the number of completed steps. stepkit advances it.
        total_steps: The planned length of the run, for a schedule in `__init__`. None if the data does not tell it,
            or outside a run.
        rng: A `tf.random.Generator` whose draws depend only on the seed, the iteration and the replica, so that a
            resumed run draws the same.

    Example:
        The other examples use this `Line` and its `data`.

        >>> import keras, numpy as np, tensorflow as tf, stepkit
        >>> class Line(stepkit.TrainStep):
        ...     def __init__(self, learning_rate=0.3):
        ...         super().__init__()
        ...         self.model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        ...         self.optimizer = keras.optimizers.SGD(learning_rate)
        ...
        ...     def train(self, batch):
        ...         return stepkit.minimize(self.evaluate, batch, {"loss": (self.model, self.optimizer)})
        ...
        ...     def evaluate(self, batch):
        ...         x, y = batch
        ...         return {"loss": tf.square(self.model(x) - y)}
        ...
        ...     def predict(self, x):
        ...         return self.model(x)
        >>> x = np.linspace(-1, 1, 32, dtype="float32")[:, None]
        >>> data = stepkit.Arrays((x, 3 * x), batch_size=8)
        >>> stepkit.train(stepkit.Recipe(Line, data), epochs=2).status
        'finished'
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
        """One iteration of training. Define it in your subclass, and stepkit calls it on each replica.

        It is traced into a graph, so its Python runs only while it is traced. To debug it, use the plan `eager`.

        Args:
            batch: This replica's share of a batch, as tensors in the structure that the data gives.

        Returns:
            A dict of values to log, or None. Each is averaged over the epoch: a `[batch, ...]` tensor, a scalar, a
            `Weighted` or a `Mean`.

        Raises:
            NotImplementedError: The subclass does not define it.

        Example:
            >>> class NoisyLine(Line):
            ...     def train(self, batch):
            ...         x, y = batch
            ...         noisy = x + self.rng.normal(tf.shape(x), stddev=0.1)
            ...         return stepkit.minimize(self.evaluate, (noisy, y), {"loss": (self.model, self.optimizer)})
            >>> run = stepkit.train(stepkit.Recipe(NoisyLine, data))
        """
        raise NotImplementedError

    @unconverted
    def every(self, k: int) -> bool:
        """Whether this is a k-th step, for work that `train` does only now and then.

        Args:
            k: The period in steps, as a Python int.

        Returns:
            True when `(iteration + 1) % k == 0`. It is a Python bool even in a graph, so an `if` on it may hold an
            update, which an `if` on a tensor may not on several devices.

        Raises:
            StepkitError: `k` is no whole number above 0, or the call is outside `train` as stepkit runs it.

        Example:
            >>> class SlowLine(Line):
            ...     def train(self, batch):
            ...         if self.every(2):
            ...             return super().train(batch)
            >>> int(stepkit.train(stepkit.Recipe(SlowLine, data), steps=4).step.optimizer.iterations)
            2
        """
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
