"""A variational autoencoder. Its inputs are its targets, and `minimize` adds the losses of its layers."""

from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf
from keras import layers

import stepkit


@dataclass(frozen=True)
class Config:
    data: str = "sample"  # sample, fashion-mnist, mnist, an .npz or .npy file, or a folder of images.
    size: int = 28  # Images are scaled and cropped to this, a multiple of 4.
    channels: int = 1  # 1 for grey, 3 for colour.
    batch_size: int = 64  # Images per step, over all devices.
    latent_dim: int = 16  # Length of the code.
    lr: float = 2e-3  # Learning rate.
    decay: float = 1e-3  # Weight of an L2 penalty on the decoder.
    # Log val_fid, with this feature extractor: random, inception or hf://owner/name.
    fid: str | None = field(default=None, metadata={"reaches_step": True})


def divergence(mean: tf.Tensor, log_variance: tf.Tensor) -> tf.Tensor:
    """Of each example's code from the standard normal."""
    return tf.reduce_sum(tf.square(mean) + tf.exp(log_variance) - log_variance - 1, axis=1) / 2


class Bottleneck(keras.Layer):  # type: ignore[misc]
    def call(self, mean: tf.Tensor, log_variance: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        self.add_loss(tf.reduce_mean(divergence(mean, log_variance)))
        return mean + tf.exp(log_variance / 2) * noise


def make_models(config: Config) -> tuple[keras.Model, keras.Model]:
    shape = [config.size, config.size, config.channels]
    encoder = keras.Sequential([
        keras.Input(shape),
        layers.Flatten(),
        layers.Dense(256, activation="relu"),
        layers.Dense(2 * config.latent_dim, dtype="float32"),
    ])  # fmt: skip
    decoder = keras.Sequential([
        keras.Input([config.latent_dim]),
        layers.Dense(256, activation="relu", kernel_regularizer=keras.regularizers.L2(config.decay)),
        layers.Dense(config.size**2 * config.channels, dtype="float32"),
        layers.Reshape(shape, dtype="float32"),
    ])  # fmt: skip
    return encoder, decoder


class VAE(stepkit.TrainStep):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.latent_dim = config.latent_dim
        self.encoder, self.decoder = make_models(config)
        self.bottleneck = Bottleneck(dtype="float32")
        self.models = {"encoder": self.encoder, "decoder": self.decoder}  # The bottleneck is nothing to export.
        self.optimizer = keras.optimizers.Adam(config.lr)
        self.fid = stepkit.metrics.FID(config.fid) if config.fid else None

    def train(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        mirrored = self.rng.uniform([tf.shape(images)[0], 1, 1, 1]) < 0.5
        images = tf.where(mirrored, images[:, :, ::-1], images)
        parts = [self.encoder, self.bottleneck, self.decoder]
        return stepkit.minimize(self.forward, images, {"reconstruction": (parts, self.optimizer)})

    def evaluate(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        losses = self.forward(images)
        if self.fid is not None:
            self.fid.update_state(images, self.generate(tf.shape(images)[0]))
        return losses

    def forward(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        pixels = tf.cast(images, tf.float32) / 255
        mean, log_variance = tf.split(self.encoder(pixels), 2, axis=1)
        logits = self.decoder(self.bottleneck(mean, log_variance, self.rng.normal(tf.shape(mean))))
        error = tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(pixels, logits), [1, 2, 3])
        return {"reconstruction": error, "loss": error + divergence(mean, log_variance)}

    def predict(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"code": self.encoder(tf.cast(images, tf.float32) / 255)[:, : self.latent_dim]}

    def generate(self, count: int | tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(self.decoder(self.rng.normal([count, self.latent_dim])))

    def samples(self) -> dict[str, tf.Tensor]:
        return {"generated": self.generate(64)}


def load_images(config: Config, split: Any = "train") -> Any:
    form: dict[str, Any] = {"size": config.size, "channels": config.channels}
    return stepkit.images(config.data, config.batch_size, split=split, holdout=0.1, **form)


recipe = stepkit.Recipe(
    step=VAE,
    data=load_images,
    eval_data=lambda config: load_images(config, "val"),
    config=Config(),
    options=stepkit.Options(epochs=30),
)
