"""The members of a step, as the driver serves them."""

import itertools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from steps import (
    Line,
    Pair,
    Plain,
    Recorder,
    TinyGAN,
    assert_close_weights,
    assert_same_run,
    assert_same_state,
    fit,
    floats,
    gan_recipe,
    mlp,
    points,
    same_weights,
    state_of,
)

import stepkit
from stepkit import StepkitError
from stepkit.plans.variants import Fork, explore, leaves

ONES = [floats(1, 1)]


def test_members_are_found_in_attributes_lists_and_dicts():
    step = stepkit.TrainStep()
    step.single, step.blocks, step.nets = mlp(1), [layers.Dense(1), (mlp(1),)], {"critic": mlp(1)}
    step.alias, step.rule = step.single, keras.optimizers.SGD()
    step.criterion, step.score = keras.losses.Huber(), keras.metrics.Mean()
    step.metrics["added"] = keras.metrics.Sum()
    assert list(step.models) == ["single", "blocks.0", "blocks.1.0", "nets.critic"]
    assert (step.optimizers, step.losses) == ({"rule": step.rule}, {"criterion": step.criterion})
    assert list(step.metrics) == ["score", "added"]
    step.models = {"only": step.single}
    assert list(step.models) == ["only"]


def test_an_attribute_that_begins_like_those_of_tensorflow_is_in_the_inventory():
    step = Line()
    step.block = layers.Layer()
    step.block._self_attention_layer = mlp(1)  # As in KerasHub's transformers.
    assert "block/_self_attention_layer/dense/kernel" in map(str, state_of(step))


