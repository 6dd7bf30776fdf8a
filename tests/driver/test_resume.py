"""A stopped run continues exactly, or says why it cannot."""

import dataclasses
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from steps import (
    Line,
    Pair,
    Plain,
    Recorder,
    assert_same_run,
    checkpoints,
    facts,
    fit,
    floats,
    gan_recipe,
    mlp,
    points,
    stored_history,
)

import stepkit
from stepkit import Arrays, EachPass, StepkitError
from stepkit.store.metadata import FORMAT

DATA = [floats(1, 1)] * 3


def assert_resumes_exactly(recipe, stops, epochs, **options):
    unbroken = stepkit.train(recipe, epochs=epochs, **options)
    for stop in stops:
        stepkit.train(recipe, steps=stop, run_dir="run", **options)
    resumed = stepkit.train(recipe, epochs=epochs, run_dir="run", **options)
    assert f"Resuming at step {stops[-1]}," in Path("run/log.txt").read_text()
    assert_same_run(resumed, unbroken)
    assert stored_history("run") == unbroken.history


@pytest.mark.slow
def test_a_gan_with_every_kind_of_state(devices, plan):
    recipe = gan_recipe(eval_data=Arrays(points(4), 4))
    assert_resumes_exactly(recipe, [7], epochs=2, devices=devices, plan=plan)


@pytest.mark.slow
def test_a_plain_object_and_its_own_counter(devices):
    assert_resumes_exactly(stepkit.Recipe(Plain, Arrays(points(), 4)), [7], epochs=2, devices=devices)


class Noisy(Line):
    def __init__(self):
        super().__init__()
        self.optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
        self.total = keras.metrics.Sum()

    def forward(self, x):
        self.total.update_state(x)
        noise = self.rng.normal(tf.shape(x)) if self.every(3) else 0.0
        return {"loss": tf.square(self.w - x - noise)}


def augmented(*_):
    numbers = tf.data.Dataset.from_tensor_slices(points(11)).shuffle(5)
    return numbers.map(lambda x: x + tf.random.normal([])).batch(3)


