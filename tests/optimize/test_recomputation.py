"""A recomputed forward pass repeats the first one."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from steps import fit, trained

import stepkit


class Block(keras.Layer):
    """It makes its dropout only as it is built."""

    def build(self, shape):
        self.dropout, self.dense = layers.Dropout(0.5), layers.Dense(1, use_bias=False, kernel_initializer="ones")
        self.dense.build(shape)

    def call(self, x):
        return self.dense(keras.random.dropout(self.dropout(x, training=True), 0.5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("remat", "devices", "plan"),
    [
        (keras.remat, "cpu", "graph"),
        (tf.recompute_grad, "cpu:2", "graph"),
        (keras.remat, "cpu:2", "eager"),
        (keras.remat, "cpu", "xla"),
    ],
)
def test_the_backward_pass_has_the_masks_of_the_forward_pass(remat, devices, plan):
    class Step(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.block, self.optimizer = Block(), keras.optimizers.SGD(1.0)
            self.recomputed = remat(lambda x: self.block(x * self.rng.uniform(tf.shape(x))))

        def train(self, x):
            forward = lambda x: {"loss": self.recomputed(x) + self.recomputed(2 * x)}  # noqa: E731
            return stepkit.minimize(forward, x, {"loss": (self.block, self.optimizer)})

    run = fit(Step, [np.arange(64, dtype=np.float32).reshape(2, 32)], devices=devices, plan=plan)
    assert (1 - run.step.block.dense.kernel.numpy()).sum() == pytest.approx(run.history[0]["loss"], rel=1e-5)


def test_statistics_move_once(devices):
    def forward(model, x):
        return keras.remat(lambda x: model(x, training=True))(x)

    norm = trained(lambda: layers.BatchNormalization(momentum=0.5), forward, np.full([2, 1], 8, "f"), devices=devices)
    assert norm.moving_mean.numpy().tolist() == [4]
