"""`micro_batches="auto"`: the search, the memory that it may use, and what a run keeps of it."""

import math
import resource
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from keras import layers
from processes import Command
from steps import Line, assert_same_run, facts, fit, floats, points

import stepkit
from stepkit.driver.fitting import host_memory, search


@pytest.mark.parametrize(("largest", "fewest"), [(100, 1), (50, 2), (34, 3), (9, 12), (1, 100), (0, None)])
def test_where_memory_is_refused_it_finds_the_fewest(largest, fewest):
    assert search.by_running_out(100, lambda count: 0.0 if math.ceil(100 / count) <= largest else math.inf) == fewest


@pytest.mark.parametrize("fixed", [0.001, 0.3, 0.7])
@pytest.mark.parametrize("for_a_row", [1e-6, 0.0011, 0.013, 0.11])
def test_where_memory_kills_it_finds_the_fewest_and_never_takes_too_much(fixed, for_a_row):
    def share(count):
        return fixed + for_a_row * math.ceil(1000 / count)

    tried = []
    found = search.by_measuring(1000, lambda count: tried.append(count) or share(count))
    assert found == next(count for count in range(1, 1001) if share(count) <= search.BUDGET)
    assert max(map(share, tried)) < 1 and len(tried) <= 12


def test_pieces_that_are_too_small_for_the_step_are_passed_over():
    assert search.by_measuring(64, lambda count: None if count > 16 else 0.05 * math.ceil(64 / count)) == 4
    assert search.by_measuring(64, lambda count: None) == 1
    assert search.by_measuring(64, lambda count: 0.9) is None


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", {"memory.max": "max"}, 8192),
        (
            "0::/job/task",
            {"job/memory.max": 5000, "job/memory.current": 3000, "job/memory.stat": "inactive_file 500"}
            | {"job/task/memory.max": 9000, "job/task/memory.current": 100},
            2500,
        ),
        ("4:memory:/outside", {"memory/memory.limit_in_bytes": 4000, "memory/memory.usage_in_bytes": 1000}, 3000),
    ],
)
def test_free_memory_is_the_least_that_the_machine_and_each_cgroup_leave(tmp_path, membership, files, free):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/meminfo": "MemAvailable:  8 kB", "proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory.free_bytes(tmp_path) == free


class Greedy(stepkit.TrainStep):
    """It asks for more memory than any machine has, for a piece of more than `most` rows."""

    def __init__(self, micro_batches="auto", most=3):
        super().__init__()
        self.model = keras.Sequential([layers.Dense(2), layers.BatchNormalization(), layers.Dropout(0.5)])
        self.optimizer, self.seen = keras.optimizers.Adam(0.1), keras.metrics.Sum()
        self.micro_batches, self.most = micro_batches, tf.constant(most, tf.int64)

    def train(self, x):
        return stepkit.minimize(
            self.forward, x, {"loss": (self.model, self.optimizer)}, micro_batches=self.micro_batches
        )

    def forward(self, x):
        self.seen.update_state(x)
        size = 1 + 2**50 * tf.cast(tf.math.count_nonzero(x[:, 0]) > self.most, tf.int64)
        return {"loss": tf.square(self.model(x, training=True) - tf.reduce_sum(tf.fill(size[None], 1.0)))}


@pytest.mark.slow
def test_trials_leave_no_trace_and_a_resume_keeps_their_result(monkeypatch, capsys):
    monkeypatch.setattr(host_memory, "is_measurable", lambda: False)  # As on a GPU.
    data = stepkit.Arrays(points(16), 8)
    fit(Greedy, data, steps=3, run_dir="run")
    assert facts("run")["micro_batches"] == 3 and "'auto' is 3: the fewest that fit" in capsys.readouterr().out
    resumed = fit(lambda: Greedy(most=8), data, steps=6, run_dir="run")
    assert "'auto' is 3, as before" in (said := capsys.readouterr().out) and "Trying" not in said
    assert_same_run(resumed, fit(lambda: Greedy(3), data, steps=6))


class AutoLine(Line):
    def train(self, x):
        return stepkit.minimize(self.forward, x, {"loss": (self.w, self.optimizer)}, micro_batches="auto")

    def forward(self, x):
        return {"loss": stepkit.share(stepkit.gather(self.w * x))}


def test_a_step_that_fits_is_not_split(devices):
    assert fit(AutoLine, [floats(1, 2, 3)], devices=devices, run_dir="run").step.w.numpy() == pytest.approx(-2)
    assert facts("run")["micro_batches"] == 1


def test_the_eager_plan_says_that_it_makes_no_trials(capsys):
    assert fit(AutoLine, [floats(1, 3)], plan="eager").step.w.numpy() == -2
    assert "gets no trials" in capsys.readouterr().err


def test_it_is_settled_again_when_more_is_trained(capsys):
    class Thawing(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.model = keras.Sequential([keras.Input([3]), layers.Dense(1), layers.Dense(1)])
            self.optimizer = keras.optimizers.SGD()

        def start_epoch(self, number):
            self.model.layers[0].trainable = number >= 3

        def train(self, x):
            forward = lambda x: {"loss": self.model(x)}  # noqa: E731
            return stepkit.minimize(forward, x, {"loss": (self.model, self.optimizer)}, micro_batches="auto")

    fit(Thawing, [points(2)], epochs=4)
    assert capsys.readouterr().out.count("the fewest that fit") == 2


class Heavy(AutoLine):
    """Its backward pass needs 64 MB of activations a row."""

    def forward(self, x):
        y = (self.w + x)[:, None] * tf.ones([2**20])
        for _ in range(16):
            y = tf.tanh(y)
        return {"loss": tf.reduce_mean(y, 1)}


def train_within_a_limit():
    fit(Line, [floats(1)])  # Starts the threads, each of which reserves addresses.
    limit = psutil.Process().memory_info().vms + 1200 * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    assert fit(Heavy, [np.zeros(32, np.float32)], run_dir="run").step.w.numpy() == pytest.approx(-1)


@pytest.mark.slow
@pytest.mark.skipif(not host_memory.is_measurable(), reason="needs Linux's /proc")
def test_a_step_that_needs_more_than_the_process_may_have_is_split():
    Command(train_within_a_limit).ends_with(0)
    assert 2 <= facts("run")["micro_batches"] < 32


def train_as_a_worker(index):
    host_memory.is_measurable = lambda: False
    run = fit(lambda: Greedy(most=4 - 2 * index), [points(8)], run_dir="run")
    Path("weights").write_bytes(run.step.model.get_weights()[0].tobytes())


@pytest.mark.slow
def test_workers_take_the_number_of_the_one_that_has_least_memory(cluster):
    for worker in [cluster.worker(index, train_as_a_worker, index) for index in range(2)]:
        worker.ends_with(0)
    assert facts("run")["micro_batches"] == 2
    assert Path("weights").read_bytes() == Path("elsewhere/weights").read_bytes()
