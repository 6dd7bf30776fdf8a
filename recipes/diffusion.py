"""A diffusion model, in the form of flow matching: a small U-Net learns the way from noise to an image."""

import math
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
    width: int = 24  # Channels of the first level.
    lr: float = 3e-3  # Learning rate.
    sampling_steps: int = 20  # From noise to an image.
    # Log val_fid, with this feature extractor: random, inception or hf://owner/name.
    fid: str | None = field(default=None, metadata={"reaches_step": True})


def make_unet(config: Config) -> keras.Model:
    noisy, time = keras.Input([config.size, config.size, config.channels]), keras.Input([1])
    when = layers.Dense(32, activation="silu")(time * 8 - 4)

    def block(x: Any, width: int) -> Any:
        shift = layers.Reshape([1, 1, width])(layers.Dense(width)(when))
        return x + layers.Conv2D(width, 3, padding="same")(keras.ops.silu(x + shift))

    fine = block(layers.Conv2D(config.width, 4, strides=2, padding="same")(noisy), config.width)
    coarse = layers.Conv2D(2 * config.width, 2, strides=2)(keras.ops.silu(fine))
    coarse = block(block(coarse, 2 * config.width), 2 * config.width)
    whole = layers.Dense(64, activation="silu")(layers.Flatten()(coarse))  # Convolutions alone see no outline.
    coarse += layers.Reshape(coarse.shape[1:])(layers.Dense(math.prod(coarse.shape[1:]))(whole))
    fine = block(fine + layers.Conv2DTranspose(config.width, 2, strides=2)(keras.ops.silu(coarse)), config.width)
    last = layers.Conv2DTranspose(config.channels, 4, strides=2, padding="same", dtype="float32")
    return keras.Model([noisy, time], last(keras.ops.silu(fine)))


class Diffusion(stepkit.TrainStep):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.unet = make_unet(config)
        # Samples and exports use the moving average of the weights.
        self.optimizer = keras.optimizers.Adam(config.lr, use_ema=True, ema_momentum=0.995)
        self.fid = stepkit.metrics.FID(config.fid or "random")

    def train(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        return stepkit.minimize(self.forward, images, {"loss": (self.unet, self.optimizer)})

    def forward(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """At time 0 an image is all noise, and at 1 it is clean. The network is to find the clean one."""
        clean = tf.cast(images, tf.float32) / 127.5 - 1
        time = self.rng.uniform([tf.shape(clean)[0], 1])
        share = time[:, :, None, None]
        noisy = share * clean + (1 - share) * self.rng.normal(tf.shape(clean))
        return {"loss": tf.square(self.unet([noisy, time]) - clean)}

    def generate(self, count: int | tf.Tensor) -> tf.Tensor:
        steps = self.config.sampling_steps
        images = self.rng.normal([count, *self.unet.input_shape[0][1:]])
        for step in range(steps):
            guess = tf.clip_by_value(self.unet([images, tf.fill([count, 1], step / steps)]), -1, 1)
            images += (guess - images) / (steps - step)
        return images

    def evaluate(self, images: tf.Tensor) -> None:
        self.fid.update_state(images, (self.generate(tf.shape(images)[0]) + 1) / 2)

    def samples(self) -> dict[str, tf.Tensor]:
        return {"generated": (self.generate(64) + 1) / 2}


def load_images(config: Config, **split: Any) -> Any:
    return stepkit.images(config.data, config.batch_size, size=config.size, channels=config.channels, **split)


recipe = stepkit.Recipe(
    step=Diffusion,
    data=load_images,
    eval_data=lambda config: bool(config.fid) and load_images(config, split="val", holdout=None),
    config=Config(),
    options=stepkit.Options(epochs=8, steps_per_epoch=500),
)
