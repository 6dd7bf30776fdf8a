"""BatchNorm of images as one kernel, cuDNN's on a GPU, on Keras's own variables. Keras spells it out in many ops."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from stepkit.compat import patches
from stepkit.compat.functions import shadowed, unconverted
from stepkit.compat.versions import has_other_settings

_LEAST_EPSILON = 1.001e-5  # That cuDNN's BatchNorm takes.
_SETTINGS = {"axis", "momentum", "epsilon", "center", "scale", "synchronized"} | {
    f"{weight}_{setting}"
    for weight in ("beta", "gamma", "moving_mean", "moving_variance")
    for setting in ("initializer", "regularizer", "constraint")
}


@contextmanager
def normalising_with_kernels(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """For one replica."""
    with ExitStack() as stack:
        for layer in layers:
            if type(layer) is keras.layers.BatchNormalization and _is_plain(layer):
                stack.enter_context(shadowed(layer, {"call": _batch_norm(layer, layer.call)}))
        yield


def _is_plain(layer: keras.Layer) -> bool:
    return "call" not in vars(layer) and not has_other_settings(layer, _SETTINGS)


def _batch_norm(layer: Any, keras_call: Callable[..., Any]) -> Callable[..., Any]:
    @unconverted
    @functools.wraps(keras_call)
    def call(inputs: Any, training: Any = None, mask: Any = None) -> Any:
        is_of_images = isinstance(inputs, tf.Tensor) and inputs.shape.rank == 4 and layer.axis in (-1, 3)
        is_usual = mask is None and layer.epsilon >= _LEAST_EPSILON and layer.dtype == "float32"
        if not (training is True and layer.trainable and is_of_images and is_usual) or patches.has_other_moments():
            return keras_call(inputs, training, mask)
        x, width = tf.cast(inputs, tf.float32), inputs.shape[-1]
        gamma = tf.cast(layer.gamma, tf.float32) if layer.scale else tf.ones([width])
        beta = tf.cast(layer.beta, tf.float32) if layer.center else tf.zeros([width])
        y, mean, unbiased = tf.compat.v1.nn.fused_batch_norm(x, gamma, beta, epsilon=layer.epsilon)
        _update_moving_statistics(layer, x, mean, unbiased)
        return tf.cast(y, layer.compute_dtype)

    return call


def _update_moving_statistics(layer: Any, x: tf.Tensor, mean: tf.Tensor, unbiased: tf.Tensor) -> None:
    """The kernel's variance of one value a channel may be NaN, and both its statistics of none are."""
    count = tf.cast(tf.size(x, tf.int64) // x.shape[-1], tf.float32)
    variance = unbiased * (count - 1) / count
    may_be_few = (x.shape[:-1].num_elements() or 0) < 2
    if may_be_few:
        variance = tf.where(count > 1, variance, 0.0)
    for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        updated = moving * layer.momentum + value * (1 - layer.momentum)
        moving.assign(tf.where(count > 0, updated, tf.cast(moving, tf.float32)) if may_be_few else updated)
