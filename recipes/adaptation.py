"""Domain adaptation by gradient reversal, as a plain object with no base class.

It learns from labelled images, and from unlabelled ones that look different: by default, the same through a haze.
"""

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
    batch_size: int = 64  # Images per step, over all devices.
    classes: int = 10  # At least as many as the data has.
    target: str | None = None  # Images of the other domain. Their labels serve only for evaluation.
    lr: float = 1e-3  # Learning rate.
    confusion: float = 0.3  # How hard the features are pushed to hide the domain. 0 turns adaptation off.


def reversed_gradient(x: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    factor = tf.cast(factor, x.dtype)
    return tf.stop_gradient((1 + factor) * x) - factor * x


class Adaptation:
    """It opens its own tape, scales its own loss and advances its own counter."""

    def __init__(self, config: Config) -> None:
        self.config = config
        features = keras.Sequential([
            keras.Input([config.size, config.size, config.channels]),
            layers.Conv2D(16, 4, strides=2, padding="same", activation="relu"),
            layers.Conv2D(32, 4, strides=2, padding="same", activation="relu"),
            layers.Flatten(),
            layers.Dense(64, activation="tanh"),
        ])  # fmt: skip
        self.models = {
            "features": features,
            "classifier": keras.Sequential([features, layers.Dense(config.classes, dtype="float32")]),  # Shares them.
            "domain": keras.Sequential([keras.Input([64]), layers.Dense(64, "relu"), layers.Dense(1, dtype="float32")]),
        }
        self.optimizers = {"adam": keras.optimizers.Adam(config.lr, beta_1=0.5, use_ema=True)}
        self.losses = {"label": keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=None)}
        self.metrics = {"accuracy": keras.metrics.SparseCategoricalAccuracy(), "domain_loss": keras.metrics.Mean()}
        self.iteration = tf.Variable(0, dtype=tf.int64, trainable=False)

    def train(self, batch: Any) -> None:
        (source, labels), target = batch
        features, classifier, domain = self.models.values()
        push = self.config.confusion * tf.minimum(tf.cast(self.iteration, tf.float32) / 500, 1)
        with tf.GradientTape() as tape:
            found = features(tf.cast(source, tf.float32) / 255), features(self.as_target(target))
            logits = classifier.layers[-1](found[0])
            on_source, on_target = (domain(reversed_gradient(each, push))[:, 0] for each in found)
            terms = self.losses["label"](labels, logits), tf.nn.softplus(-on_source), tf.nn.softplus(on_target)
            loss = sum(tf.nn.compute_average_loss(each, global_batch_size=self.config.batch_size) for each in terms)
        variables = classifier.trainable_variables + domain.trainable_variables
        self.optimizers["adam"].apply(tape.gradient(loss, variables), variables)
        self.metrics["accuracy"].update_state(labels, logits)
        self.metrics["domain_loss"].update_state(tf.concat(terms[1:], 0))
        self.iteration.assign_add(1)

    def evaluate(self, batch: Any) -> None:
        """On the other domain, whose labels training never sees."""
        images, labels = batch
        self.metrics["accuracy"].update_state(labels, self.models["classifier"](self.as_target(images)))

    def as_target(self, images: tf.Tensor) -> tf.Tensor:
        images = tf.cast(images, tf.float32) / 255
        return images if self.config.target else 0.5 * images + 0.4


def load(config: Config, name: str, **more: Any) -> Any:
    form: dict[str, Any] = {"size": config.size, "channels": config.channels, "classes": config.classes}
    return stepkit.images(name, config.batch_size, holdout=0.1, **form, **more)


def load_both(config: Config) -> stepkit.EachPass:
    source = load(config, config.data, labels=True, drop_remainder=True)
    target = load(config, config.target or config.data, drop_remainder=True)
    return stepkit.EachPass(lambda s: zip(stepkit.endless(source, s), stepkit.endless(target, s + 1), strict=True))


recipe = stepkit.Recipe(
    step=Adaptation,
    data=load_both,
    eval_data=lambda config: load(config, config.target or config.data, labels=True, split="val"),
    config=Config(),
    options=stepkit.Options(epochs=6, steps_per_epoch=300),
)
