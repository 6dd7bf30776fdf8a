"""Whatever ends a run between two steps saves first, and the run then continues exactly."""

import os
import pty
import shutil
import signal
import sys
from contextlib import closing
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from processes import RECIPES, Cluster, Command
from steps import Line, assert_same_run, checkpoints, ending, facts, fit, floats

from stepkit import Arrays, EachPass, OwnRows, Recipe, StepkitError, load
from stepkit.cli.main import main

DATA = [floats(1, 1)] * 3
LENGTH = 6


class Remembering(Line):
    """Its state shows a batch that is lost or used twice, and a `start_epoch` that is applied twice."""

    def __init__(self):
        super().__init__()
        self.optimizer, self.total = keras.optimizers.SGD(0.1, momentum=0.5), keras.metrics.Sum()

    def start_epoch(self, number):
        self.w.assign_add(1.0)

    def forward(self, x):
        self.total.update_state(x)
        return {"loss": tf.square(self.w - x)}


class Flaky:
    """Batches of which the one after `good` fails. It may fail in place of ending."""

    def __init__(self, good=None, error=ConnectionError):
        self.good, self.error, self.count = good, error, 0

    def check(self):
        if self.count == self.good:
            raise self.error("flaky")

    def load(self, index):
        self.check()
        self.count += 1
        return floats(1, 2) * np.float32(np.sum(index))

    def __iter__(self):
        yield from map(self.load, range(LENGTH))
        self.check()

    def mapped(self):
        load = tf.autograph.experimental.do_not_convert(lambda i: tf.numpy_function(self.load, [i], tf.float32))
        return tf.data.Dataset.range(LENGTH).map(load).map(lambda x: tf.ensure_shape(x, [2]))

    def generated(self):
        return tf.data.Dataset.from_generator(self.__iter__, output_signature=tf.TensorSpec([2]))

    def each_pass(self):
        return EachPass(lambda _: [self.load(index) for index in range(LENGTH)])

    def own_rows(self):
        return OwnRows(Arrays(np.arange(LENGTH), 1, shuffle=False), self.load)

    def iterable(self):
        return self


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


def fail_as_a_worker():
    def log(values, iteration):
        if iteration == 8:
            raise ConnectionError("flaky")

    options = {"epochs": 2, "log_every": 4, "run_dir": "run"}
    for flaky, loggers, saved in ((Flaky(3), [], 3), (Flaky(), [log], 8)):
        with pytest.raises((ConnectionError, StepkitError, tf.errors.OpError), match="flaky"):
            fit(Remembering, flaky.generated, loggers=loggers, **options)
        assert not Path("run").exists() or checkpoints("run")[-1] == saved
    assert_same_run(*(fit(Remembering, Flaky().generated, epochs=2, run_dir=each) for each in ("run", None)))


def test_workers_save_together_after_a_fault_of_the_data_or_a_logger():
    if not shutil.which("unshare") or not (cluster := Cluster()).is_up:
        pytest.skip("needs leave to make a network of its own")
    with closing(cluster):
        for worker in cluster.start(fail_as_a_worker):
            worker.ends_with(0)


def train_on_a_terminal(name, term):
    terminal = os.open(name, os.O_RDWR | os.O_NOCTTY)
    for standard in (1, 2):
        os.dup2(terminal, standard)
    sys.stdout, sys.stderr = (os.fdopen(standard, "w", closefd=False) for standard in (1, 2))
    os.environ["TERM"] = term
    code = main(["train", str(RECIPES / "small.py"), "--epochs", "1000000", "--log-every", "1", "--plan", "graph"])
    print(end="", flush=True)  # As Python does on its way out, where a failure replaces the exit code.
    sys.stderr.flush()
    return code


@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_a_closed_terminal_neither_ends_a_run_nor_changes_its_exit_code(term):
    screen, terminal = pty.openpty()
    command = Command(train_on_a_terminal, os.ttyname(terminal), term, DAWDLE="0.05")
    command.wait_until(lambda: checkpoints("runs/small"))
    for descriptor in (screen, terminal):
        os.close(descriptor)
    seen = checkpoints("runs/small")[-1]
    command.wait_until(lambda: checkpoints("runs/small")[-1] > seen + 6)
    command.send(signal.SIGHUP)
    command.ends_with(75)
    assert facts("runs/small")["status"] == "paused"
    assert f"Paused by SIGHUP at step {checkpoints('runs/small')[-1]}," in Path("runs/small/log.txt").read_text()
