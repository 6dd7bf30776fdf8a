"""Each class has a fault that `stepkit check` must find, or is its sound twin."""

import itertools
import random

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import stepkit

CALLS = itertools.count()
ROWS = np.random.default_rng(0).normal(size=(60, 4)).astype("float32")


class Sound(stepkit.TrainStep):
    def __init__(self):
        super().__init__()
        self.net = self.make_net()
        self.optimizer = keras.optimizers.Adam(0.01)
        self.weight = 1.0
        self.set_up()

    def make_net(self):
        return keras.Sequential([keras.Input([4]), layers.Dense(4, "tanh")])

    def set_up(self):
        pass

    def trained(self):
        return self.net

    def errors(self, x, training=True):
        return tf.reduce_sum(tf.square(self.net(self.spoiled(x), training=training) - x), 1) * self.weight

    def spoiled(self, x):
        return x

    def train(self, x):
        return stepkit.minimize(lambda x: {"loss": self.errors(x)}, x, {"loss": (self.trained(), self.optimizer)})

    def hook(self, epoch):
        pass

    @staticmethod
    def data():
        return stepkit.Arrays(ROWS[:24], 8)

    eval_data = None


class Plain:
    data, eval_data = staticmethod(Sound.data), None
    counter_dtype = tf.int64

    def __init__(self):
        self.models = {"net": keras.Sequential([keras.Input([4]), layers.Dense(4)])}
        self.optimizers = {"adam": keras.optimizers.Adam(0.01)}
        self.iteration = tf.Variable(0, dtype=self.counter_dtype, trainable=False)

    def train(self, x):
        net = self.models["net"]
        with tf.GradientTape() as tape:
            loss = self.average(tf.reduce_sum(tf.square(net(x) - x), 1))
        self.optimizers["adam"].apply(tape.gradient(loss, net.trainable_variables), net.trainable_variables)
        self.count()

    def average(self, errors):
        return tf.reduce_sum(errors) / 8

    def count(self):
        self.iteration.assign_add(1)

    def hook(self, epoch):
        pass


def variant(base, **members):
    return type("Step", (base,), {name: _as_member(name, each) for name, each in members.items()})


def _as_member(name, member):
    return staticmethod(member) if name.endswith("data") else member


def having(**makers):
    return lambda self: [setattr(self, name, make()) for name, make in makers.items()]


def dense():
    return keras.Sequential([keras.Input([4]), layers.Dense(4)])


def state(value=0.0):
    return tf.Variable(value, trainable=False)


def noisy_net(self):
    return keras.Sequential([keras.Input([4]), layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.3)])


def in_two_pieces(self, x):
    updates = {"loss": (self.net, self.optimizer)}
    return stepkit.minimize(lambda x: {"loss": self.errors(x)}, x, updates, micro_batches=2)


def contrastive(gather):
    def errors(self, x):
        codes = self.net(x)
        return tf.reduce_logsumexp(tf.matmul(codes, gather(codes), transpose_b=True), 1)

    return errors


def centred(gather):
    def spoiled(self, x):
        self.centre.assign(0.9 * self.centre + 0.1 * tf.reduce_mean(gather(x)))
        return x

    return spoiled


def masked(average):
    return lambda self, x: average(tf.square(self.net(x) - x), tf.cast(x > 0, tf.float32))


def count_in_python(self, x):
    self.calls += 1
    return x * (0.5 if self.calls % 100 == 0 else 1.0)


def second_stage(is_due):
    def train(self, x):
        updates = {"loss": (self.net, self.optimizer)} | ({"other": (self.other, self.spare)} if is_due(self) else {})
        return stepkit.minimize(lambda x: {"loss": self.errors(x), "other": tf.square(self.other(x))}, x, updates)

    return train


def follow(self, x):
    for average, weight in zip(self.other.weights, self.net.weights, strict=True):
        average.assign(0.9 * average + 0.1 * weight)
    return x


def doubling_hook(seen=[]):  # noqa: B006
    return lambda self, epoch: seen.append(1) or self.scale.assign(2.0 ** len(seen))


def evaluating(training):
    return lambda self, x: {"loss": self.errors(x, training=training)}


def resplit(cut):
    return lambda: cut(tf.data.Dataset.from_tensor_slices(ROWS).shuffle(60)).batch(8, drop_remainder=True)


def through(function):
    return lambda: stepkit.EachPass(lambda seed: (function(ROWS[:8], index) for index in range(12)))


