"""The warnings about training=True and idle optimizers, and `silence`."""

from pathlib import Path

import keras
import pytest
import tensorflow as tf
from keras import layers
from mistaken import OwnTape, Sound, X, Y, counting_in_python, having, mistakes_of, names, noting_mistakes, step_with
from steps import assert_same_run, mlp, points

import stepkit


def noisy(self):
    return [layers.BatchNormalization(), layers.Dropout(0.5)]


def other():
    return keras.Sequential([keras.Input([3]), layers.Dense(3), *noisy(None)])


def forgetting(self, x):
    return self.net(x)


class Always(layers.Dropout):
    def call(self, x):
        return super().call(x, training=True)


class Pinned(layers.Layer):
    def __init__(self):
        super().__init__()
        self.backbone = other()

    def call(self, x):
        return self.backbone(x, training=False)


NEVER_IN_TRAINING = {
    "left out": step_with(hidden=noisy, run=forgetting),
    "false": step_with(hidden=lambda self: [layers.Dropout(0.5)], run=lambda self, x: self.net(x, training=False)),
    "on its own": step_with(
        set_up=having(drop=lambda: layers.GaussianNoise(0.1)), run=lambda self, x: self.net(self.drop(x))
    ),
}
IN_ORDER = {
    "passed": step_with(hidden=noisy),
    "frozen, or at rate 0": step_with(
        hidden=lambda self: [layers.BatchNormalization(trainable=False), layers.Dropout(0.0), Always(0.5)],
        run=forgetting,
    ),
    "teacher": step_with(set_up=having(teacher=other), run=lambda self, x: self.net(self.teacher(x))),
    "both ways": step_with(hidden=noisy, run=lambda self, x: self.net(x) + self.net(x, training=True)),
    "in one variant": step_with(hidden=noisy, run=lambda self, x: self.net(x, training=self.every(2))),
    "pinned backbone": step_with(hidden=lambda self: [Pinned()]),
}


@pytest.mark.parametrize("case", NEVER_IN_TRAINING)
def test_a_layer_that_never_trains_is_named(case, plan):
    (mistake,) = mistakes_of(NEVER_IN_TRAINING[case], plan=plan)
    assert mistake[:2] == ("training-mode", "drop" if case == "on its own" else "net")
    assert ("net/batchnormalization and 1 more" in str(mistake)) == (case == "left out")


@pytest.mark.parametrize("case", IN_ORDER)
def test_a_layer_that_is_meant_to_stand_still_passes(case, plan):
    assert mistakes_of(IN_ORDER[case], plan=plan) == []


@pytest.mark.slow(every_version=True)
def test_a_model_is_judged_when_it_is_unfrozen(plan):
    def start_epoch(self, number):
        self.net.layers[0].trainable = number >= 2

    step = step_with(hidden=lambda self: noisy(self)[:1], run=forgetting, start_epoch=start_epoch)
    assert [names(mistakes_of(step, plan=plan, epochs=each)) for each in (1, 2)] == [[], ["training-mode"]]


def counting(self, batch):
    self.n += 1
    return self.update(batch, self.spare if self.n % 5 == 0 else None)


def wrapped(self):
    self.inner, self.optimizer = self.optimizer, keras.optimizers.LossScaleOptimizer(self.optimizer)


def with_a_frozen_model(self, batch):
    updates = {"loss": (self.net, self.optimizer), "more": (self.frozen, self.spare)}
    return stepkit.minimize(lambda x: {"loss": self.net(x), "more": self.frozen(x)}, batch[0], updates)


def switch(step, epoch):
    step.optimizer = step.spare


SPARE = having(spare=keras.optimizers.SGD, n=int)
USED = {
    "rarely": step_with(set_up=SPARE, train=lambda self, b: self.update(b, self.spare if self.every(500) else None)),
    "later": step_with(
        set_up=SPARE,
        start_epoch=lambda self, number: setattr(self, "n", number),
        train=lambda self, batch: self.update(batch, self.spare if self.n >= 9 else None),
    ),
    "wrapped": step_with(set_up=wrapped),
    "frozen": step_with(
        set_up=having(spare=keras.optimizers.SGD, frozen=lambda: layers.Dense(1, trainable=False)),
        train=with_a_frozen_model,
    ),
}


@pytest.mark.parametrize("case", USED)
def test_an_optimizer_with_a_use_passes(case, plan):
    assert mistakes_of(USED[case], plan=plan) == []


def test_a_hook_excuses_an_optimizer_only_if_it_speaks_of_it(plan):
    step = step_with(set_up=SPARE, start_epoch=lambda self, number: None)
    assert mistakes_of(step, hooks=[switch], plan=plan) == []
    assert [each[:2] for each in mistakes_of(step, hooks=[lambda step, epoch: None], plan=plan)] == [
        ("idle-optimizer", "spare")
    ]


