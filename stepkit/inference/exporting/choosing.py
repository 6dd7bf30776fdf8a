"""Which of a step's models are written."""

from collections.abc import Collection, Sequence
from typing import Any

import keras

from stepkit.base.errors import StepkitError, listing, shown, suggestion
from stepkit.compat.in_keras import keras_internals
from stepkit.step.record import StepRecord


def chosen_models(record: StepRecord, names: Sequence[str] | None) -> dict[str, Any]:
    """Without names, all of them. One that is a part of another counts too: it may be a GAN's generator."""
    if not (models := record.members("models")):
        raise StepkitError(f"{record.name} has no models to export. Keep them in attributes, or in self.models.")
    if names is not None:
        return {name: _named(models, name, record.name) for given in names for name in _split(given, models)}
    if any(each is record.step for each in models.values()):  # A compiled model's file has its layers.
        return {name: each for name, each in models.items() if isinstance(each, keras.Model)}
    return models


def is_built(model: Any) -> bool:
    return isinstance(model, keras.Layer) and model.built


def why_dispensable(layer: keras.Layer, models: Collection[Any]) -> str | None:
    """What a bare layer is, if an export is whole without a file for it."""
    if isinstance(layer, keras.Model):
        return None
    if not layer.trainable_weights:
        return "a layer that is not trained"
    parts = (part for each in models if isinstance(each, keras.Model) for part in keras_internals.sublayers(each))
    return "a layer that is part of a model" if any(part is layer for part in parts) else None


def _split(given: str, known: Collection[str]) -> list[str]:
    return [given] if given in known else list(filter(None, map(str.strip, given.split(","))))


def _named(models: dict[str, Any], name: str, owner: str) -> Any:
    if name not in models:
        raise StepkitError(
            f"{owner} has no model named {shown(name)}.{suggestion(name, models)} It has: {listing(models)}."
        )
    if not is_built(models[name]):
        raise StepkitError(
            f"'{name}' is no Keras model that has been built, so Keras cannot export it. Make it a keras.Model, and "
            "give it a keras.Input or call it in the step."
        )
    return models[name]
