"""Finds out how a step calls its models. Of a subclassed one Keras remembers only the first shapes, and no dtype."""

import functools
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.compat.functions import shadowed, unconverted
from stepkit.compat.global_rng import IsolatedRng
from stepkit.compat.numerics import computing_with
from stepkit.compat.watching import is_inferring_shapes
from stepkit.data.specs import blank_batch
from stepkit.inference.exporting.converters.signatures import Call
from stepkit.inference.running import strategy_of
from stepkit.plans.tracing.task import Setup, Task
from stepkit.plans.tracing.traced import TracedStep
from stepkit.plans.variants import explore
from stepkit.step.origin import origin_of
from stepkit.step.state.inventory import Inventory, rolled_back


def calls_of(layers: Collection[keras.Layer], inventory: Inventory) -> dict[int, Call]:
    """By the id of each layer that training calls, or else evaluation, on batches like those of the run."""
    seen: dict[int, Call] = {}
    with ExitStack() as stack:
        for layer in layers:
            note = functools.partial(_note, seen, id(layer))
            stack.enter_context(shadowed(layer, {"call": _noting(layer.call, note)}))
        for name, specs in zip(("train", "evaluate"), origin_of(inventory.record.step).kept.shapes, strict=False):
            if specs.known and any(id(layer) not in seen for layer in layers):
                with suppress(StepkitError):  # An evaluation may need an extractor that is not at hand.
                    _rehearse(inventory, name, specs.known[-1])
    return seen


def _rehearse(inventory: Inventory, name: str, spec: Any) -> None:
    """It leaves no trace in the step."""
    origin = origin_of(inventory.record.step)
    with IsolatedRng(origin.seed, name), computing_with(origin.precision), rolled_back(inventory):
        task = Task(Setup(inventory, strategy_of(inventory), origin.seed), name, getattr(inventory.record, name))
        with task.counters.undoing():
            if origin.is_eager:
                explore(lambda answer: task.run(blank_batch(spec), answer))
            else:
                TracedStep(task, spec)


def _noting(call: Callable[..., Any], note: Callable[[Call], None]) -> Callable[..., Any]:
    @functools.wraps(call)
    def noting(*arguments: Any, **keywords: Any) -> Any:
        given = {name: each for name, each in keywords.items() if name != "training" and each is not None}
        if not is_inferring_shapes():
            note(tf.nest.map_structure(_spec_of, (arguments, given)))
        return call(*arguments, **keywords)

    return unconverted(noting)


def _spec_of(leaf: Any) -> Any:
    return tf.type_spec_from_value(leaf) if tf.is_tensor(leaf) else leaf


def _note(seen: dict[int, Call], key: int, call: Call) -> None:
    """The first call counts, but an axis whose size differs in a later one is left open."""
    first = seen.setdefault(key, call)
    with suppress(TypeError, ValueError):  # It is called in two ways.
        seen[key] = tf.nest.map_structure(_widened, first, call)


def _widened(first: Any, later: Any) -> Any:
    if not all(isinstance(each, tf.TensorSpec) for each in (first, later)) or first.shape.rank != later.shape.rank:
        return first
    return tf.TensorSpec(first.shape.most_specific_compatible_shape(later.shape), first.dtype)
