"""The compiled plans, the trials that choose among the plans, and the optimizers' kernels."""

import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from steps import Line, Pair, assert_close_weights, assert_same_run, facts, fit, floats, gan_recipe, points, trained

import stepkit
from stepkit import StepkitError
from stepkit.data.sources import arrays
from stepkit.plans import loops, trials
from stepkit.plans.plan import Plan


class Alternating(Line):
    def train(self, x):
        return super().train(x) if self.every(2) else {"noise": self.rng.normal([]), "third": self.every(3)}

    def evaluate(self, x):
        return {"w": self.w * x}


SOURCES = {
    "arrays": lambda: stepkit.Arrays(np.arange(11, dtype=np.float32), 2),
    "dataset": lambda: tf.data.Dataset.range(11, output_type=tf.float32).shuffle(11).batch(2),
    "list": lambda: [floats(1, 2), floats(3, 4), floats(5, 6), floats(7), floats(8, 9)],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plan", "source"), [("xla", "arrays"), ("xla", "dataset"), ("fused", "arrays"), ("fused", "list")]
)
def test_a_compiled_plan_trains_as_graph_does_and_resumes_exactly(plan, source):
    def run(**options):
        return fit(Alternating, SOURCES[source], eval_data=[floats(1)], **options)

    unbroken = run(plan=plan, epochs=2)
    for row, right in zip(unbroken.history, run(plan="graph", epochs=2).history, strict=True):
        assert {**row, "noise": 0} == pytest.approx({**right, "noise": 0})  # XLA draws other numbers.
    run(plan=plan, steps=3, run_dir="run")
    assert_same_run(run(epochs=2, log_every=1, run_dir="run"), unbroken)  # auto keeps the plan.
    assert facts("run")["plan"] == plan


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("source", SOURCES)
def test_xla_gives_the_same_bits_on_the_calling_thread_as_in_the_pool(source):
    """On another device than the first, the loop spans devices, which only the pool can run."""

    def run(devices):
        return fit(Alternating, SOURCES[source], eval_data=[floats(1)], plan="xla", epochs=2, devices=devices)

    assert_same_run(run("cpu"), run(tf.distribute.OneDeviceStrategy("CPU:1")))


def test_xla_runs_a_dataset_under_a_device_of_the_callers():
    with tf.device("CPU:1"):
        run = fit(Line, tf.data.Dataset.from_tensors(floats(1, 2)).repeat(2), plan="xla")
    assert run.step.w.numpy() == -3


@pytest.mark.slow
def test_a_fused_gan_with_every_kind_of_state_resumes_exactly():
    stepkit.train(gan_recipe(), plan="fused", steps=3, run_dir="run")
    resumed, unbroken = (stepkit.train(gan_recipe(), plan="fused", epochs=2, run_dir=each) for each in ("run", None))
    assert_same_run(resumed, unbroken)


def test_fused_holds_only_data_that_fits_and_sees_it_change(monkeypatch, capsys):
    used, x = [], np.ones(4, np.float32)
    monkeypatch.setitem(loops.LOOPS, loops.DeviceFeed, lambda *given: used.append(1) or loops.over_device_data(*given))
    options = {"plan": "fused", "epochs": 2, "hooks": [lambda *_: x.fill(3)]}
    assert fit(Line, stepkit.Arrays(x, 2), **options).step.w.numpy() == -8 and len(used) == 1
    monkeypatch.setattr(arrays, "_DEVICE_BYTES", 15)
    assert fit(Line, stepkit.Arrays(x, 2), **options).step.w.numpy() == -12 and len(used) == 1
    assert "it runs as xla" in capsys.readouterr().out


class Wordy(Line):
    def forward(self, x):
        return {"loss": self.w * tf.strings.to_number(tf.strings.as_string(x))}


class Unfit(Line):
    def __init__(self):
        super().__init__()
        self.layer = layers.Identity()
        self.layer.supports_jit = False


@pytest.mark.parametrize("plan", ["xla", "fused"])
@pytest.mark.parametrize(
    ("step", "devices", "reason"),
    [
        (Wordy, "cpu", "XLA has no AsString op"),
        (Unfit, "cpu", "layer does not support"),
        (Wordy, "cpu:2", "XLA has no AsString op"),
    ],
)
def test_a_plan_that_cannot_compile_is_refused_by_name(plan, step, devices, reason):
    with pytest.raises(StepkitError, match=f"The plan {plan} cannot run this step: .*{reason}.*graph or auto"):
        fit(step, stepkit.Arrays(floats(1, 2), 2), plan=plan, devices=devices)


@pytest.mark.parametrize("plan", ["xla", "fused"])
def test_a_bad_label_in_the_first_batch_is_caught(plan):
    class Labelled(Line):
        def forward(self, labels):
            return {"loss": tf.nn.sparse_softmax_cross_entropy_with_logits(labels, self.w * tf.ones([2, 3]))}

    with pytest.raises(tf.errors.InvalidArgumentError, match="label value of 7"):
        fit(Labelled, stepkit.Arrays(np.array([0, 7]), 2), plan=plan)


