"""A quick recipe with much state."""

import enum
import os
import time
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import stepkit


class Source(enum.Enum):
    arrays = "arrays"
    dataset = "dataset"


@dataclass(frozen=True)
class Config:
    widths: tuple[int, ...] = (4,)  # Units of each [hidden] layer.
    learning_rate: float = 0.01
    source: Source = Source.arrays
    ballast: int = 1  # Size of a variable that only makes saves slower.
    note: Path | None = None


class Small(stepkit.TrainStep):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.model = keras.Sequential([*map(layers.Dense, config.widths), layers.Dropout(0.2), layers.Dense(1)])
        self.optimizer = keras.optimizers.Adam(config.learning_rate, use_ema=True)
        self.ballast = tf.Variable(tf.zeros([config.ballast]), trainable=False)
        self.error = keras.metrics.Mean()

    def train(self, x):
        noisy = x + self.rng.normal(tf.shape(x))
        return stepkit.minimize(self.forward, noisy, {"loss": (self.model, self.optimizer)})

    def forward(self, x):
        miss = self.model(x, training=True) - tf.reduce_sum(x, 1, keepdims=True)
        self.error.update_state(tf.abs(miss))
        return {"loss": tf.square(miss)}

    def evaluate(self, x):
        return {"out": self.model(x)}


def points(config):
    x = np.random.normal(size=(24, 3)).astype(np.float32)
    if config.source is Source.arrays:
        return stepkit.Arrays(x, 4)
    return tf.data.Dataset.from_tensor_slices(x).shuffle(9).map(lambda row: row * tf.random.uniform([])).batch(4)


def dawdle(values, iteration):
    time.sleep(float(os.environ.get("DAWDLE", 0)))


recipe = stepkit.Recipe(
    Small,
    points,
    Config(),
    eval_data=lambda _: [np.ones((4, 3), np.float32)],
    loggers=[dawdle],
    options=stepkit.Options(epochs=2),
)
