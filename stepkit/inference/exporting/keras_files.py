"""The formats in which Keras writes a model as it is: its own file, and a SavedModel."""

import functools
import warnings
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.log import logger
from stepkit.compat.functions import shadowed
from stepkit.compat.in_keras import keras_internals
from stepkit.inference.exporting.refusal import NotExportable, gist
from stepkit.inference.outputs import staged
from stepkit.store.places.place import Place

LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)


def write_with_keras(layer: keras.Layer, target: Place, *, as_saved_model: bool) -> None:
    with staged(target) as aside, warnings.catch_warnings(action="ignore"):
        try:
            model = _as_model(layer)
            _write_saved_model(model, aside) if as_saved_model else model.save(aside)
        except Exception as error:  # Whatever the user's layers raise.
            if _is_failed_write(error):
                raise
            raise NotExportable(f"{gist(error)} {_fix_for(layer, as_saved_model=as_saved_model)}.") from None
    own = {type(each).__name__ for each in keras_internals.sublayers(layer) if _is_users(each)}
    if own and not as_saved_model:
        logger.warning(
            f"To load {target}, Keras needs your code for {', '.join(sorted(own))}. "
            "With --format saved_model it needs none."
        )


def _is_failed_write(error: Exception) -> bool:
    return isinstance(error, OSError | tf.errors.OpError) and not isinstance(error, tf.errors.InvalidArgumentError)


def _fix_for(layer: keras.Layer, *, as_saved_model: bool) -> str:
    if not isinstance(layer, keras.Model):
        return "Put it in a keras.Model that has a keras.Input"
    if as_saved_model:
        return "Give it a keras.Input and a call that runs in a tf.function, or try --format keras"
    return "Give it a get_config, or try --format saved_model"


def _write_saved_model(model: keras.Model, folder: Path) -> None:
    """Keras traces `__call__` with no `training`, and layers that augment take that for True."""

    @functools.wraps(call := model.__call__)
    def inferring(*arguments: Any, **keywords: Any) -> Any:
        return call(*arguments, **keywords | {"training": False})

    with shadowed(model, {"__call__": inferring} if type(model).__call__ is keras.Model.__call__ else {}):
        model.export(str(folder), verbose=False)


def _as_model(layer: keras.Layer) -> keras.Model:
    if isinstance(layer, keras.Model):
        return layer
    # A lookup does not record the shape that it was called on.
    shape = (None, None) if isinstance(layer, LOOKUPS) else (layer.get_build_config() or {}).get("input_shape")
    if not shape or isinstance(shape, dict) or isinstance(shape[0], list | tuple | dict):
        raise ValueError("It is a layer with no single input.")
    return keras.Sequential([keras.Input(shape[1:], dtype=_input_dtype(layer)), layer])


def _input_dtype(layer: keras.Layer) -> str | None:
    if isinstance(layer, LOOKUPS):
        return "int64" if layer.invert or isinstance(layer, keras.layers.IntegerLookup) else "string"
    return "string" if isinstance(layer, keras.layers.TextVectorization | keras.layers.Hashing) else None


def _is_users(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.Lambda) or not type(layer).__module__.startswith(("keras.", "keras_hub."))
