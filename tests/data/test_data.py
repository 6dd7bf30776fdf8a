import collections
import itertools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from steps import Line, Recorder, fit, floats

import stepkit
from stepkit import Arrays, EachPass, StepkitError

TEN = np.arange(10, dtype=np.float32)
Dataset = tf.data.Dataset


class Numbers(keras.utils.PyDataset):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.order, self.events = TEN.copy(), []

    def __len__(self):
        return 3

    def __getitem__(self, index):
        self.events.append(index)
        return self.order[4 * index : 4 * index + 4]

    def on_epoch_end(self):
        self.events.append("end")
        np.random.shuffle(self.order)


class Shuffling:
    """Has no length, and fills one buffer again and again."""

    def __iter__(self):
        order, buffer = random.sample(range(10), 10), np.zeros(4, np.float32)
        for start in (0, 4, 8):
            rows = order[start : start + 4]
            buffer[: len(rows)] = rows
            yield buffer[: len(rows)]


def shuffled():
    return Dataset.from_tensor_slices(TEN).shuffle(10)


SOURCES = {
    "arrays": lambda: Arrays(TEN, 4),
    "dataset": lambda: shuffled().batch(4),
    "dataset of unknown length": lambda: shuffled().filter(lambda _: True).batch(4),
    "each pass, a dataset": lambda: EachPass(lambda seed: shuffled().batch(4)),
    "each pass, a generator": lambda: EachPass(
        lambda seed: iter(np.split(np.random.default_rng(seed).permutation(TEN), [4, 8]))
    ),
    "each pass, arrays": lambda: EachPass(lambda seed: Arrays(TEN, 4)),
    "py dataset": Numbers,
    "py dataset in threads": lambda: Numbers(workers=2),
    "iterable": Shuffling,
}


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_each_pass_has_every_example_once_in_a_new_repeatable_order(source):
    run = fit(Recorder, SOURCES[source], epochs=3)
    passes = np.reshape(run.step.seen, (3, 10))
    assert (np.sort(passes) == TEN).all()
    assert len({tuple(each) for each in passes}) == 3
    assert [row["iteration"] for row in run.history] == [3, 6, 9]
    assert fit(Recorder, SOURCES[source], epochs=3, plan="eager").step.seen == run.step.seen
    assert fit(Recorder, SOURCES[source], epochs=3, seed=1).step.seen != run.step.seen


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_a_stream_carries_on_across_epochs(source):
    run = fit(Recorder, SOURCES[source], epochs=3, steps_per_epoch=2)
    assert run.step.seen == fit(Recorder, SOURCES[source], epochs=2).step.seen
    assert [row["iteration"] for row in run.history] == [2, 4, 6]


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_ending_on_the_last_batch_of_a_pass_finishes_the_epoch(source):
    assert [len(fit(Recorder, SOURCES[source], steps=steps).history) for steps in (5, 6)] == [1, 2]


@pytest.mark.parametrize("source", SOURCES)
def test_evaluation_counts_each_example_once(source, devices):
    class Counting(Line):
        def __init__(self):
            super().__init__()
            self.total = keras.metrics.Sum()

        def evaluate(self, x):
            self.total.update_state(x)
            return {"x": x}

    for row in fit(Counting, [floats(1)], eval_data=SOURCES[source], epochs=2, devices=devices).history:
        assert (row["val_x"], row["val_total"]) == (4.5, 45)


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("stop", [3, 4, 8])
def test_a_resume_reaches_the_same_batches(source, stop, capsys):
    fit(Recorder, SOURCES[source], steps=stop, run_dir="run")
    resumed = fit(Recorder, SOURCES[source], epochs=4, run_dir="run")
    assert resumed.step.seen == fit(Recorder, SOURCES[source], epochs=4).step.seen
    out, err = capsys.readouterr()
    assert f"Resuming at step {stop}," in out and "Warning" not in err


@pytest.mark.parametrize("wrap", [lambda make: make, lambda make: EachPass(lambda seed: make())])
def test_augmentation_draws_anew_in_each_pass(wrap):
    data = wrap(lambda: Dataset.from_tensor_slices(TEN).map(lambda x: tf.random.uniform([])).batch(5))
    assert len(set(fit(Recorder, data, epochs=3).step.seen)) == 30


def test_a_dataset_is_built_once_so_that_its_cache_holds():
    reads = []

    def numbers():
        reads.append(1)
        yield from TEN

    data = Dataset.from_generator(numbers, output_signature=tf.TensorSpec([])).cache().batch(4)
    assert fit(Recorder, data, epochs=3).step.seen == TEN.tolist() * 3
    assert len(reads) == 1


