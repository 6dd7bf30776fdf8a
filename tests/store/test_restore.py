"""Restoring parts of a step, from its own run, another run or a Keras file."""

import os
import random
import runpy
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from steps import (
    Pair,
    Plain,
    TinyGAN,
    assert_same_run,
    assert_same_state,
    checkpoints,
    fit,
    gan_recipe,
    mlp,
    points,
    same_weights,
    state_of,
)

import stepkit
from stepkit import StepkitError

DATA = [points()] * 2
PARTS = {"encoder", "head", "e_optimizer", "h_optimizer", "bias"}


class Biased(Pair):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.bias = tf.Variable(0.0, trainable=False)

    def train(self, x):
        self.bias.assign_add(1.0)
        return super().train(x)


def parts_equal_in(first, second):
    first, second = state_of(first), state_of(second)
    return PARTS - {key.owner.name for key in first if not np.array_equal(first[key], second[key])}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("restore", "restored"),
    [
        ("all", PARTS),
        ("models", {"encoder", "head", "bias"}),
        ("optimizers", {"e_optimizer", "h_optimizer"}),
        ("encoder, h_optimizer", {"encoder", "h_optimizer"}),
        (["optimizers", "bias"], {"e_optimizer", "h_optimizer", "bias"}),
    ],
)
def test_what_is_named_is_restored_and_the_rest_starts_fresh(restore, restored, capsys):
    trained, fresh = fit(Biased, DATA, run_dir="a"), fit(Biased, DATA, epochs=0)
    own = fit(Biased, DATA, epochs=0, run_dir="a", restore=restore)
    other = fit(Biased, DATA, epochs=0, init_from="a", restore=restore)
    for run in (own, other):
        assert parts_equal_in(run.step, trained.step) == restored
        assert parts_equal_in(run.step, fresh.step) == PARTS - restored
    assert (own.step.iteration.numpy(), own.history) == (2, trained.history)
    assert (other.step.iteration.numpy(), other.history) == (0, [])
    said = capsys.readouterr().out
    assert said.count(f"000000002: {', '.join(sorted(restored))}.") == 2
    assert said.count(f"Starting fresh: {', '.join(sorted(PARTS - restored))}.") == 2 * (restored != PARTS)


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("source", ["a", "a/checkpoints", "a/checkpoints/000000002"])
def test_init_from_takes_the_models_by_default(source, devices):
    trained = fit(Biased, DATA, run_dir="a")
    started = fit(Biased, DATA, epochs=0, init_from=source, devices=devices, run_dir="b")
    assert parts_equal_in(started.step, trained.step) == {"encoder", "head", "bias"}
    assert_same_state(stepkit.load("b", recipe=stepkit.Recipe(Biased, DATA)), started.step)


@pytest.mark.slow
def test_a_plain_objects_counter_starts_at_0_in_a_new_run():
    fit(Plain, [points(4)], run_dir="a")
    assert fit(Plain, [points(4)], epochs=0, init_from="a", restore="all").step.iteration.numpy() == 0
    assert fit(Plain, [points(4)], epochs=0, run_dir="a", restore="b").step.iteration.numpy() == 1


@pytest.mark.slow
def test_init_from_is_ignored_once_the_run_has_a_checkpoint():
    fit(Biased, DATA, run_dir="a")
    options = {"init_from": "a", "restore": "encoder"}
    unbroken = fit(Biased, DATA, epochs=2, **options)
    fit(Biased, DATA, steps=3, run_dir="b", **options)
    Path("a").rename("gone")
    assert_same_run(fit(Biased, DATA, epochs=2, run_dir="b", **options), unbroken)


