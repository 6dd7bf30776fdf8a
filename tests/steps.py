"""Tiny steps and data that many tests share."""

import json
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stepkit
from stepkit.step.record import record_of
from stepkit.step.state.inventory import Inventory
from stepkit.store.manager import find_checkpoint


def floats(*values):
    return np.array(values, np.float32)


def points(count=20, width=3):
    return np.random.default_rng(0).normal(size=(count, width)).astype(np.float32)


def fit(step, data, **arguments):
    """Trains a recipe that is made on the spot."""
    parts = {name: arguments.pop(name) for name in ("config", "eval_data", "hooks", "loggers") if name in arguments}
    return stepkit.train(stepkit.Recipe(step=step, data=data, **parts), **arguments)


def require_multi_optimizer():
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip(f"Keras {keras.__version__} has no MultiOptimizer")


def state_of(step):
    return {key: variable.numpy() for key, variable in Inventory(record_of(step)).variables.items()}


def assert_same_state(first, second):
    first, second = state_of(first), state_of(second)
    assert first.keys() == second.keys()
    for key in first:
        np.testing.assert_array_equal(first[key], second[key], err_msg=str(key), strict=True)


def assert_same_run(first, second):
    assert_same_state(first.step, second.step)
    assert first.history == second.history


def assert_close_weights(first, second, tolerance=1e-5):
    for one, other in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, atol=tolerance, rtol=0)


def same_weights(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first.get_weights(), second.get_weights(), strict=True))


def checkpoints(run_dir):
    names = (each.parent.name for each in Path(run_dir, "checkpoints").glob("*/manifest.json"))
    return sorted(map(int, filter(str.isdigit, names)))


def facts(run_dir):
    return json.loads(Path(run_dir, "run.json").read_text())