@tf.function
def shifted(x, amount):
    return x + tf.cast(amount, tf.float32)


def penalised_rnn(self, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        scores = self.net(x[..., None])
    return tf.square(tape.gradient(scores, x)) + scores


def rnn(**more):
    return lambda self: keras.Sequential([keras.Input([4, 1]), layers.GRU(1, **more)])


def resized(method):
    return lambda self, x: tf.square(tf.image.resize(self.net(x)[..., None, None], [8, 2], method))


def with_rows(rows):
    return lambda: stepkit.Arrays(rows, 8)


def with_a_gap():
    rows = np.tile(ROWS, (4, 1))
    rows[200, 0] = np.nan
    return stepkit.Arrays(rows, 8, shuffle=False)


TWO_MODELS = having(other=dense, spare=keras.optimizers.SGD)
MEAN_OF_SHARE = variant(Plain, average=lambda self, errors: tf.nn.compute_average_loss(errors))
EVALUATED = variant(Sound, make_net=noisy_net, evaluate=evaluating(False), eval_data=with_rows(ROWS[48:]))
SCALED = variant(Sound, set_up=having(scale=lambda: state(1.0)), spoiled=lambda self, x: x * self.scale)

CASES = {
    "sound": Sound,
    "plain": Plain,
    # Resuming
    "raw draws": variant(Sound, spoiled=lambda self, x: x + tf.random.normal(tf.shape(x))),
    "sampled draws": variant(
        Sound,
        spoiled=lambda self, x: x + tf.cast(tf.random.uniform_candidate_sampler([[0]], 1, 1, False, 9)[0], x.dtype),
    ),
    "own draws": variant(Sound, make_net=noisy_net, spoiled=lambda self, x: x + self.rng.normal(tf.shape(x))),
    "hook sets an attribute": variant(Sound, hook=lambda self, epoch: setattr(self, "weight", self.weight * 2)),
    "hook keeps a list": variant(SCALED, hook=doubling_hook()),
    "hook assigns": variant(SCALED, hook=lambda self, epoch: self.scale.assign(2.0**epoch.number)),
    "in epoch 5": variant(Sound, start_epoch=lambda self, n: n == 5 and setattr(self, "weight", 2.0)),
    "from epoch 5": variant(Sound, start_epoch=lambda self, n: n >= 5 and setattr(self, "weight", 2.0)),
    "unseeded data": variant(Sound, data=lambda: stepkit.Arrays(np.random.default_rng().permutation(ROWS), 12)),
    "data in a set's order": variant(Sound, data=lambda: with_rows(ROWS[list(map(int, set(map(str, range(24)))))])()),
    # Replicas
    "unscaled": variant(Plain, average=lambda self, errors: tf.reduce_mean(errors)),
    "unscaled penalty": variant(
        Plain,
        average=lambda self, errors: tf.reduce_sum(errors) / 8 + 0.01 * tf.nn.l2_loss(self.models["net"].weights[0]),
    ),
    "coupled": variant(Sound, errors=contrastive(tf.identity)),
    "gathered": variant(Sound, errors=contrastive(stepkit.gather)),
    "mean of masked means": variant(
        Sound, errors=masked(lambda e, m: stepkit.Mean(tf.reduce_sum(e * m) / tf.reduce_sum(m)))
    ),
    "weighted": variant(Sound, errors=masked(stepkit.Weighted)),
    "drifting": variant(Sound, set_up=having(centre=state), spoiled=centred(tf.identity)),
    "gathered statistic": variant(Sound, set_up=having(centre=state), spoiled=centred(stepkit.gather)),
    "draws in pieces": variant(Sound, train=in_two_pieces, spoiled=lambda self, x: x + self.rng.normal(tf.shape(x))),
    "uneven, but never": MEAN_OF_SHARE,
    "uneven at the end": variant(MEAN_OF_SHARE, data=with_rows(ROWS[:21])),
    "fixed batch size": variant(Sound, spoiled=lambda self, x: tf.reshape(x, [8, 4])),
    # Frozen values
    "numpy draw": variant(Sound, spoiled=lambda self, x: x + np.random.normal()),
    "coin": variant(Sound, spoiled=lambda self, x: -x if random.random() < 1e-9 else x),
    "attribute counter": variant(Sound, set_up=having(calls=int), spoiled=count_in_python),
    "global counter": variant(Sound, spoiled=lambda self, x: x + 0.01 * next(CALLS)),
    # Learning
    "forgotten": variant(Sound, set_up=having(other=dense), spoiled=lambda self, x: self.other(x)),
    "frozen on purpose": variant(
        Sound, set_up=having(other=lambda: layers.Dense(4, trainable=False)), spoiled=lambda self, x: self.other(x)
    ),
    "cut off": variant(
        Sound,
        set_up=having(other=dense),
        trained=lambda self: [self.net, self.other],
        spoiled=lambda self, x: tf.stop_gradient(self.other(x)),
    ),
    "wholly cut off": variant(Sound, errors=lambda self, x: tf.stop_gradient(self.net(x))),
    "no rate": variant(Sound, set_up=having(optimizer=lambda: keras.optimizers.SGD(0.0))),
    "moving average": variant(Sound, set_up=having(other=dense), spoiled=follow),
    "idle optimizer": variant(Sound, set_up=having(spare=keras.optimizers.SGD)),
    "rare update": variant(Sound, set_up=TWO_MODELS, train=second_stage(lambda self: self.every(500))),
    "later stage": variant(
        Sound,
        set_up=TWO_MODELS,
        train=second_stage(lambda self: self.is_middle),
        start_epoch=lambda self, n: setattr(self, "is_middle", 6 <= n < 8),
    ),
    "stuck counter": variant(Plain, count=lambda self: None),
    "never in training": variant(Sound, make_net=noisy_net, errors=lambda self, x: Sound.errors(self, x, False)),
    "broadcast": variant(Sound, errors=lambda self, x: tf.reduce_mean(tf.square(self.net(x)[:, :1] - x[:, 0]), 1)),
    # Non-finite values
    "log": variant(Sound, errors=lambda self, x: tf.math.log(self.net(x))),
    "root of zero": variant(Sound, errors=lambda self, x: tf.sqrt(tf.square(self.net(x) * 0)) + self.net(x)),
    "harmless infinity": variant(Sound, spoiled=lambda self, x: tf.exp(tf.where(x > 0, x, -np.inf))),
    "gap in the data": variant(Sound, data=with_a_gap),
    # Evaluation
    "evaluated": EVALUATED,
    "evaluates in training mode": variant(EVALUATED, evaluate=evaluating(True)),
    "leak": variant(EVALUATED, eval_data=with_rows(ROWS[20:30])),
    "split after a shuffle": variant(
        EVALUATED, data=resplit(lambda d: d.skip(16)), eval_data=resplit(lambda d: d.take(16))
    ),
    "few possible examples": variant(
        EVALUATED, data=with_rows(np.sign(ROWS[:48])), eval_data=with_rows(np.sign(ROWS[48:]))
    ),
    # Retracing
    "annealed": variant(Sound, start_epoch=lambda self, n: setattr(self, "weight", 1 / n)),
    "annealed variable": variant(SCALED, start_epoch=lambda self, n: self.scale.assign(1 / n)),
    "data traces": variant(Sound, data=through(lambda x, index: shifted(x, next(CALLS) * 1e-30))),
    "data traced once": variant(Sound, data=through(lambda x, index: shifted(x, tf.constant(index)))),
    # GPUs
    "int32 counter": variant(Plain, counter_dtype=tf.int32),
    "nearest": variant(Sound, errors=resized("nearest")),
    "bilinear": variant(Sound, errors=resized("bilinear")),
    "penalised cudnn": variant(Sound, make_net=rnn(), errors=penalised_rnn),
    "penalised rnn": variant(Sound, make_net=rnn(use_cudnn=False), errors=penalised_rnn),
    "int32 all-reduce": variant(
        Plain,
        average=lambda self, errors: (
            tf.reduce_sum(errors)
            / tf.cast(tf.distribute.get_replica_context().all_reduce("SUM", tf.size(errors)), tf.float32)
        ),
    ),
    "branch on the counter": variant(Sound, spoiled=lambda self, x: tf.cond(self.iteration > 5, lambda: x, lambda: -x)),
    # Errors
    "numpy in the graph": variant(Sound, spoiled=lambda self, x: x.numpy()),
}


def recipe_for(case):
    step = CASES[case]
    return stepkit.Recipe(
        step=step,
        data=step.data,
        eval_data=step.eval_data,
        hooks=[lambda step, epoch: step.hook(epoch)],
        options=stepkit.Options(epochs=30),
    )