@pytest.mark.slow
def test_repeating_an_interrupted_command_does_not_restore_twice():
    def preempt(_, iteration):
        if iteration == 4:
            os.kill(os.getpid(), signal.SIGTERM)

    for folder in "ab":
        fit(Biased, DATA, run_dir=folder)
    unbroken = fit(Biased, DATA, epochs=3, restore="models", run_dir="a")
    assert fit(Biased, DATA, epochs=3, restore="models", run_dir="b", loggers=[preempt]).status == "paused"
    assert_same_run(fit(Biased, DATA, epochs=3, restore="models", run_dir="b"), unbroken)
    assert unbroken.step.e_optimizer.iterations.numpy() == 4
    assert fit(Biased, DATA, epochs=4, restore="models", run_dir="b").step.e_optimizer.iterations.numpy() == 2


class Renamed(stepkit.TrainStep):
    def __init__(self):
        super().__init__()
        self.backbone = keras.Sequential([layers.Dense(2, activation="tanh")])

    def train(self, x):
        return {"out": self.backbone(x)}


@pytest.mark.slow(every_version=True)
def test_a_model_under_another_name_that_is_built_on_its_first_call(plan):
    trained = fit(Biased, DATA, run_dir="a")
    run = fit(Renamed, DATA, init_from="a", restore="backbone=encoder", plan=plan)
    assert run.history[0]["out"] == pytest.approx(trained.step.encoder(points()).numpy().mean(), abs=1e-6)


@pytest.mark.slow(every_version=True)
def test_an_optimizer_with_a_schedule_takes_the_slots_of_one_with_a_number():
    trained = fit(Biased, DATA, run_dir="a").step
    scheduled = lambda: Biased(2, keras.optimizers.schedules.CosineDecay(0.1, 9))  # noqa: E731
    step = fit(scheduled, DATA, epochs=0, init_from="a", restore="all").step
    np.testing.assert_array_equal(step.e_optimizer.momentums[0].numpy(), trained.e_optimizer.momentums[0].numpy())
    faster = fit(lambda: Biased(2, 0.5), DATA, init_from="a", restore="all")
    assert faster.history[0]["e_optimizer_lr"] == 0.5


def changed(**attributes):
    def make():
        step = Biased()
        vars(step).update({name: value() for name, value in attributes.items()})
        return step

    return make


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "restore", "message"),
    [
        (Biased, "critic", r"no model, optimizer or variable named 'critic'. It has: bias, e_optimizer, encoder, h_"),
        (Biased, "head=hed", "no model named 'hed'. It has: encoder, head.*Did you mean 'head'"),
        (Renamed, "models", "nothing that --restore models would take"),
        (Renamed, "encoder=backbone", "Write backbone=encoder"),
        (Renamed, "encoder", "step has nothing named 'encoder'. It has: backbone"),
        (lambda: Biased(5), "models", r"'encoder' does not fit.*encoder/dense/kernel.*\(3, 5\).*\(3, 2\)"),
        (changed(head=lambda: mlp(1, 1, inputs=2)), "head", "step has head/dense:1/kernel"),
        (
            changed(head=lambda: keras.Sequential([keras.Input([2]), layers.Dense(1, use_bias=False)])),
            "head",
            "holds head/dense/bias",
        ),
        (changed(bias=lambda: tf.Variable(0.0, dtype=tf.float64)), "bias", "float64.*float32"),
        (changed(e_optimizer=keras.optimizers.Adam), "optimizers", "e_optimizer"),
    ],
)
def test_a_restore_that_does_not_fit_is_refused_by_name(step, restore, message):
    fit(Biased, DATA, run_dir="a")
    with pytest.raises(StepkitError, match=message):
        fit(step, DATA, init_from="a", restore=restore, run_dir="b")
    assert not Path("b").exists()


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("change", [{"head": lambda: mlp(4, inputs=2)}, {"e_optimizer": keras.optimizers.Adam}])
def test_a_refused_restore_leaves_the_step_as_it_was(change):
    fit(Biased, DATA, run_dir="a")
    step = changed(**change)()
    before = state_of(step)
    with pytest.raises(StepkitError):
        fit(lambda: step, DATA, init_from="a", restore="all")
    assert all(np.array_equal(value, state_of(step)[key]) for key, value in before.items())


