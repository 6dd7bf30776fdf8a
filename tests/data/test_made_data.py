"""Data that follows from the model: a source that reads it, and a step that needs none."""

import collections
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from steps import Line, assert_same_run, fit, floats

import stepkit
from stepkit import EachPass, OwnRows, StepkitError

BUILT = []
Seen = collections.namedtuple("Seen", "w")


class Lagging(stepkit.TrainStep):
    """Its batch is its own weight as the source saw it. Every step, and every epoch's start, moves the weight."""

    def __init__(self):
        super().__init__()
        self.w, self.lag = tf.Variable(0.0), tf.Variable(0.0)
        BUILT[:] = [self]

    def start_epoch(self, number):
        self.w.assign(100.0 * number)

    def train(self, batch):
        self.lag.assign_add(self.evaluate(batch)["lag"])
        self.w.assign_add(1.0)

    def evaluate(self, batch):
        return {"lag": tf.reduce_max(tf.abs(self.w - batch.w))}


def look(step):
    return Seen(floats(step.w.numpy()))


def playing(count=None):
    return (look(BUILT[0]) for _ in itertools.islice(itertools.count(), count))


class Mining(keras.utils.PyDataset):
    num_batches = 4

    def __getitem__(self, index):
        return look(BUILT[0])


READERS = {
    "generator": (playing, {"steps_per_epoch": 4, "prefetch": 0}),
    "short passes": (lambda: EachPass(lambda seed: playing(2)), {"steps_per_epoch": 4, "prefetch": 0}),
    "given the step": (lambda: EachPass(lambda seed, step: (look(step) for _ in range(4))), {}),
    "py dataset": (lambda: Mining(workers=2), {"prefetch": 0}),
    "own rows": (lambda: OwnRows([floats(1)] * 4, lambda _: look(BUILT[0])), {"prefetch": 0}),
}


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize(
    ("source", "plan"),
    [*((each, "graph") for each in READERS), *(("generator", each) for each in ("eager", "xla", "fused"))],
)
def test_each_batch_is_drawn_just_before_its_step(source, plan):
    data, options = READERS[source]
    for steps in (4, 6, 12):
        BUILT.clear()
        run = fit(Lagging, data, steps=steps, plan=plan, run_dir="run", **options)
    assert (run.step.lag.numpy(), run.step.w.numpy(), len(run.history)) == (0, 304, 3)


def test_a_dataset_reads_nothing_ahead():
    def data():
        signature = Seen(tf.TensorSpec([]))
        one = lambda: (Seen(each.w[0]) for each in playing())  # noqa: E731
        return tf.data.Dataset.from_generator(one, output_signature=signature).map(lambda x: x).batch(1)

    BUILT.clear()
    assert fit(Lagging, data, steps=30, prefetch=0).step.lag.numpy() == 0


def test_evaluation_data_is_given_the_step_as_it_is_then(plan):
    data = EachPass(lambda seed, step: [look(step)])
    for epochs in (1, 3):
        run = fit(Lagging, data, eval_data=data, epochs=epochs, plan=plan, run_dir="run")
    assert [row["val_lag"] for row in run.history] == [0, 0, 0]
    assert stepkit.evaluate(run.step, data) == {"lag": 0}


def test_the_first_batch_is_drawn_after_init_from():
    fit(Line, [floats(-3)], run_dir="first")
    seen = []
    fit(Line, EachPass(lambda seed, step: seen.append(step.w.numpy()) or [floats(1)]), init_from="first")
    assert seen == [3]


def test_the_length_is_still_known_to_the_step():
    assert fit(Lagging, Mining, epochs=2, prefetch=0).step.total_steps == 8


class Game:
    """Where it stands depends on every earlier policy, so no replay could find it again."""

    def __init__(self, step):
        self.step, self.place = step, 0.0

    def __iter__(self):
        return self

    def __next__(self):
        self.place = 0.5 * self.place - 0.1 * float(self.step.w.numpy()) + np.random.rand()
        return floats(self.place)

    def get_state(self):
        return self.place

    def set_state(self, place):
        self.place = place


@pytest.mark.slow(every_version=True)
def test_a_game_with_state_resumes_exactly_and_one_without_is_warned_of(capsys):
    data = EachPass(lambda seed, step: Game(step))
    for steps in (4, 6, 12):
        resumed = fit(Line, data, steps=steps, steps_per_epoch=4, run_dir="run")
    assert_same_run(resumed, fit(Line, data, steps=12, steps_per_epoch=4))
    assert not capsys.readouterr().err
    for steps in (4, 6):
        fit(Line, EachPass(lambda seed, step: map(floats, Game(step))), steps=steps, run_dir="other")
    assert "replayed with the restored weights" in capsys.readouterr().err


class Pinn(Line):
    def forward(self, batch):
        assert batch is None
        return {"loss": 0.1 * tf.square(self.w - 2 - self.rng.uniform([4]))}


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize(("plan", "devices"), [("eager", "cpu"), ("graph", "cpu:2"), ("xla", "cpu"), ("fused", "cpu")])
def test_a_step_may_make_its_own_data(plan, devices):
    options = {"plan": plan, "devices": devices, "steps_per_epoch": 10}
    fit(Pinn, None, steps=13, run_dir="run", **options)
    resumed = fit(Pinn, None, epochs=3, run_dir="run", **options)
    assert_same_run(resumed, fit(Pinn, None, epochs=3, **options))
    assert 2.2 < resumed.step.w.numpy() < 2.8
    assert stepkit.load("run", recipe=stepkit.Recipe(Pinn, None)).w.numpy() == resumed.step.w.numpy()


def test_no_data_needs_a_number_of_steps():
    with pytest.raises(StepkitError, match=r"has no data.*steps_per_epoch"):
        fit(Pinn, None, epochs=2)


def test_fit_draws_validation_data_after_the_epoch():
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    steps, batch = [], (floats([1]), floats([0]))
    validation = EachPass(lambda seed: steps.append(int(model.optimizer.iterations.numpy())) or [batch])
    stepkit.fit(model, *batch, validation_data=validation, epochs=2, prefetch=0, plan="eager")
    assert steps == [1, 2]
