"""An optimizer gets slots for a variable when it first trains it, and keeps them if that is frozen again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.compat.functions import unconverted
from stepkit.compat.in_keras import keras_internals, keras_rebuilding
from stepkit.compat.in_keras.nested_optimizers import updating_optimizers
from stepkit.optimize.updates import distinct
from stepkit.step.state.inventory import backing
from stepkit.step.state.newborn import note_first_values

_ATTRIBUTE = "_growth"


@dataclass
class _Growth:
    """Kept on each optimizer that stepkit has built. One that the user has built stays as it is."""

    rebuilder: keras_rebuilding.Rebuilder
    offered: list[Any]  # All that it has been given, frozen or not.


def build_optimizer(optimizer: keras.Optimizer, needed: Sequence[Any], possible: Sequence[Any]) -> None:
    """Call it in each replica. `possible` is `needed`, and what may be unfrozen beside it."""
    provide_slots(optimizer, needed, possible)
    for variable in _unknown(optimizer, needed):
        raise StepkitError(
            f"The optimizer '{optimizer.name}' was built without {getattr(variable, 'path', variable.name)}, "
            "and cannot take it on. Give each call of minimize its own optimizer, or call "
            "optimizer.build(variables) in __init__ with all that it will ever train."
        )


def provide_slots(optimizer: keras.Optimizer, needed: Sequence[Any], possible: Sequence[Any]) -> None:
    """It takes on what it was offered before, and what its models have gained since, such as LoRA's weights."""
    if not optimizer.built:
        _outside_the_step(lambda: _build(optimizer, needed, possible))
        return
    offered, unknown = offered_to(optimizer), _unknown(optimizer, needed)
    if offered and unknown and (_ids(unknown) <= _ids(offered) or _ids(offered) <= _ids(possible)):
        wanted = _ids([*keras_internals.trained_variables(optimizer), *unknown])
        _growth_of(optimizer).offered = offered = distinct([*possible, *offered])
        _outside_the_step(lambda: _rebuild(optimizer, [each for each in offered if id(backing(each)) in wanted]))


def offered_to(optimizer: keras.Optimizer) -> list[Any]:
    """Empty for one that cannot take on more."""
    return _growth_of(optimizer).offered if _ATTRIBUTE in vars(optimizer) else []


def keep_slots_for(optimizer: keras.Optimizer, variables: list[Any]) -> None:
    """For just these. Call it outside the step, on an optimizer that can take on more."""
    _growth_of(optimizer).offered = distinct([*offered_to(optimizer), *variables])
    with keras_rebuilding.scope_of(optimizer):
        _rebuild(optimizer, variables)


def _build(optimizer: keras.Optimizer, needed: Sequence[Any], possible: Sequence[Any]) -> None:
    wanted = _ids(needed)
    rebuilder = keras_rebuilding.Rebuilder(optimizer, [each for each in possible if id(backing(each)) in wanted])
    if keras_rebuilding.ties_slots_to_variables(optimizer):
        vars(optimizer)[_ATTRIBUTE] = _Growth(rebuilder, list(possible))
    elif _ids(possible) != wanted:
        rebuilder.unbuild(optimizer)
        optimizer.build(list(possible))
    note_first_values(optimizer.variables)


def _rebuild(optimizer: keras.Optimizer, variables: list[Any]) -> None:
    slots = _growth_of(optimizer).rebuilder.rebuild(optimizer, variables)
    new = set(map(id, slots))
    for each in updating_optimizers(optimizer):
        for variable, average in keras_internals.moving_averages(each) if each.use_ema and each.built else ():
            if id(average) in new:
                average.assign(variable)  # The average of a weight that has not moved.
    note_first_values(slots)


def _outside_the_step(build: Callable[[], None]) -> None:
    """Once for all replicas, and at once: in the graph, what `build` assigns would be assigned at every step."""

    def eagerly(_: tf.distribute.Strategy) -> None:
        with tf.init_scope():
            build()

    tf.distribute.get_replica_context().merge_call(unconverted(eagerly))


def _growth_of(optimizer: keras.Optimizer) -> _Growth:
    return vars(optimizer)[_ATTRIBUTE]


def _unknown(optimizer: keras.Optimizer, variables: Sequence[Any]) -> list[Any]:
    return [each for each in variables if not keras_internals.knows_variable(optimizer, each)]


def _ids(variables: Sequence[Any]) -> set[int]:
    return {id(backing(each)) for each in variables}