@pytest.mark.parametrize(
    ("source", "message"), [("nowhere", "does not exist"), (".", "no checkpoint"), (__file__, "a .keras or")]
)
def test_a_source_that_is_none(source, message):
    with pytest.raises(StepkitError, match=message):
        fit(Biased, DATA, init_from=source)


def save(model, name):
    (model.save if name.endswith(".keras") else model.save_weights)(name)


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_init_from_a_keras_file(name, devices):
    saved = mlp(2)
    saved.compile("adam", "mse", metrics=["mae"])
    saved.fit(points(), points(width=2), verbose=0)
    save(saved, name)
    assert same_weights(fit(Renamed, DATA, init_from=name, devices=devices).step.backbone, saved)
    assert same_weights(
        fit(Biased, DATA, epochs=0, init_from=name, restore="encoder", devices=devices).step.encoder, saved
    )


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_a_keras_file_that_does_not_fit(name):
    save(mlp(2, 1), name)
    with pytest.raises(StepkitError, match=r"Name the model.*encoder, head"):
        fit(Biased, DATA, init_from=name)
    with pytest.raises(StepkitError, match=r"'encoder' does not fit.*dense_1.* is absent"):
        fit(Biased, DATA, init_from=name, restore="encoder")
    with pytest.raises(StepkitError, match=r"'head' does not fit.*\(2, 1\).*\(3, 2\)"):
        fit(Biased, DATA, init_from=name, restore="head")
    Path(name).write_bytes(b"not a model")
    with pytest.raises(StepkitError, match="cannot be read"):
        fit(Biased, DATA, init_from=name, restore="head")


def preprocessing(make, seen):
    class Preprocessing(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.layer = make()
            if seen is not None:
                self.layer.adapt(seen)

        def train(self, x):
            return {"out": tf.cast(self.layer(x), tf.float32) ** 2}

    return Preprocessing


WORDS, OTHER_WORDS = np.array(["é a a", "a c", "é"]), np.array(["c c", "c d"])


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [
        (layers.Normalization, points(), points() + 5),
        (layers.Normalization, points(), None),
        (lambda: layers.Discretization(num_bins=4), points(), points() + 5),
        (layers.IntegerLookup, np.array([7, 7, 3]), np.array([3, 4, 4, 5])),
        (layers.StringLookup, WORDS, None),
        (layers.TextVectorization, WORDS, OTHER_WORDS),
    ],
)
def test_a_restored_layer_computes_what_the_saved_one_did(make, first, second):
    saved = fit(preprocessing(make, first), [first], run_dir="a")
    started = fit(preprocessing(make, second), [first], init_from="a")
    assert started.history == saved.history
    np.testing.assert_array_equal(started.step.layer(first), saved.step.layer(first))


def test_a_vocabulary_that_cannot_be_restored_is_refused_by_name():
    def make():
        return layers.TextVectorization(output_mode="tf_idf", max_tokens=3)

    saved = fit(preprocessing(make, WORDS), [WORDS], run_dir="a")
    assert fit(preprocessing(make, np.tile(WORDS, 3)), [WORDS], init_from="a").history == saved.history
    with pytest.raises(StepkitError, match="vocabulary of layer"):
        fit(preprocessing(make, OTHER_WORDS), [WORDS], init_from="a")


@pytest.mark.slow
def test_load_needs_no_data_and_leaves_the_seeds_alone():
    run = stepkit.train(gan_recipe(), steps=7, run_dir="a")

    def draws(between):
        keras.utils.set_random_seed(5)
        between()
        return random.random(), np.random.rand(), float(tf.random.uniform([])), float(keras.random.uniform([]))

    def load():
        assert_same_state(stepkit.load("a", recipe=stepkit.Recipe(TinyGAN, lambda: 1 / 0)), run.step)

    assert draws(load) == draws(list)


