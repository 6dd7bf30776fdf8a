"""The Keras models and the losses that stepkit and its TensorFlow peers share."""

from typing import Any

import keras
import tensorflow as tf
from keras import layers

from racers import workloads as sizes
from racers.workloads import BETA_1, RATE, VOCABULARY, Workload

Batch = tuple[tf.Tensor, ...]


def make_models(workload: Workload) -> dict[str, keras.Model]:
    """By the name of the loss that trains each."""
    if not workload.noise:
        return {"loss": _transformer(workload) if workload.heads else _resnet()}
    if workload.name == "conv":
        return {"g_loss": _conv_generator(workload.noise), "d_loss": _conv_discriminator()}
    if workload.name == "dcgan":
        return {"g_loss": _dcgan_generator(workload.noise), "d_loss": _dcgan_discriminator()}
    (size,) = workload.example
    return {"g_loss": _mlp(workload.noise, workload.width, size), "d_loss": _mlp(size, workload.width, 1)}


def make_optimizer() -> keras.Optimizer:
    return keras.optimizers.Adam(RATE, beta_1=BETA_1)


def losses_of(models: dict[str, keras.Model], batch: Batch, rng: Any) -> dict[str, tf.Tensor]:
    """One value an example, from one forward pass."""
    if "loss" in models:
        inputs, labels = batch if len(batch) == 2 else (batch[0][:, :-1], batch[0][:, 1:])
        return {"loss": tf.nn.sparse_softmax_cross_entropy_with_logits(labels, models["loss"](inputs, training=True))}
    (generator, discriminator), (real,) = models.values(), batch
    fake = generator(rng.normal([tf.shape(real)[0], generator.input_shape[1]]), training=True)
    on_fake, on_real = discriminator(fake, training=True), discriminator(real, training=True)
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


def _dcgan_generator(noise: int) -> keras.Model:
    stack = [keras.Input([noise]), layers.Dense(4 * 4 * 512, use_bias=False), layers.Reshape([4, 4, 512])]
    for width in sizes.DCGAN_WIDTHS[-2::-1]:
        stack += [layers.BatchNormalization(), layers.ReLU()]
        stack.append(layers.Conv2DTranspose(width, 4, strides=2, padding="same", use_bias=False))
    return keras.Sequential([*stack, layers.Activation("tanh")])


def _dcgan_discriminator() -> keras.Model:
    stack = [keras.Input([64, 64, 3])]
    for index, width in enumerate(sizes.DCGAN_WIDTHS[1:]):
        stack.append(layers.Conv2D(width, 4, strides=2, padding="same", use_bias=False))
        stack += [*([layers.BatchNormalization()] if index else []), layers.LeakyReLU(sizes.LEAK)]
    return keras.Sequential([*stack, layers.Flatten(), layers.Dense(1)])


def _resnet() -> keras.Model:
    def normed(x: Any, width: int, size: int = 3, stride: int = 1) -> Any:
        return layers.BatchNormalization()(layers.Conv2D(width, size, stride, "same", use_bias=False)(x))

    images = keras.Input([32, 32, 3])
    x = layers.ReLU()(normed(images, 64))
    for width, stride in sizes.RESNET_BLOCKS:
        residual = normed(layers.ReLU()(normed(x, width, stride=stride)), width)
        x = layers.ReLU()(residual + (x if stride == 1 else normed(x, width, 1, stride)))
    return keras.Model(images, layers.Dense(sizes.CLASSES)(layers.GlobalAveragePooling2D()(x)))


class _Positions(keras.Layer):  # type: ignore[misc]
    def build(self, shape: Any) -> None:
        self.table = self.add_weight(shape=shape[1:], initializer="random_normal")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x + self.table


def _transformer(workload: Workload) -> keras.Model:
    tokens, width, heads = keras.Input([workload.length], dtype="int64"), workload.width, workload.heads
    x = _Positions()(layers.Embedding(VOCABULARY, width)(tokens))
    for _ in range(workload.blocks):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(heads, width // heads)(normed, normed, use_causal_mask=True)
        x = x + layers.Dense(width)(layers.Dense(4 * width, activation="relu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, layers.Dense(VOCABULARY)(layers.LayerNormalization()(x)))
