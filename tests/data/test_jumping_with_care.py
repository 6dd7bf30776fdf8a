"""Sources for which a plain jump would fail or go wrong in silence."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.legacy.preprocessing.image import ImageDataGenerator
from steps import Recorder, fit, floats

import stepkit

SHARED = np.random.default_rng(0)


class Evaluating(Recorder):
    def evaluate(self, x):
        return {"x": tf.reduce_sum(x * tf.range(1.0, 3.0))}


class Plain(keras.utils.PyDataset):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.order, self.calls, self.tally, self.epoch = np.arange(5), 0, 0, 0

    def __len__(self):
        return 5

    def __getitem__(self, index):
        self.tally += 1
        return floats(self.order[index], self.extra(index))

    def extra(self, index):
        return np.random.rand()

    def on_epoch_end(self):
        np.random.shuffle(self.order)
        self.epoch += 1


class Curriculum(Plain):
    def extra(self, index):
        self.calls += 1
        return self.calls > 20


class Reseeding(Plain):
    def on_epoch_begin(self):
        self.rng = np.random.default_rng(self.epoch)

    def extra(self, index):
        return self.rng.random()

    def on_epoch_end(self):
        self.rng.shuffle(self.order)
        self.epoch += 1


class Walking:
    at = epoch = 0

    def __iter__(self):
        while self.at < 5:
            self.at += 1
            yield floats(self.at, self.epoch)
        self.at, self.epoch = 0, self.epoch + 1

    def get_state(self):
        return self.at, self.epoch

    def set_state(self, state):
        self.at, self.epoch = state


class Drawing(Plain):
    def extra(self, index):
        return SHARED.random()


class Shuffling(Plain):
    def on_epoch_end(self):
        SHARED.shuffle(self.order)


def resumed(data, capsys, stops=(7, 10, 28), **options):
    """Whether it was exact, and what it said."""

    def run(**more):
        SHARED.bit_generator.state = np.random.default_rng(0).bit_generator.state
        result = fit(Evaluating, data, plan="eager", **options, **more)
        return result.step.seen, result.history

    *_, last = (run(steps=steps, run_dir="run") for steps in stops)
    said = "".join(capsys.readouterr())
    return last == run(steps=stops[-1]), said


JUMPING = {
    "a counter that tells later": (Curriculum, {}),
    "a counter, in turn": (Curriculum, {"prefetch": 0}),
    "a new generator for each pass": (Reseeding, {}),
    "between passes, in turn": (Plain, {"prefetch": 0}),
    "a state that the end resets, in turn": (Walking, {"prefetch": 0}),
    "a hook shares a generator": (Drawing, {"hooks": [lambda *_: SHARED.random() and None]}),
    "evaluation data can reach it": (Drawing, {"eval_data": Plain, "stops": (12, 18)}),
    "only evaluation data draws": (Plain, {"eval_data": Drawing}),
    "both shuffle with it": (Shuffling, {"eval_data": Shuffling}),
}


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("case", JUMPING)
def test_the_jump_is_exact(case, capsys):
    is_exact, said = resumed(JUMPING[case][0], capsys, **JUMPING[case][1])
    assert is_exact and "Replaying" not in said and "Warning" not in said


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("data", [Curriculum, Walking])
def test_prefetch_may_change_between_starts(data, capsys):
    for steps, prefetch in ((5, 0), (7, None), (10, 2), (13, 0), (15, 0), (23, None)):
        run = fit(Recorder, data, steps=steps, prefetch=prefetch, run_dir="run", plan="eager")
    said, whole = "".join(capsys.readouterr()), fit(Recorder, data, steps=23, plan="eager")
    assert (run.step.seen, run.history) == (whole.step.seen, whole.history)
    assert "Replaying" not in said and "Warning" not in said


def test_a_mere_tally_tells_what_was_loaded():
    for steps in (17, 19):
        fit(Recorder, data := Plain(), steps=steps, run_dir="run", plan="eager")
    assert data.tally == 3


def test_one_generator_for_the_batches_of_both_is_warned_of(capsys):
    assert "draw from one random generator" in resumed(Drawing, capsys, (7, 8), eval_data=Drawing)[1]


class Preparing(Plain):
    def extra(self, index):
        self.buffer = np.random.rand(5) if index == 0 else self.buffer
        return self.buffer[index]


class Refusing(Walking):
    def get_state(self):
        raise NotImplementedError


def of_grain():
    grain = pytest.importorskip("grain")
    source = type(f"Unnamed{np.random.default_rng().integers(2**60)}", (), {"__len__": lambda _: 5})
    source.__getitem__ = lambda _, index: floats(index)
    sampler = grain.samplers.IndexSampler(5, shuffle=True, num_epochs=1, seed=1)
    return grain.DataLoader(data_source=source(), sampler=sampler, read_options=grain.ReadOptions(0, 0))


def shuffled():
    return tf.data.Dataset.range(10, output_type=tf.float32).shuffle(10).batch(4)


def captured():
    inner = shuffled()
    return tf.data.Dataset.range(2).flat_map(lambda _: inner)


def as_elements():
    return tf.data.Dataset.from_tensor_slices([shuffled(), shuffled()]).interleave(lambda each: each, 2)


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (Preparing, "skipping them raises AttributeError"),
        (Refusing, "its get_state raises NotImplementedError"),
        (of_grain, "DataSource in checkpoint does not match"),
        (captured, "built outside its flat_map"),
        (as_elements, "built outside its flat_map"),
    ],
)
def test_it_is_replayed_instead(data, reason, capsys):
    is_exact, said = resumed(data, capsys, (7, 16))
    assert is_exact and reason in said and "Warning" not in said


def flow():
    x = np.arange(40, dtype=np.float32).reshape(10, 2, 2, 1) / 40
    return ImageDataGenerator(horizontal_flip=True).flow(x, x[:, 0, 0], 2, seed=1)


class Wrapping(Plain):
    def __init__(self):
        super().__init__()
        self.inner = flow()

    def __getitem__(self, index):
        return next(self.inner)


class Logging(Plain):
    def __init__(self):
        super().__init__()
        self.log = []

    def __getitem__(self, index):
        self.log.append(index)
        return np.full((1, 2, 2, 1), self.order[index] / 5, np.float32), floats(len(self.log))


class LoggingWithState(Logging):
    def get_state(self):
        return self.log

    def set_state(self, log):
        self.log = log


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize(
    ("data", "jumps"), [(flow, True), (Wrapping, False), (Logging, False), (LoggingWithState, True)]
)
def test_under_fit(data, jumps, capsys):
    def trained(epochs, **options):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input([2, 2, 1]), keras.layers.Flatten(), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.01), "mse")
        return stepkit.fit(model, data(), epochs=epochs, plan="eager", **options).history

    trained(2, run_dir="run")
    assert trained(3, run_dir="run") == trained(3)
    assert ("Replaying" not in capsys.readouterr().out) == jumps


def test_a_source_that_uses_tensorflow_is_not_left_to_hang_in_a_process(capsys):
    class Computing(Plain):
        def extra(self, index):
            return tf.function(lambda x: 2 * x, autograph=False)(tf.constant(index)) if index > 1 else 0

    assert fit(Recorder, Computing(workers=2, use_multiprocessing=True)).step.seen[1::2] == [0, 0, 4, 6, 8]
    assert "cannot run in a forked process" in capsys.readouterr().err
