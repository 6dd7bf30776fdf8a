"""A resume goes straight to its place in the data where the source allows that, and is exact either way."""

import itertools
import random
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from steps import Recorder, fit, floats

import stepkit
from stepkit import EachPass, OwnRows
from stepkit.data.sources.generators import Generators
from stepkit.store.manager import find_checkpoint

Dataset = tf.data.Dataset
LOADED = []
AT_THE_TOP = np.random.default_rng(0)


class Indexed(keras.utils.PyDataset):
    """It shuffles in place, and its batches and its shuffles draw from the same generators."""

    def __init__(self, draw=lambda self: 0.0, **arguments):
        super().__init__(**arguments)
        self.order, self.draw, self.calls = np.arange(5), draw, 0
        self.rng, self.parts = np.random.default_rng(0), {"inner": [random.Random(0), np.random.RandomState(0)]}
        self.noise = keras.layers.GaussianNoise(1.0, seed=1)
        AT_THE_TOP.bit_generator.state = self.rng.bit_generator.state

    def __len__(self):
        return 5

    def __getitem__(self, index):
        LOADED.append(index)
        self.calls += 1
        return floats(self.order[index], self.draw(self))

    def on_epoch_end(self):
        np.random.shuffle(self.order)
        self.rng.shuffle(self.order)


def every_generator(self):
    own = self.rng.random() + sum(each.random() for each in self.parts["inner"]) + AT_THE_TOP.random()
    of_keras = keras.random.uniform([]) + self.noise(tf.zeros([1]), training=True)[0]
    return own + float(of_keras) + np.random.normal() + random.gauss(0, 1)


