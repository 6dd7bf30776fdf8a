"""One entry of `minimize`'s `updates`: which variables a loss trains, and with what."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError, kind_of
from stepkit.compat.in_keras import keras_internals
from stepkit.step.state.walk import VARIABLE_TYPES, is_container, walk

_EXAMPLE = '{"loss": (self.model, self.optimizer)}'
# Those that `minimize` has been given. It skips one whose model is frozen, which is no mistake.
NAMED_OPTIMIZERS: weakref.WeakSet[keras.Optimizer] = weakref.WeakSet()


@dataclass(frozen=True)
class Update:
    loss_name: str
    targets: list[Any]  # Models and variables.
    optimizer: keras.Optimizer

    def variables(self) -> list[Any]:
        """What trains now. Ask after the forward pass, which may build a model."""
        found = (each for target in self.targets for each in getattr(target, "trainable_variables", [target]))
        return distinct(variable for variable in found if variable.trainable)

    def thawable_variables(self) -> list[Any]:
        """What trains now or once it is unfrozen, in an order that freezing does not change."""
        found: list[Any] = []
        for target in self.targets:
            if isinstance(target, keras.Layer):
                thawable = {id(variable) for variable in keras_internals.thawable_variables(target)}
                found += (each for each in target.weights if each.trainable or id(each) in thawable)
            else:
                found += getattr(target, "trainable_variables", [target])
        return distinct(found)

    def overlooked_variables(self) -> dict[str, tf.Variable]:
        """Keras does not count a bare `tf.Variable` among the weights of the layer that holds it."""
        return {
            f"{layer.name}.{name}": value
            for layer in self.layers()
            for name, value in vars(layer).items()
            if isinstance(value, tf.Variable) and value.trainable and layer.trainable
        }

    def layers(self) -> list[keras.Layer]:
        models = (target for target in self.targets if isinstance(target, keras.Layer))
        return [layer for model in models for layer in keras_internals.sublayers(model)]


def parse_updates(updates: Any) -> list[Update]:
    if not isinstance(updates, Mapping):
        raise StepkitError(f"minimize was given {kind_of(updates)} as its updates. Pass a dict: {_EXAMPLE}.")
    return [_parse(name, entry) for name, entry in updates.items()]


def distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())


def _parse(name: str, entry: Any) -> Update:
    if not (isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[1], keras.Optimizer)):
        raise StepkitError(f"The update for '{name}' must be a pair of what to train and its optimizer: {_EXAMPLE}.")
    targets = tf.nest.flatten(entry[0])
    if not targets:
        raise StepkitError(
            f"The update for '{name}' lists nothing to train. Pass the model itself: its list of variables is "
            "empty until it is built, and while it is frozen."
        )
    for target in targets:
        if not isinstance(target, (keras.Layer, tf.Module, *VARIABLE_TYPES)):
            raise StepkitError(
                f"The update for '{name}' is to train {kind_of(target)}. Pass a model, a variable, or a list of them."
            )
    NAMED_OPTIMIZERS.add(entry[1])
    return Update(name, [each for target in targets for each in (target, *layers_in_module(target))], entry[1])


def layers_in_module(model: Any) -> list[keras.Layer]:
    """A `tf.Module` does not see the variables of Keras layers."""
    if not isinstance(model, tf.Module) or isinstance(model, keras.Layer):
        return []
    held = walk(model, lambda each: isinstance(each, tf.Module) or is_container(each))
    return [each for _, each in held if isinstance(each, keras.Layer)]
