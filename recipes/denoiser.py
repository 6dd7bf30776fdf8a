"""A denoiser in two stages, trained on the sum of their losses. The second mends what the first has left."""

from dataclasses import dataclass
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
    noise: float = 0.3  # Its standard deviation, on pixels in [0, 1].
    lr: float = 3e-3  # Learning rate.


def make_stage(config: Config, images: int) -> keras.Model:
    """From that many images, side by side as channels, to one."""
    return keras.Sequential([
        keras.Input([config.size, config.size, images * config.channels]),
        layers.Conv2D(24, 4, strides=2, padding="same", activation="relu"),
        layers.Conv2D(24, 3, padding="same", activation="relu"),
        layers.Conv2DTranspose(config.channels, 4, strides=2, padding="same", dtype="float32"),
    ])  # fmt: skip


class Denoiser(stepkit.TrainStep):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.noise = config.noise
        self.rough, self.fine = make_stage(config, 1), make_stage(config, 2)
        self.optimizer = keras.optimizers.Adam(config.lr)
        # Logged under these names in training, and as val_rough_psnr and val_fine_psnr in evaluation.
        self.rough_psnr, self.fine_psnr = keras.metrics.Mean(), keras.metrics.Mean()
        self.shown = tf.Variable(tf.zeros([8, config.size, config.size, config.channels]), trainable=False)

    def train(self, images: tf.Tensor) -> dict[str, Any]:
        latest = stepkit.gather(tf.cast(images, tf.float32) / 255)  # From all devices, so that each keeps the same.
        self.shown.assign(tf.concat([latest, self.shown], 0)[:8])  # For the samples.
        return stepkit.minimize(self.evaluate, images, {"loss": ([self.rough, self.fine], self.optimizer)})

    def evaluate(self, images: tf.Tensor) -> dict[str, Any]:
        clean = tf.cast(images, tf.float32) / 255
        errors = [tf.reduce_mean(tf.square(each - clean), [1, 2, 3]) for each in self.denoise(self.spoil(clean))]
        for metric, error in zip((self.rough_psnr, self.fine_psnr), errors, strict=True):
            metric.update_state(-10 * keras.ops.log10(error))
        return {"loss": errors}  # A list is summed.

    def predict(self, images: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(self.denoise(tf.cast(images, tf.float32) / 255)[1], 0, 1)

    def spoil(self, clean: tf.Tensor) -> tf.Tensor:
        return clean + self.rng.normal(tf.shape(clean), stddev=self.noise)

    def denoise(self, noisy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        rough = self.rough(noisy)
        return rough, rough + self.fine(tf.concat([noisy, rough], -1))

    def samples(self) -> dict[str, tf.Tensor]:
        noisy = self.spoil(self.shown.read_value())
        return {"noisy_rough_fine": tf.clip_by_value(tf.concat([noisy, *self.denoise(noisy)], axis=2), 0, 1)}


def load_images(config: Config, split: Any = "train") -> Any:
    form: dict[str, Any] = {"size": config.size, "channels": config.channels}
    return stepkit.images(config.data, config.batch_size, split=split, holdout=0.1, **form)


recipe = stepkit.Recipe(
    step=Denoiser,
    data=load_images,
    eval_data=lambda config: load_images(config, "val"),
    config=Config(),
    options=stepkit.Options(epochs=10),
)
