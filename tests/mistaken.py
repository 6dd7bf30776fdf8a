"""A sound step to plant mistakes in, and the warnings that a run of it gives."""

import logging
from contextlib import contextmanager

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import stepkit
from stepkit.base.log import logger

X = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
Y = X.sum(1)


class Sound(stepkit.TrainStep):
    micro_batches = 1

    def __init__(self):
        super().__init__()
        self.net = keras.Sequential([keras.Input([3]), *self.hidden(), layers.Dense(1)])
        self.optimizer = keras.optimizers.SGD(0.01)
        self.set_up()

    def hidden(self):
        return []

    def set_up(self):
        pass

    def run(self, x):
        return self.net(x, training=True)

    def loss(self, scores, y):
        return tf.square(scores[:, 0] - y)

    def update(self, batch, optimizer=None):
        def forward(batch):
            return {"loss": self.loss(self.run(batch[0]), batch[1])}

        updates = {"loss": (self.net, optimizer or self.optimizer)}
        return stepkit.minimize(forward, batch, updates, micro_batches=self.micro_batches)

    def train(self, batch):
        return self.update(batch)


class OwnTape:
    """With two mistakes, and an idle optimizer."""

    def __init__(self):
        self.models = {"net": keras.Sequential([layers.Dropout(0.1), layers.Dense(1)])}
        self.optimizers = {"sgd": keras.optimizers.SGD(0.01), "spare": keras.optimizers.SGD()}

    @tf.function
    def train(self, batch):
        net = self.models["net"]
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(net(batch[0]) - batch[1])) / 8
        self.optimizers["sgd"].apply(tape.gradient(loss, net.trainable_variables), net.trainable_variables)


def counting_in_python(first):
    class Counting(Sound):
        def set_up(self):
            self.n, self.rare = first, keras.optimizers.SGD(0.01)

        def train(self, batch):
            logs = self.update(batch)
            if self.n % 2 == 0:
                self.update(batch, self.rare)
            self.n += 1
            return logs

    return Counting


def step_with(**members):
    return type("Step", (Sound,), members)


def having(**makers):
    return lambda self: [setattr(self, name, make()) for name, make in makers.items()]


@contextmanager
def noting_mistakes():
    found = []

    def note(record: logging.LogRecord):
        found.extend([record.mistake] if hasattr(record, "mistake") else [])
        return True

    logger.addFilter(note)
    try:
        yield found
    finally:
        logger.removeFilter(note)


def mistakes_of(step, data=None, hooks=(), **options):
    with noting_mistakes() as found:
        stepkit.train(stepkit.Recipe(step, data or stepkit.Arrays((X, Y), 8), hooks=hooks), **options)
    return found


def names(mistakes):
    return sorted(each.name for each in mistakes)