def test_the_inventory_holds_every_reachable_variable():
    class Helper:
        __slots__ = ("kept",)

    class Odd(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack, self._table = [layers.Dense(1, use_bias=False)], {"k": layers.Dropout(0.5)}
            self.bare, self.rnn = tf.Variable(1.0), layers.SimpleRNN(1, stateful=True)
            self.stack[0].build((1, 1))
            self.rnn.build((1, 1, 1))

    step = Line()
    step.odd, step.helper, step.generator = Odd(), Helper(), tf.random.Generator.from_seed(1)
    step.helper.kept, step.odd.owner, step.accuracy = {"deep": [tf.Variable(2)]}, step, keras.metrics.Mean()
    assert sorted(map(str, state_of(step))) == [
        "accuracy/count",
        "accuracy/total",
        "generator/state",
        "helper/kept/deep/0",
        "iteration",
        "odd/_table/k/seed_generator/state",
        "odd/bare",
        "odd/rnn/cell/bias",
        "odd/rnn/cell/kernel",
        "odd/rnn/cell/recurrent_kernel",
        "odd/rnn/cell/seed_generator/state",
        "odd/rnn/states/0",
        "odd/stack/0/kernel",
        "optimizer/iteration",
        "optimizer/learning_rate",
        "rng/state",
        "w",
    ]


def test_paths_do_not_depend_on_what_the_process_built_before():
    assert state_of(TinyGAN()).keys() == state_of(TinyGAN()).keys()


def test_iteration_counts_completed_steps(plan):
    class Counting(Recorder):
        def view(self, batch):
            return self.iteration

    step = fit(Counting, ONES * 3, epochs=2, plan=plan).step
    assert step.seen == [0, 1, 2, 3, 4, 5]
    assert (step.iteration.numpy(), step.iteration.dtype) == (6, tf.int64)


@pytest.mark.parametrize(
    ("data", "options", "right"),
    [
        (ONES * 3, {"epochs": 4}, 12),
        (ONES * 3, {"epochs": 4, "steps": 5}, 5),
        (ONES * 3, {"epochs": 2, "steps_per_epoch": 7}, 14),
        (stepkit.EachPass(lambda seed: iter(ONES)), {"epochs": 2}, None),
        (stepkit.EachPass(lambda seed: iter(ONES)), {"steps": 3}, 3),
    ],
)
def test_total_steps_is_known_in_init(data, options, right):
    class Planned(Recorder):
        def __init__(self):
            super().__init__()
            self.known = self.total_steps

    assert fit(Planned, data, **options).step.known == right


class Draws(stepkit.TrainStep):
    """Keeps a draw of each kind for each step and replica."""

    def __init__(self):
        super().__init__()
        self.dropout = layers.Dropout(0.5)
        self.table = tf.Variable(tf.zeros([4, 3, 24]), trainable=False)

    def draw(self):
        return tf.stack(
            [self.rng.uniform([24]), self.dropout(tf.ones([24]), training=True), keras.random.uniform([24])]
        )

    def train(self, batch):
        self.table.assign(tf.tensor_scatter_nd_update(self.table, [[self.iteration]], [self.draw()]))

    def tables(self):
        return np.array([part.numpy() for part in getattr(self.table, "values", [self.table])])


@pytest.mark.slow
def test_draws_depend_on_seed_iteration_and_replica_alone(plan):
    class Greedy(Draws):
        def train(self, batch):
            super().train(batch)
            self.draw()

    drawn = fit(Draws, ONES, steps=4, devices="cpu:2", plan=plan).step.tables()
    assert len({row.tobytes() for row in drawn.reshape(-1, 24)}) == 2 * 4 * 3
    np.testing.assert_array_equal(fit(Greedy, ONES * 3, steps=4, devices="cpu:2").step.tables(), drawn)
    np.testing.assert_array_equal(fit(Draws, ONES, steps=4).step.tables()[0], drawn[0])
    assert (fit(Draws, ONES, steps=4, seed=1).step.tables()[0] != drawn[0]).any(axis=-1).all()


def test_layers_that_were_given_one_seed_draw_alike():
    class Twins(Recorder):
        def __init__(self):
            super().__init__()
            self.pair = [layers.Dropout(0.5, seed=3) for _ in range(2)]

        def view(self, batch):
            return [layer(tf.ones([24]), training=True) for layer in self.pair]

    first, second = np.reshape(fit(Twins, ONES, epochs=2).step.seen, (2, 2, 24))
    assert (first[0] == first[1]).all() and (second[0] == second[1]).all() and (first != second).any()


def test_every_may_hold_an_update(devices, plan):
    class Sometimes(Line):
        def train(self, x):
            logs = {"always": self.iteration}
            if self.every(3):
                super().train(x)
                logs["third"] = self.iteration
                if self.every(2):
                    logs["sixth"] = self.iteration
            return logs

    run = fit(Sometimes, ONES * 4, epochs=3, devices=devices, plan=plan)
    assert run.step.w.numpy() == -4
    assert [row["always"] for row in run.history] == [1.5, 5.5, 9.5]
    assert [row["third"] for row in run.history] == [2, 5, 9.5]
    assert [row.get("sixth") for row in run.history] == [None, 5, 11]


def test_exactly_the_reachable_variants_are_traced():
    rng = np.random.default_rng(0)
    for _ in range(100):
        asked = rng.integers(1, 13, size=3).tolist()
        tree = explore(lambda answer, asked=asked: tuple(map(answer, asked)))
        truth = {count: tuple(count % k == 0 for k in asked) for count in range(1, math.lcm(*asked) + 1)}
        assert sorted(leaves(tree)) == sorted(set(truth.values()))
        for count, answers in truth.items():
            node = tree
            while isinstance(node, Fork):
                node = node.otherwise if count % node.period else node.when_due
            assert node == answers


@pytest.mark.parametrize("k", [0, -1, 2.5, True])
def test_every_refuses_what_is_no_period(k):
    with pytest.raises(StepkitError, match="whole number"):
        Line().every(k)


def test_every_is_refused_in_evaluate(plan):
    class Wrong(Line):
        def evaluate(self, batch):
            self.every(2)

    with pytest.raises(StepkitError, match="only works inside train"):
        fit(Wrong, ONES, eval_data=ONES, plan=plan)


class Thawing(Pair):
    def __init__(self):
        super().__init__()
        self.encoder.trainable = False

    def train(self, x):
        return stepkit.minimize(self.forward, x, {"loss": ([self.encoder, self.head], self.e_optimizer)})

    def start_epoch(self, number):
        self.encoder.trainable = number >= 3


def test_start_epoch_can_unfreeze(devices):
    kernels = []
    fit(Thawing, [points()], epochs=3, devices=devices, hooks=[lambda s, _: kernels.append(s.encoder.get_weights()[0])])
    assert np.array_equal(kernels[0], kernels[1]) and not np.array_equal(kernels[1], kernels[2])


def test_a_frozen_model_is_passed_over():
    class Frozen(Pair):
        def start_epoch(self, number):
            self.encoder.trainable = False

    before, after = (fit(Frozen, [points()], epochs=epochs).step for epochs in (0, 1))
    assert same_weights(before.encoder, after.encoder) and not same_weights(before.head, after.head)


def setter(name, value):
    return lambda step, number: setattr(step, name, value(number))


@pytest.mark.parametrize(
    ("change", "read"),
    [
        (setter("factor", float), lambda s: s.factor),
        (setter("factor", lambda n: tf.constant(float(n))), lambda s: s.factor),
        (setter("factor", lambda n: lambda: n), lambda s: s.factor()),
        (lambda s, n: s.table.update(k=[n]), lambda s: s.table["k"][0]),
        (lambda s, n: s.array.fill(n), lambda s: s.array[0]),
        (lambda s, n: setattr(s.layer, "scale", n), lambda s: s.layer(tf.ones([]))),
        (setter("factor", float), lambda s: s.traced_helper()),
    ],
)
def test_a_change_in_start_epoch_reaches_the_graph(change, read):
    class Changing(Recorder):
        def __init__(self):
            super().__init__()
            self.table, self.array, self.layer = {}, np.zeros(1), layers.Rescaling(0)

        start_epoch = change

        def view(self, batch):
            return read(self)

        @tf.function
        def traced_helper(self):
            return self.factor

    assert fit(Changing, ONES, epochs=3).step.seen == [1, 2, 3]


class Lazy(stepkit.TrainStep):
    def __init__(self):
        super().__init__()
        self.model = keras.Sequential(
            [layers.Dense(2), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(1)]
        )
        self.optimizer = keras.optimizers.SGD(0.1, momentum=0.9)

    def train(self, x):
        return stepkit.minimize(
            lambda x: {"loss": self.model(x, training=True) ** 2}, x, {"loss": (self.model, self.optimizer)}
        )


class Prebuilt(Lazy):
    def __init__(self):
        super().__init__()
        self.model.build((None, 3))


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("epochs", [0, 2])
def test_a_model_built_on_its_first_call_trains_like_a_prebuilt_one(devices, plan, epochs):
    data = stepkit.EachPass(lambda seed: iter(points().reshape(5, 4, 3)))
    lazy, prebuilt = (fit(step, data, epochs=epochs, devices=devices, plan=plan) for step in (Lazy, Prebuilt))
    assert same_weights(lazy.step.model, prebuilt.step.model)
    assert lazy.history == prebuilt.history
    assert lazy.step.optimizer.iterations.numpy() == 5 * epochs


class Wrapping(keras.Model):
    def build(self, shape):
        self.inner = layers.Normalization(mean=1.0, variance=4.0)

    def call(self, x):
        return self.inner(x)


class Holding(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = layers.Normalization()

    def call(self, x):
        return self.inner(x)


@pytest.mark.parametrize("make", [layers.Normalization, Wrapping, Holding])
def test_a_layer_that_makes_tensors_as_it_is_built(devices, make):
    class Normalising(Line):
        def __init__(self):
            super().__init__()
            self.normalise = make()

        def forward(self, x):
            return {"loss": self.w * self.normalise(x)}

    run = fit(Normalising, [floats([3], [3]), floats([3])], devices=devices)
    assert run.step.w.numpy() == pytest.approx(-2 if make is Wrapping else -6)


@pytest.mark.slow
def test_evaluation_and_samples_never_change_training(devices):
    class Blind(TinyGAN):
        samples = None

    bare = stepkit.train(gan_recipe(step=Blind), epochs=2, devices=devices)
    watched = stepkit.train(gan_recipe(eval_data=stepkit.Arrays(points(), 8)), epochs=2, devices=devices, run_dir="run")
    assert_same_state(bare.step, watched.step)
    assert all(bare_row.items() < row.items() for bare_row, row in zip(bare.history, watched.history, strict=True))


def test_evaluation_keeps_a_stateful_rnn_as_training_left_it():
    class Stateful(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.rnn = layers.SimpleRNN(2, stateful=True)

        def train(self, x):
            return {"out": self.rnn(x)}

        evaluate = train

    data = [points(2).reshape(2, 3, 1)]
    assert_same_state(fit(Stateful, data, epochs=2).step, fit(Stateful, data, eval_data=data, epochs=2).step)


def test_evaluation_and_samples_use_averaged_weights(devices, plan):
    sampled = []

    class Averaged(Line):
        def __init__(self):
            super().__init__()
            self.optimizer = keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5)

        def evaluate(self, x):
            return {"w": self.w}

        def samples(self):
            sampled.append((self.w.numpy(), self.rng.normal([]).numpy()))
            return {}

    run = fit(Averaged, ONES, eval_data=ONES, epochs=3, devices=devices, plan=plan, run_dir="run")
    assert [row["val_w"] for row in run.history] == [w for w, _ in sampled] == [-1, -1.5, -2.25]
    assert len({draw for _, draw in sampled}) == 1
    assert run.step.w.numpy() == -3


def test_an_optimizer_that_has_not_stepped_yet_has_no_average():
    class Late(Pair):
        def __init__(self):
            super().__init__()
            self.e_optimizer = keras.optimizers.SGD(use_ema=True)

        def train(self, x):
            return super().train(x) if self.every(100) else self.forward(x)

        evaluate = Pair.forward

    row = fit(Late, [points()], eval_data=[points()]).history[0]
    assert row["val_loss"] == row["loss"]


def test_evaluation_draws_by_batch_number():
    class Noisy(Line):
        def evaluate(self, x):
            draw = self.rng.normal([])
            return {"first": stepkit.Weighted(draw, x[0]), "second": stepkit.Weighted(draw, 1 - x[0])}

    one, two = fit(Noisy, ONES, eval_data=[floats(1), floats(0)], epochs=2).history
    assert one["val_first"] == two["val_first"] != one["val_second"] == two["val_second"]


def test_a_callable_object_needs_no_train_counter_or_metrics(devices):
    class Minimal:
        def __init__(self):
            self.models, self.optimizers, self.total = {}, {}, keras.metrics.Sum()

        def __call__(self, x):
            return {"x": x}

    assert fit(Minimal, [floats(1, 2), floats(6)], devices=devices).history == [{"epoch": 1, "iteration": 2, "x": 3}]


def test_a_plain_object_may_return_a_bare_loss(capsys):
    class Returning(Plain):
        def train(self, x):
            super().train(x)
            return tf.reduce_sum(x)

    assert fit(Returning, [points(4)]).step.iteration.numpy() == 1
    assert "Return a dict" in capsys.readouterr().err


def plain_with(**attributes):
    def make():
        step = Plain()
        vars(step).update(attributes)
        return step

    return make


class Uninitialised(Line):
    def __init__(self):
        pass


class Misnamed(stepkit.TrainStep):
    def train_step(self, batch):
        pass


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (Misnamed, r"no train method.*def train\(self, batch\).*train_step"),
        (object, "no train method"),
        (Uninitialised, r"super\(\).__init__\(\)"),
        (lambda: None, "Return the built step"),
        (lambda config: Line(), "no config"),
        (plain_with(models=None), "has no `models`"),
        (plain_with(optimizers=[]), "optimizers is a list. Make it a dict"),
        (plain_with(optimizers={"sgd": "adam"}), r"optimizers\['sgd'\] is a str"),
        (plain_with(metrics={"f": abs}), "Make it a Keras metric"),
        (plain_with(iteration=0), r"iteration is an int.*tf\.Variable"),
        (plain_with(train=lambda x, y: None), r"def train\(self, batch\)"),
        (plain_with(start_epoch=lambda: None), r"def start_epoch\(self, number\)"),
    ],
)
def test_a_step_that_lacks_something_is_refused_before_anything_is_written(step, message, tmp_path):
    with pytest.raises(StepkitError, match=message):
        fit(step, ONES, run_dir="run")
    assert not list(tmp_path.iterdir())