@pytest.fixture
def clock(monkeypatch):
    """For the trials alone, a step takes the seconds that this dict gives for its plan."""
    seconds, advance = {"now": 0.0, "graph": 0.05, "xla": 0.04, "fused": 0.02}, Plan.advance

    def timed(plan, n):
        steps = advance(plan, n)
        seconds["now"] += steps * seconds[plan.name]
        return steps

    monkeypatch.setattr(Plan, "advance", timed)
    monkeypatch.setattr(trials, "time", type("Clock", (), {"perf_counter": lambda: seconds["now"]}))
    monkeypatch.setattr(trials, "_COMPILING", 0)  # Tracing takes real time.
    return seconds


LONG = {"epochs": 10**4, "hooks": [lambda step, epoch: stepkit.Stop() if epoch.number == 2 else None]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "speeds", "right"),
    [("arrays", {}, "fused"), ("dataset", {}, "xla"), ("arrays", {"fused": 0.06, "xla": 0.0499}, "graph")],
)
def test_auto_takes_the_fastest_and_its_trials_leave_no_trace(clock, source, speeds, right):
    clock.update(speeds)
    chosen = fit(Alternating, SOURCES[source], run_dir="run", **LONG)
    assert facts("run")["plan"] == right
    assert_same_run(chosen, fit(Alternating, SOURCES[source], plan=right, **LONG))


@pytest.mark.slow
def test_trials_roll_back_every_kind_of_state(clock):
    clock.update(fused=1.0, xla=1.0)
    recipe = gan_recipe(hooks=LONG["hooks"])
    assert_same_run(stepkit.train(recipe, epochs=10**4), stepkit.train(recipe, epochs=10**4, plan="graph"))


@pytest.mark.parametrize("epochs", [10, 40, 150, 400])
def test_trials_take_a_twentieth_of_the_run_at_most(clock, epochs):
    spent = []
    data = stepkit.Arrays(np.ones(20, np.float32), 2)
    fit(
        Line,
        data,
        epochs=epochs,
        hooks=[lambda *_: stepkit.Stop()],
        log_every=1,
        loggers=[lambda *_: spent.append(clock["now"])],
        run_dir="run",
    )
    assert spent[0] - 0.05 <= 0.055 * epochs * 10 * 0.05
    assert facts("run")["plan"] == ("fused" if epochs > 100 else "graph")


@pytest.mark.slow
def test_a_trial_is_remembered_for_its_step_and_serves_shorter_runs(clock, capsys):
    def summary(step=Line, data=SOURCES["arrays"], **options):
        fit(step, data, **{**LONG, **options})
        return " ".join(capsys.readouterr().out.split())

    assert "too short for trials" in summary(epochs=30)
    assert "fused (by trial: 2.50 times" in summary()
    clock["fused"] = 1.0  # A new trial would choose otherwise.
    for output in (summary(), summary(epochs=30)):
        assert "fused (by an earlier trial: 2.50 times" in output and "Trying" not in output
    assert "graph (the run is too short to gain from compiling)" in summary(epochs=None, steps=0)
    assert "xla (by trial" in summary(data=stepkit.Arrays(floats(1, 2, 3), 3))
    for damaged in ('{"graph_speed": ', "null"):
        for file in Path(os.environ["STEPKIT_CACHE"]).iterdir():
            file.write_text(damaged)
        assert "xla (by trial" in summary()


def test_a_cache_that_cannot_be_written_costs_only_the_trial(clock, monkeypatch, capsys):
    Path("file").touch()
    monkeypatch.setenv("STEPKIT_CACHE", "file/cache")
    fit(Line, SOURCES["list"], **LONG)
    assert "xla (by trial" in capsys.readouterr().out


def test_a_slow_candidate_is_dropped_early(clock, capsys):
    clock["fused"] = 100.0
    fit(Line, SOURCES["arrays"], **{**LONG, "epochs": 10**6})
    assert clock["now"] < 210 and "Passing over fused: it runs at 0%" in (output := capsys.readouterr().out)
    assert "xla (by trial: 1.25 times as fast as graph" in output


@pytest.mark.slow
def test_auto_passes_over_what_cannot_compile_now_or_later(clock, capsys):
    class Later(Wordy):
        def start_epoch(self, number):
            self.forward = super().forward if number > 1 else lambda x: {"loss": self.w * x}

    data = stepkit.Arrays(floats(1, 3), 2)
    assert [fit(step, data, **LONG).step.w.numpy() for step in (Wordy, Later)] == [-4, -4]
    output = capsys.readouterr().out
    assert "Passing over XLA: XLA has no AsString op." in output and "From step 2, some steps run uncompiled" in output


