"""A Wasserstein GAN with a gradient penalty: five critic steps, each on its own batch, to one generator step."""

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
    batch_size: int = 32  # Images per step, over all devices.
    latent_dim: int = 64  # Length of the noise vector.
    lr: float = 2e-3  # Learning rate of both networks.
    critic_steps: int = 5  # For each step of the generator.
    penalty: float = 10.0  # Weight of the gradient penalty.
    # Log val_fid, with this feature extractor: random, inception or hf://owner/name.
    fid: str | None = field(default=None, metadata={"reaches_step": True})


def make_generator(config: Config) -> keras.Model:
    side = config.size // 4
    return keras.Sequential([
        keras.Input([config.latent_dim]),
        layers.Dense(side * side * 32, activation="leaky_relu"),
        layers.Reshape([side, side, 32]),
        layers.Conv2DTranspose(16, 4, strides=2, padding="same", activation="leaky_relu"),
        layers.Conv2DTranspose(config.channels, 4, strides=2, padding="same", activation="tanh"),
    ])  # fmt: skip


def make_critic(config: Config) -> keras.Model:
    """With no BatchNorm, since the penalty is on each example by itself."""
    return keras.Sequential([
        keras.Input([config.size, config.size, config.channels]),
        layers.Conv2D(16, 4, strides=2, padding="same", activation="leaky_relu"),
        layers.Conv2D(32, 4, strides=2, padding="same", activation="leaky_relu"),
        layers.Flatten(),
        layers.Dense(64, activation="leaky_relu"),
        layers.Dense(1),
    ])  # fmt: skip


class WGAN(stepkit.TrainStep):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.generator, self.critic = make_generator(config), make_critic(config)
        self.g_optimizer = keras.optimizers.Adam(config.lr, beta_1=0.5, beta_2=0.9, use_ema=True, ema_momentum=0.98)
        self.c_optimizer = keras.optimizers.Adam(config.lr, beta_1=0.5, beta_2=0.9)
        self.fid = stepkit.metrics.FID(config.fid or "random")

    def train(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        real = tf.cast(images, tf.float32) / 127.5 - 1
        logs = stepkit.minimize(self.critic_losses, real, {"c_loss": (self.critic, self.c_optimizer)})
        if self.every(self.config.critic_steps):
            logs |= stepkit.minimize(self.generator_losses, real, {"g_loss": (self.generator, self.g_optimizer)})
        return logs

    def critic_losses(self, real: tf.Tensor) -> dict[str, tf.Tensor]:
        count = tf.shape(real)[0]
        fake = self.generate(count)
        mixed = real + self.rng.uniform([count, 1, 1, 1]) * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(mixed)
            score = self.score(mixed)
        slope = tf.sqrt(tf.reduce_sum(tf.square(tape.gradient(score, mixed)), [1, 2, 3]) + 1e-12)
        distance = self.score(real) - self.score(fake)
        return {"c_loss": self.config.penalty * tf.square(slope - 1) - distance, "distance": distance}

    def generator_losses(self, real: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"g_loss": -self.score(self.generate(tf.shape(real)[0]))}

    def score(self, images: tf.Tensor) -> tf.Tensor:
        return tf.cast(self.critic(images)[:, 0], tf.float32)

    def generate(self, count: int | tf.Tensor) -> tf.Tensor:
        return tf.cast(self.generator(self.rng.normal([count, self.config.latent_dim])), tf.float32)

    def evaluate(self, images: tf.Tensor) -> None:
        self.fid.update_state(images, (self.generate(tf.shape(images)[0]) + 1) / 2)

    def samples(self) -> dict[str, tf.Tensor]:
        return {"generated": (self.generate(64) + 1) / 2}


def load_images(config: Config, **split: Any) -> Any:
    return stepkit.images(config.data, config.batch_size, size=config.size, channels=config.channels, **split)


recipe = stepkit.Recipe(
    step=WGAN,
    data=load_images,
    eval_data=lambda config: bool(config.fid) and load_images(config, split="val", holdout=None),
    config=Config(),
    options=stepkit.Options(epochs=12, steps_per_epoch=500),
)
