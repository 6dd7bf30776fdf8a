"""Two models that keep Keras's own `train_step`: distillation and a plain classifier."""

import keras
from keras import layers, ops

from .example import BATCH_SIZE, CLASSES, FEATURES, Example, dense_network, labels, vectors


class Distiller(keras.Model):
    def __init__(self, student, teacher):
        super().__init__()
        self.teacher = teacher
        self.student = student

    def compile(self, optimizer, metrics, student_loss_fn, distillation_loss_fn, alpha=0.3, temperature=2):
        super().compile(optimizer=optimizer, metrics=metrics)
        self.student_loss_fn = student_loss_fn
        self.distillation_loss_fn = distillation_loss_fn
        self.alpha = alpha
        self.temperature = temperature

    def call(self, x):
        return self.student(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, allow_empty=False):
        soft_targets = ops.softmax(self.teacher(x, training=False) / self.temperature)
        soft_loss = self.distillation_loss_fn(soft_targets, ops.softmax(y_pred / self.temperature))
        return self.alpha * self.student_loss_fn(y, y_pred) + (1 - self.alpha) * self.temperature**2 * soft_loss


def distillation():
    teacher = dense_network(FEATURES, CLASSES, name="teacher")
    teacher.trainable = False
    model = Distiller(dense_network(FEATURES, CLASSES, name="student"), teacher)
    model.compile(
        optimizer=keras.optimizers.SGD(0.1),
        metrics=[keras.metrics.SparseCategoricalAccuracy()],
        student_loss_fn=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        distillation_loss_fn=keras.losses.KLDivergence(),
    )
    return Example(model, {"x": vectors(), "y": labels(), "batch_size": BATCH_SIZE, "shuffle": False})


def classifier():
    model = keras.Sequential([keras.Input((FEATURES,)), layers.BatchNormalization(), layers.Dense(CLASSES, "softmax")])
    model.compile(optimizer="adam", loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    arguments = {
        "x": vectors(14),
        "y": labels(14),
        "batch_size": BATCH_SIZE,
        "shuffle": False,
        "validation_split": 0.25,  # Leaves 10 examples, so the last batch is short.
        "class_weight": {0: 1.0, 1: 2.0, 2: 0.5},
    }
    return Example(model, arguments)
