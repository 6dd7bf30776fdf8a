"""Batches are loaded while steps run: in bounded memory, and with the bits that loading in turn gives."""

import gc
import multiprocessing
import os
import random
import re
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from steps import Recorder, checkpoints, fit, floats

import stepkit
from stepkit import Arrays, EachPass, OwnRows
from stepkit.data.batches import StackedFeed, spec_of, staged

Dataset = tf.data.Dataset


class Slow(keras.utils.PyDataset):
    """Slow enough to be worth a second thread."""

    def __init__(self, load=floats, length=24, **arguments):
        super().__init__(**arguments)
        self.load, self.length = load, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(0.001)
        return self.load(index)


def calling(function):
    """A step that calls `function(number of the step)` each time."""

    class Calling(Recorder):
        def view(self, batch):
            tf.numpy_function(lambda number: (function(int(number)) and None) or [], [self.iteration], [])
            return tf.reshape(batch, [-1])[:1]

    return Calling


def generated(load):
    return map(Slow(load).__getitem__, range(24))


OVERLAPPED = {
    "py dataset": Slow,
    "generator": lambda load: EachPass(lambda seed: generated(load)),
    "own rows": lambda load: OwnRows(Arrays(np.arange(24), 1, shuffle=False), lambda rows: Slow(load)[int(rows[0])]),
    "dataset": lambda load: Dataset.from_generator(lambda: generated(load), output_signature=tf.TensorSpec([1])),
}


@pytest.mark.parametrize("source", OVERLAPPED)
def test_a_batch_is_loaded_during_an_earlier_step(source):
    """Each waits for the other, which loading in turn could never satisfy."""
    in_step, in_load, met = threading.Event(), threading.Event(), []

    def load(index):
        if index == 3:
            in_load.set()
            met.append(in_step.wait(5))
        return floats(index)

    def step(number):
        if number in (1, 2):
            in_step.set()
            met.append(number == 1 or in_load.wait(5))

    assert fit(calling(step), OVERLAPPED[source](load), steps=6).step.seen == list(range(6))
    assert met == [True] * 3


