"""Turns samples into rows of float64 features, with whatever was given as the extractor."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError, kind_of
from stepkit.compat.functions import inlined, unconverted
from stepkit.metrics.networks import CHOICES, Network, network_named
from stepkit.metrics.requiring import requiring
from stepkit.step.state.fixed import reading_fixed_weights

_RANGE = "The real images are not in [0, 1]. Give this extractor uint8, or scale both sets to [0, 1]."
_LEEWAY = 0.25  # For the overshoot of a resize.

_is_put_off = ContextVar("is_put_off", default=False)


class Extractor:
    """Its network is held by a function, where no checkpoint, export or optimizer looks for weights."""

    def __init__(self, name: str, load: Callable[[], Network], *, takes_pixels: bool) -> None:
        self.name = name
        self._takes_pixels = takes_pixels
        self._load = functools.cache(load)

    @unconverted
    def __call__(self, samples: Any, *, is_real: bool = False) -> tf.Tensor:
        samples = _as_batch(samples)
        rows = tf.shape(samples)[0]
        samples = _with_a_row(_as_pixels(samples, is_real) if self._takes_pixels else samples)
        network = self._load()
        with reading_fixed_weights():
            features = self._run(network, samples)
        return tf.stop_gradient(_as_rows(features, tf.shape(samples)[0], self.name)[:rows])

    def _run(self, network: Network, samples: Any) -> Any:
        if tf.executing_eagerly():
            return network(samples)
        try:
            return inlined(network)(samples)
        except (NotImplementedError, AttributeError):  # It wants values, for NumPy or another framework.
            return tf.py_function(lambda x: _in_float64(network(x), self.name), [samples], tf.float64)


def extractor_for(given: Any) -> Extractor:
    if isinstance(given, Extractor):
        return given
    if isinstance(given, str | os.PathLike):
        return Extractor(str(given), _loader_of(str(given)), takes_pixels=True)
    if not callable(given) or isinstance(given, type):
        raise StepkitError(f"The extractor is {kind_of(given)}. Give a function, a model, or one of: {CHOICES}.")
    network = functools.partial(given, **({"training": False} if isinstance(given, keras.Layer) else {}))
    return Extractor(_name_of(given), lambda: network, takes_pixels=False)


@contextmanager
def loading_on_first_use() -> Iterator[None]:
    """For the extractors that are named meanwhile, as in a step that may only be sampled or exported."""
    token = _is_put_off.set(True)
    try:
        yield
    finally:
        _is_put_off.reset(token)


def _loader_of(name: str) -> Callable[[], Network]:
    if not _is_put_off.get():
        network = network_named(name)
        return lambda: network

    def load() -> Network:
        with ThreadPoolExecutor(1) as thread:  # Outside the trace and the replica that may need it first.
            return thread.submit(network_named, name).result()

    return load


def _name_of(given: Any) -> str:
    """Without the number that Keras gives a model for those made before it, which a resume would not repeat."""
    name = str(getattr(given, "name", None) or getattr(given, "__name__", type(given).__name__)).strip("<>")
    stem = re.sub(r"_\d+$", "", name)
    return stem if stem.replace("_", "") == type(given).__name__.lower() else name


def _as_batch(samples: Any) -> Any:
    if not (isinstance(samples, np.ndarray) and tf.executing_eagerly()):
        try:
            samples = tf.convert_to_tensor(samples)
        except (TypeError, ValueError):
            raise StepkitError(f"The samples are {kind_of(samples)}. Give one tensor, with a row each.") from None
    if tf.TensorShape(samples.shape).rank == 0:
        raise StepkitError("The samples are a scalar. Give one tensor, with a row each.")
    return samples


def _as_pixels(images: Any, is_real: bool) -> tf.Tensor:
    """Grey or colour, in [0, 1]."""
    images = tf.convert_to_tensor(images)
    if images.shape.rank not in (3, 4) or (images.shape.rank == 4 and images.shape[-1] not in (1, 3, None)):
        raise StepkitError(
            f"The samples have the shape {images.shape}, but this extractor takes [batch, height, width, 1 or 3]. "
            "For other samples, give a function as the extractor."
        )
    pixels = tf.cast(images, tf.float32) / (255 if images.dtype.is_integer else 1)
    pixels = pixels[..., None] if images.shape.rank == 3 else pixels
    # Only the real images can tell a wrong range, since a young generator may give anything.
    strays = tf.reduce_any(tf.abs(pixels - 0.5) > 0.5 + _LEEWAY)
    with requiring(~strays, _RANGE) if is_real else nullcontext():
        return tf.where(tf.math.is_finite(pixels), tf.clip_by_value(pixels, 0, 1), np.nan)


def _with_a_row(samples: Any) -> Any:
    """A replica's share may be empty, which a reshape to -1 and many kernels refuse."""
    if samples.shape[0] if tf.TensorShape(samples.shape).rank else False:
        return samples
    shape = tf.shape(samples)
    blank = tf.zeros(tf.concat([[tf.cast(shape[0] == 0, tf.int32)], shape[1:]], 0), samples.dtype)
    return tf.ensure_shape(tf.concat([samples, blank], 0), tf.TensorShape([None]).concatenate(samples.shape[1:]))


def _as_rows(features: Any, rows: tf.Tensor, name: str) -> tf.Tensor:
    features = _in_float64(features, name)
    known, given = tf.get_static_value(rows), features.shape
    if given.rank == 0 or (given.rank and None not in (known, given[0]) and known != given[0]):
        raise StepkitError(f"The extractor '{name}' returns the shape {given}. Return a row for each sample.")
    return tf.reshape(features, [tf.shape(features)[0], given[1:].num_elements() or -1])


def _in_float64(features: Any, name: str) -> tf.Tensor:
    if not hasattr(features, "shape"):
        raise StepkitError(f"The extractor '{name}' returns {kind_of(features)}. Return one tensor of features.")
    return tf.cast(tf.convert_to_tensor(features), tf.float64)