def test_eval_data_needs_an_evaluate_method():
    with pytest.raises(StepkitError, match="no evaluate method"):
        fit(Line, ONES, eval_data=ONES)


def test_a_step_that_was_built_elsewhere_trains_on_one_device_only():
    step = Line()
    assert fit(lambda: step, ONES).step.w.numpy() == -1
    with pytest.raises(StepkitError, match="inside the recipe's step"):
        fit(lambda: step, ONES, devices="cpu:2")


def test_eager_runs_plain_python_once_a_step():
    calls = itertools.count()

    class Peeking(Line):
        @tf.function
        def train(self, x):
            assert x.numpy().tolist() == [1, 1]
            next(calls)

    fit(Peeking, ONES, epochs=3, plan="eager")
    assert next(calls) == 3


@pytest.mark.slow
def test_the_same_seed_gives_the_same_run_and_another_does_not(devices):
    first, again, other = (stepkit.train(gan_recipe(), seed=seed, devices=devices) for seed in (3, 3, 4))
    assert_same_run(first, again)
    assert first.history != other.history


def test_rng_can_be_drawn_from_in_init_and_start_epoch():
    class Early(Line):
        def __init__(self):
            super().__init__()
            self.drawn = [self.rng.normal([]).numpy() for _ in range(2)]

        def start_epoch(self, number):
            self.drawn.append(self.rng.normal([]).numpy())

    one, two = (fit(Early, ONES, devices=devices).step.drawn for devices in ("cpu", "cpu:2"))
    assert one == two and len(set(one)) == 3


@pytest.mark.slow
def test_an_empty_share_keeps_statistics_finite_and_the_screen_clean(capfd):
    class Convolving(Lazy):
        def __init__(self):
            super().__init__()
            self.model = keras.Sequential([layers.Conv2D(2, 2), layers.BatchNormalization(), layers.Flatten()])

    one, two = (fit(Convolving, [points(1, 9).reshape(1, 3, 3, 1)], devices=each).step for each in ("cpu", "cpu:2"))
    assert_close_weights(one.model, two.model)
    assert capfd.readouterr().err == ""
