"""`evaluate` and `predict` trace once for a step, and again only when a new trace would differ."""

import argparse
import copy
import gc
import weakref
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from steps import Line, TinyGAN, fit, floats, mlp, points, state_of

import stepkit
from stepkit.step.origin import kept_with

DATA = stepkit.Arrays(floats(1, 2, 3, 4, 5), 2)
TRACED = []
GAIN = 1.0


def gained(x):
    return x * GAIN


class Noisy(Line):
    def evaluate(self, x):
        TRACED.append("evaluate")
        return {"loss": self.w * x, "noise": self.rng.normal(tf.shape(x)) + tf.random.normal(tf.shape(x))}

    def predict(self, x):
        TRACED.append("predict")
        return self.w + self.rng.normal(tf.shape(x)) + keras.random.normal(tf.shape(x))


def both(step, data=DATA):
    return stepkit.evaluate(step, data), stepkit.predict(step, data).tolist()


def as_a_first_call(step, data=DATA):
    kept_with(step).traces = None
    return both(step, data)


@pytest.mark.slow(every_version=True)
def test_a_second_call_traces_nothing_and_sees_new_weights(devices):
    step = fit(Noisy, DATA, devices=devices, plan="graph").step
    state, first = state_of(step), both(step)
    TRACED.clear()
    assert both(step) == first and state_of(step).keys() == state.keys()
    step.w.assign(7.0)
    later = both(step)
    assert TRACED == [] and later[0]["loss"] == 21 and later == as_a_first_call(step)


class CountedGAN(TinyGAN):
    def evaluate(self, real):
        TRACED.append("evaluate")
        return self.forward(real)

    def predict(self, real):
        TRACED.append("predict")
        return self.discriminator(real, training=True)


@pytest.mark.slow
def test_a_hook_pays_in_the_first_epoch_only():
    counts, data = [], [points(2)]

    def hook(step, epoch):
        TRACED.clear()
        both(step, data)
        stepkit.sample(step, 1, draw_with="samples")
        counts.append(len(TRACED))

    step = fit(CountedGAN, data, eval_data=data, epochs=3, hooks=[hook], plan="graph").step
    assert counts == [2, 0, 0] and both(step, data) == as_a_first_call(step, data)


@pytest.mark.slow
def test_workers_trace_anew_together_if_one_has_to(cluster):
    Path("hooked.py").write_text(
        """
import json, os, stepkit, tensorflow as tf
from steps import Line, floats

IS_CHIEF = json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 0
traced = []

class Step(Line):
    def predict(self, x):
        traced.append(1)
        return self.w * x

    def samples(self):
        return {"fake": self.rng.uniform([1, 2, 2])}

def hook(step, epoch):
    if IS_CHIEF and epoch.number == 3:
        step.note = stepkit.sample(step, 2, draw_with="samples")
    assert stepkit.predict(step, [floats(1, 2)]).tolist() == [-epoch.number, -2 * epoch.number]
    assert len(traced) == [1, 1, 2, 2][epoch.number - 1]

recipe = stepkit.Recipe(Step, [floats(1, 1)], hooks=[hook])
"""
    )
    for worker in cluster.start("train", Path("hooked.py").absolute(), "--epochs", 4):
        worker.ends_with(0)


def test_predict_takes_a_seed_with_no_new_trace(plan):
    step = fit(Noisy, DATA, seed=5, plan=plan).step
    one = stepkit.predict(step, DATA, seed=1).tolist()
    TRACED.clear()
    found = [stepkit.predict(step, DATA, seed=seed).tolist() for seed in (None, 5, 1)]
    assert found[0] == found[1] != found[2] == one and (plan == "eager" or TRACED == [])
    with pytest.raises(stepkit.StepkitError, match="seed is -1"):
        stepkit.predict(step, DATA, seed=-1)