def test_a_python_counter_is_blamed_only_where_it_is_frozen():
    step = step_with(set_up=SPARE, train=counting, start_epoch=lambda self, number: None)
    (mistake,) = mistakes_of(step, run_dir="run")
    assert all(each in str(mistake) for each in ("'spare' is never applied", "attribute n", "self.every(k)"))
    log = Path("run/log.txt").read_text()
    assert log.index("never applied") < log.index("epoch 1/1")
    assert mistakes_of(step_with(set_up=SPARE, train=counting), plan="eager", steps=5) == []


ALL = ["broadcast", "idle-optimizer", "training-mode"]


def test_a_step_with_its_own_tape(plan, devices):
    assert names(mistakes_of(OwnTape, plan=plan, devices=devices)) == ALL


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"plan": "xla"}, {"plan": "fused"}])
def test_compiled_plans(options):
    assert names(mistakes_of(OwnTape, **options)) == ALL


class Custom(keras.Model):
    def __init__(self):
        super().__init__()
        self.net = keras.Sequential([layers.BatchNormalization(), layers.Dense(1)])
        self.sgd, self.spare = keras.optimizers.SGD(0.01), keras.optimizers.SGD()

    def call(self, x):
        return self.net(x)

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(batch[0]) - batch[1]))
        self.sgd.apply_gradients(zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights, strict=True))
        return {"loss": loss}


def test_a_keras_model_under_fit(plan):
    model = Custom()
    model.compile()  # Its RMSprop is none of the user's.
    with noting_mistakes() as found:
        stepkit.fit(model, X, Y, batch_size=8, plan=plan, verbose=0)
    assert names(found) == ALL and ("idle-optimizer", "spare") in [each[:2] for each in found]


def test_each_warning_ends_with_the_name_that_switches_it_off(capsys):
    assert names(mistakes_of(OwnTape, silence="broadcast, idle_optimizer")) == ["training-mode"]
    assert " ".join(capsys.readouterr().err.split()).endswith("--silence training-mode")
    assert names(mistakes_of(OwnTape, silence=["training-mode"])) == ALL[:2]


@pytest.mark.slow
def test_watching_changes_no_bit_and_silence_is_no_change_of_a_run(plan, capsys):
    def run(**options):
        return stepkit.train(stepkit.Recipe(OwnTape, stepkit.Arrays((X, Y), 8)), plan=plan, **options)

    watched = run(epochs=2)
    run(run_dir="run")
    capsys.readouterr()
    assert_same_run(run(run_dir="run", epochs=2, silence="all"), watched)
    assert (said := capsys.readouterr()).err == "" and "changes" not in said.out


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("broadcasting", "Did you mean 'broadcast'"),
        ("", "no warning named ''"),
        (True, "silence is True"),
        ([1], "is .1."),
    ],
)
def test_a_wrong_name_is_refused(value, words):
    with pytest.raises(stepkit.StepkitError, match=f"{words}.*idle-optimizer"):
        stepkit.train(stepkit.Recipe(Sound, [X]), silence=value)


def test_a_python_counter_that_applies_its_optimizer_in_every_step_is_told_of():
    (mistake,) = mistakes_of(counting_in_python(0), plan="graph")
    assert mistake[:2] == ("idle-optimizer", "n") and "self.every(k)" in str(mistake)

    def only_counting(self, batch):
        self.n += 1
        return self.update(batch) if self.optimizer else {}

    assert mistakes_of(step_with(set_up=having(n=int), train=only_counting), plan="graph") == []


def test_a_lambda_callback_may_bring_an_optimizer_in():
    class Staged(keras.Model):
        def __init__(self):
            super().__init__()
            self.net, self.is_late = mlp(1), False
            self.early, self.late = keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.01)

        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self.net(x, training=True)))
            weights = self.net.trainable_variables
            (self.late if self.is_late else self.early).apply(tape.gradient(loss, weights), weights)
            return {"loss": loss}

    model = Staged()
    model.compile()
    switch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(model, "is_late", True))
    with noting_mistakes() as found:
        stepkit.fit(model, points(8), batch_size=4, epochs=2, callbacks=[switch])
    assert names(found) == []


def test_a_compiled_model_whose_call_takes_no_training_is_told_to_take_it(capsys):
    class Dropping(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = keras.Sequential([keras.layers.Dropout(0.5), keras.layers.Dense(1)])

        def call(self, x):
            return self.inner(x)

    model, x = Dropping(), tf.ones([4, 2]).numpy()
    model.compile("sgd", "mse")
    stepkit.fit(model, x, x[:, :1])
    assert "Give the model's call a training argument" in " ".join("".join(capsys.readouterr()).split())
