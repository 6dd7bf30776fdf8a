"""A CycleGAN between two sets of images that are not paired: by default, photographs and outline drawings."""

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
    batch_size: int = 8  # Images per step, over all devices.
    other: str | None = None  # The second set. Default: outlines of the images that training leaves out of the first.
    lr: float = 1e-3  # Learning rate of all four networks.
    cycle: float = 10.0  # Weight of the loss after a round trip.
    # Log val_fid, with this feature extractor: random, inception or hf://owner/name.
    fid: str | None = field(default=None, metadata={"reaches_step": True})


def make_translator(config: Config) -> keras.Model:
    image = keras.Input([config.size, config.size, config.channels])
    fine = layers.Conv2D(12, 3, padding="same", activation="leaky_relu")(image)
    coarse = layers.Conv2D(24, 4, strides=2, padding="same", activation="leaky_relu")(fine)
    coarse = layers.Conv2D(24, 3, padding="same", activation="leaky_relu")(coarse)
    back = layers.Conv2DTranspose(12, 4, strides=2, padding="same", activation="leaky_relu")(coarse)
    return keras.Model(image, layers.Conv2D(config.channels, 3, padding="same", dtype="float32")(fine + back))


def make_judge(config: Config) -> keras.Model:
    """One score for each patch."""
    return keras.Sequential([
        keras.Input([config.size, config.size, config.channels]),
        layers.Conv2D(16, 4, strides=2, padding="same", activation="leaky_relu"),
        layers.Conv2D(32, 4, strides=2, padding="same", activation="leaky_relu"),
        layers.Conv2D(1, 3, padding="same", dtype="float32"),
    ])  # fmt: skip


def outlines(images: tf.Tensor) -> tf.Tensor:
    return tf.minimum(tf.norm(tf.image.sobel_edges(images), axis=-1) / 3, 1)


class CycleGAN(stepkit.TrainStep):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.a_to_b, self.b_to_a = make_translator(config), make_translator(config)
        self.judge_a, self.judge_b = make_judge(config), make_judge(config)
        self.g_optimizer = keras.optimizers.Adam(config.lr, beta_1=0.5, use_ema=True)
        self.d_optimizer = keras.optimizers.Adam(config.lr, beta_1=0.5)
        self.shown = tf.Variable(tf.zeros([8, config.size, config.size, config.channels]), trainable=False)
        self.fid = stepkit.metrics.FID(config.fid or "random")

    def train(self, batch: tuple[tf.Tensor, tf.Tensor]) -> dict[str, Any]:
        a, b = (tf.cast(images, tf.float32) / 255 for images in batch)
        self.shown.assign(tf.concat([stepkit.gather(a), self.shown], 0)[:8])  # The last few, for the samples.
        return stepkit.minimize(self.forward, (a, b if self.config.other else outlines(b)), {
            "g_loss": ([self.a_to_b, self.b_to_a], self.g_optimizer),
            "d_loss": ([self.judge_a, self.judge_b], self.d_optimizer),
        })  # fmt: skip

    def forward(self, batch: tuple[tf.Tensor, tf.Tensor]) -> dict[str, list[tf.Tensor]]:
        """Lists of terms. Each is averaged by itself, so the two batches need not be of one size."""
        a, b = batch
        fake_a, fake_b = self.b_to_a(b), self.a_to_b(a)
        on_fake, on_real = (self.judge_a(fake_a), self.judge_b(fake_b)), (self.judge_a(a), self.judge_b(b))
        lost = [tf.abs(self.b_to_a(fake_b) - a), tf.abs(self.a_to_b(fake_a) - b)]
        return {
            "g_loss": [tf.square(score - 1) for score in on_fake] + [self.config.cycle * each for each in lost],
            "d_loss": [tf.square(score) for score in on_fake] + [tf.square(score - 1) for score in on_real],
            "cycle_error": lost,
        }

    def evaluate(self, batch: tuple[tf.Tensor, tf.Tensor]) -> None:
        """How much the translations of the first set look like the second."""
        a, b = (tf.cast(images, tf.float32) / 255 for images in batch)
        self.fid.update_state(b if self.config.other else outlines(b), self.a_to_b(a))

    def samples(self) -> dict[str, tf.Tensor]:
        a = self.shown.read_value()
        b = self.a_to_b(a)
        return {"there_and_back": tf.clip_by_value(tf.concat([a, b, self.b_to_a(b)], axis=2), 0, 1)}


def load_sets(config: Config, **form: Any) -> list[Any]:
    form |= {"size": config.size, "channels": config.channels}
    if config.other:
        return [stepkit.images(name, config.batch_size, **form) for name in (config.data, config.other)]
    splits: list[Any] = ["train", "val"]
    return [stepkit.images(config.data, config.batch_size, holdout=0.2, split=each, **form) for each in splits]


def load_both(config: Config) -> stepkit.EachPass:
    """Each set runs through passes of its own, whatever its size."""
    a, b = load_sets(config, drop_remainder=True)
    return stepkit.EachPass(lambda seed: zip(stepkit.endless(a, seed), stepkit.endless(b, seed + 1), strict=True))


def load_once(config: Config) -> stepkit.EachPass:
    """The same images each time, until the smaller set ends."""
    a, b = load_sets(config, drop_remainder=True, shuffle=False)
    return stepkit.EachPass(lambda seed: zip(a, b, strict=False))


recipe = stepkit.Recipe(
    step=CycleGAN,
    data=load_both,
    eval_data=lambda config: bool(config.fid) and load_once(config),
    config=Config(),
    options=stepkit.Options(epochs=8, steps_per_epoch=250),
)