@pytest.mark.parametrize(
    "draw",
    [
        lambda self, x: x + np.random.normal(),
        lambda self, x: x + self.numpy_rng.normal(),
        lambda self, x: self.own.normal(tf.shape(x)),
    ],
)
def test_the_seed_reaches_draws_that_a_run_does_not_seed(draw):
    step = type("Step", (Line,), {"predict": draw})()
    step.own, step.numpy_rng = tf.random.Generator.from_seed(0), np.random.default_rng(0)
    found = [stepkit.predict(step, [floats(1)], seed=seed).item() for seed in (1, 2, 1)]
    assert found[0] == found[2] != found[1] and step.numpy_rng.normal() == np.random.default_rng(0).normal()


def tunable():
    closed_over = {"by": 1.0}

    class Tunable(Line):
        shift = 0.0

        def __init__(self):
            super().__init__()
            self.scale, self.args, self.closed_over = 1.0, argparse.Namespace(power=1.0), lambda: closed_over
            self.model = mlp(1, inputs=1)

        def predict(self, x):
            y = tf.cast(self.model(x[:, None])[:, 0], tf.float32) + len(self.model.trainable_weights)
            y += tf.as_dtype(keras.config.dtype_policy().compute_dtype).size
            return gained(y * self.scale * closed_over["by"] + self.shift) * self.args.power

        def evaluate(self, x):
            return {"y": self.predict(x)}

    return Tunable()


@pytest.mark.parametrize(
    "change",
    [
        lambda step, patch: setattr(step, "scale", 2.0),
        lambda step, patch: setattr(step.args, "power", 2.0),
        lambda step, patch: setattr(step.model, "trainable", False),
        lambda step, patch: setattr(step.model.layers[0], "dtype_policy", "mixed_bfloat16"),
        lambda step, patch: setattr(type(step), "shift", 1.0),
        lambda step, patch: setattr(type(step), "predict", lambda self, x: x),
        lambda step, patch: step.closed_over().update(by=2.0),
        lambda step, patch: patch.setitem(globals(), "GAIN", 2.0),
        lambda step, patch: keras.config.set_dtype_policy("mixed_bfloat16"),
    ],
)
def test_whatever_a_graph_has_frozen_is_traced_anew(change, monkeypatch):
    step, data = tunable(), [floats(0.3, 0.7)]
    before = both(step, data)
    try:
        change(step, monkeypatch)
        after = both(step, data)
    finally:
        keras.config.set_dtype_policy("float32")
    assert after[0] != before[0] and after[1] != before[1]


def test_other_data_gets_the_shapes_that_a_first_call_would():
    class Static(Line):
        def predict(self, x):
            return tf.fill([x.shape[0]], x.shape[0])

        def evaluate(self, x):
            return {"rows": float(x.shape[0])}

    step = Static()
    for rows in (1, 2, 3, 1):
        assert both(step, [np.ones(rows, np.float32)]) == ({"rows": rows}, [rows] * rows)
    assert both(step, tf.data.Dataset.range(3).batch(3, drop_remainder=True)) == ({"rows": 3}, [3] * 3)


def test_a_model_that_is_compiled_again_gets_its_new_loss():
    model, optimizer, data = mlp(1), keras.optimizers.SGD(), [(points(2), np.full((2, 1), 3, np.float32))]
    model.compile(optimizer, "mae")
    first = stepkit.evaluate(model, data)
    assert stepkit.evaluate(model, data) == first
    model.compile(optimizer, "mae", loss_weights=2.0, metrics=["mse"])
    again = stepkit.evaluate(model, data)
    assert again["loss"] == pytest.approx(2 * first["loss"]) and "mse" in again


def test_the_traces_keep_neither_the_step_nor_the_data_alive():
    step, data = CountedGAN(), stepkit.Arrays(points(2), 2)
    both(step, data)
    assert kept_with(step).traces is not None and copy.deepcopy(kept_with(step)).traces is None
    step_is_alive, data_is_alive = weakref.ref(step), weakref.ref(data)
    del data
    gc.collect()
    assert data_is_alive() is None
    del step
    gc.collect()
    assert step_is_alive() is None
