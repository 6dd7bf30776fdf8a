"""The options of a call of `fit`: what follows from its arguments, from the model, and from a run that is there."""

import os
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.base.options import Options, override
from stepkit.compat.global_rng import derive_seed
from stepkit.distribute.devices import describe
from stepkit.step.keras_model import ModelStep
from stepkit.store.metadata import glance_at_metadata
from stepkit.store.places.place import place_of

_PAUSED_IN = "_stepkit_paused_in"


class _Default(int):
    """Tells `epochs` left as it is from `epochs=1`, since `steps` alone sets the length."""


ONE_EPOCH = _Default(1)


def options_for(
    model: keras.Model,
    given: dict[str, Any],
    epochs: int,
    initial_epoch: int,
    steps_per_epoch: int | None,
    validation_steps: int | None,
) -> tuple[Options, int]:
    """With Keras's number for the run's first epoch, which a later call with another `initial_epoch` keeps."""
    asked = override(Options(), **given)
    _leave_if_paused_elsewhere(model, asked)
    if asked.precision not in (None, model.dtype_policy.name):
        raise StepkitError(
            f"precision is {asked.precision}, but the model is already made, in {model.dtype_policy.name}. Call "
            f"keras.config.set_dtype_policy('{asked.precision}') before you make it."
        )
    recorded = {} if asked.fresh else glance_at_metadata(asked.run_dir)
    config = recorded.get("config")
    first_epoch = config.get("first_epoch", initial_epoch) if isinstance(config, dict) else initial_epoch
    defaults = {
        "epochs": None if epochs is ONE_EPOCH and asked.steps is not None else max(0, epochs - first_epoch),
        "steps_per_epoch": steps_per_epoch,
        "eval_steps": validation_steps,
        "seed": recorded["options"]["seed"] if recorded else _new_seed(model),
        "plan": "eager" if model.run_eagerly else "xla" if model.jit_compile else "auto",
    }
    return override(Options(), **{**defaults, **given, "devices": _strategy_of(model, asked.devices)}), first_epoch


def note_pause(model: keras.Model, options: Options | None) -> None:
    vars(model)[_PAUSED_IN] = options and _place(options)


def _leave_if_paused_elsewhere(model: keras.Model, options: Options) -> None:
    if (paused_in := vars(model).get(_PAUSED_IN)) not in (None, _place(options)):
        logger.warning(f"The run in {paused_in} is paused, so the next stage cannot begin. Run the script again.")
        raise SystemExit(os.EX_TEMPFAIL)


def _place(options: Options) -> str | None:
    if options.run_dir is None:
        return None
    place = place_of(options.run_dir)
    return str(place.resolve() if isinstance(place, Path) else place)


def _new_seed(model: keras.Model) -> int:
    """A model that has trained before must not get the same order and the same noise again."""
    steps = sum(int(each.iterations.numpy()) for each in ModelStep(model).optimizers.values())
    return derive_seed("fit", steps) if steps else 0


def _strategy_of(model: keras.Model, asked: Any) -> tf.distribute.Strategy:
    strategy = model.distribute_strategy
    if asked is strategy or str(asked).lower().replace(" ", "") in ("auto", describe(strategy)):
        return strategy
    raise StepkitError(
        f"devices is {asked if isinstance(asked, str) else type(asked).__name__}, but the model is already made, for "
        f"{describe(strategy)}. Make and compile it inside `with tf.distribute.MirroredStrategy().scope():`, and leave "
        "devices out. Or return it from the step function of a stepkit.Recipe, which takes any devices."
    )
