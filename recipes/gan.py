"""A DCGAN that learns to draw clothes, or whatever --data holds."""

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
    latent_dim: int = 64  # Length of the noise vector.
    lr: float = 1e-3  # Learning rate of both networks.
    # Log val_fid, with this feature extractor: random, inception or hf://owner/name.
    fid: str | None = field(default=None, metadata={"reaches_step": True})


def make_generator(config: Config) -> keras.Model:
    side = config.size // 4
    return keras.Sequential([
        keras.Input([config.latent_dim]),
        layers.Dense(side * side * 48, use_bias=False),
        layers.Reshape([side, side, 48]),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.Conv2DTranspose(24, 4, strides=2, padding="same", use_bias=False),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.Conv2DTranspose(config.channels, 4, strides=2, padding="same", activation="tanh"),
    ])  # fmt: skip


def make_discriminator(config: Config) -> keras.Model:
    return keras.Sequential([
        keras.Input([config.size, config.size, config.channels]),
        layers.Conv2D(24, 4, strides=2, padding="same", activation="leaky_relu"),
        layers.Conv2D(48, 4, strides=2, padding="same", activation="leaky_relu"),
        layers.Flatten(),
        layers.Dense(1),
    ])  # fmt: skip


class GAN(stepkit.TrainStep):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.latent_dim = config.latent_dim
        self.generator = make_generator(config)
        self.discriminator = make_discriminator(config)
        # With use_ema, samples are drawn with a moving average of the generator's weights.
        self.g_optimizer = keras.optimizers.Adam(config.lr, beta_1=0.5, use_ema=True)
        self.d_optimizer = keras.optimizers.Adam(config.lr, beta_1=0.5)
        self.fid = stepkit.metrics.FID(config.fid or "random")

    def train(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        real = tf.cast(images, tf.float32) / 127.5 - 1
        return stepkit.minimize(self.forward, real, {
            "g_loss": (self.generator, self.g_optimizer),
            "d_loss": (self.discriminator, self.d_optimizer),
        })  # fmt: skip

    def forward(self, real: tf.Tensor) -> dict[str, tf.Tensor]:
        """One loss an image. `minimize` averages them over the batch, on any number of devices."""
        on_fake = self.discriminator(self.generate(tf.shape(real)[0], training=True), training=True)
        on_real = self.discriminator(real, training=True)
        softplus = tf.nn.softplus
        return {"g_loss": softplus(-on_fake), "d_loss": softplus(on_fake) + softplus(-on_real)}

    def generate(self, count: int | tf.Tensor, training: bool = False) -> tf.Tensor:
        return self.generator(self.rng.normal([count, self.latent_dim]), training=training)

    def evaluate(self, images: tf.Tensor) -> None:
        self.fid.update_state(images, (self.generate(tf.shape(images)[0]) + 1) / 2)

    def samples(self) -> dict[str, tf.Tensor]:
        return {"generated": (self.generate(64) + 1) / 2}


def load_images(config: Config, **split: Any) -> Any:
    return stepkit.images(config.data, config.batch_size, size=config.size, channels=config.channels, **split)


recipe = stepkit.Recipe(
    step=GAN,
    data=load_images,
    eval_data=lambda config: bool(config.fid) and load_images(config, split="val", holdout=None),
    config=Config(),
    options=stepkit.Options(epochs=60),
)
