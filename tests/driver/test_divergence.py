"""A replay names the first step that went wrong, and what was not finite in it."""

import os
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from mistaken import step_with
from steps import Half, Line, Plain, checkpoints, facts, fit, floats, line_with, mlp, points, stored_history

import stepkit
from stepkit.driver.divergence import anchor, replay
from stepkit.driver.divergence.inputs import culprit_in

slow = pytest.mark.slow


def divergence(step, data, **arguments):
    with pytest.raises(stepkit.Diverged) as caught:
        fit(step, data, **arguments)
    return caught.value


def with_nan(array, *place):
    array = array.copy()
    array[place] = np.nan
    return array


def ones_but(index, value):
    return [floats(1, value if each == index else 1) for each in range(12)]


class Regression(stepkit.TrainStep):
    """Targets that are NaN are masked out, as they should be: before they are used."""

    def __init__(self, optimizer=None):
        super().__init__()
        self.model, self.optimizer = mlp(1), optimizer or keras.optimizers.Adam(0.01)

    def train(self, batch):
        return stepkit.minimize(self.forward, batch, {"loss": (self.model, self.optimizer)})

    def forward(self, batch):
        is_known = tf.math.is_finite(batch["label"])
        error = self.model(batch["x"])[:, 0] - tf.where(is_known, batch["label"], 0.0)
        return {"loss": stepkit.Weighted(error**2, is_known), "raw": batch["label"]}


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize(
    "options",
    [
        {"plan": "graph"},
        {"plan": "eager"},
        {"run_dir": "run", "save_every": 1, "watch": True},
        pytest.param({"plan": "fused"}, marks=slow),
        pytest.param({"devices": "cpu:2"}, marks=slow),
    ],
    ids=str,
)
def test_the_input_is_named_by_key_and_row_and_a_masked_nan_is_not(options):
    arrays = {"label": with_nan(points(24)[:, 0], slice(None, None, 2)), "x": with_nan(points(24), 15, 1)}
    error = divergence(Regression, stepkit.Arrays(arrays, 4, shuffle=False), **options)
    assert error.step == 4
    assert (
        "began at step 4: the input batch['x'] holds nan in row 3 (example 15 of the arrays); 'loss' is nan; "
        "the gradient that 'optimizer' gets is not finite for model/dense/kernel, model/dense/bias. Clean the data"
    ) in str(error)
    assert "not quite" not in str(error)


def test_a_shuffled_example_is_found_in_the_arrays():
    assert "(example 13 of the arrays)" in str(divergence(Line, stepkit.Arrays(with_nan(points()[:, 0], 13), 4)))


class Gambler(Line):
    """Its loss is NaN on a rare draw. It notes the step of the first, in a variable that is no weight."""

    def __init__(self):
        super().__init__()
        self.first = tf.Variable(0, dtype=tf.int64, trainable=False)

    def forward(self, x):
        draw = self.rng.uniform([]) + keras.random.uniform([])
        self.first.assign(tf.where((draw < 0.1) & (self.first == 0), self.iteration + 1, self.first))
        return {"loss": self.w * x * tf.sqrt(draw - 0.1)}


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("plan", ["graph", pytest.param("xla", marks=slow)])
def test_the_replay_draws_what_the_run_drew(plan, monkeypatch):
    monkeypatch.setattr(replay, "_LOOKS", 3)
    made = []
    data = stepkit.Arrays(np.ones(5000, "float32"), 1)
    error = divergence(lambda: made.append(Gambler()) or made[0], data, plan=plan)
    assert error.step == made[0].first.numpy() > 1
    assert "'loss' is nan" in str(error) and "the input" not in str(error).partition("Look")[0]
    assert "not quite" not in str(error) and np.isnan(made[0].w.numpy())  # As the run left it.


def test_a_gradient_is_named_where_the_loss_is_finite():
    step = line_with(lambda self, x: {"loss": tf.sqrt(tf.abs(self.w - self.w + x))})
    message = str(divergence(step, ones_but(6, 0)))
    assert "began at step 7: the gradient that 'optimizer' gets is not finite for w." in message


def test_a_nan_that_is_masked_too_late_is_the_cause():
    step = line_with(lambda self, x: {"loss": tf.where(tf.math.is_nan(x), 0.0, self.w * x)})
    message = str(divergence(step, ones_but(2, np.nan)))
    assert "step 3: the input batch holds nan in row 1; the gradient" in message and "tf.where" in message


def test_weights_that_have_exploded_are_told():
    message = str(divergence(line_with(lambda self, x: {"loss": 50 * (self.w - x) ** 2}), [floats(1)] * 30))
    assert "w already held values as large as" in message and "Lower the learning rate" in message


def test_an_update_is_blamed_where_its_gradient_is_finite():
    def start_epoch(self, number):
        self.optimizer.learning_rate = 0.1 if number < 3 else np.inf

    error = divergence(type("Hot", (Line,), {"start_epoch": start_epoch}), [floats(1)] * 3, epochs=3, run_dir="run")
    assert "from step 6 shows that it began at step 7: the gradients are finite, but the update by" in str(error)


