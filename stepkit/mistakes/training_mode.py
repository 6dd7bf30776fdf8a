"""BatchNorm and dropout in a model that is trained, but never called with `training=True`."""

import numbers
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.errors import some_of
from stepkit.base.typed.silence import TRAINING_MODE
from stepkit.compat.in_keras.keras_internals import sublayers
from stepkit.mistakes.mistake import Mistake
from stepkit.step.state.inventory import Inventory, Key

_SETTINGS = {"rate": "dropout", "dropout": "dropout", "recurrent_dropout": "dropout", "stddev": "noise"}
_EFFECTS = {
    "BatchNorm": "its BatchNorm never updates its statistics",
    "dropout": "its dropout is off",
    "noise": "its noise is off",
}


class Modes:
    """How each layer has been called, over all variants and stages."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._called: dict[int, keras.Layer] = {}
        self._in_training: set[int] = set()

    def note(self, layer: keras.Layer, training: Any) -> None:
        self._called[id(layer)] = layer
        if tf.is_tensor(training) or training:
            self._in_training.add(id(layer))

    def mistakes(self, trained: Container[int]) -> Iterator[Mistake]:
        """`trained` has the ids of the variables that an optimizer is applied to."""
        by_model: dict[str, dict[Key, str]] = defaultdict(dict)
        idle = self._never_in_training()
        pinned = self._pinned() if idle else set()
        for key, layer in idle.items():
            if id(layer) not in pinned and self._is_trained(key, trained):
                by_model[key.owner.name][key] = _kind_of(layer) or ""
        for name, kinds in by_model.items():
            effects = " and ".join(effect for kind, effect in _EFFECTS.items() if kind in kinds.values())
            yield Mistake(
                TRAINING_MODE,
                name,
                f"{self._inventory.record.name} trains '{name}', but never runs {some_of(kinds, 1)} with "
                f"training=True, so {effects}. {self._fix()} "
                "To keep such a layer as it is, set its trainable to False.",
            )

    def _fix(self) -> str:
        record = self._inventory.record
        if record.is_compiled_model and type(record.step).train_step is keras.Model.train_step:
            return "Give the model's call a training argument: without one, Keras's fit does not pass it."
        return "Call the model with training=True in the step."

    def _never_in_training(self) -> dict[Key, keras.Layer]:
        """A layer that is listed twice goes by its longest path, which tells the most of what holds it."""
        listed = sorted(self._inventory.layers.items(), key=lambda pair: len(_steps(pair[0])))
        keys = {id(layer): key for key, layer in listed}
        return {
            keys[at]: layer
            for at, layer in self._called.items()
            if at in keys and at not in self._in_training and layer.trainable and _kind_of(layer)
        }

    def _pinned(self) -> set[int]:
        """In a part that a model in training calls with training=False, as fine-tuning does with a backbone."""
        inside = {id(each) for at in self._in_training for each in sublayers(self._called[at])}
        parts = (self._called[at] for at in (inside & self._called.keys()) - self._in_training)
        return {id(each) for part in parts for each in sublayers(part) if each is not part}

    def _is_trained(self, layer: Key, trained: Container[int]) -> bool:
        """By its own weights, or by those of the smallest part around it that has any."""
        weights = {
            _steps(key): id(variable)
            for key, variable in self._inventory.variables.items()
            if key.owner == layer.owner and variable.dtype.is_floating and "moving_" not in key.path.split("/")[-1]
        }
        path = _steps(layer)
        for depth in range(len(path), -1, -1):
            if near := [at for steps, at in weights.items() if steps[:depth] == path[:depth]]:
                return any(at in trained for at in near)
        return True  # It stands alone, so it serves no purpose but training.


def _steps(key: Key) -> tuple[str, ...]:
    return tuple(filter(None, key.path.split("/")))


def _kind_of(layer: keras.Layer) -> str | None:
    """What it does only in training. A `call` of the user's may decide that for itself, as for Monte Carlo dropout."""
    if not type(layer).call.__module__.startswith("keras."):
        return None
    if isinstance(layer, keras.layers.BatchNormalization):
        return "BatchNorm"
    values = ((getattr(layer, setting, None), kind) for setting, kind in _SETTINGS.items())
    return next((kind for value, kind in values if isinstance(value, numbers.Real) and value), None)