def noisy(index):
    return floats(index, np.random.rand(), random.random())


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("plan", ["graph", "xla"])
def test_the_bits_are_those_of_loading_in_turn_whoever_else_draws(plan):
    class Keeping(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.total = tf.Variable(tf.zeros([3]))

        def train(self, batch):
            self.total.assign(0.9 * self.total + batch)

    def draw(*_):
        np.random.rand(), random.random()

    options = {"steps": 60, "plan": plan, "log_every": 7, "loggers": [draw]}
    totals = [fit(Keeping, Slow(noisy), prefetch=each, **options).step.total.numpy().tolist() for each in (None, 3, 0)]
    assert totals[0] == totals[1] == totals[2]


def test_a_step_that_draws_from_python_is_not_overlapped():
    threads = set()
    step = calling(lambda _: threads.add(np.random.rand()))
    ahead, in_turn = (fit(step, Slow(lambda index: floats(np.random.rand())), prefetch=each) for each in (None, 0))
    assert ahead.step.seen == in_turn.step.seen and len(threads) == 24


def test_a_source_stays_in_the_thread_that_made_it():
    database = sqlite3.connect(":memory:")
    data = Slow(lambda index: floats(*database.execute("select ?", [index]).fetchone()))
    assert fit(Recorder, data).step.seen == list(range(24))


def test_a_hook_that_changes_the_source_is_one_batch_late_at_most():
    level = [0]
    data = Slow(lambda index: floats(level[0]), length=100)
    run = fit(Recorder, data, epochs=3, steps_per_epoch=20, hooks=[lambda _, epoch: level.insert(0, epoch.number)])
    assert run.step.seen == [0] * 21 + [1] * 20 + [2] * 19


def test_on_epoch_end_sees_every_step_of_its_pass():
    done, seen = [], []
    data = Slow()
    data.on_epoch_end = lambda: seen.append(len(done))
    fit(calling(lambda number: (time.sleep(0.003), done.append(number))), data, epochs=2)
    assert seen == [24, 48]


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize(("prefetch", "size", "most"), [(1, 1, 1), (4, 1, 4), (None, 2**22, 7)])
def test_what_is_loaded_ahead_is_bounded(prefetch, size, most):
    loaded, leads = [], []
    data = Slow(lambda index: loaded.append(index) or np.zeros(size, np.float32), length=40)
    fit(calling(lambda number: (time.sleep(0.02), leads.append(loaded[-1] - number))), data, prefetch=prefetch)
    assert 1 <= max(leads) <= most


def test_a_fault_waits_for_the_steps_before_it():
    def load(index):
        return floats(1 / (17 - index))

    with pytest.raises(ZeroDivisionError):
        fit(calling(lambda _: time.sleep(0.005)), Slow(load), run_dir="run")
    assert checkpoints("run") == [17]


def test_a_fault_in_a_step_stops_those_that_were_queued():
    done = []
    with pytest.raises(tf.errors.OpError, match="ZeroDivisionError"):
        fit(calling(lambda number: done.append(number) or 1 / (9 - number)), Slow(), run_dir="run")
    assert done == list(range(10)) and checkpoints("run") == []


def test_staging_copies_numbers_to_the_device_and_leaves_text():
    batch = (floats(1), np.array(["a"]), np.array([2], np.int32))
    feed = staged(StackedFeed(spec_of(batch), [each[None] for each in batch], 1), "/cpu:1")
    assert [each.device[-5:] for each in feed.stacks] == ["CPU:1", "CPU:0", "CPU:0"]


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("source", ["py dataset", "dataset"])
def test_the_display_says_how_long_the_step_waits(source, capsys):
    fit(Recorder, OVERLAPPED[source](lambda index: time.sleep(0.02) or floats(index)))
    assert int(re.search(r"steps/s, (\d+)% waiting on input\)", capsys.readouterr().out)[1]) > 30


def test_it_says_nothing_of_input_that_is_ready(capsys):
    fit(calling(lambda _: time.sleep(0.05)), [floats(1)] * 10)
    assert "waiting" not in capsys.readouterr().out


class Forked(Slow):
    def __init__(self, workers, load=noisy):
        super().__init__(load, 6, workers=workers, use_multiprocessing=True)
        self.rng, self.passes = np.random.default_rng(0), 0

    def __getitem__(self, index):
        return np.append(super().__getitem__(index), floats(self.rng.random(), self.passes, os.getpid()))

    def on_epoch_end(self):
        self.passes += 1


def test_processes_load_in_order_with_draws_that_are_distinct_and_repeat():
    two, three = (np.reshape(fit(Recorder, Forked(workers), epochs=2).step.seen, (12, 6)) for workers in (2, 3))
    assert two[:, 0].tolist() == list(range(6)) * 2 and two[:, 4].tolist() == [0] * 6 + [1] * 6
    assert len(set(two[:, 1:4].ravel())) == 36 and (two[:, :5] == three[:, :5]).all()
    assert len(set(three[:6, 5])) == 3 and os.getpid() not in three[:, 5]
    assert not [pid for pid in set(three[:, 5]) if os.path.exists(f"/proc/{int(pid)}")]  # noqa: PTH110


def test_no_process_outlives_a_run_that_ends_within_a_pass():
    gc.disable()
    try:
        fit(Recorder, Forked(2), steps=2)
        assert "ForkProcess" not in str(multiprocessing.active_children())
    finally:
        gc.enable()


def test_a_process_that_fails_or_dies_is_named():
    with pytest.raises(ZeroDivisionError) as caught:
        fit(Recorder, Forked(2, lambda index: floats(1 / (3 - index))))
    assert "1 / (3 - index)" in caught.value.__notes__[0]
    with pytest.raises(stepkit.RunFailed, match=r"loading batch 3 has ended with code -9.*workers"):
        fit(Recorder, Forked(2, lambda index: os.kill(os.getpid(), signal.SIGKILL) if index == 3 else floats(1)))


def test_processes_outlast_a_signal_to_the_whole_job():
    data = Forked(2, lambda index: os.kill(os.getpid(), signal.SIGTERM) or floats(index))
    assert fit(Recorder, data).step.seen[::4] == list(range(6))


def test_arrays_and_own_rows_can_be_looked_at():
    arrays = Arrays({"x": np.arange(5)}, 2)
    seen = [batch["x"].tolist() for batch in arrays]
    assert sorted(sum(seen, [])) == list(range(5)) and list(map(len, seen)) == [2, 2, 1]  # noqa: RUF017
    assert [each.tolist() for each in OwnRows(arrays, lambda rows: rows["x"] * 0)] == [[0, 0], [0, 0], [0]]
    assert next(iter(stepkit.images("sample", 8))).shape == (8, 28, 28, 1)


@pytest.mark.slow
def test_python_exits_while_processes_are_in_the_middle_of_a_pass():
    program = """
import keras, numpy, stepkit
class Endless(keras.utils.PyDataset):
    num_batches = None
    def __getitem__(self, index):
        return numpy.zeros(1)
batches = stepkit.endless(Endless(workers=2, use_multiprocessing=True), 0)
next(batches)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0