class Jittered:
    """Its passes differ in length and shape, by a generator of its own."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        for _ in range(self.rng.integers(3, 6)):
            yield np.random.rand(3, self.rng.integers(1, 4)).astype(np.float32)


SOURCES = [lambda: Arrays(points(11), 3), augmented, lambda: EachPass(augmented), Jittered]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_any_stops_source_and_save_interval(seed, capsys):
    rng = np.random.default_rng(seed)
    options = {"steps_per_epoch": 5 if seed >= 4 else None, "save_every": int(rng.integers(1, 6))}
    recipe = stepkit.Recipe(Noisy, SOURCES[seed % 4], hooks=[lambda *_: {"luck": np.random.rand()}])
    crash_at, stop_at = sorted(rng.choice(np.arange(6, 12), 2, replace=False).tolist())

    def crash(_, iteration):
        if iteration == crash_at:
            raise SystemExit

    with pytest.raises(SystemExit):
        stepkit.train(dataclasses.replace(recipe, loggers=[crash]), epochs=4, log_every=1, run_dir="run", **options)
    assert_resumes_exactly(recipe, [stop_at], epochs=4, **options)
    assert "Warning" not in capsys.readouterr().err


class Stages(Pair):
    """Each epoch trains one model, and the third epoch brings a new one."""

    def __init__(self):
        super().__init__()
        self.late, self.l_optimizer = layers.Dense(1), keras.optimizers.SGD(0.1, momentum=0.5)
        self.warmth = tf.Variable(0.0, trainable=False)

    def start_epoch(self, number):
        self.stage = (number - 1) % 3
        self.warmth.assign(1.0)

    def train(self, x):
        self.warmth.assign(self.warmth / 2)
        stages = [(self.encoder, self.e_optimizer), (self.head, self.h_optimizer), (self.late, self.l_optimizer)]
        return stepkit.minimize(self.forward, x, {"loss": stages[self.stage]})

    def forward(self, x):
        return {"loss": self.warmth * (self.late(x) ** 2 if self.stage == 2 else super().forward(x)["loss"])}


@pytest.mark.slow
@pytest.mark.parametrize("stop", [2, 3, 4, 6])
def test_stages_whose_optimizers_and_models_come_and_go(stop):
    assert_resumes_exactly(stepkit.Recipe(Stages, Arrays(points(8), 4)), [stop], epochs=5)


def test_start_epoch_runs_once_for_each_epoch_that_a_start_trains():
    started = []
    step = type("Starting", (Line,), {"start_epoch": lambda self, number: started.append(number)})
    for steps in (3, 7, 9):
        fit(step, DATA, steps=steps, run_dir="run")
    assert started == [1, 2, 3, 3]


class Stateful(stepkit.TrainStep):
    def __init__(self):
        super().__init__()
        self.rnn, self.count = layers.SimpleRNN(2, stateful=True), keras.metrics.Sum(dtype="int32")

    def train(self, x):
        self.count.update_state(tf.cast(x > 0, tf.int32))
        return {"out": self.rnn(x)}


@pytest.mark.slow
def test_state_that_differs_between_replicas():
    recipe = stepkit.Recipe(Stateful, list(points(12).reshape(3, 4, 3, 1)))
    assert_resumes_exactly(recipe, [2], epochs=2, devices="cpu:2")


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize(("first", "then"), [("cpu", "cpu:2"), ("cpu:3", "cpu:2"), ("cpu:2", "cpu")])
def test_a_run_continues_on_other_devices_and_says_so(first, then, capsys):
    class Counting(Line):
        def __init__(self):
            super().__init__()
            self.count = keras.metrics.Sum(dtype="int32")

        def forward(self, x):
            self.count.update_state(tf.cast(x, tf.int32))
            return super().forward(x)

    data = [floats(1, 2, 4), floats(1, 1, 1)]
    fit(Counting, data, steps=1, devices=first, run_dir="run")
    assert fit(Counting, data, devices=then, run_dir="run").history[0]["count"] == 10
    assert capsys.readouterr().err.count(f"devices was {first} and is now {then}") == 1


def test_total_steps_is_fixed_at_the_first_start():
    fit(Line, DATA, epochs=0, run_dir="run")
    fit(Line, DATA, epochs=2, run_dir="run")
    assert fit(Line, DATA, epochs=5, run_dir="run").step.total_steps == 6


def test_a_finished_run_says_how_to_go_on(capsys):
    first, again = (fit(Line, DATA, epochs=2, run_dir="run") for _ in range(2))
    assert_same_run(first, again)
    assert "already finished, at step 6, after 2 epochs. Raise --epochs" in capsys.readouterr().out


@pytest.mark.slow(every_version=True)
def test_a_run_can_be_moved_or_copied():
    fit(Line, DATA, steps=4, run_dir="run")
    shutil.copytree("run", "copy")
    shutil.move("run", "elsewhere")
    for folder in ("copy", "elsewhere"):
        assert_same_run(fit(Line, DATA, epochs=2, run_dir=folder), fit(Line, DATA, epochs=2))
    assert not Path("run").exists()


def test_random_ops_with_no_stateless_twin_are_named_once(capsys):
    class Sampling(Recorder):
        def view(self, batch):
            def sampled():
                return tf.cast(tf.random.uniform_candidate_sampler([[0]], 1, 1, False, 2**20)[0][0], tf.float32)

            return tf.cond(batch[0] > 0, sampled, lambda: 0.0)

    for epochs in (1, 2):
        seen = fit(Sampling, Arrays(floats(1, 1, 1), 2), epochs=epochs, run_dir="run").step.seen
        said = capsys.readouterr().err
        assert said.count("UniformCandidateSampler") == 1 and "self.rng" in said
    assert len(set(seen)) == 4


def test_a_variable_that_the_step_does_not_hold_is_named(capsys):
    outside = tf.Variable(1.0, name="outsider")
    fit(type("Leaky", (Line,), {"forward": lambda self, x: {"loss": self.w * x * outside}}), DATA, run_dir="run")
    assert "does not hold (outsider:0)" in capsys.readouterr().err


@pytest.mark.parametrize("stop", [2, 3])
def test_data_that_does_not_repeat_is_named_and_the_run_goes_on(stop, capsys):
    def unseeded():
        return list(np.random.default_rng().random((3, 2), np.float32))

    fit(Line, unseeded, steps=stop, run_dir="run")
    assert len(fit(Line, unseeded, epochs=2, run_dir="run").history) == 2
    assert capsys.readouterr().err.count("did not come back to the batch") == 1


def test_a_long_replay_is_named_with_the_fix(capsys, monkeypatch):
    monkeypatch.setattr("stepkit.driver.startup.replay._SETTLING_SECONDS", 0)
    monkeypatch.setattr("stepkit.driver.startup.replay._PATIENCE_SECONDS", 0)
    for epochs in (2, 3):
        fit(Line, augmented, epochs=epochs, run_dir="run")
    out, err = capsys.readouterr()
    assert "Replaying 8 batches" in out and err.count("EachPass replays one pass at most") == 1


def test_each_pass_replays_only_the_pass_that_it_was_in():
    seeds = []
    data = EachPass(lambda seed: seeds.append(seed) or DATA)
    for steps in (7, 9, 10):
        fit(Line, data, steps=steps, run_dir="run")
    assert [seeds.index(seed) for seed in seeds] == [0, 1, 2, 2, 4]


@dataclass(frozen=True)
class Config:
    rate: float = 0.125
    widths: tuple[int, ...] = (2,)


def configured(config, **options):
    return fit(lambda c: Pair(c.widths[0], c.rate), [points()], config=config, run_dir="run", **options)


def test_a_changed_config_is_refused_with_the_differences():
    configured(Config())
    before = Path("run/run.json").read_bytes()
    with pytest.raises(StepkitError, match=r"rate was 0.125 and is now 0.5; seed was 0 and is now 1.*--allow-changes"):
        configured(Config(rate=0.5), epochs=2, seed=1)
    assert Path("run/run.json").read_bytes() == before and checkpoints("run") == [1]


@pytest.mark.slow
def test_a_new_learning_rate_wins_once_where_changes_are_allowed():
    def halve(step, _):
        step.e_optimizer.learning_rate = step.e_optimizer.learning_rate / 2

    configured(Config(), hooks=[halve])
    configured(Config(), epochs=2, hooks=[halve], allow_changes=True)
    configured(Config(rate=0.5), epochs=3, hooks=[halve], allow_changes=True)
    configured(Config(rate=0.5), epochs=4, hooks=[halve], allow_changes=True)
    run = configured(Config(rate=0.5), epochs=5, hooks=[halve])
    assert [row["e_optimizer_lr"] for row in run.history] == [0.125, 0.0625, 0.5, 0.25, 0.125]
    assert facts("run")["config"] == {"rate": 0.5, "widths": [2]}


@pytest.mark.slow(every_version=True)
def test_a_learning_rate_changed_in_the_code_is_not_lost_in_silence(capsys):
    fit(lambda: Pair(rate=0.125), [points()], run_dir="run")
    assert fit(lambda: Pair(rate=0.5), [points()], epochs=2, run_dir="run").history[1]["e_optimizer_lr"] == 0.125
    assert "'e_optimizer' keeps its saved learning rate" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_does_not_gain_or_lose_a_model_unasked():
    def with_extra():
        step = Pair()
        step.extra = mlp(1)
        return step

    fit(Pair, [points()], run_dir="run")
    with pytest.raises(StepkitError, match="holds no model named 'extra'"):
        fit(with_extra, [points()], epochs=2, run_dir="run")
    fit(with_extra, [points()], epochs=2, run_dir="run", allow_changes=True)
    with pytest.raises(StepkitError, match="holds a model named 'extra', and the step has none"):
        fit(Pair, [points()], epochs=3, run_dir="run")


def test_a_lost_history_is_named_and_training_goes_on(capsys):
    fit(Line, DATA, epochs=2, run_dir="run")
    Path("run/metrics.jsonl").unlink()
    assert [row["epoch"] for row in fit(Line, DATA, epochs=3, run_dir="run").history] == [3]
    assert "holds 0 of the 2 finished epochs" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["run.json", "checkpoints/000000003/manifest.json"])
def test_a_later_format_is_refused(file):
    fit(Line, DATA, run_dir="run")
    path = Path("run", file)
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": FORMAT + 1}))
    for attempt in ({"run_dir": "run"}, {"init_from": "run"}):
        with pytest.raises(StepkitError, match=rf"format {FORMAT + 1}.*Upgrade stepkit"):
            fit(Line, DATA, epochs=2, **attempt)
    assert checkpoints("run") == [3]


def test_a_start_with_nothing_to_train_leaves_the_run_as_it_was():
    fit(Line, DATA, epochs=2, max_time="0.001s", run_dir="run")
    before = facts("run")
    fit(Line, DATA, epochs=0, plan="eager", run_dir="run")
    assert facts("run") == before and before["status"] == "paused"


def test_each_checkpoint_loads_with_the_config_that_it_had():
    def make(config):
        step = Line()
        step.config = config
        return step

    recipe = stepkit.Recipe(make, DATA, Config())
    for epochs in (1, 2):
        fit(make, DATA, config=Config(widths=(epochs, 9)), epochs=epochs, allow_changes=True, run_dir="run")
    shutil.copytree("run/checkpoints/000000003", "alone")
    assert [stepkit.load(each, recipe=recipe).config.widths for each in ("alone", "run")] == [(1, 9), (2, 9)]


class Replacing(Pair):
    """From the second epoch on it has another head and another optimizer, under the same names."""

    is_replaced = False

    def start_epoch(self, number):
        if number >= 2 and not self.is_replaced:
            self.head, self.h_optimizer = mlp(3, 1, inputs=2), keras.optimizers.RMSprop(0.01)
            self.is_replaced = True


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "devices"), [(2, "cpu"), (3, "cpu"), (4, "cpu"), (4, "cpu:2")])
def test_models_and_optimizers_that_start_epoch_replaces(stop, devices):
    recipe = stepkit.Recipe(Replacing, Arrays(points(8), 4))
    assert_resumes_exactly(recipe, [stop], epochs=3, devices=devices)
    assert stepkit.load("run", recipe=recipe).h_optimizer.iterations.numpy() == 4


def test_a_hook_that_replaces_an_optimizer_is_named(capsys):
    fit(Line, DATA, hooks=[lambda step, _: setattr(step, "optimizer", keras.optimizers.SGD())], run_dir="run")
    assert "A hook has replaced optimizer" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("eval_data", [augmented, Jittered])
@pytest.mark.parametrize("eval_steps", [None, 2])
def test_evaluation_data_that_shuffles_by_itself(eval_data, eval_steps):
    step = type("Evaluating", (Line,), {"evaluate": lambda self, x: {"x": x}})
    assert_resumes_exactly(stepkit.Recipe(step, DATA, eval_data=eval_data), [3, 10], epochs=5, eval_steps=eval_steps)


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("faulty", ["hook", "evaluation"])
def test_a_fault_at_the_end_of_an_epoch_costs_no_training(faulty):
    def hook(step, epoch):
        step.w.assign(100.0)
        raise KeyError("typo")

    def batches(seed):
        yield DATA[0]
        raise KeyError("typo")

    step = type("Evaluating", (Line,), {"evaluate": Line.forward})
    with pytest.raises(KeyError, match="typo"):
        fit(step, DATA, hooks=[hook], eval_data=DATA if faulty == "hook" else EachPass(batches), run_dir="run")
    assert (checkpoints("run"), stored_history("run")) == ([3], [])
    assert_same_run(*(fit(step, DATA, eval_data=DATA, epochs=2, run_dir=each) for each in ("run", None)))


@pytest.mark.slow
def test_a_stateful_rnn_moves_between_numbers_of_devices():
    recipe = stepkit.Recipe(Stateful, list(points(12).reshape(3, 4, 3, 1)))
    for steps, devices in [(1, "cpu:2"), (2, "cpu"), (3, "cpu:2")]:
        stepkit.train(recipe, steps=steps, devices=devices, run_dir="run")
    states = [step.rnn.states[0].numpy() for step in (stepkit.load("run", recipe=recipe), stepkit.train(recipe).step)]
    np.testing.assert_allclose(*states, atol=1e-6)


class Settings:
    def __init__(self, rate):
        self.rates = [rate]


@pytest.mark.parametrize(
    "make", [lambda rate: keras.optimizers.schedules.CosineDecay(rate, 9), keras.regularizers.L2, Settings]
)
def test_a_change_inside_an_object_of_the_config_is_seen(make):
    for epochs in (1, 2):
        fit(lambda _: Line(), DATA, config={"held": make(0.5)}, epochs=epochs, run_dir="run")
    with pytest.raises(StepkitError, match=r"held\..* was 0.5 and is now 0.25"):
        fit(lambda _: Line(), DATA, config={"held": make(0.25)}, epochs=3, run_dir="run")


def test_a_table_that_training_changes_outside_the_step_is_named(capsys):
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    class Remembering(Line):
        def __init__(self):
            super().__init__()
            self.held = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

        def train(self, x):
            self.held.insert(self.iteration, x[0])
            table.insert(self.iteration, x[0])

    fit(Remembering, DATA, run_dir="run")
    assert "changes a tf.lookup table that the step does not hold" in capsys.readouterr().err


def test_a_cache_that_a_kill_left_locked_is_named():
    Path("cache_0.lockfile").touch()
    with pytest.raises(StepkitError, match=r"delete cache_0\.lockfile"):
        fit(Line, tf.data.Dataset.from_tensors(DATA[0]).cache("cache"))
