"""Writes a step's models, with their averaged or their raw weights, as files that need no stepkit."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.compat.in_keras import keras_internals
from stepkit.inference.outputs import require_free, staged
from stepkit.report.records import file_name
from stepkit.step.record import record_of
from stepkit.step.state.averaging import averaged_weights
from stepkit.step.state.inventory import Inventory
from stepkit.store.places.place import Place, is_taken

_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)
_KERAS_REFUSALS = (RuntimeError, TypeError, ValueError, AssertionError, tf.errors.InvalidArgumentError)


class _NotExportable(Exception):
    """Keras cannot write this model."""


def export(
    step: Any, folder: Place, *, as_saved_model: bool, raw: bool = False, inputs: Sequence[str] = ()
) -> Iterator[Place]:
    """Yields each as it is written. A file in the way stops all; a model that fails does not hold up the others."""
    record, failures = record_of(step), []
    if not (models := record.members("models")):
        raise StepkitError(f"{record.name} has no models to export. Keep them in attributes, or in self.models.")
    if any(each is step for each in models.values()):  # A compiled model's file has its layers.
        models = {name: each for name, each in models.items() if isinstance(each, keras.Model)}
    targets = {name: target_of(name, folder, as_saved_model) for name, each in models.items() if _is_built(each)}
    for target in targets.values():
        if as_saved_model and is_taken(target):
            raise StepkitError(f"{target} exists. Move it away, or choose another --out.")
        require_free(target, inputs)
    with nullcontext() if raw else averaged_weights(Inventory(record)):
        for name, model in models.items():
            if name not in targets:
                logger.warning(f"'{name}' is left out, since it is no Keras model that has been built.")
                continue
            try:
                _write(model, targets[name], as_saved_model)
            except _NotExportable as why:
                if isinstance(model, keras.Model) or model.trainable_weights:
                    failures.append(f"Keras cannot export '{name}': {why}")
                else:
                    logger.warning(f"'{name}', a layer that is not trained, is left out: {why}")
            else:
                yield targets[name]
    if failures:
        raise StepkitError(" ".join(failures))


def target_of(name: str, folder: Place, as_saved_model: bool) -> Place:
    return folder / (file_name(name) + ("" if as_saved_model else ".keras"))


def averaged_models(step: Any) -> set[str]:
    """The names of the models whose averaged weights differ from their raw ones."""
    record = record_of(step)
    models = {name: each for name, each in record.members("models").items() if _is_built(each)}
    raw = {name: each.get_weights() for name, each in models.items()}
    with averaged_weights(Inventory(record)):
        return {name for name, each in models.items() if not all(map(np.array_equal, raw[name], each.get_weights()))}


def _is_built(model: Any) -> bool:
    return isinstance(model, keras.Layer) and model.built


def _write(layer: keras.Layer, target: Place, as_saved_model: bool) -> None:
    with staged(target) as aside, warnings.catch_warnings(action="ignore"):
        try:
            model = _as_model(layer)
            model.export(str(aside), verbose=False) if as_saved_model else model.save(aside)
        except _KERAS_REFUSALS as error:
            fix = "Give it a keras.Input" if as_saved_model else "Give it a get_config, or try --format saved_model"
            fix = fix if isinstance(layer, keras.Model) else "Put it in a keras.Model that has a keras.Input"
            words = re.sub(r"\x1b\[\d+m", "", str(error)).split()  # Keras sets a part of its message in bold.
            raise _NotExportable(f"{' '.join(words)[:200]} {fix}.") from None
    own = {type(each).__name__ for each in keras_internals.sublayers(layer) if _is_users(each)}
    if own and not as_saved_model:
        logger.warning(
            f"To load {target}, Keras needs your code for {', '.join(sorted(own))}. "
            "With --format saved_model it needs none."
        )


def _as_model(layer: keras.Layer) -> keras.Model:
    if isinstance(layer, keras.Model):
        return layer
    # A lookup does not record the shape that it was called on.
    shape = (None, None) if isinstance(layer, _LOOKUPS) else (layer.get_build_config() or {}).get("input_shape")
    if not shape or isinstance(shape, dict) or isinstance(shape[0], list | tuple | dict):
        raise ValueError("It is a layer with no single input.")
    return keras.Sequential([keras.Input(shape[1:], dtype=_input_dtype(layer)), layer])


def _input_dtype(layer: keras.Layer) -> str | None:
    if isinstance(layer, _LOOKUPS):
        return "int64" if layer.invert or isinstance(layer, keras.layers.IntegerLookup) else "string"
    return "string" if isinstance(layer, keras.layers.TextVectorization | keras.layers.Hashing) else None


def _is_users(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.Lambda) or not type(layer).__module__.startswith(("keras.", "keras_hub."))
