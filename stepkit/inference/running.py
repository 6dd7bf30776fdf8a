"""Evaluates a step, or predicts with it, outside a run: with the averaged weights, and leaving the step as it was."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from stepkit.base.epoch import Values
from stepkit.base.errors import StepkitError, shown
from stepkit.base.typed.spans import is_count
from stepkit.compat.advice import explaining_tensorflow
from stepkit.compat.global_rng import IsolatedRng
from stepkit.compat.numerics import computing_with
from stepkit.data.passes import Reading
from stepkit.data.sources.arrays import Arrays
from stepkit.data.sources.own_rows import OwnRows
from stepkit.data.stream import Stream
from stepkit.distribute.replicas import local_replicas
from stepkit.inference.keeping import traces_of
from stepkit.inference.outer_generators import warning_of_outer_generators
from stepkit.inference.seeds import check_seed
from stepkit.plans.eager import EagerPlan
from stepkit.plans.kept import KeptPlan, Traces
from stepkit.plans.prediction import predictions
from stepkit.plans.tracing.task import Setup, Task
from stepkit.step.origin import origin_of
from stepkit.step.randomness import own_generators_seeded
from stepkit.step.record import record_of
from stepkit.step.state.averaging import averaged_weights
from stepkit.step.state.inventory import Inventory

_CALL_STEPS = 16  # Not by the clock, since all workers must make the same calls.


def evaluate(step: Any, data: Any, steps: int | None = None) -> Values:
    """Scores a step on some data. It uses the averaged weights of `use_ema`, and leaves the step as it was.

    Args:
        step: A step with an `evaluate` method, from `run.step`, from `load` or from a hook's argument.
        data: Anything that a recipe takes as data, such as `Arrays` or a `tf.data.Dataset`.
        steps: The most batches to take. Default: one pass.

    Returns:
        Floats by name: the mean of each value that `step.evaluate` returns, and the result of each metric that it
        updates. No `val_` is put before the names.

    Raises:
        StepkitError: The step has no `evaluate`, `data` is no source of batches or is endless with no `steps`, or
            `steps` is no whole number above 0.

    Example:
        >>> step = stepkit.train(stepkit.Recipe(Line, data), epochs=5).step
        >>> stepkit.evaluate(step, data)["loss"] < 0.01
        True
    """
    with _running(step, "evaluate", data, steps) as (traces, stream):
        task = traces.task
        plan = EagerPlan(task, stream) if origin_of(step).is_eager else KeptPlan(traces, stream)
        task.reset()
        while plan.done != steps and not stream.current.ended:
            plan.advance(_CALL_STEPS if steps is None else min(_CALL_STEPS, steps - plan.done))
        return task.read()


def predict(step: Any, data: Any, steps: int | None = None, *, seed: int | None = None) -> Any:
    """Runs a step's `predict` over some data. It uses the averaged weights of `use_ema`, and leaves the step as it was.

    Args:
        step: A step with a `predict` method, from `run.step`, from `load` or from a hook's argument.
        data: Anything that a recipe takes as data. `Arrays` are not shuffled.
        steps: The most batches to take. Default: one pass.
        seed: Of whatever `step.predict` and the data draw. Default: the run's seed.

    Returns:
        NumPy arrays in the structure that `step.predict` returns, with one row an example in the order of the input.

    Raises:
        StepkitError: The step has no `predict` or it returns no dense tensors of one row an example, `data` is no
            source of batches or is endless with no `steps`, or `steps` or `seed` is out of range.

    Example:
        >>> step = stepkit.train(stepkit.Recipe(Line, data)).step
        >>> stepkit.predict(step, stepkit.Arrays(np.ones((5, 1), "float32"), batch_size=2)).shape
        (5, 1)
    """
    with (
        _running(step, "predict", in_order(data), steps, seed) as (traces, stream),
        nullcontext() if seed is None else warning_of_outer_generators(step, traces.task.title),
    ):
        return predictions(traces, stream, steps, eagerly=origin_of(step).is_eager)


@contextmanager
def _running(
    step: Any, name: str, data: Any, steps: int | None, seed: int | None = None
) -> Iterator[tuple[Traces, Stream]]:
    record, origin = record_of(step), origin_of(step)
    if steps is not None and not is_count(steps):
        raise StepkitError(f"steps is {shown(steps)}. Give a whole number, 1 or more.")
    check_seed(seed)
    if (method := record.method(name)) is None:
        raise StepkitError(f"{record.name} has no {name} method. Add `def {name}(self, batch)`.")
    inventory, used = Inventory(record), origin.seed if seed is None else int(seed)
    strategy = strategy_of(inventory)
    with (
        IsolatedRng(used, name),
        computing_with(origin.precision),
        explaining_tensorflow(),
        averaged_weights(inventory),
        nullcontext() if seed is None else own_generators_seeded(inventory, used, name),
    ):
        stream = Stream(data, used, Reading(local_replicas(strategy)), for_training=False)
        stream.step = step
        if steps is None and stream.current.endless:
            raise StepkitError(f"The data to {name} is endless. Set steps to the number of batches to take.")
        with traces_of(step, name, strategy, lambda: Task(Setup(inventory, strategy, used), name, method)) as traces:
            traces.task.seeder.use_seed(used)
            yield traces, stream
        stream.rewind()


def strategy_of(inventory: Inventory) -> tf.distribute.Strategy:
    spread = (each for each in inventory.variables.values() if isinstance(each, tf.distribute.DistributedValues))
    return next((each.distribute_strategy for each in spread), tf.distribute.get_strategy())


def in_order(data: Any) -> Any:
    if isinstance(data, OwnRows):
        return dataclasses.replace(data, batches=in_order(data.batches))
    if isinstance(data, Arrays):
        return Arrays(data.arrays, data.batch_size, shuffle=False, drop_remainder=data.drop_remainder)
    return data
