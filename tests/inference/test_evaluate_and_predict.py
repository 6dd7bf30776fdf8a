"""`evaluate` and `predict`."""

import numpy as np
import pytest
import tensorflow as tf
from steps import Line, assert_same_run, fit, floats, gan_recipe, points

import stepkit
from stepkit import StepkitError


class Judged(Line):
    def evaluate(self, x):
        return {"loss": self.w * x, "noise": self.rng.normal(tf.shape(x))}

    def predict(self, x):
        return {"scaled": self.w * x, "pair": (x, tf.strings.as_string(x))}


@pytest.mark.slow(every_version=True)
def test_they_count_each_example_once_and_keep_the_order(devices, plan):
    x = np.arange(7, dtype=np.float32)
    data = stepkit.Arrays(x, 3)
    result = fit(Judged, [floats(1, 3)], eval_data=data, devices=devices, plan=plan, seed=5)
    row = result.history[0]
    assert stepkit.evaluate(result.step, data) == {"loss": -6, "noise": row["val_noise"]}
    found = stepkit.predict(result.step, data)
    assert found["scaled"].tolist() == (-2 * x).tolist() and len(found["pair"][1]) == 7
    endless = tf.data.Dataset.from_tensor_slices(x).repeat().batch(2)
    assert stepkit.evaluate(result.step, endless, steps=2)["loss"] == -3
    assert stepkit.predict(result.step, endless, steps=2)["pair"][0].tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_inside_a_hook_they_see_averaged_weights_and_change_nothing():
    data = stepkit.Arrays(points(4), 4)
    seen = []
    recipe = gan_recipe(eval_data=data, hooks=[lambda step, epoch: seen.append(stepkit.evaluate(step, data))])
    watched = stepkit.train(recipe, epochs=2)
    assert_same_run(watched, stepkit.train(gan_recipe(eval_data=data), epochs=2))
    for values, row in zip(seen, watched.history, strict=True):
        assert {f"val_{name}": value for name, value in values.items()}.items() < row.items() and len(values) == 3


@pytest.mark.parametrize(
    ("predict", "data", "message"),
    [
        (None, [floats(1)], "has no predict method"),
        (lambda self, x: tf.reduce_sum(x), [floats(1)], "one row an example"),
        (lambda self, x: x, [np.ones((1, 2)), np.ones((1, 3))], r"shape \(2,\) for one batch and \(3,\)"),
        (lambda self, x: x, tf.data.Dataset.range(2).batch(1).repeat(), "endless. Set steps"),
        (lambda self, x: x, floats(1, 2), "Wrap it"),
    ],
)
def test_what_cannot_be_predicted_is_refused(predict, data, message):
    with pytest.raises(StepkitError, match=message):
        stepkit.predict(type("Step", (Line,), {"predict": predict})(), data)
