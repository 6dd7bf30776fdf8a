"""The recipe of the stored run: stopped within its second epoch, with every kind of state."""

from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import stepkit


@dataclass(frozen=True)
class Config:
    widths: tuple[int, ...] = (4,)
    lr: float = 0.05


class Stored(stepkit.TrainStep):
    def __init__(self, config):
        super().__init__()
        hidden = map(layers.Dense, config.widths)
        self.model = keras.Sequential([*hidden, layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(1)])
        self.offsets = [tf.Variable(0.0)]
        self.lookup = layers.StringLookup(vocabulary=["a", "é"])
        self.optimizer = keras.optimizers.SGD(config.lr, momentum=0.5, use_ema=True)
        self.error = keras.metrics.Mean()
        self.jitter = tf.Variable(0.0, trainable=False)
        self.begun = np.zeros(4, np.float32)

    def get_state(self):
        return {"begun": self.begun, "others": [None, 1, float("-inf"), "é", b"\xff", {(1, 2): np.int8(3)}]}

    def set_state(self, state):
        self.begun = state["begun"]

    def start_epoch(self, epoch):
        self.begun[epoch % 4] = 0.25
        self.jitter.assign(self.begun.sum())  # Right in a later epoch only if the array came back.

    def train(self, x):
        noise = self.rng.normal(tf.shape(x)) if self.every(2) else 0.0
        noise += self.jitter * tf.random.uniform(tf.shape(x))
        return stepkit.minimize(self.forward, x + noise, {"loss": ([self.model, self.offsets], self.optimizer)})

    def forward(self, x):
        miss = self.model(x, training=True) + self.offsets[0] - x[:, :1]
        self.error.update_state(tf.abs(miss))
        return {"loss": tf.square(miss)}

    def evaluate(self, x):
        return {"out": self.model(x)}

    def samples(self):
        return {"noise": self.rng.uniform([4, 2, 2])}


class Points(keras.utils.PyDataset):
    """A resume jumps into it, with the states of a global generator and of its own."""

    num_batches = 5

    def __init__(self, config):
        super().__init__()
        self.points, self.rng = np.sin(np.arange(54, dtype=np.float32)).reshape(18, 3), np.random.RandomState(0)

    def __getitem__(self, index):
        return self.points[4 * index :][:4] + np.float32(0.1 * (np.random.rand() - self.rng.rand()))

    def on_epoch_end(self):
        np.random.shuffle(self.points)


options = stepkit.Options(best="min:loss", keep=1, plan="graph")
recipe = stepkit.Recipe(Stored, Points, Config(), eval_data=[np.ones((2, 3), np.float32)], options=options)