@pytest.mark.slow
def test_a_step_can_load_its_teacher(devices):
    teacher = fit(Biased, DATA, run_dir="teacher").step

    class Student(Pair):
        def __init__(self):
            super().__init__()
            self.teacher = stepkit.load("teacher", recipe=stepkit.Recipe(Biased, DATA))

        def forward(self, x):
            loss = tf.square(self.head(self.encoder(x)) - self.teacher.encoder(x))
            return {"loss": loss, "same": loss}

    fit(Student, DATA, run_dir="student", devices=devices)
    student = fit(Student, DATA, epochs=2, run_dir="student", devices=devices).step
    assert same_weights(student.teacher.encoder, teacher.encoder) and checkpoints("student") == [2, 4]


def test_load_says_what_it_lacks():
    fit(Biased, DATA, run_dir="a")
    with pytest.raises(StepkitError, match="Pass recipe="):
        stepkit.load("a")
    with pytest.raises(StepkitError, match="no best checkpoint"):
        stepkit.load("a", "best")
    with pytest.raises(StepkitError, match="'last' or 'best'"):
        stepkit.load("a", "first")


@pytest.mark.slow
def test_slots_are_not_given_to_another_rule_or_to_other_variables():
    class Twins(Pair):
        order = 1

        def __init__(self):
            super().__init__()
            self.encoder, self.head = mlp(3), mlp(3)

        def train(self, x):
            what = [self.encoder, self.head][:: self.order]
            return stepkit.minimize(self.forward, x, {"loss": (what, self.e_optimizer)})

    fit(Twins, DATA, run_dir="a")
    swapped = fit(type("Swapped", (Twins,), {"order": -1}), DATA, epochs=2, run_dir="a").step
    unbroken = fit(Twins, DATA, epochs=2).step
    assert swapped.e_optimizer.momentums
    assert same_weights(swapped.encoder, unbroken.encoder) and same_weights(swapped.head, unbroken.head)
    stored = Path(__file__).parents[1] / "formats" / "1" / "run"  # It has its slots by position.
    Path("swapped.py").write_text(
        (stored / "recipe.py").read_text().replace("[self.model, self.offsets]", "[self.offsets, self.model]")
    )
    with pytest.raises(StepkitError, match="'optimizer' is given its variables in another order"):
        stepkit.load(stored, recipe=runpy.run_path("swapped.py")["recipe"])
    fit(Biased, DATA, run_dir="b")
    with pytest.raises(StepkitError, match=r"'e_optimizer' is RMSprop, but .* is SGD"):
        fit(changed(e_optimizer=keras.optimizers.RMSprop), DATA, epochs=2, run_dir="b")


def test_a_vocabulary_comes_from_a_keras_file_or_is_refused_by_name():
    def make(*vocabulary):
        lookup = layers.IntegerLookup(vocabulary=vocabulary)
        return keras.Sequential([keras.Input([], dtype="int64"), lookup, layers.Embedding(4, 1)])

    class Embedding(Renamed):
        def __init__(self):
            super().__init__()
            self.backbone = make(3, 2, 1)

    saved, ids = make(1, 2, 3), np.array([1, 2, 3])
    for name in ("model.keras", "model.weights.h5"):
        save(saved, name)
    np.testing.assert_array_equal(fit(Embedding, [ids], init_from="model.keras").step.backbone(ids), saved(ids))
    with pytest.raises(StepkitError, match="backbone/integerlookup/table is a vocabulary"):
        fit(Embedding, [ids], init_from="model.weights.h5")


def test_a_step_that_cannot_be_traced_is_loaded_eagerly():
    class Peeking(Biased):
        def train(self, batch):
            return super().train(batch["x"].numpy() + batch["ragged"].to_tensor().numpy().sum())

    data = [{"x": points(), "ragged": tf.ragged.constant([[0.5], []])}]
    run = fit(Peeking, data, plan="eager", run_dir="a")
    assert_same_state(stepkit.load("a", recipe=stepkit.Recipe(Peeking, [])), run.step)
