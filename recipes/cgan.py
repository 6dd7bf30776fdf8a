"""A GAN that draws the class that is asked for. Adaptive augmentation lets it learn from few images."""

from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf
from keras import layers

import stepkit


@dataclass(frozen=True)
class Config:
    data: str = "sample"  # sample, fashion-mnist, mnist, an .npz file with labels, or a folder for each class.
    size: int = 28  # Images are scaled and cropped to this, a multiple of 4.
    channels: int = 1  # 1 for grey, 3 for colour.
    batch_size: int = 32  # Images per step, over all devices.
    classes: int = 10  # As many as the data has.
    # The class of the samples, from 0. Default: all. Training learns all either way.
    label: int | None = field(default=None, metadata={"reaches_step": True})
    latent_dim: int = 64  # Length of the noise vector.
    lr: float = 1e-3  # Learning rate of both networks.
    augment: bool = True  # Whether the discriminator's images are changed more, the more it overfits.
    # Log val_fid, with this feature extractor: random, inception or hf://owner/name.
    fid: str | None = field(default=None, metadata={"reaches_step": True})


def make_models(config: Config) -> tuple[keras.Model, keras.Model]:
    side, noise, label = config.size // 4, keras.Input([config.latent_dim]), keras.Input([], dtype="int64")
    code = layers.Embedding(config.classes, 32, keras.initializers.RandomNormal(stddev=1))(label)
    x = layers.Concatenate()([noise, code])
    x = layers.Reshape([side, side, 32])(layers.Dense(side * side * 32, use_bias=False)(x))
    x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    x = layers.Conv2DTranspose(16, 4, strides=2, padding="same", use_bias=False)(x)
    x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    x = layers.Conv2DTranspose(config.channels, 4, strides=2, padding="same", activation="tanh", dtype="float32")(x)
    return keras.Model([noise, label], x), keras.Sequential([
        keras.Input([config.size, config.size, config.channels]),
        layers.Conv2D(16, 4, strides=2, padding="same", activation="leaky_relu"),
        layers.Conv2D(32, 4, strides=2, padding="same", activation="leaky_relu"),
        layers.Flatten(),
        layers.Dense(64, activation="leaky_relu"),
        layers.Dense(config.classes, dtype="float32"),  # For each class: is this a real image of it?
    ])  # fmt: skip


def augmented(images: tf.Tensor, chance: tf.Tensor, rng: tf.random.Generator) -> tf.Tensor:
    """Each change hits an image by that chance. Gradients pass through all of them, on to the generator."""
    count, size = tf.shape(images)[0], images.shape[1]

    def amount(most: float) -> tf.Tensor:
        return rng.uniform([count, 1, 1], -most, most) * tf.cast(rng.uniform([count, 1, 1]) < chance, tf.float32)

    def resampling() -> tf.Tensor:
        """For each image, the matrix that stretches and shifts one axis."""
        places = tf.linspace((1 - size) / 2, (size - 1) / 2, size)
        sources = places[:, None] * tf.exp(amount(0.2)) + tf.round(amount(size / 8))
        return tf.nn.relu(1 - tf.abs(tf.clip_by_value(sources, places[0], places[-1]) - places))

    moved = tf.einsum("bxw,bywc->byxc", resampling(), tf.einsum("byh,bhwc->bywc", resampling(), images))
    return moved * tf.exp(amount(0.4))[..., None] + amount(0.4)[..., None]  # Contrast and brightness.


class ConditionalGAN(stepkit.TrainStep):
    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.label not in (None, *range(config.classes)):
            raise stepkit.StepkitError(f"There is no class {config.label}. Give --label 0 to {config.classes - 1}.")
        self.config = config
        self.generator, self.discriminator = make_models(config)
        self.g_optimizer = keras.optimizers.Adam(config.lr, beta_1=0.5, use_ema=True, ema_momentum=0.995)
        self.d_optimizer = keras.optimizers.Adam(config.lr, beta_1=0.5)
        self.chance = tf.Variable(0.0, trainable=False)  # Of each augmentation. As a variable, it is saved.
        self.fid = stepkit.metrics.FID(config.fid or "random")

    def train(self, batch: tuple[tf.Tensor, tf.Tensor]) -> dict[str, tf.Tensor]:
        logs = stepkit.minimize(self.forward, batch, {
            "g_loss": (self.generator, self.g_optimizer),
            "d_loss": (self.discriminator, self.d_optimizer),
        })  # fmt: skip
        if self.config.augment:  # A discriminator that takes over 80% of the real images for real is overfitting.
            excess = tf.reduce_mean(stepkit.gather(logs["real_accuracy"])) - 0.8
            self.chance.assign(tf.clip_by_value(self.chance + excess / 100, 0, 0.8))  # Near 1, changes would leak.
        return logs | {"augmentation": self.chance.read_value()}

    def forward(self, batch: tuple[tf.Tensor, tf.Tensor]) -> dict[str, tf.Tensor]:
        images, labels = batch
        on_fake = self.score(self.generate(labels, training=True), labels)
        on_real = self.score(tf.cast(images, tf.float32) / 127.5 - 1, labels)
        d_loss = tf.nn.softplus(on_fake) + tf.nn.softplus(-on_real)
        return {"g_loss": tf.nn.softplus(-on_fake), "d_loss": d_loss, "real_accuracy": tf.cast(on_real > 0, tf.float32)}

    def score(self, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        images = augmented(images, self.chance, self.rng) if self.config.augment else images
        return tf.reduce_sum(self.discriminator(images, training=True) * tf.one_hot(labels, self.config.classes), 1)

    def generate(self, labels: tf.Tensor, training: bool = False) -> tf.Tensor:
        noise = self.rng.normal([tf.shape(labels)[0], self.config.latent_dim])
        return self.generator([noise, labels], training=training)

    def evaluate(self, batch: tuple[tf.Tensor, tf.Tensor]) -> None:
        self.fid.update_state(batch[0], (self.generate(batch[1]) + 1) / 2)

    def predict(self, batch: tuple[Any, tf.Tensor]) -> dict[str, tf.Tensor]:
        """An image for each of the batch's labels, or as many of the class `--label`."""
        labels = batch[1] if self.config.label is None else tf.zeros_like(batch[1]) + self.config.label
        return {"generated": (self.generate(labels) + 1) / 2, "label": labels}

    def samples(self) -> dict[str, tf.Tensor]:
        each_in_turn = tf.range(10 * self.config.classes) % self.config.classes
        return {"generated": self.predict((None, each_in_turn))["generated"]}


def load_images(config: Config, **split: Any) -> Any:
    form: dict[str, Any] = {"size": config.size, "channels": config.channels, "labels": True, "classes": config.classes}
    return stepkit.images(config.data, config.batch_size, **form, **split)


recipe = stepkit.Recipe(
    step=ConditionalGAN,
    data=load_images,
    eval_data=lambda config: bool(config.fid) and load_images(config, split="val", holdout=None),
    config=Config(),
    options=stepkit.Options(epochs=16, steps_per_epoch=500),
)