def test_no_trial_repeats_an_effect_or_uses_a_batch(clock, capsys):
    calls, made = [], []

    class Calling(Line):
        def forward(self, x):
            return {"loss": self.w * x + tf.py_function(lambda: calls.append(1) or 0.0, [], tf.float32)}

    fit(Calling, SOURCES["arrays"], **LONG)
    fit(Line, stepkit.EachPass(lambda seed: (made.append(1) or floats(1) for _ in range(3))), **LONG)
    assert (len(calls), len(made)) == (12, 6)
    output = capsys.readouterr().out
    assert "the step's EagerPyFunc" in output and "xla (by trial: 1.25 times as fast as graph" in output


class OwnAdam(keras.optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        (lambda: keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 9), epsilon=0.01), "Adam"),
        (lambda: keras.optimizers.AdamW(0.1, weight_decay=0.1, clipnorm=0.1, use_ema=True), "Adam"),
        (lambda: keras.optimizers.Adam(0.1, gradient_accumulation_steps=2), "Adam"),
        (lambda: keras.optimizers.Adam(0.1, amsgrad=True), None),
        (lambda: OwnAdam(0.1), None),
        (lambda: keras.optimizers.SGD(0.1), "GradientDescent"),
        (lambda: keras.optimizers.SGD(0.1, momentum=0.9, nesterov=True), "KerasMomentum"),
    ],
)
def test_a_kernel_updates_as_keras_does_and_only_where_it_can(monkeypatch, make, kernel):
    def network():
        return keras.Sequential([keras.Input([2], dtype="int64"), layers.Embedding(5, 2), layers.Dense(1)])

    class Step(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer = network(), make()

        def train(self, ids):
            updates = {"loss": (self.model, self.optimizer)}
            stepkit.minimize(lambda ids: {"loss": tf.square(self.model(ids) - 1)}, ids, updates)

    used, batches = set(), [np.array([[0, 1], [2, 3]]), np.array([[4, 0], [1, 2]])]
    for name in ("Adam", "GradientDescent", "KerasMomentum"):
        op = getattr(tf.raw_ops, f"ResourceApply{name}")
        monkeypatch.setattr(
            tf.raw_ops, f"ResourceApply{name}", lambda op=op, name=name, **given: used.add(name) or op(**given)
        )
    found = fit(Step, batches, epochs=2).step.model
    keras.utils.set_random_seed(0)
    model, optimizer = network(), make()
    for ids in batches * 2:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(ids) - 1))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    assert_close_weights(found, model)
    assert used == {kernel} - {None}


@pytest.mark.slow
@pytest.mark.parametrize(("plan", "more"), [("graph", {}), ("xla", {"scale": False}), ("eager", {"center": False})])
def test_batch_norm_as_a_kernel_trains_as_keras_does_under_a_gradient_penalty(monkeypatch, plan, more):
    def make():
        norm = layers.BatchNormalization(momentum=0.5, **more)
        return keras.Sequential([keras.Input([1, 2, 3]), layers.Dense(2, activation="tanh"), norm])

    def loss_of(model, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            scores = tf.sin(model(x, training=True))
        return tf.square(tape.gradient(scores, x))[..., :2] + scores

    used, kernel, x = [], tf.compat.v1.nn.fused_batch_norm, points(6).reshape(3, 1, 2, 3)
    monkeypatch.setattr(
        tf.compat.v1.nn, "fused_batch_norm", lambda *given, **named: used.append(1) or kernel(*given, **named)
    )
    found = trained(make, loss_of, x, optimizer=lambda: keras.optimizers.SGD(0.1), plan=plan, epochs=2)
    keras.utils.set_random_seed(0)
    model, optimizer = make(), keras.optimizers.SGD(0.1)
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(loss_of(model, tf.constant(x)))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    assert used
    assert_close_weights(found, model)


@pytest.mark.parametrize("slope", [0.0, 0.2, -0.5])
def test_a_leaky_relu_keeps_its_gradient_and_tensorflow_has_no_complaint(slope, capfd):
    def make():
        leaky = layers.Activation(lambda x: tf.nn.leaky_relu(x, slope))
        return keras.Sequential([keras.Input([1, 2, 3]), layers.Conv2D(4, 1), leaky, layers.Dense(1)])

    def weights_under(plan):
        x = points(6).reshape(3, 1, 2, 3)
        return trained(make, lambda model, x: model(x), x, optimizer=lambda: keras.optimizers.SGD(0.1), plan=plan)

    assert_close_weights(weights_under("graph"), weights_under("eager"))
    assert slope < 0 or capfd.readouterr().err == ""  # Only then does the output tell the sign.


@pytest.mark.slow
def test_mixed_float16_compiles():
    data = stepkit.Arrays(points(8) / 4, 4)
    compiled, plain = (fit(Pair, data, precision="mixed_float16", plan=plan) for plan in ("fused", "graph"))
    assert_close_weights(compiled.step.encoder, plain.step.encoder, tolerance=1e-3)
