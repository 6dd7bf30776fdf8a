"""Image layers on a share or a micro-batch of no rows, with each of TensorFlow's two sets of CPU kernels."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from keras import layers
from steps import assert_close_weights, fit, points

import stepkit


class Pictures(stepkit.TrainStep):
    def __init__(self, micro_batches=1):
        super().__init__()
        self.model = keras.Sequential(
            [
                keras.Input((4, 4, 4, 1)),
                layers.Conv3D(2, 2),
                layers.Conv3DTranspose(3, 2),
                layers.MaxPooling3D(),
                layers.Reshape((4, 3, 2)),
                layers.Lambda(lambda x: tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT")),
                layers.Conv2D(3, 2, activation="tanh"),
                layers.Conv2DTranspose(2, 2),
                layers.DepthwiseConv2D(2),
                layers.MaxPooling2D(),
                layers.Reshape((4, 2)),
                layers.Conv1D(1, 2),
            ]
        )
        self.optimizer = keras.optimizers.SGD(0.1)
        self.micro_batches = micro_batches

    def train(self, x):
        updates = {"loss": (self.model, self.optimizer)}
        return stepkit.minimize(self.evaluate, x, updates, micro_batches=self.micro_batches)

    def evaluate(self, x):
        return {"loss": (self.model(x) - 1) ** 2}


def compare_with_one_device():
    batches = [points(rows, 64).reshape(rows, 4, 4, 4, 1) for rows in (4, 3, 1)]  # The third has its rows left open.
    train = functools.partial(fit, data=batches, eval_data=batches)
    split = [train(Pictures, devices="cpu:2", plan=plan) for plan in ("graph", "eager")]
    whole = train(Pictures, devices="cpu")
    for run in (*split, train(lambda: Pictures(2), devices="cpu")):
        assert_close_weights(run.step.model, whole.step.model)
        assert run.history[-1]["val_loss"] == pytest.approx(whole.history[-1]["val_loss"], abs=1e-5)


@pytest.mark.parametrize("one_dnn", ["0", "1"])
def test_the_update_is_that_of_one_device(one_dnn):
    # glibc fills new memory with a pattern, so that a gradient which no kernel wrote shows.
    environment = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": one_dnn, "MALLOC_PERTURB_": "190"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    child = subprocess.run([sys.executable, Path(__file__)], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr


if __name__ == "__main__":
    compare_with_one_device()