def stored_history(run_dir):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = Path(run_dir, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def ending(run_dir):
    _, checkpoint = find_checkpoint(Path(run_dir))
    board = EventAccumulator(f"{run_dir}/tensorboard", purge_orphaned_data=False).Reload()
    return {
        "state": {key: [part.numpy().tobytes() for part in parts] for key, parts in checkpoint.values.items()},
        "progress": checkpoint.progress,
        "history": stored_history(run_dir),
        "board": [(each.step, each.value) for each in board.Scalars("loss")],
        "log": re.findall(r"step \d+  loss \S+", Path(run_dir, "log.txt").read_text()),
        "checkpoints": sorted(each.name for each in Path(run_dir, "checkpoints").iterdir()),
    }


class Line(stepkit.TrainStep):
    """One weight that starts at 0, the per-example loss w * x, and SGD at rate 1."""

    def __init__(self):
        super().__init__()
        self.w = tf.Variable(0.0)
        self.optimizer = keras.optimizers.SGD(1.0)

    def train(self, batch):
        return stepkit.minimize(self.forward, batch, {"loss": (self.w, self.optimizer)})

    def forward(self, x):
        return {"loss": self.w * x}


class Recorder(stepkit.TrainStep):
    """Keeps each value that `view` finds in a batch, in the order seen, on one device."""

    def __init__(self):
        super().__init__()
        self.values = tf.Variable(tf.zeros([0]), shape=[None], trainable=False)

    def view(self, batch):
        return batch

    def train(self, batch):
        self.values.assign(tf.concat([self.values, tf.reshape(tf.cast(self.view(batch), tf.float32), [-1])], 0))

    @property
    def seen(self):
        return self.values.numpy().tolist()


def mlp(*widths, inputs=3):
    return keras.Sequential([keras.Input([inputs]), *(layers.Dense(width, activation="tanh") for width in widths)])


class TinyGAN(stepkit.TrainStep):
    """Has every kind of state: statistics, dropout, slots, averages, a bare variable, a metric, a phase."""

    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential(
            [keras.Input([2]), layers.Dense(3, use_bias=False), layers.BatchNormalization(scale=False)]
        )
        self.discriminator = keras.Sequential([keras.Input([3]), layers.Dropout(0.2), layers.Dense(1, use_bias=False)])
        self.temperature = tf.Variable(1.0)
        self.g_optimizer = keras.optimizers.Adam(0.01, use_ema=True)
        self.d_optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
        self.score = keras.metrics.Mean()

    def train(self, real):
        updates = {"d_loss": ([self.discriminator, self.temperature], self.d_optimizer)}
        if self.every(2):
            updates["g_loss"] = (self.generator, self.g_optimizer)
        return stepkit.minimize(self.forward, real, updates)

    def forward(self, real):
        fake = self.generator(self.rng.normal([tf.shape(real)[0], 2]), training=True)
        on_fake, on_real = (self.temperature * self.discriminator(x, training=True) for x in (fake, real))
        self.score.update_state(on_real)
        return {"g_loss": tf.nn.softplus(-on_fake), "d_loss": tf.nn.softplus(on_fake) + tf.nn.softplus(-on_real)}

    def evaluate(self, real):
        return self.forward(real)

    def samples(self):
        return {"fake": tf.reshape(tf.sigmoid(self.generator(self.rng.normal([4, 2]))), [4, 1, 3])}


def gan_recipe(**parts):
    return stepkit.Recipe(**{"step": TinyGAN, "data": stepkit.Arrays(points(), 4), **parts})


class Pair(stepkit.TrainStep):
    """Two small models with an optimizer each."""

    def __init__(self, width=2, rate=0.1):
        super().__init__()
        self.encoder = mlp(width)
        self.head = mlp(1, inputs=width)
        self.e_optimizer = keras.optimizers.SGD(rate, momentum=0.5)
        self.h_optimizer = keras.optimizers.SGD(0.1, momentum=0.5)

    def train(self, x):
        updates = {"loss": (self.encoder, self.e_optimizer), "same": (self.head, self.h_optimizer)}
        return stepkit.minimize(self.forward, x, updates)

    def forward(self, x):
        loss = tf.square(self.head(self.encoder(x)) - 0.5)
        return {"loss": loss, "same": loss}


class Plain:
    """A step that was written for another loop: its own tape, scaling and counter."""

    def __init__(self):
        trunk = layers.Dense(2)
        self.models = {name: keras.Sequential([keras.Input([3]), trunk, layers.Dense(1)]) for name in ("a", "b")}
        self.optimizers = {"sgd": keras.optimizers.SGD(0.1, momentum=0.5)}
        self.losses = {"square": tf.square}
        self.metrics = {"loss": keras.metrics.Mean()}
        self.iteration = tf.Variable(0, dtype=tf.int32, trainable=False)

    @tf.function
    def train(self, x):
        with tf.GradientTape() as tape:
            losses = sum(self.losses["square"](model(x) - 1)[:, 0] for model in self.models.values())
            loss = tf.nn.compute_average_loss(losses, global_batch_size=4)
        variables = list({id(v): v for model in self.models.values() for v in model.trainable_variables}.values())
        self.optimizers["sgd"].apply(tape.gradient(loss, variables), variables)
        self.metrics["loss"].update_state(losses)
        self.iteration.assign_add(1)


def line_with(forward):
    return type("Custom", (Line,), {"forward": forward})


class Scale(keras.Layer):
    """w * x, with w starting at 0 unless it is told otherwise."""

    def __init__(self, start=0.0, regularizer=None, adds_loss=False):
        super().__init__()
        self.w = self.add_weight(shape=(), initializer=keras.initializers.Constant(start), regularizer=regularizer)
        self.adds_loss = adds_loss

    def call(self, x):
        if self.adds_loss:
            self.add_loss(self.w * tf.reduce_mean(x))
        return self.w * x


def trained(
    make_model, forward, batch, what=lambda model: model, optimizer=lambda: keras.optimizers.SGD(1.0), **options
):
    class Step(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer = make_model(), optimizer()

        def train(self, batch):
            updates = {"loss": (what(self.model), self.optimizer)}
            return stepkit.minimize(lambda x: {"loss": forward(self.model, x)}, batch, updates)

    return fit(Step, [batch], **options).step.model


class Half(Line):
    def forward(self, x):
        return {"loss": tf.cast(self.w, tf.float16) * tf.cast(x, tf.float16)}


class Recurrent(stepkit.TrainStep):
    def __init__(self, unroll=True):  # That is quicker to trace, but rules out cuDNN.
        super().__init__()
        ids = keras.Input([2], dtype="int64")
        x = keras.layers.Embedding(6, 2, mask_zero=True)(ids)
        x, state, *_ = keras.layers.LSTM(2, return_sequences=True, return_state=True, unroll=unroll)(x)
        self.model = keras.Model(ids, keras.layers.GRU(2, unroll=unroll)(x, initial_state=state))
        self.optimizer = keras.optimizers.SGD(1.0)

    def train(self, ids):
        forward = lambda ids: {"loss": (self.model(ids, training=True) - 1) ** 2}  # noqa: E731
        return stepkit.minimize(forward, ids, {"loss": (self.model, self.optimizer)})