def test_the_first_of_several_updates_is_named():
    class Alternating(Line):
        def __init__(self):
            super().__init__()
            self.critic, self.critic_optimizer = tf.Variable(1.0), keras.optimizers.SGD(1.0)

        def train(self, x):
            if self.every(3):
                kinked = lambda x: {"d": tf.sqrt(self.critic - self.critic + 0 * x)}  # noqa: E731
                stepkit.minimize(kinked, x, {"d": (self.critic, self.critic_optimizer)})
            super().train(x * self.critic)

    message = str(divergence(Alternating, [floats(1)] * 5))
    assert "step 3: the gradient that 'critic_optimizer' gets is not finite for critic." in message


def test_an_accumulated_gradient_counts_from_the_step_that_gave_it():
    data = [{"x": with_nan(points(2), 0, 0) if each == 3 else points(2), "label": floats(1, 1)} for each in range(9)]
    error = divergence(lambda: Regression(keras.optimizers.SGD(gradient_accumulation_steps=3)), data)
    assert error.step == 4 and "batch['x'] holds nan in row 0" in str(error)


@pytest.mark.slow(every_version=True)
def test_an_own_tape_and_a_dataset_in_a_later_epoch():
    def data():
        shuffled = tf.data.Dataset.from_tensor_slices(points()).shuffle(20).batch(4).repeat()
        return shuffled.enumerate().map(lambda index, x: x / tf.cast(index != 13, tf.float32))

    for run_dir in (None, "run"):
        error = divergence(Plain, data, epochs=4, steps_per_epoch=5, run_dir=run_dir)
        assert "from step 10 shows that it began at step 14: the input batch holds" in str(error)
        assert "inf in row 0; 'loss' is" in str(error) and "not quite" not in str(error)


def test_no_hook_or_logger_is_called_twice_and_nothing_is_written():
    calls = []
    parts = {"hooks": [lambda _, epoch: calls.append(epoch.number)], "loggers": [lambda _, step: calls.append(-step)]}
    error = divergence(Line, ones_but(6, np.nan), epochs=3, steps_per_epoch=4, log_every=1, run_dir="run", **parts)
    assert error.step == 7 and len(calls) == len(set(calls)) and calls[:5] == [-1, -2, -3, 1, -4]
    assert checkpoints("run") == [4] and len(stored_history("run")) == 1 and facts("run")["status"] == "diverged"
    log = Path("run/log.txt").read_text()
    assert "Replaying" not in log and str(error) in log


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize(("run_dir", "bad"), [(None, 2), ("run", 6), (None, 6)])
def test_large_state_comes_from_the_checkpoint_or_a_new_step(run_dir, bad, monkeypatch):
    monkeypatch.setattr(anchor, "HELD_BYTES", 20)
    monkeypatch.setattr(anchor, "HELD_BESIDE_A_CHECKPOINT", 0)
    monkeypatch.setattr(anchor, "_bytes", lambda variable: 100 * (variable.dtype.is_floating and variable.shape != []))
    data = [{"x": with_nan(points(2), 0, 0) if each == bad else points(2), "label": floats(1, 1)} for each in range(8)]
    error = divergence(Regression, data, epochs=2, steps_per_epoch=4, log_every=1, run_dir=run_dir)
    if run_dir is None and bad == 6:
        assert error.step is None and "give it a run_dir" in str(error)
    else:
        assert error.step == bad + 1 and "not quite" not in str(error)


def test_a_run_that_was_resumed_within_an_epoch():
    fit(Line, ones_but(6, np.nan), steps=3, run_dir="run")
    message = str(divergence(Line, ones_but(6, np.nan), run_dir="run"))
    assert "from step 3 shows that it began at step 7" in message and "not quite" not in message


def test_a_run_at_a_url(tmp_path):
    pytest.importorskip("fsspec")
    assert divergence(Line, ones_but(6, np.nan), epochs=2, steps_per_epoch=4, run_dir=f"memory:/{tmp_path}").step == 7


@pytest.mark.slow(every_version=True)
def test_float16s_skipped_steps_are_not_the_cause():
    """The first updates overflow, and so do the two just before the NaN begin."""
    data = [floats(100)] * 12 + [floats(2000)] * 2 + [floats(np.nan)] * 55
    error = divergence(line_with(Half.forward), data, precision="mixed_float16")
    assert "skipped 50 updates" in str(error) and "began at step 15: the input batch holds nan" in str(error)


