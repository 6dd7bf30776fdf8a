"""An image classifier with a learning-rate schedule, which keeps its best epoch and stops when it stalls."""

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
    lr: float = 3e-3  # The highest learning rate.


def make_model(config: Config) -> keras.Model:
    def block(width: int) -> list[keras.Layer]:
        convolution = layers.Conv2D(width, 3, padding="same", use_bias=False)
        return [convolution, layers.MaxPooling2D(), layers.BatchNormalization(momentum=0.9), layers.ReLU()]

    return keras.Sequential([
        keras.Input([config.size, config.size, config.channels]),
        layers.Rescaling(1 / 255),  # In the model, so that its export takes plain pixels.
        *block(32),
        *block(64),
        layers.Flatten(),
        layers.Dropout(0.3),
        layers.Dense(128, use_bias=False),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.Dense(config.classes, dtype="float32"),
    ])  # fmt: skip


class Classifier(stepkit.TrainStep):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.model = make_model(config)
        self.optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(config.lr, self.total_steps))

    def train(self, batch: Any) -> dict[str, tf.Tensor]:
        updates = {"loss": (self.model, self.optimizer)}
        return stepkit.minimize(lambda batch: self.evaluate(batch, training=True), batch, updates)

    def evaluate(self, batch: Any, training: bool = False) -> dict[str, tf.Tensor]:
        images, labels = batch
        logits = self.model(images, training=training)
        targets = tf.one_hot(labels, logits.shape[-1])
        return {
            "loss": keras.losses.categorical_crossentropy(targets, logits, from_logits=True, label_smoothing=0.05),
            "accuracy": tf.argmax(logits, axis=1) == labels,
        }

    def predict(self, batch: Any) -> dict[str, tf.Tensor]:
        """Takes images, with or without their labels."""
        logits = self.model(batch[0] if isinstance(batch, tuple) else batch)
        return {"label": tf.argmax(logits, axis=1), "probabilities": tf.nn.softmax(logits)}


def load_images(config: Config, split: Any = "train") -> Any:
    form: dict[str, Any] = {"size": config.size, "channels": config.channels, "labels": True, "classes": config.classes}
    return stepkit.images(config.data, config.batch_size, split=split, holdout=0.1, **form)


recipe = stepkit.Recipe(
    step=Classifier,
    data=load_images,
    eval_data=lambda config: load_images(config, "val"),
    config=Config(),
    options=stepkit.Options(epochs=8, best="max:val_accuracy", patience=4),
)
