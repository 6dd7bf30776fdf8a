"""The tiny GAN that the benchmarks share: generator 4-64-64-2, discriminator 2-64-64-1, batch 64, two Adams."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import stepkit

BATCH_SIZE = 64
NOISE = 4


def make_network(inputs: int, outputs: int) -> keras.Model:
    hidden = [keras.layers.Dense(64, activation="relu") for _ in range(2)]
    return keras.Sequential([keras.Input([inputs]), *hidden, keras.layers.Dense(outputs)])


def make_points(batches: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(batches * BATCH_SIZE, 2)).astype(np.float32)


class TinyGAN(stepkit.TrainStep):
    def __init__(self) -> None:
        super().__init__()
        self.generator, self.discriminator = make_network(NOISE, 2), make_network(2, 1)
        self.g_optimizer, self.d_optimizer = (keras.optimizers.Adam(1e-3, beta_1=0.5) for _ in range(2))

    def train(self, real: tf.Tensor) -> dict[str, Any]:
        updates = {"g_loss": (self.generator, self.g_optimizer), "d_loss": (self.discriminator, self.d_optimizer)}
        return stepkit.minimize(self.forward, real, updates)

    def forward(self, real: tf.Tensor) -> dict[str, Any]:
        fake = self.generator(self.rng.normal([tf.shape(real)[0], NOISE]), training=True)
        on_fake, on_real = self.discriminator(fake, training=True), self.discriminator(real, training=True)
        return {"g_loss": tf.nn.softplus(-on_fake), "d_loss": tf.nn.softplus(on_fake) + tf.nn.softplus(-on_real)}
