"""Keras callbacks are called as `Model.fit` calls them, and resume exactly."""

import functools
import os
import random
import signal
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks
from keras_models import X, Y, assert_alike, assert_as_fit, classifier, keras_fit, trained_by
from steps import Line, floats

import stepkit

DATA = {"x": X, "y": Y, "batch_size": 8, "validation_data": (X[:9], 1 - Y[:9]), "shuffle": False}
EVENTS = [name for name in vars(callbacks.Callback) if name.startswith("on_") and name[3:8] != "batch"]


def recording(seen):
    def note(name):
        return lambda self, *given, logs=None: seen.append((name, *given, *([] if logs is None else [dict(logs)])))

    return type("Recording", (callbacks.Callback,), {name: note(name) for name in EVENTS})()


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("stride", [1, 2])
def test_the_order_and_the_logs_are_those_of_fit(stride, capsys):
    ours, theirs = lists = [], []
    remaining = iter(lists)
    assert_as_fit(lambda: (classifier(steps_per_execution=stride), {**DATA, "callbacks": [recording(next(remaining))]}))
    assert [each[:-1] for each in ours] == [each[:-1] for each in theirs]
    for own, right in zip(ours, theirs, strict=True):
        assert own[-1] == pytest.approx(right[-1], abs=1e-5) and list(own[-1]) == list(right[-1])
    assert capsys.readouterr().err.count("batch methods of Recording, the host waits") == 1


def built_in():
    return [
        callbacks.SwapEMAWeights(),
        callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        callbacks.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=0.001),
        callbacks.ModelCheckpoint("best-{epoch}.weights.h5", save_best_only=True, save_weights_only=True),
        callbacks.EarlyStopping(patience=4, restore_best_weights=True),
        callbacks.CSVLogger("log.csv"),
        callbacks.TensorBoard("board"),
    ]


def with_built_in(*more, **arguments):
    optimizer = keras.optimizers.SGD(0.5, use_ema=True, ema_momentum=0.5)
    return classifier(optimizer), {**DATA, "epochs": 9, "callbacks": [*built_in(), *more], **arguments}


@pytest.mark.slow(every_version=True)
def test_the_built_in_ones_do_as_under_fit_and_make_nobody_wait(capsys):
    (_, history), _ = assert_as_fit(with_built_in)
    assert history.epoch == [0, 1, 2, 3, 4] and "Warning" not in capsys.readouterr().err


class Diary(callbacks.Callback):
    """It never calls super().__init__(), and all that it keeps reaches the weights."""

    def __init__(self, fails_in=None):
        self.fails_in, self.count, self.words, self.total = fails_in, 0, "", np.zeros(2)
        self.own, self.seen, self.seeds = np.random.default_rng(1), set(), keras.random.SeedGenerator(3)

    def on_epoch_end(self, epoch, logs):
        self.count, self.words = self.count + 1, self.words + "x"
        self.seen.add(epoch)
        draws = (
            self.own.random(),
            np.random.rand(),
            random.random(),
            tf.random.normal([]),
            keras.random.normal([], seed=self.seeds),
        )
        self.total += float(sum(draws))
        logs["diary"] = self.total[0] + self.count + len(self.words) + len(self.seen)
        self.model.weights[1].assign_add([logs["diary"] / 1000, 0])
        if epoch == self.fails_in:
            raise ConnectionError


def files():
    return Path("log.csv").read_text(), sorted(each.name for each in Path().glob("best-*"))


@pytest.mark.slow(every_version=True)
def test_all_of_it_resumes_exactly(tmp_path, monkeypatch, capsys):
    def run(fails_in=None, **options):
        return trained_by(stepkit.fit, lambda: with_built_in(Diary(fails_in), shuffle=True, **options))

    unbroken, right = run(), files()
    (tmp_path / "again").mkdir()
    monkeypatch.chdir("again")
    run(run_dir="run", steps=4)
    with pytest.raises(ConnectionError):
        run(3, run_dir="run")
    for _ in range(2):  # The second start finds the run stopped, and still ends with the best weights.
        assert_alike(run(run_dir="run"), unbroken, tolerance=0)
        assert files() == right
    assert "Warning" not in capsys.readouterr().err