def test_on_epoch_end_runs_once_after_each_pass(plan):
    data, validation = Numbers(), Numbers()

    class Evaluating(Recorder):
        def evaluate(self, x):
            return {"x": x}

    fit(Evaluating, data, eval_data=validation, epochs=2, plan=plan, hooks=[lambda *_: data.events.append("hook")])
    assert data.events == [0, 1, 2, "end", "hook"] * 2
    assert validation.events == [0, 1, 2, "end"] * 2


Example = collections.namedtuple("Example", "text parts")


def nested():
    words = np.array(["a", "bb", "ccc", "é", "eeeee"])
    tokens = tf.ragged.constant([[1.0], [2.0, 3.0], [], [4.0, 5.0, 6.0], [7.0]])
    return Example(words, {"tokens": tokens, "pair": (np.arange(5), np.ones((5, 2), bool))})


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [
        lambda: Arrays(nested(), 2),
        lambda: Dataset.from_tensor_slices(nested()).batch(2),
        lambda: list(Dataset.from_tensor_slices(nested()).batch(2)),
    ],
)
def test_nested_string_and_ragged_batches(data, devices, plan):
    class Reading(stepkit.TrainStep):
        def train(self, batch):
            ids, flags = batch.parts["pair"]
            tokens = batch.parts["tokens"]
            paired = tf.reduce_sum(tokens, 1) * tf.cast(ids, tf.float32)
            return {"bytes": tf.strings.length(batch.text), "token": tokens, "flag": flags, "paired": paired}

    fit(Reading, data, steps=2, devices=devices, plan=plan, run_dir="run")
    for row in fit(Reading, data, epochs=2, devices=devices, plan=plan, run_dir="run").history:
        assert [row[name] for name in ("bytes", "token", "flag", "paired")] == [13 / 5, 4, 1, (5 + 45 + 28) / 5]


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("collect", [list, lambda dataset: dataset])
def test_sparse_batches_none_and_scalars(devices, collect):
    class Reading(stepkit.TrainStep):
        def train(self, batch):
            assert batch["absent"] is None
            return {"x": tf.sparse.to_dense(batch["x"]) * batch["factor"]}

    data = Dataset.from_tensor_slices(tf.sparse.from_dense(np.eye(5, dtype=np.float32))).batch(3)
    data = data.map(lambda x: {"x": x, "absent": None, "factor": 10.0})
    for epochs in (1, 2):
        assert fit(Reading, collect(data), devices=devices, epochs=epochs, run_dir="run").history[-1]["x"] == 2


def test_python_lists_are_arrays():
    class Reading(Recorder):
        def view(self, batch):
            assert [leaf.dtype for leaf in batch] == [tf.string, tf.float32]
            return tf.strings.to_number(batch[0]) + batch[1]

    assert fit(Reading, Arrays([["1", "2", "3"], [0.5, 0.5, 0.5]], 2, shuffle=False)).step.seen == [1.5, 2.5, 3.5]


def test_drop_remainder():
    assert fit(Recorder, Arrays(TEN, 4, shuffle=False, drop_remainder=True)).step.seen == list(range(8))


def test_shapes_that_vary_take_few_traces(devices):
    traces, rng = set(), np.random.default_rng(0)
    batches = [rng.normal(size=(rng.integers(2, 6), length, 3)).astype(np.float32) for length in range(1, 30)]

    class Summing(stepkit.TrainStep):
        def train(self, x):
            traces.add(tf.compat.v1.get_default_graph())
            assert x.shape[-1] == 3
            return {"x": x}

    run = fit(Summing, batches, epochs=2, devices=devices)
    assert run.history[1]["x"] == pytest.approx(np.concatenate([each.ravel() for each in batches]).mean(), abs=1e-6)
    assert len(traces) <= 3


@pytest.mark.slow
def test_arrays_over_2_gb_are_not_copied(tmp_path):
    huge = np.lib.format.open_memmap(tmp_path / "huge.npy", "w+", np.uint8, (2600, 2**20))
    huge[-1, -1] = 7

    class Corner(Recorder):
        def view(self, batch):
            return batch[-1, -1]

    data = Arrays(huge, 50, shuffle=False)
    assert np.shares_memory(data.arrays[:1], huge[:1])
    assert fit(Corner, data).step.seen == [0] * 51 + [7]


class Endless(keras.utils.PyDataset):
    num_batches = None

    def __getitem__(self, index):
        return floats(index)


ENDLESS = {
    "repeat": lambda: Dataset.range(10).repeat().batch(1),
    "repeat, then filter": lambda: Dataset.range(10).repeat().filter(lambda _: True).batch(1),
    "each pass": lambda: EachPass(lambda seed: Dataset.counter().batch(1)),
    "py dataset": Endless,
    "generator": lambda: (floats(index) for index in itertools.count()),
}