class Counting:
    """Its iterator holds the place, and the source counts the passes."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return Counter(self.passes)


class Counter:
    def __init__(self, passes):
        self.passes, self.state = passes, {"at": 0}

    def __next__(self):
        if self.state["at"] == 5:
            raise StopIteration
        self.state["at"] += 1
        LOADED.append(self.state["at"])
        return floats(self.passes, self.state["at"], np.random.rand())

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def of_grain(as_loader):
    grain = pytest.importorskip("grain")

    def noisy(x, rng):
        LOADED.append(x)
        return floats(x, rng.random())

    if not as_loader:
        mapped = grain.MapDataset.range(5).seed(1).shuffle().repeat().random_map(noisy)
        return mapped.to_iter_dataset(grain.ReadOptions(0, 0)).batch(1)
    transform = type("Noisy", (grain.transforms.RandomMap,), {"random_map": staticmethod(noisy)})()
    sampler = grain.samplers.IndexSampler(5, shuffle=True, num_epochs=1, seed=1)
    source, options = grain.sources.RangeDataSource(0, 5, 1), grain.ReadOptions(0, 0)
    return grain.DataLoader(data_source=source, sampler=sampler, operations=[transform], read_options=options)


JUMPING = {
    "py dataset": Indexed,
    "py dataset that draws": lambda: Indexed(every_generator),
    "py dataset in processes": lambda: Indexed(lambda _: np.random.rand(), workers=2, use_multiprocessing=True),
    "each pass, indexed": lambda: EachPass(lambda seed: Indexed(lambda _: np.random.rand())),
    "own rows": lambda: OwnRows(Indexed(lambda _: np.random.rand()), lambda rows: rows + np.float32(np.random.rand())),
    "iterator with state": Counting,
    "grain": lambda: of_grain(False),
    "grain's loader": lambda: of_grain(True),
}


def assert_resumes(data, stops, capsys, *, loads=None, step=Recorder, **options):
    """Stops at each, and gives what the resumes said."""
    for steps in stops:
        LOADED.clear()
        run = fit(step, data, steps=steps, run_dir="run", plan="eager", **options)
        assert loads is None or len(LOADED) <= loads + steps - max([0, *(each for each in stops if each < steps)])
    out, err = capsys.readouterr()
    unbroken = fit(step, data, steps=stops[-1], plan="eager", **options)
    assert (run.step.seen, run.history) == (unbroken.step.seen, unbroken.history)
    return out + err


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("source", JUMPING)
def test_a_resume_loads_nothing_that_it_has_trained_on(source, capsys):
    said = assert_resumes(JUMPING[source], [17, 20, 21, 31], capsys, loads=3)
    assert "Replaying" not in said and "Warning" not in said


def test_the_place_is_that_of_the_step_not_of_what_is_loaded_ahead():
    def data():
        return Indexed(lambda self: time.sleep(0.001) or np.random.rand() + self.rng.random())

    whole = fit(Recorder, data, steps=12, run_dir="run", save_every="0.001s", keep=100).step.seen
    _, *later = sorted(Path("run/checkpoints").iterdir())
    for path in later:  # The first call is one step, during which more than the next batch is loaded.
        shutil.rmtree(path)
    assert fit(Recorder, data, steps=12, run_dir="run").step.seen == whole


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("is_ready_made", [False, True])
def test_state_that_is_out_of_sight_is_found_out_and_replayed(is_ready_made, capsys):
    def make():
        return Indexed(lambda self: self.calls + self.rng.random())

    for steps in (17, 31):
        run = fit(Recorder, make() if is_ready_made else make, steps=steps, run_dir="run")
    out, err = capsys.readouterr()
    assert run.step.seen == fit(Recorder, make, steps=31).step.seen
    assert "Replaying 17 batches" in out and "depend on those before them" in out and not err


def test_batches_that_never_repeat_are_not_replayed_in_vain(capsys):
    for steps in (27, 29):
        LOADED.clear()
        run = fit(Recorder, lambda: Indexed(lambda _: np.random.default_rng().random()), steps=steps, run_dir="run")
    assert len(LOADED) == 5 and "not exactly" in capsys.readouterr().err
    assert run.step.seen[::2] == fit(Recorder, Indexed, steps=29).step.seen[::2]


def test_a_pool_of_threads_in_the_source_is_left_alone(capsys):
    def pooled():
        data = Indexed(lambda self: sum(self.pool.map(float, range(4))))
        data.pool = ThreadPoolExecutor(2)
        return data

    assert not [name for name in Generators(pooled()).own if "pool" in name]
    assert "Replaying" not in assert_resumes(pooled, [7, 12], capsys)


def holding_an_iterator():
    data = Indexed(lambda self: next(self.numbers))
    data.numbers = itertools.count()
    return data


def unsavable():
    data = Indexed()
    data.get_state, data.set_state = lambda: {"of": {1}}, print
    return data


def ten():
    return Dataset.range(10, output_type=tf.float32)


def records():
    for shard in range(3):
        with tf.io.TFRecordWriter(f"{shard}.tfrecord") as writer:
            for number in range(4):
                writer.write(f"{shard}{number}".encode())
    files = Dataset.list_files("*.tfrecord")
    mixed = files.interleave(lambda name: tf.data.TFRecordDataset(name).shuffle(2), 2, num_parallel_calls=2)
    return mixed.shuffle(5).map(tf.strings.to_number, num_parallel_calls=2).batch(2).prefetch(1)


SAVED = {
    "shuffle": lambda: ten().shuffle(6).batch(2),
    "shuffle, repeat": lambda: ten().shuffle(10).repeat().batch(3),
    "tfrecord shards": records,
    "shuffles that are not live": lambda: ten().shuffle(9).concatenate(ten().shuffle(3).shuffle(99)).batch(3),
    "a shuffle read twice": lambda: (lambda both: Dataset.zip(both, both))(ten().shuffle(9)).map(tf.subtract).batch(4),
    "rerandomised": lambda: Dataset.sample_from_datasets([ten(), ten()], rerandomize_each_iteration=True).batch(1),
    "cache": lambda: ten().shuffle(10).cache().shuffle(3).batch(2),
    "mixture": lambda: Dataset.sample_from_datasets([ten().repeat(), ten().shuffle(4).repeat()]).batch(2),
    "each pass": lambda: EachPass(lambda seed: ten().shuffle(10, seed).batch(2)),
    "own rows": lambda: OwnRows(ten().shuffle(10).batch(2), lambda rows: 2 * rows),
}


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("source", SAVED)
def test_a_dataset_resumes_from_its_saved_iterator(source, capsys):
    said = assert_resumes(SAVED[source], [16, 21, 22, 38], capsys, prefetch=1 if source == "rerandomised" else None)
    assert "Replaying" not in said and "Warning" not in said


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [None, 1])
def test_a_shuffle_that_was_read_to_its_end_still_gives_the_right_next_order(prefetch, capsys):
    """TensorFlow's saved iterator has then forgotten it."""
    said = assert_resumes(lambda: ten().shuffle(10).batch(4), [*range(3, 11), 20], capsys, prefetch=prefetch)
    assert "Replaying" not in said


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("source", ["tfrecord shards", "a shuffle read twice"])
def test_between_passes_no_buffer_is_saved(source, capsys):
    length = fit(Recorder, SAVED[source], epochs=3, run_dir="run", plan="eager").history[0]["iteration"]
    assert "iterator" not in find_checkpoint(Path("run"))[1].state["data"]["mark"]
    assert "Replaying" not in assert_resumes(SAVED[source], [4 * length, 6 * length], capsys)


