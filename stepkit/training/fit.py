"""`Model.fit` on stepkit's driver: the same arguments and the same results, and a stopped run continues exactly."""

import functools
import os
import random
import types
from typing import Any

import keras

from stepkit.base.errors import Diverged, StepkitError, kind_of, shown
from stepkit.base.log import logger
from stepkit.base.options import Options
from stepkit.base.recipe import Parts
from stepkit.base.typed.spans import is_count
from stepkit.compat.in_keras import keras_training
from stepkit.data.sources.opening import EachPass
from stepkit.driver.running import open_job, run_job
from stepkit.driver.startup.start import start
from stepkit.step.keras_model import ModelStep, is_keras_model
from stepkit.training.fit_callbacks import FitCallbacks
from stepkit.training.fit_data import as_if_unread, refusals_of_keras, source_of
from stepkit.training.fit_options import ONE_EPOCH, note_pause, options_for
from stepkit.training.resolving import with_trackers


def fit(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = ONE_EPOCH,
    verbose: str | int = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Any = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
    **options: Any,
) -> keras.callbacks.History:
    """Trains a compiled Keras model in place, as `model.fit` would. With `run_dir`, a stopped script continues exactly.

    Args:
        model: A compiled Keras 3 model. It trains on the devices of the strategy that it was built under.
        x: Arrays, a `tf.data.Dataset`, a `keras.utils.PyDataset`, a generator, or a source of stepkit's.
        y: The targets, if `x` is arrays.
        batch_size: Examples a step over all devices, if `x` is arrays. Default: 32.
        epochs: The number of the last epoch.
        verbose: 0 shows only warnings, 1 or "auto" a progress bar on a terminal, and 2 plain lines.
        callbacks: Keras callbacks. Their state is saved with the run.
        validation_split: The share at the end of the arrays that is held out for validation.
        validation_data: `(x, y)`, `(x, y, sample_weight)`, or anything else that `x` may be.
        shuffle: Whether each epoch has a new order of the examples, or of a `PyDataset`'s batches.
        class_weight: A weight for each class, in a dict by its number.
        sample_weight: A weight for each example, if `x` is arrays.
        initial_epoch: The epochs that count as done already. To resume a run, `run_dir` is enough.
        steps_per_epoch: Batches an epoch. Default: one pass over the data.
        validation_steps: Batches a validation. Default: one pass.
        validation_batch_size: Default: `batch_size`.
        validation_freq: Validate after every so many epochs, or after those in a list, counted from 1.
        **options: Any other field of `Options`, such as `run_dir`, `save_every` or `plan`.

    Returns:
        Keras's `History`, with the epochs of earlier starts of the run too.

    Raises:
        StepkitError: If the model is not a compiled Keras 3 model on TensorFlow, or an argument is wrong.
        Diverged: If the weights are no longer finite, unless a `TerminateOnNaN` is among the callbacks.
        KeyboardInterrupt: After the save that Ctrl-C asks for.
        SystemExit: With code 75 after the save that SIGTERM asks for, so that the script goes no further.

    Example:
        >>> import keras, numpy as np, stepkit
        >>> model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> x = np.ones([8, 1])
        >>> history = stepkit.fit(model, x, 2 * x, epochs=2, verbose=0)
        >>> history.epoch, list(history.history)
        ([0, 1], ['loss'])
    """
    if not (isinstance(model, keras.Model) or is_keras_model(model)):
        raise StepkitError(f"fit was given {kind_of(model)}. Give it a compiled keras.Model, or use stepkit.train.")
    step = ModelStep(model, random.getstate())
    _check_counts(epochs, initial_epoch, validation_freq)
    resolved, first_epoch = options_for(model, options, epochs, initial_epoch, steps_per_epoch, validation_steps)
    if validation_split and validation_data is None:
        with refusals_of_keras():
            (x, y, sample_weight), validation_data = keras_training.train_validation_split(
                (x, y, sample_weight), validation_split
            )
    shuffles = bool(shuffle) and shuffle != "batch"  # Within a batch, the order changes no update.
    if isinstance(x, types.GeneratorType) and resolved.epochs == 1 and steps_per_epoch is None:
        x = EachPass(lambda _, batches=x: batches)

    def make_data() -> Any:
        if isinstance(x, keras.utils.PyDataset):
            x.on_epoch_end()  # As `fit` does before its first epoch, which is where many shuffle.
        return source_of(
            x,
            y,
            sample_weight,
            batch_size=batch_size,
            steps=steps_per_epoch,
            shuffle=shuffles,
            class_weight=class_weight,
        )

    def make_eval_data() -> Any:
        with refusals_of_keras():
            parts = keras.utils.unpack_x_y_sample_weight(validation_data)
        return source_of(*parts, batch_size=validation_batch_size or batch_size, steps=validation_steps)

    listener = FitCallbacks(model, callbacks, first_epoch=first_epoch, verbose=verbose, validation_freq=validation_freq)
    config = {"batch_size": batch_size, "shuffle": shuffles, "validation_split": validation_split}
    config |= {"class_weight": class_weight, "first_epoch": first_epoch}
    data, eval_data = (functools.partial(as_if_unread, each, resolved) for each in (make_data, make_eval_data))
    parts = Parts(lambda: step, data, None if validation_data is None else eval_data, listener=listener, config=config)
    _run(parts, resolved, listener, keep_is_given="keep" in options, verbose=1 if verbose == "auto" else int(verbose))
    random.setstate(step.python_rng)  # Or the next unbuilt model would draw the same weights.
    return listener.history_between(initial_epoch, None if resolved.epochs is None else epochs)


def _run(parts: Parts, options: Options, listener: FitCallbacks, **how: Any) -> None:
    try:
        with open_job(with_trackers(parts, options), options, **how) as job:
            run = run_job(job, start(job))
    except Diverged as error:
        if not listener.ends_on_divergence():
            raise
        logger.warning(str(error))
        return
    note_pause(run.step, options if run.status == "paused" else None)
    if run.status == "interrupted":
        raise KeyboardInterrupt
    if run.status == "paused" and job.interrupts.was_signalled:
        raise SystemExit(os.EX_TEMPFAIL)


def _check_counts(epochs: Any, initial_epoch: Any, validation_freq: Any) -> None:
    for name, value in (("epochs", epochs), ("initial_epoch", initial_epoch)):
        if not is_count(value, least=0):
            raise StepkitError(f"{name} is {shown(value)}. Give a whole number, 0 or more.")
    if not (is_count(validation_freq) or isinstance(validation_freq, list | tuple | set | range)):
        raise StepkitError(
            f"validation_freq is {shown(validation_freq)}. Give a whole number, 1 or more, or a list of epochs."
        )
