"""Mixed precision, loss scales, and sums that stay exact."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from steps import Half, Line, Pair, assert_close_weights, assert_same_run, fit, floats, points

import stepkit
from stepkit import StepkitError
from stepkit.optimize import loss_scale

HALF = {"precision": "mixed_float16"}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_two_optimizers_train_as_in_float32(devices, precision):
    data = stepkit.Arrays(points(8) / 4, 4)
    run = fit(Pair, data, precision=precision, devices=devices, epochs=2, run_dir="run")
    assert keras.config.dtype_policy().name == "float32"
    loaded = stepkit.load("run", recipe=stepkit.Recipe(Pair, data))
    for step in (run.step, loaded):
        assert step.head(tf.ones([1, 2])).dtype.name == precision.removeprefix("mixed_")
        assert step.head.weights[0].dtype == "float32"
    scales = {name for name in run.history[0] if name.endswith("_loss_scale")}
    assert scales == ({"e_optimizer_loss_scale", "h_optimizer_loss_scale"} if "bf" not in precision else set())
    assert_close_weights(run.step.encoder, fit(Pair, data, epochs=2).step.encoder, tolerance=0.01)


def test_small_gradients_do_not_vanish():
    class Faint(Line):
        def forward(self, x):
            return {"loss": tf.cast(tf.cast(self.w, tf.float16) * tf.cast(x, tf.float16), tf.float32) * 2.0**-27}

    assert fit(Faint, [floats(1, 3)], **HALF).step.w.numpy() == -(2.0**-26)
    assert fit(Faint, [floats(1, 3)]).step.w.numpy() == 0


def test_an_overflow_on_one_replica_skips_the_step_on_all_for_that_optimizer_alone(devices, plan):
    class Two(Half):
        def __init__(self):
            super().__init__()
            self.v, self.other = tf.Variable(0.0), keras.optimizers.SGD(1.0)

        def train(self, x):
            updates = {"loss": (self.w, self.optimizer), "wide": (self.v, self.other)}
            return stepkit.minimize(lambda x: {**self.forward(x), "wide": self.v * x}, x, updates)

    run = fit(Two, [floats(0.5, 1000), floats(0.25, 0.75)], devices=devices, plan=plan, **HALF)
    assert [each.numpy() for each in getattr(run.step.w, "values", [run.step.w])] == [-0.5] * (1 + (devices != "cpu"))
    assert (run.step.v.numpy(), run.step.optimizer.iterations.numpy()) == (-500.75, 1)
    names = [f"{name}_{what}" for name in ("optimizer", "other") for what in ("loss_scale", "skipped_steps")]
    assert [run.history[0][name] for name in names] == [2**14, 1, 2**15, 0]


def test_micro_batches_share_one_scale(devices):
    class Pieces(Half):
        def train(self, x):
            forward = lambda x: {"loss": stepkit.Weighted(self.forward(x)["loss"], x > 0)}  # noqa: E731
            stepkit.minimize(forward, x, {"loss": (self.w, self.optimizer)}, micro_batches=2)

    run = fit(Pieces, [floats(0.25, 0, 0.5, 0.75)], devices=devices, **HALF)
    assert run.step.w.numpy() == pytest.approx(-0.5, abs=1e-3)


@pytest.mark.slow
def test_the_scale_grows_again_and_resumes_exactly(monkeypatch):
    monkeypatch.setattr(loss_scale, "_STEPS_TO_DOUBLE", 3)
    data = [floats(1000), *[floats(0.125, 0.125)] * 7]
    unbroken = fit(Half, data, **HALF)
    assert unbroken.history[0]["optimizer_loss_scale"] == 2**16
    fit(Half, data, steps=3, run_dir="run", **HALF)
    assert_same_run(fit(Half, data, epochs=1, run_dir="run", **HALF), unbroken)


@pytest.mark.slow(every_version=True)
def test_a_run_continues_in_another_precision_and_says_so(capsys):
    for epochs, options in enumerate([HALF, {}, HALF], 1):
        run = fit(Half, [floats(0.25, 0.75)], epochs=epochs, run_dir="run", **options)
    assert run.step.w.numpy() == -1.5
    assert "precision was mixed_float16 and is now float32" in capsys.readouterr().err


@pytest.mark.slow(every_version=True)
def test_a_long_run_of_skips_fails_even_if_it_ends():
    def data(skips):
        return [floats(np.inf)] * skips + [floats(1)]

    run = fit(Half, data(loss_scale.SKIP_LIMIT - 1), epochs=2, **HALF)
    assert (run.step.w.numpy(), run.history[-1]["optimizer_loss_scale"]) == (-2, 1)
    with pytest.raises(StepkitError, match=r"'optimizer' has skipped 50 updates in a row.*mixed_bfloat16"):
        fit(Half, data(loss_scale.SKIP_LIMIT), **HALF)


def test_a_policy_that_the_recipe_sets_is_scaled_too():
    def step():
        keras.config.set_dtype_policy("mixed_float16")
        return Half()

    assert fit(step, [floats(1000)]).history[0]["optimizer_skipped_steps"] == 1


def test_an_own_tape_with_no_loss_scale_is_named(capsys):
    class Own(Line):
        def train(self, x):
            self.optimizer.apply([tf.reduce_mean(x)], [self.w])

    fit(Own, [floats(1)], **HALF)
    assert "trains in float16 with no loss scale" in capsys.readouterr().err


def test_counts_stay_exact_past_2_to_the_24(devices):
    class Counting(stepkit.TrainStep):
        def train(self, x):
            hits = tf.concat([tf.ones([2**24 * tf.cast(x[0], tf.int32)], tf.bool), [False]], 0)
            return {"hit": hits, "half": tf.fill([4096], tf.constant(60000, tf.float16))}

    row = fit(Counting, [floats(1, 1), floats(0, 0), floats(0, 0)], devices=devices).history[0]
    assert (row["hit"], row["half"]) == (2**24 / (2**24 + 3), 60000)


def test_an_unknown_precision_is_refused():
    with pytest.raises(StepkitError, match="Give one of: float32, mixed_bfloat16, mixed_float16"):
        stepkit.Options(precision="float16")
