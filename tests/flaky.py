"""Data that fails, and a step whose state shows what a failure has cost."""

import keras
import numpy as np
import tensorflow as tf
from steps import Line, floats

from stepkit import Arrays, EachPass, OwnRows

LENGTH = 6


class Remembering(Line):
    """Its state shows a batch that is lost or used twice, and a `start_epoch` that is applied twice."""

    def __init__(self):
        super().__init__()
        self.optimizer, self.total = keras.optimizers.SGD(0.1, momentum=0.5), keras.metrics.Sum()

    def start_epoch(self, number):
        self.w.assign_add(1.0)

    def forward(self, x):
        self.total.update_state(x)
        return {"loss": tf.square(self.w - x)}


class Flaky:
    """Batches of which the one after `good` fails. It may fail in place of ending."""

    def __init__(self, good=None, error=ConnectionError):
        self.good, self.error, self.count = good, error, 0

    def check(self):
        if self.count == self.good:
            raise self.error("flaky")

    def load(self, index):
        self.check()
        self.count += 1
        return floats(1, 2) * np.float32(np.sum(index))

    def __iter__(self):
        yield from map(self.load, range(LENGTH))
        self.check()

    def mapped(self):
        load = tf.autograph.experimental.do_not_convert(lambda i: tf.numpy_function(self.load, [i], tf.float32))
        return tf.data.Dataset.range(LENGTH).map(load).map(lambda x: tf.ensure_shape(x, [2]))

    def generated(self):
        return tf.data.Dataset.from_generator(self.__iter__, output_signature=tf.TensorSpec([2]))

    def each_pass(self):
        return EachPass(lambda _: [self.load(index) for index in range(LENGTH)])

    def own_rows(self):
        return OwnRows(Arrays(np.arange(LENGTH), 1, shuffle=False), self.load)

    def iterable(self):
        return self
