"""Whatever ends a run between two steps saves first, and the run then continues exactly."""

import os
import signal
from pathlib import Path

import pytest
import tensorflow as tf
from flaky import Flaky, Remembering
from steps import Line, checkpoints, ending, fit, floats

from stepkit import Recipe, StepkitError, load

DATA = [floats(1, 1)] * 3


@pytest.mark.parametrize(
    ("source", "good", "error", "options"),
    [
        (Flaky.iterable, 10, ConnectionError, {}),
        (Flaky.iterable, 6, SystemExit, {"log_every": 3}),
        (Flaky.iterable, 3, KeyboardInterrupt, {"plan": "eager", "log_every": 3}),
        (Flaky.each_pass, 6, ConnectionError, {}),
        (Flaky.each_pass, 6, ConnectionError, {"steps_per_epoch": 4}),
        (Flaky.own_rows, 4, ConnectionError, {"save_every": 4}),
        (Flaky.mapped, 10, ConnectionError, {"devices": "cpu:2"}),
        (Flaky.mapped, 6, ConnectionError, {"plan": "xla"}),
        (Flaky.mapped, 4, ConnectionError, {"plan": "eager"}),
        (Flaky.generated, 6, ConnectionError, {"log_every": 2}),
    ],
)
def test_a_source_that_raises(source, good, error, options, capsys):
    options = {"epochs": 2, "plan": "graph", "keep": 1, **options}
    with pytest.raises((error, tf.errors.OpError), match="flaky"):
        fit(Remembering, source(Flaky(good, error)), run_dir="run", **options)
    assert checkpoints("run") == [good]
    for run_dir in ("run", "unbroken"):
        fit(Remembering, source(Flaky()), run_dir=run_dir, **options)
    assert ending("run") == ending("unbroken") and "Warning" not in capsys.readouterr().err


def test_a_fault_of_the_data_does_not_cut_a_slow_step_short():
    class Slow(Line):
        def train(self, x):
            work = tf.linalg.inv(tf.eye(300) * (1 + x))
            return super().train(tf.round(1 / work[0, :1]) - x)

    data = tf.data.Dataset.range(20).map(lambda i: tf.debugging.check_numerics(1 / float(abs(i - 9)), "flaky"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="flaky"):
        fit(Slow, data.map(lambda x: x * 0), plan="graph", run_dir="run")
    assert checkpoints("run") == [9] and load("run", recipe=Recipe(Slow, data)).w.numpy() == -9


@pytest.mark.parametrize("wrap", [list, tf.data.Dataset.from_tensor_slices])
def test_a_fault_inside_a_step_saves_no_half_made_update(wrap):
    class Failing(Line):
        def train(self, x):
            logs = super().train(x)
            return {**logs, "after": tf.debugging.check_numerics(1 / (self.w + 5), "midway")}

    with pytest.raises(tf.errors.InvalidArgumentError, match="midway"):
        fit(Failing, wrap(DATA), epochs=2, plan="graph", run_dir="run")
    assert checkpoints("run") == [3]


@pytest.mark.parametrize(
    ("where", "error", "saved"),
    [
        ("logger at 4", ConnectionError, 4),
        ("logger at 4", SystemExit, 4),
        ("logger at 3", KeyboardInterrupt, 3),
        ("hook", SystemExit, 3),
        ("start_epoch", ConnectionError, 3),
    ],
)
def test_the_users_code_raises_between_two_steps(where, error, saved):
    def train(run_dir, failing=None):
        def meet(place):
            if place == failing:
                raise error

        class Starting(Remembering):
            def start_epoch(self, number):
                super().start_epoch(number)
                meet("start_epoch" if number == 2 else "")

        hooks = [lambda step, _: step.w.assign_add(1.0), lambda *_: meet("hook")]
        loggers = [lambda _, iteration: meet(f"logger at {iteration}")]
        fit(Starting, DATA, epochs=2, log_every=2, keep=1, hooks=hooks, loggers=loggers, run_dir=run_dir)

    with pytest.raises(error):
        train("run", where)
    assert checkpoints("run") == [saved]
    for run_dir in ("run", "unbroken"):
        train(run_dir)
    assert ending("run") == ending("unbroken")


def test_records_that_cannot_be_written_cost_no_training():
    def block(values, iteration):
        Path("run/log.txt").unlink()
        Path("run/log.txt").mkdir()

    with pytest.raises(StepkitError, match=r"Is a directory \(log\.txt\)"):
        fit(Line, DATA, log_every=1, loggers=[block], run_dir="run")
    assert checkpoints("run") == [2]


@pytest.mark.parametrize(("handler", "status"), [(signal.SIG_DFL, "paused"), (signal.SIG_IGN, "finished")])
def test_a_hang_up_pauses_unless_it_is_ignored(handler, status):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        run = fit(Line, DATA, log_every=2, loggers=[lambda *_: os.kill(os.getpid(), signal.SIGHUP)], run_dir="run")
    finally:
        signal.signal(signal.SIGHUP, before)
    assert (run.status, checkpoints("run")) == (status, [2 if status == "paused" else 3])
