"""A tape that watches only what the updates train, so that a teacher keeps no activations and gets no gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.compat.in_tensorflow import tf_tapes
from stepkit.optimize.updates import Update
from stepkit.step.state.inventory import replica_parts


@contextmanager
def tape_for(updates: list[Update]) -> Iterator[tf.GradientTape]:
    """A variable that is made meanwhile, as by a model's first call, is watched as it is read."""
    # Keras takes a variable in as it makes it. A module may do so later, and an eager op may read it unseen by Python.
    has_module = any(_is_module(target) for update in updates for target in update.targets)
    watches_all = has_module and tf.executing_eagerly()
    passed_over: dict[int, tf.Variable] = {}

    def watch_if_trained(variable: tf.Variable) -> None:
        if id(variable) not in trained:
            trained.update(_trained(updates))
        if id(variable) in trained:
            tape.watch(trained[id(variable)])
        elif has_module and not watches_all and tf_tapes.is_recording():
            passed_over[id(variable)] = variable

    with tf.GradientTape(persistent=True, watch_accessed_variables=watches_all) as tape:
        trained = _trained(updates)
        tape.watch(list(trained.values()))
        with tf_tapes.noting_reads_of_new_variables(watch_if_trained, and_of_old=_inherits_variables(updates)):
            yield tape
    if passed_over and (late := passed_over.keys() & _trained(updates).keys()):
        raise StepkitError(
            f"The variable {passed_over[min(late)].name} was used before the model that is to train held it, so its "
            "gradient is lost. Assign it to its attribute first."
        )


def _inherits_variables(updates: list[Update]) -> bool:
    """A model that a later replica builds gets the variables that the first replica's has made."""
    context = tf.distribute.get_replica_context()
    is_split = context is not None and context.num_replicas_in_sync > 1
    return is_split and not all(getattr(target, "built", True) for update in updates for target in update.targets)


def _trained(updates: list[Update]) -> dict[int, tf.Variable]:
    """By their ids, and those of their copies on the replicas."""
    variables = (tf_tapes.watchable(each) for update in updates for each in update.variables())
    smooth = (each for each in variables if each is not None and (each.dtype.is_floating or each.dtype.is_complex))
    return {id(part): each for each in smooth for part in (each, *replica_parts(each))}


def _is_module(target: Any) -> bool:
    return isinstance(target, tf.Module) and not isinstance(target, keras.Layer)
