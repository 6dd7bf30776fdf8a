"""The Keras models and the losses that stepkit and its TensorFlow peers share."""

from typing import Any

import keras
import tensorflow as tf
from keras import layers

from racers.workloads import BETA_1, BLOCKS, HEADS, LENGTH, RATE, VOCABULARY, WIDTH, Workload


def make_models(workload: Workload) -> dict[str, keras.Model]:
    """By the name of the loss that trains each."""
    if workload.name == "transformer":
        return {"loss": _transformer()}
    if workload.name == "conv":
        return {"g_loss": _conv_generator(workload.noise), "d_loss": _conv_discriminator()}
    (size,) = workload.example
    return {"g_loss": _mlp(workload.noise, workload.hidden, size), "d_loss": _mlp(size, workload.hidden, 1)}


def make_optimizer() -> keras.Optimizer:
    return keras.optimizers.Adam(RATE, beta_1=BETA_1)


def losses_of(models: dict[str, keras.Model], batch: tf.Tensor, rng: Any) -> dict[str, tf.Tensor]:
    """One value an example, from one forward pass."""
    if "loss" in models:
        logits = models["loss"](batch[:, :-1], training=True)
        return {"loss": tf.nn.sparse_softmax_cross_entropy_with_logits(batch[:, 1:], logits)}
    generator, discriminator = models.values()
    fake = generator(rng.normal([tf.shape(batch)[0], generator.input_shape[1]]), training=True)
    on_fake, on_real = discriminator(fake, training=True), discriminator(batch, training=True)
    return {"g_loss": tf.nn.softplus(-on_fake), "d_loss": tf.nn.softplus(on_fake) + tf.nn.softplus(-on_real)}


def _mlp(inputs: int, hidden: int, outputs: int) -> keras.Model:
    middle = [layers.Dense(hidden, activation="relu") for _ in range(2)]
    return keras.Sequential([keras.Input([inputs]), *middle, layers.Dense(outputs)])


def _conv_generator(noise: int) -> keras.Model:
    return keras.Sequential([
        keras.Input([noise]),
        layers.Dense(7 * 7 * 64, use_bias=False),
        layers.Reshape([7, 7, 64]),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Conv2DTranspose(32, 4, strides=2, padding="same", use_bias=False),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Conv2DTranspose(1, 4, strides=2, padding="same", activation="tanh"),
    ])  # fmt: skip


def _conv_discriminator() -> keras.Model:
    convolutions = [layers.Conv2D(width, 4, strides=2, padding="same", activation="relu") for width in (32, 64)]
    return keras.Sequential([keras.Input([28, 28, 1]), *convolutions, layers.Flatten(), layers.Dense(1)])


class _Positions(keras.Layer):  # type: ignore[misc]
    def build(self, shape: Any) -> None:
        self.table = self.add_weight(shape=(LENGTH, WIDTH), initializer="random_normal")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x + self.table


def _transformer() -> keras.Model:
    tokens = keras.Input([LENGTH], dtype="int64")
    x = _Positions()(layers.Embedding(VOCABULARY, WIDTH)(tokens))
    for _ in range(BLOCKS):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(normed, normed, use_causal_mask=True)
        x = x + layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, activation="relu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, layers.Dense(VOCABULARY)(layers.LayerNormalization()(x)))
