"""A small student learns from a frozen teacher. Train that first: stepkit train classifier"""

from dataclasses import dataclass
from pathlib import Path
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
    classes: int = 10  # As many as the teacher has.
    teacher: str = "runs/classifier"  # A run of the classifier recipe, with the same size and channels.
    temperature: float = 3.0  # Softens both models' answers.
    trust: float = 0.9  # Weight of the teacher's answers, against the labels.
    lr: float = 3e-3  # The highest learning rate.


def load_teacher(config: Config) -> keras.Model:
    if not Path(config.teacher).expanduser().exists():
        raise stepkit.StepkitError(
            f"There is no teacher in {config.teacher}. Run `stepkit train classifier` first, or give --teacher."
        )
    teacher = stepkit.load(config.teacher).model
    teacher.trainable = False
    own = (config.size, config.size, config.channels, config.classes)
    if (its := (*teacher.input_shape[1:], teacher.output_shape[1])) != own:
        raise stepkit.StepkitError(f"The teacher needs --size {its[0]} --channels {its[2]} --classes {its[3]}.")
    return teacher


def make_student(config: Config) -> keras.Model:
    return keras.Sequential([
        keras.Input([config.size, config.size, config.channels]),
        layers.Rescaling(1 / 255),
        layers.Conv2D(8, 4, strides=2, padding="same", activation="relu"),
        layers.Conv2D(16, 4, strides=2, padding="same", activation="relu"),
        layers.Flatten(),
        layers.Dense(config.classes, dtype="float32"),
    ])  # fmt: skip


class Distiller(stepkit.TrainStep):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.teacher, self.student = load_teacher(config), make_student(config)
        self.optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(config.lr, self.total_steps))

    def train(self, batch: Any) -> dict[str, tf.Tensor]:
        return stepkit.minimize(self.evaluate, batch, {"loss": (self.student, self.optimizer)})

    def evaluate(self, batch: Any) -> dict[str, tf.Tensor]:
        images, labels = batch
        taught, logits = self.teacher(images, training=False), self.student(images)
        heat, trust = self.config.temperature, self.config.trust
        soft = heat**2 * keras.losses.kl_divergence(tf.nn.softmax(taught / heat), tf.nn.softmax(logits / heat))
        hard = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        return {
            "loss": trust * soft + (1 - trust) * hard,
            "accuracy": tf.argmax(logits, axis=1) == labels,
            "teacher_accuracy": tf.argmax(taught, axis=1) == labels,
        }

    def predict(self, batch: Any) -> dict[str, tf.Tensor]:
        return {"label": tf.argmax(self.student(batch[0] if isinstance(batch, tuple) else batch), axis=1)}


def load_images(config: Config, split: Any = "train") -> Any:
    form: dict[str, Any] = {"size": config.size, "channels": config.channels, "labels": True, "classes": config.classes}
    return stepkit.images(config.data, config.batch_size, split=split, holdout=0.1, **form)


recipe = stepkit.Recipe(
    step=Distiller,
    data=load_images,
    eval_data=lambda config: load_images(config, "val"),
    config=Config(),
    options=stepkit.Options(epochs=15, best="max:val_accuracy"),
)