def test_what_cannot_be_saved_is_named(capsys):
    diary = Diary()
    diary.lock, diary.format = threading.Lock(), str
    stepkit.fit(classifier(), X, Y, callbacks=[diary], run_dir="run")
    (warning,) = capsys.readouterr().err.splitlines()
    assert "Diary.lock is a lock, which cannot be saved" in warning


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize(("number", "error"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_script_with_two_stages_resumes_in_the_right_one(number, error):
    class Killing(callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            if int(self.model.optimizer.iterations) in kills:
                os.kill(os.getpid(), number)

    def script(model, folder=None, **arguments):
        stepkit.fit(model, **arguments, callbacks=[Killing()], run_dir=folder and f"{folder}/first")
        return stepkit.fit(model, **arguments, callbacks=[Killing()], run_dir=folder and f"{folder}/second")

    def run(folder):
        return trained_by(
            script, lambda: (classifier("adam", 0.3), {"x": X, "y": Y, "batch_size": 8, "folder": folder})
        )

    kills = [2, 8]
    for _ in kills:
        with pytest.raises(error):
            run("runs")
    resumed, kills = run("runs"), []
    assert_alike(resumed, run(None), tolerance=0)


def test_the_next_stage_waits_for_one_that_ran_out_of_time():
    model = classifier()
    stepkit.fit(model, X, Y, epochs=10**6, max_time=0.01, run_dir="first")
    with pytest.raises(SystemExit, match="75"):
        stepkit.fit(model, X, Y, run_dir="second")
    assert not Path("second").exists()


@pytest.mark.slow(every_version=True)
def test_initial_epoch_continues_a_run_in_its_folder():
    def in_two_calls(fit, model, **arguments):
        fit(model, **arguments)
        return fit(model, **{**arguments, "epochs": 4, "initial_epoch": 2})

    ours, theirs = (
        functools.partial(in_two_calls, each) for each in (functools.partial(stepkit.fit, run_dir="run"), keras_fit)
    )
    assert_alike(*(trained_by(each, lambda: (classifier(), DATA)) for each in (ours, theirs)))


@pytest.mark.slow(every_version=True)
def test_a_batch_callback_stops_within_the_epoch():
    class Stopping(callbacks.Callback):
        def on_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 1

    assert_as_fit(lambda: (classifier(), {**DATA, "callbacks": [Stopping()]}))


@pytest.mark.slow(every_version=True)
def test_terminate_on_nan_ends_it_in_place_of_an_error():
    with pytest.raises(stepkit.Diverged):
        stepkit.fit(classifier(), X * np.nan, Y)
    history = stepkit.fit(classifier(), X * np.nan, Y, epochs=3, callbacks=[callbacks.TerminateOnNaN()])
    assert history.epoch == [0] and np.isnan(history.history["loss"][0])


@pytest.mark.slow(every_version=True)
def test_backup_and_restore_goes_on_at_its_epoch():
    def run(fit):
        def make(fails_in):
            failing = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (epoch != fails_in))
            return classifier(), {**DATA, "epochs": 3, "callbacks": [callbacks.BackupAndRestore("backup"), failing]}

        with pytest.raises(ZeroDivisionError):
            trained_by(fit, lambda: make(1))
        return trained_by(fit, lambda: make(None))

    assert_alike(run(stepkit.fit), run(keras_fit))


@pytest.mark.slow(every_version=True)
def test_an_attribute_that_a_callback_sets_counts_as_under_fit(capsys):
    def make():
        model = classifier()
        model.scale, compute_loss = 1.0, model.compute_loss
        model.compute_loss = lambda *given, **named: model.scale * compute_loss(*given, **named)
        annealing = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: setattr(model, "scale", epoch + 2.0))
        return model, {"x": X, "y": Y, "shuffle": False, "callbacks": [annealing]}

    trained_by(functools.partial(stepkit.fit, run_dir="run", steps=1), make)
    assert_as_fit(make, run_dir="run")
    assert "A callback has set scale. As in Model.fit, the traced step does not see that" in capsys.readouterr().err


def test_a_recipe_takes_callbacks_for_any_step():
    parts = [callbacks.LearningRateScheduler(lambda epoch: 1 / 2**epoch), callbacks.EarlyStopping("loss", 9, 1)]
    run = stepkit.train(stepkit.Recipe(Line, [floats(1)], callbacks=parts), epochs=9)
    assert (run.status, run.step.w.numpy(), run.history[-1]["learning_rate"]) == ("stopped", -1.5, 0.5)
