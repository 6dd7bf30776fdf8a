"""What a resume or a load brings back beside the variables, and what a run says where it cannot."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from steps import Line, Pair, assert_same_run, fit, floats, mlp, points

import stepkit
from stepkit import StepkitError


class Projection(keras.Layer):
    def build(self, shape):
        self.fixed = np.random.rand()

    def call(self, x):
        return self.fixed * x


class Projected(Line):
    def __init__(self):
        super().__init__()
        draws = [random.random(), np.random.rand(), tf.random.normal([]), keras.random.normal([]), self.rng.normal([])]
        self.factor, self.projection = float(sum(draws)), Projection()

    def forward(self, x):
        return {"loss": self.w * self.projection(self.factor * x)}

    evaluate = forward


@pytest.mark.slow(every_version=True)
def test_what_the_step_draws_as_it_is_built_comes_back(plan):
    recipe = stepkit.Recipe(Projected, [floats(1)], eval_data=[floats(1)], options=stepkit.Options(seed=5, plan=plan))
    first = stepkit.train(recipe, run_dir="run")
    assert stepkit.evaluate(stepkit.load("run", recipe=recipe), [floats(1)])["loss"] == first.history[0]["val_loss"]
    assert_same_run(stepkit.train(recipe, epochs=2, run_dir="run"), stepkit.train(recipe, epochs=2))


class Thawing(Pair):
    def __init__(self):
        super().__init__()
        self.encoder.trainable = False


def thaw(step, epoch):
    if epoch.number == 1:
        step.encoder.trainable = True
        step.encoder.layers[0].bias.trainable = step.head.layers[0].trainable = False


@pytest.mark.slow
@pytest.mark.parametrize("stop", [2, 3])
def test_flags_that_a_hook_has_set_are_kept(stop):
    recipe = stepkit.Recipe(Thawing, stepkit.Arrays(points(8), 4), hooks=[thaw])
    for steps in (stop, 5):
        stepkit.train(recipe, steps=steps, run_dir="run")
    assert_same_run(stepkit.train(recipe, epochs=4, run_dir="run"), stepkit.train(recipe, epochs=4))
    assert [each.name for each in stepkit.load("run", recipe=recipe).encoder.trainable_weights] == ["kernel"]


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("share", [lambda a: a, lambda a: keras.Sequential([keras.Input([3]), *a.layers])])
def test_two_saved_values_for_one_variable_are_refused(share):
    def twins(make_second):
        def step():
            built = Line()
            built.a = mlp(1)
            built.b = make_second(built.a)
            return built

        return step

    saved = fit(twins(lambda _: mlp(1)), [floats(1)], run_dir="apart").step
    with pytest.raises(StepkitError, match="different values for a/dense/kernel and b/dense/kernel"):
        fit(twins(share), [floats(1)], init_from="apart")
    shared = fit(twins(share), [floats(1)], init_from="apart", restore="a").step
    np.testing.assert_array_equal(shared.b.get_weights()[0], saved.a.get_weights()[0])


class Averaging(Line):
    def __init__(self):
        super().__init__()
        self.optimizer = keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5)
        self.w, self.seen = keras.Variable(0.0), tf.Variable(0.0, trainable=False)


def test_hooks_and_load_reach_the_averaged_weights(devices):
    def look(step, epoch):
        with stepkit.averaged(step):
            step.seen.assign(step.w.numpy())

    recipe = stepkit.Recipe(Averaging, [floats(1, 1)] * 2, hooks=[look])
    step = stepkit.train(recipe, run_dir="run", devices=devices).step
    assert (step.seen.numpy(), step.w.numpy()) == (-1.5, -2)
    assert [stepkit.load("run", recipe=recipe, averaged=each).w.numpy() for each in (True, False)] == [-1.5, -2]


def test_an_attribute_that_a_hook_sets_is_named(capsys):
    fit(Projected, [floats(1)], hooks=[lambda step, _: setattr(step, "factor", 2.0)], run_dir="run")
    assert "A hook has changed the Python attribute factor, which a resume would lose" in capsys.readouterr().err


def test_a_schedule_that_restarts_is_named(capsys):
    class Scheduled(Line):
        def __init__(self):
            super().__init__()
            self.optimizer = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(1.0, 9))

    for epochs in (1, 2):
        fit(Scheduled, [floats(1)], epochs=epochs, run_dir="run")
    assert "schedule" not in capsys.readouterr().err
    fit(Scheduled, [floats(1)], epochs=3, run_dir="run", restore="models")
    assert "'optimizer' starts fresh, so its learning-rate schedule restarts at 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("order", "leaks"),
    [
        (lambda rows: rows.shuffle(8, seed=1).map(lambda x: x), True),
        (lambda rows: rows.shuffle(8, seed=1, reshuffle_each_iteration=False), False),
        (lambda rows: rows, False),
    ],
)
def test_a_split_after_a_shuffle_is_named(order, leaks, capsys):
    rows = order(tf.data.Dataset.range(8, output_type=tf.float32))
    fit(Projected, rows.skip(2).shuffle(6).batch(2), eval_data=rows.take(2).batch(2), epochs=0)
    assert ("validation examples leak into training" in capsys.readouterr().err) == leaks


def test_an_evaluate_with_no_data_is_named(capsys):
    fit(Projected, [floats(1)], epochs=0)
    assert "has an evaluate method, but the recipe has no eval_data" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("draw", "name"),
    [(lambda _: np.random.rand(), "np.random"), (lambda own: own.random(), "generator own"), (lambda _: 1, None)],
)
def test_a_numpy_function_that_draws_is_named(draw, name, plan, capsys):
    class Drawing(Line):
        def __init__(self):
            super().__init__()
            self.own = np.random.default_rng(0)

        def forward(self, x):
            return {"loss": self.w * x * tf.numpy_function(lambda: np.float32(draw(self.own)), [], tf.float32)}

    fit(Drawing, [floats(1)], run_dir="run", plan=plan)
    output = capsys.readouterr().err
    assert f"{name}, whose state is not saved" in output if name else output == ""