@pytest.mark.slow(every_version=True)
def test_a_statistic_that_a_skipped_step_has_spoilt():
    class Normalising(Regression):
        def __init__(self):
            super().__init__()
            self.model = keras.Sequential([keras.Input([3]), keras.layers.BatchNormalization()])

        def forward(self, x):
            return {"loss": 100 * self.model(x, training=True)}

    data = [points(4)] * 3 + [with_nan(points(4), 2, 0)]
    message = str(divergence(Normalising, data, precision="mixed_float16"))
    assert "step 4: the input batch holds nan in row 2; 'loss' is nan; model/batchnormalization/moving_" in message


class Shuffling(keras.utils.PyDataset):
    """Each order builds on the last. Its fourth epoch begins with a NaN."""

    num_batches = 4

    def __init__(self):
        super().__init__()
        self.order, self.epochs = np.arange(16), 0

    def __getitem__(self, index):
        x = points(16)[self.order[4 * index :][:4]]
        return with_nan(x, 1, 0) if (self.epochs, index) == (3, 2) else x, x[:, :1]

    def on_epoch_end(self):
        self.epochs += 1
        np.random.shuffle(self.order)


@slow
@pytest.mark.parametrize("run_dir", [None, "run"])
def test_fit_with_a_schedule_and_a_source_that_has_moved_on(run_dir):
    model, calls = mlp(1), []
    model.compile("sgd", "mse")
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch, rate: calls.append(epoch) or rate / 2)
    with pytest.raises(stepkit.Diverged, match=r"step 11: the input batch\[0\] holds nan in row 1; 'loss'") as caught:
        stepkit.fit(model, Shuffling(), epochs=5, shuffle=False, callbacks=[schedule], run_dir=run_dir)
    assert calls == [0, 1, 2] and "not quite" not in str(caught.value)


def test_a_replay_that_takes_another_course_says_so():
    class Meddling(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.w.assign_add(1.0)

    with pytest.raises(stepkit.Diverged, match=r"began at step 4.*not quite those of the run"):
        stepkit.train(stepkit.Recipe(Line, ones_but(3, np.nan), callbacks=[Meddling()]))


def test_what_is_assigned_between_epochs_is_not_blamed_on_a_step():
    error = divergence(Line, [floats(1)], hooks=[lambda step, _: step.w.assign(np.nan)])
    assert error.step is None and "a hook, a callback or the evaluation assigned" in str(error)
    spoiling = type("Spoiling", (Line,), {"start_epoch": lambda self, number: self.w.assign([0, np.nan][number - 1])})
    assert "start_epoch or a callback assigned" in str(divergence(spoiling, [floats(1)], epochs=2))


def test_data_that_cannot_be_read_again_keeps_the_first_error():
    error = divergence(Line, iter(ones_but(3, np.nan)), steps=6)
    assert error.step is None and "w is not finite" in str(error) and "can be read only once" in str(error)
    unseeded = stepkit.EachPass(lambda _: [np.random.default_rng().random(2, np.float32), floats(1, np.nan)])
    assert "does not give the same batches again" in str(divergence(Line, unseeded))


@pytest.mark.parametrize(
    ("second_time", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGINT), "cut short by Ctrl-C"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "cut short by SIGTERM"),
        (lambda: 1 / 0, "it raised ZeroDivisionError"),
    ],
)
def test_a_signal_or_a_fault_ends_the_replay_and_keeps_the_first_error(second_time, words):
    actions = iter([lambda: None, second_time])
    error = divergence(Line, lambda: (next(actions)(), ones_but(3, np.nan))[1], run_dir="run")
    assert words in str(error) and "w is not finite" in str(error) and facts("run")["status"] == "diverged"


@pytest.mark.parametrize(
    ("leaf", "row"),
    [
        (lambda: tf.ragged.constant([[[1.0], []], [], [[2.0], [3.0, np.inf]]]), 2),
        (lambda: tf.sparse.from_dense([[0, 1.0], [np.inf, 0]]), 1),
        (lambda: np.array(np.inf, "float16"), None),
        (lambda: np.array([[1], [np.inf]], tf.bfloat16.as_numpy_dtype), 1),
    ],
)
def test_rows_of_every_kind_of_input(leaf, row):
    def spoils(batch):
        parts = tf.nest.flatten(batch[1]["x"], expand_composites=True)
        return not all(np.isfinite(np.asarray(each, float)).all() for each in parts)

    batch = (floats(np.nan, 1), {"text": np.array(["a"]), "none": None, "x": leaf()})
    assert culprit_in(batch, spoils) == ("batch[1]['x']", row, np.inf)


@slow
@pytest.mark.parametrize("options", [{"plan": "xla", "devices": "cpu:2"}, {"plan": "xla"}, {"plan": "graph"}], ids=str)
def test_the_replay_through_looped_micro_batches(options):
    x = points(48)
    x[29, 1] = np.nan
    with pytest.raises(stepkit.Diverged, match="holds nan in row 13") as caught:
        fit(step_with(micro_batches=4), stepkit.Arrays((x, x[:, 0]), 16, shuffle=False), watch=True, **options)
    assert caught.value.step == 2
