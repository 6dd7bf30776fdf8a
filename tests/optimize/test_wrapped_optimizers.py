"""Optimizers that hold others, and options of theirs that take no sparse gradient."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.optimizers import SGD, LossScaleOptimizer
from steps import assert_same_run, fit, floats, require_multi_optimizer, trained

import stepkit


class Two(stepkit.TrainStep):
    def __init__(self, **options):
        super().__init__()
        self.slow, self.fast, self.frozen = (
            layers.Dense(1, use_bias=False, kernel_initializer="zeros", name=name) for name in ("slow", "fast", "ice")
        )
        self.frozen.trainable = False
        require_multi_optimizer()
        rates = keras.optimizers.OptimizerMap(SGD(1.0, **options), {"slow/.*": SGD(0.1)})
        self.optimizer = keras.optimizers.MultiOptimizer(rates)

    def train(self, x):
        return stepkit.minimize(self.evaluate, x, {"loss": ([self.slow, self.fast, self.frozen], self.optimizer)})

    def evaluate(self, x):
        return {"loss": self.slow(x) + self.fast(x) + self.frozen(x)}


DATA = [floats([1], [1])]


def test_a_multi_optimizer_gives_each_layer_its_rate(devices, plan):
    run = fit(Two, DATA, epochs=2, devices=devices, plan=plan)
    assert [run.step.slow.kernel.numpy().item(), run.step.fast.kernel.numpy().item()] == pytest.approx([-0.2, -2])
    assert [run.history[0][f"optimizer_{index}_lr"] for index in (0, 1)] == pytest.approx([0.1, 1])


@pytest.mark.slow
def test_a_multi_optimizer_resumes_and_has_averages():
    step = lambda: Two(momentum=0.5, use_ema=True, ema_momentum=0.5)  # noqa: E731
    runs = [fit(step, DATA, eval_data=DATA, epochs=n, run_dir=at) for n, at in ((1, "run"), (2, "run"), (2, None))]
    assert_same_run(*runs[1:])
    assert runs[1].history[1]["val_loss"] == pytest.approx(-0.2 - (1 + 2.5) / 2)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: SGD(1.0, loss_scale_factor=8.0),
        lambda: SGD(1.0, clipvalue=5.0),
        lambda: SGD(2.0, gradient_accumulation_steps=2),
        lambda: LossScaleOptimizer(SGD(1.0)),
    ],
)
def test_an_embedding_takes_any_option(optimizer, devices):
    make = lambda: layers.Embedding(3, 1, "zeros")  # noqa: E731
    table = trained(make, lambda m, x: m(x), np.array([1, 1, 2, 1]), optimizer=optimizer, devices=devices, epochs=2)
    assert tf.squeeze(table.embeddings).numpy().tolist() == [0, -1.5, -0.5]