REPLAYED = {
    "it has no index": lambda: EachPass(lambda seed: map(floats, range(30))),
    "it holds an iterator": holding_an_iterator,
    "get_state returns, the value['of'] is a set": unsavable,
    "the state of its RandomUniform": lambda: ten().map(lambda x: x + tf.random.uniform([])).batch(2),
    "the state of its .*PyFunc": lambda: Dataset.from_generator(lambda: range(9), tf.float32, []).batch(2),
    "it caches to a file": lambda: ten().cache("cached").shuffle(4).batch(2),
}


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("reason", REPLAYED)
def test_what_cannot_jump_is_replayed_with_the_reason(reason, capsys):
    said = assert_resumes(REPLAYED[reason], [17, 26], capsys)
    assert re.search(f"Replaying 17 batches .* since .*{reason.replace('[', '.')}", said) and "Warning" not in said


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize(
    ("changed", "reason"),
    [(lambda: ten().map(tf.exp).batch(2), "begins otherwise"), (lambda: ten().batch(2).take(5), "does not fit it")],
)
def test_a_dataset_that_has_changed_is_not_given_the_old_iterator(changed, reason, capsys):
    fit(Recorder, lambda: ten().batch(2), steps=7, run_dir="run")
    seen = fit(Recorder, changed, steps=9, run_dir="run").step.seen
    assert reason in capsys.readouterr().out and seen[14:] == fit(Recorder, changed, steps=9).step.seen[14:]


class Evaluating(Recorder):
    def evaluate(self, x):
        return {"x": tf.reduce_sum(x * tf.range(1.0, 3.0))}


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize(
    ("eval_data", "loads"),
    [
        (lambda: Indexed(lambda self: np.random.rand() + self.rng.random()), 8),
        (lambda: ten().shuffle(10).batch(2), None),
        (lambda: Indexed(lambda self: self.calls), None),
    ],
)
def test_evaluation_data_that_shuffles_is_not_read_once_for_each_epoch(eval_data, loads, capsys):
    options = {"step": Evaluating, "eval_data": eval_data, "eval_steps": 2, "steps_per_epoch": 2}
    assert_resumes([floats(1)], [12, 13, 16], capsys, **options)
    LOADED.clear()
    fit(data=[floats(1)], **options, steps=18, run_dir="run")
    assert loads is None or len(LOADED) <= loads


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("source", ["py dataset", "grain"])
def test_fit_jumps_too(source, capsys):
    def trained(epochs, **options):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.01), "mse")
        LOADED.clear()
        stepkit.fit(model, pairs(), epochs=epochs, steps_per_epoch=4, verbose=0, **options)
        return [each.tolist() for each in model.get_weights()]

    def pairs():
        if source == "grain":
            return of_grain(False).map(lambda x: (x[:, :1], x[:, 1:]))
        get = {"__getitem__": lambda self, index: tuple(Indexed.__getitem__(self, index)[:, None, None])}
        return type("Pairs", (Indexed,), get)(lambda _: np.random.rand())

    trained(9, run_dir="run")
    resumed, loads = trained(10, run_dir="run"), len(LOADED)
    assert resumed == trained(10) and loads < 12