class Evaluating(Recorder):
    def evaluate(self, x):
        return {"x": x}


@pytest.mark.slow
@pytest.mark.parametrize("source", ENDLESS)
def test_endless_data_needs_a_limit(source):
    with pytest.raises(StepkitError, match=r"endless.*steps_per_epoch"):
        fit(Recorder, ENDLESS[source], epochs=1)
    with pytest.raises(StepkitError, match=r"endless.*eval_steps"):
        fit(Evaluating, [floats(1)], eval_data=ENDLESS[source])
    assert fit(Recorder, ENDLESS[source], steps=3).step.seen == [0, 1, 2]
    options = {"eval_data": ENDLESS[source], "steps_per_epoch": 2, "eval_steps": 3}
    fit(Evaluating, ENDLESS[source], run_dir="run", **options)
    resumed, unbroken = (fit(Evaluating, ENDLESS[source], epochs=2, run_dir=each, **options) for each in ("run", None))
    assert (resumed.step.seen, resumed.history[0]["val_x"]) == ([0, 1, 2, 3], 1)
    assert resumed.history == unbroken.history


def test_an_endless_dataset_that_is_cut_has_an_end():
    assert fit(Recorder, Dataset.counter().filter(lambda x: x > 0).take(2).batch(1)).step.seen == [1, 2]


def reading_one_generator():
    numbers = iter([floats(1)])
    return Dataset.from_generator(lambda: numbers, output_signature=tf.TensorSpec([1]))


class ReadOnce:
    def __init__(self):
        self.batches = iter([floats(1)])

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (list, "no batches"),
        (lambda: shuffled().batch(11, drop_remainder=True), "no batches"),
        (lambda: shuffled().filter(lambda x: x < 0).batch(2).repeat(), "no batches"),
        (lambda: EachPass(lambda seed: []), "no batches"),
        (lambda: Arrays(TEN[:0], 4), "no batches"),
        (lambda: Arrays(TEN, 11, drop_remainder=True), "no batches.*drop_remainder"),
        (lambda: iter([floats(1)]), "spent.*EachPass"),
        (reading_one_generator, "spent.*EachPass"),
        (ReadOnce, "spent.*EachPass"),
        (lambda: Arrays({"x": TEN, "y": TEN[:9]}, 4), "differ in length.*'x': 10, 'y': 9"),
        (lambda: Arrays(TEN, 0), "batch_size is 0"),
        (lambda: Arrays((TEN, 3), 2), "scalar"),
        (lambda: Arrays([[1], [1, 2]], 2), "tf.ragged.constant"),
        (lambda: Arrays(np.array(["a", None]), 2), "cannot become a tensor"),
        (lambda: TEN, "stepkit.Arrays"),
        (lambda: (TEN, TEN), "stepkit.Arrays"),
        (lambda: {"x": TEN}, "stepkit.Arrays"),
        (lambda: "images/", "is a str"),
        (lambda: None, "is None"),
        (lambda: EachPass(lambda seed: None), "EachPass's function returned is None"),
        (lambda: EachPass([TEN]), "takes a seed"),
        (lambda: [TEN, TEN.astype(np.int32)], r"float32\(10,\).*int32\(10,\)"),
        (lambda: stepkit.images("smaple", 4), "no data set named 'smaple'"),
    ],
)
def test_bad_data_gets_the_cause_and_the_fix(data, message):
    with pytest.raises(StepkitError, match=message):
        fit(Recorder, data, epochs=2)


def test_a_generator_that_runs_out_within_an_epoch_is_named():
    with pytest.raises(StepkitError, match="spent"):
        fit(Recorder, lambda: iter([floats(1)] * 3), epochs=2, steps_per_epoch=2)


def test_an_error_in_the_users_data_code_keeps_its_type_and_frames():
    def batches(seed):
        yield floats(1)
        raise FileNotFoundError("cat.png")

    with pytest.raises(FileNotFoundError) as caught:
        fit(Recorder, EachPass(batches))
    assert caught.traceback[-1].name == "batches"


@pytest.mark.parametrize(("split", "count"), [("train", 5000), ("test", 1000)])
def test_the_sample_has_every_class_equally_often(split, count):
    images, labels = stepkit.images("sample", 8, split=split, labels=True).arrays
    assert (images.shape, images.dtype) == ((count, 28, 28, 1), np.uint8)
    assert np.bincount(labels).tolist() == [count // 10] * 10
    assert labels[0] == 9  # Both splits of Fashion-MNIST begin with an ankle boot.
