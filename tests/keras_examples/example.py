"""What every example returns, and the data and networks that they share."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

BATCH_SIZE = 4
CLASSES = 3
FEATURES = 4
LATENT_DIM = 2


class Example(NamedTuple):
    model: keras.Model  # Compiled.
    arguments: dict[str, Any]  # Keywords for fit, without epochs and verbose.


def vectors(count=12, seed=0):
    return np.random.default_rng(seed).random((count, FEATURES), dtype="float32")


def images(count=12, seed=0):
    return np.random.default_rng(seed).random((count, 4, 4, 1), dtype="float32")


def labels(count=12, seed=0):
    return np.random.default_rng(seed).permutation(count) % CLASSES


def dense_network(inputs, outputs, activation=None, name=None):
    return keras.Sequential([keras.Input((inputs,)), layers.Dense(outputs, activation)], name=name)
