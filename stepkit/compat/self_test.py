"""Tries each patch on an untested TensorFlow or Keras. One that is no longer called would raise nothing by itself."""

import functools
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import tensorflow as tf

from stepkit.compat import patches
from stepkit.compat.functions import shadowed
from stepkit.compat.global_rng import IsolatedRng, keeping_global_randomness
from stepkit.compat.in_keras import keras_training
from stepkit.compat.in_tensorflow import tf_data, tf_random
from stepkit.compat.versions import UnsupportedVersion, is_untested, needing_private_names


def require_working_patches() -> None:
    """Once TensorFlow has started."""
    if is_untested() and (lost := _lost_abilities()):
        raise UnsupportedVersion(f"it cannot {', or '.join(lost)} there")


@functools.cache
def _lost_abilities() -> list[str]:
    def try_each() -> list[str]:
        with keeping_global_randomness(), needing_private_names():
            return [ability for ability, works in PROBES.items() if not works()]

    with ThreadPoolExecutor(1) as fresh_thread:  # Outside the caller's strategy, and Keras's count of layer names.
        return fresh_thread.submit(try_each).result()


def _collects_added_losses() -> bool:
    with patches.collecting_added_losses() as added:
        keras.layers.ActivityRegularization(l1=1.0)(tf.ones([1, 1]))
    return len(added) == 1


def _replaces_moments() -> bool:
    layer = keras.layers.BatchNormalization(momentum=0.0)
    with patches.computing_moments_with(lambda *_: (tf.constant([7.0]), tf.constant([1.0]))):
        layer(tf.ones([2, 1]), training=True)
    return bool(layer.moving_mean.numpy() == 7)


def _reaches_image_ops() -> bool:
    images = tf.ones([1, 2, 2, 1])
    with patches.calling_image_ops_with(lambda op, x: op(3 * x)):
        pooled = keras.ops.max_pool(keras.ops.conv(images, tf.ones([1, 1, 1, 1])), 2)
    return bool(pooled.numpy() == 9)


def _reaches_recomputation() -> bool:
    wrapped: list[Any] = []

    def wrap(function: Any) -> Any:
        wrapped.append(function)
        return function

    with patches.wrapping_recomputed(wrap):
        keras.remat(tf.square)(tf.constant(1.0))
    return len(wrapped) == 1


def _reaches_the_all_reduce() -> bool:
    variable, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)
    with shadowed(optimizer, {patches.ALL_REDUCE: lambda pairs: [(3 * gradient, each) for gradient, each in pairs]}):
        optimizer.apply([tf.constant(1.0)], [variable])
    return bool(variable.numpy() == -3)


def _scales_losses() -> bool:
    with keras_training.scaling_losses_by(tf.constant(0.25)):
        return bool(keras.losses.MeanAbsoluteError()([[0.0]], [[4.0]]).numpy() == 1)


def _isolates_draws() -> bool:
    def draw(seed: int) -> tuple[Any, ...]:
        with IsolatedRng(seed):
            return tf.compat.v1.get_seed(None), float(keras.random.uniform([])), random.random()

    first, other, again = draw(0), draw(1), draw(0)
    return first == again and all(one != two for one, two in zip(first, other, strict=True))


def _replaces_raw_draws() -> bool:
    philox = {"counter": tf.zeros([2], tf.uint64), "key": tf.zeros([1], tf.uint64), "alg": 1}
    with tf_random.drawing_raw_ops_from(lambda _: philox):
        return bool(tf.random.normal([]) == tf.random.normal([]))


def _reads_pipelines() -> bool:
    with tf.device("CPU"):
        endless = tf.data.Dataset.range(2).shuffle(2, seed=0).repeat().filter(lambda _: True)
    sees_the_end = tf_data.dataset_is_endless(endless) and not tf_data.dataset_is_endless(endless.take(1))
    return sees_the_end and tf_data.cuts_after_a_shuffle(endless.take(1), is_rebuilt=False) == {"take"}


PROBES: dict[str, Callable[[], bool]] = {
    "collect the terms of add_loss": _collects_added_losses,
    "sync BatchNorm over devices": _replaces_moments,
    "guard convolutions from an empty share": _reaches_image_ops,
    "repeat the draws of a recomputed pass": _reaches_recomputation,
    "keep optimizers from summing gradients twice": _reaches_the_all_reduce,
    "weigh Keras's losses by share": _scales_losses,
    "seed the global generators": _isolates_draws,
    "seed raw tf.random ops": _replaces_raw_draws,
    "look into a tf.data pipeline": _reads_pipelines,
}
