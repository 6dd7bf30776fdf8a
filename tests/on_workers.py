"""What two workers run from Python, one job after another. Each asserts for itself."""

import json
import os
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from steps import Line, assert_same_run, fit, floats, line_with, points
from tagger import Tagger, assert_matches, batches_of, by_hand, sentences

import stepkit
from stepkit.distribute.clusters import cluster


def run_all(*names):
    for name in names:
        globals()[name](json.loads(os.environ["TF_CONFIG"])["task"]["index"])


def the_update_is_that_of_one_device(worker):
    batches = batches_of(sentences(11), 5)  # Shares of 3 and 2, and at last of 1 and 0.
    runs = [fit(Tagger, batches, epochs=3), fit(Tagger, batches, epochs=3, plan="eager")]
    for run in runs:
        assert_matches(run, by_hand(batches, 3))
    assert_matches(fit(lambda: Tagger(False, 2), batches, epochs=2), by_hand(batches, 2, normalises=False))


def compiled_workers_agree_on_a_plan_and_on_the_update(worker):
    batches = batches_of(sentences(11), 5)
    assert_matches(fit(Tagger, batches, epochs=2, plan="xla"), by_hand(batches, 2))

    def wordy(self, x):
        return {"loss": self.w * tf.strings.to_number(tf.strings.as_string(x))}

    fit(Line, [floats(1, 3)] * 2, epochs=10**7, max_time=2 if worker else None, hooks=[lambda *_: stepkit.Stop()])
    long = {"epochs": 10**7, "hooks": [lambda *_: stepkit.Stop()]}  # So `auto` tries XLA, which fails on the second.
    assert [fit(each, [floats(1, 3)], **long).step.w.numpy() for each in (Line, line_with(wordy))] == [-2, -2]


def a_step_with_variants_all_reduces_in_each(worker):
    class Alternating(Line):
        def train(self, x):
            return super().train(x) if self.every(2) else {"skipped": x, "is_third": self.every(3)}

    for plan in ("graph", "xla"):
        run = fit(Alternating, [floats(1, 3)] * 6, plan=plan)
        assert (run.step.w.numpy(), run.history[0]["skipped"]) == (-6, 2)


def examples_are_gathered_and_draws_differ(worker):
    class Coupled(Line):
        def forward(self, x):
            everyone = stepkit.gather((self.w + 1) * x)
            draws = stepkit.gather(self.rng.normal([1]))
            return {"loss": stepkit.share(everyone * tf.cumsum(everyone)), "gap": tf.abs(draws[0] - draws[1])}

    x = floats(1, 2, 3, 4, 5)
    run = fit(Coupled, [x])
    assert run.step.w.numpy() == pytest.approx(-2 * (x * x.cumsum()).mean()) and run.history[0]["gap"] > 0


class Typed(Line):
    def predict(self, x):
        texts = tf.constant([[b"", b""], [b"a\0", "\N{SNOWMAN}".encode()], [b"bc", b"\xff"], [b"", b"d"]])
        return {
            "texts": tf.gather(texts, tf.cast(x, tf.int32)),
            "whole": [tf.cast(80 * x, "uint8"), ~tf.cast(x, "uint64")],
            "complex": tf.complex(x, -x),
            "padded": tf.sequence_mask(tf.ones_like(x, "int32") * 2),  # An empty share's rows have a length of 0.
        }


def assert_any_dtype_comes_through(step=Typed, **options):
    """The last batch leaves a share empty, and has no byte in its texts."""
    step, x = fit(step, [floats(1, 2)], epochs=0, **options).step, floats(1, 2, 3, 0)
    found, right = stepkit.predict(step, tf.data.Dataset.from_tensor_slices(x).batch(3)), Typed.predict(step, x)
    for one, other in zip(tf.nest.flatten(found), tf.nest.flatten(right), strict=True):
        np.testing.assert_array_equal(one, other.numpy(), strict=True)
    assert np.signbit(found["complex"].imag).all()


def any_dtype_is_predicted(worker):
    assert_any_dtype_comes_through()


def threads_stay_flat(worker):
    count = lambda *_: {"threads": len(list(Path("/proc/self/task").iterdir()))}  # noqa: E731
    history = fit(Line, [floats(1, 3)] * 50, epochs=3, hooks=[count]).history
    assert history[-1]["threads"] < history[0]["threads"] + 20  # A thread for each collective op would be 200 more.


def a_wait_counts_only_within_one_op(worker):
    class Slow(Line):
        def forward(self, x):
            slept = tf.numpy_function(lambda: time.sleep(3) or np.float32(0), [], tf.float32)
            return {"loss": self.w * x + tf.reshape(slept, [])}

    fit(Line, [floats(1, 3)])  # So that neither is late for lack of a warm-up.
    assert fit(Slow, [floats(1, 3)], peer_timeout=2).step.w.numpy() == -2


def nccl_is_asked_for_only_if_all_have_gpus(worker):
    """A CPU takes the hint, and uses its ring."""
    everyone = os.environ["WITH_GPUS"] == "all"
    cluster.own_gpus = lambda: [f"machine{worker}/0"] if everyone or worker else []
    step = fit(Line, [floats(1, 3)]).step
    total = tf.function(lambda: step.w.distribute_strategy.reduce("SUM", tf.ones([]), None)).get_concrete_function()
    hints = {op.get_attr("communication_hint") for op in total.graph.get_operations() if "Collective" in op.type}
    assert (step.w.numpy(), hints) == (-2, {b"nccl" if everyone else b"auto"})


def an_overflow_on_one_skips_the_step_on_all(worker):
    class Half(Line):
        def forward(self, x):
            return {"loss": tf.cast(self.w, tf.float16) * tf.cast(x, tf.float16)}

    run = fit(Half, [floats(0.5, 1000), floats(0.25, 0.75)], precision="mixed_float16")
    assert run.step.w.numpy() == -0.5
    assert (run.history[0]["optimizer_skipped_steps"], run.history[0]["optimizer_loss_scale"]) == (1, 2**14)


def each_loads_only_its_own_rows(worker):
    values, loaded = floats(1, 2, 4, 8, 16, 32), []

    def load(rows):
        loaded.append(rows.tolist())
        return np.stack([values[row] for row in rows])

    for source in (
        stepkit.OwnRows(stepkit.Arrays(np.arange(6), 5, shuffle=False), load),
        stepkit.OwnRows(
            stepkit.EachPass(lambda _: tf.data.Dataset.range(6).batch(5)),
            lambda rows: tf.ensure_shape(tf.numpy_function(load, [rows], tf.float32), [None]),
        ),
    ):
        loaded.clear()
        assert fit(Line, source).step.w.numpy() == pytest.approx(-31 / 5 - 32)
        assert loaded[:2] == [[[0, 1, 2], [5]], [[3, 4], [5]]][worker]


def hooks_and_clocks_decide_for_all(worker):
    logged = []

    def own_mind(step, epoch):
        assert (epoch.run_dir is None) == bool(worker)
        step.optimizer.learning_rate = 0.5 if worker == 0 else 100.0
        time.sleep(0.05 * worker)
        return stepkit.Stop("enough") if worker and epoch.number == 2 else {"who": worker, f"only{worker}": 1}

    options = {"save_every": "0.01s", "log_every": "0.02s", "epochs": 9, "run_dir": "hooks"}
    run = fit(Line, [floats(1, 3)] * 4, hooks=[own_mind], loggers=[lambda *_: logged.append(1)], **options)
    assert (run.status, run.step.w.numpy(), bool(logged)) == ("stopped", -8 - 4, worker == 0)
    assert {"who": 0, "only0": 1, "only1": 1}.items() <= run.history[0].items()
    assert Path("hooks").exists() == (worker == 0)
    assert fit(Line, [floats(1, 3)], epochs=10**6, max_time=0.2 if worker else None).status == "paused"


class Remembering(stepkit.TrainStep):
    """Its RNN, its count and its metric differ between replicas."""

    def __init__(self):
        super().__init__()
        self.rnn, self.optimizer = keras.layers.SimpleRNN(1, stateful=True, unroll=True), keras.optimizers.SGD(0.1)
        self.own_sum, self.positives = tf.Variable(0.0), keras.metrics.Sum(dtype="int64")

    def train(self, x):
        self.own_sum.assign_add(tf.reduce_sum(x))
        self.positives.update_state(tf.cast(x > 0, tf.int64))
        logs = stepkit.minimize(lambda x: {"loss": self.rnn(x[:, None])}, x, {"loss": (self.rnn, self.optimizer)})
        return {**logs, "own_sum": self.own_sum + 0}


def state_that_differs_resumes_exactly(worker):
    data = stepkit.Arrays(points(20), 4)
    fit(Remembering, data, steps=3, run_dir="state")
    assert_same_run(fit(Remembering, data, epochs=2, run_dir="state"), fit(Remembering, data, epochs=2))


def a_fault_on_one_is_raised_by_all(worker):
    def failing(step, epoch):
        if worker and epoch.number == 2:
            raise ValueError("no luck")

    kind, words = (ValueError, "^no luck$") if worker else (stepkit.StepkitError, r"Worker 1 .* ValueError: no luck")
    with pytest.raises(kind, match=words):
        fit(Line, [floats(1, 3)], hooks=[failing], epochs=3, run_dir="fault")
    assert worker or Path("fault/checkpoints/000000002").exists()
    assert fit(Line, [floats(1, 3)], epochs=3, run_dir="fault").step.w.numpy() == -6
    with pytest.raises(stepkit.StepkitError, match="seed was 0 and is now 1"):
        fit(Line, [floats(1, 3)], epochs=4, run_dir="fault", seed=1)
    with pytest.raises(stepkit.StepkitError, match=r"diverged.*workers do not replay"):
        fit(Line, [floats(1, np.nan)], watch=True)
    assert fit(Line, [floats(1, 3)], watch=True, run_dir="watched").history[0]["optimizer_grad_norm"] == 2
    with pytest.raises(stepkit.StepkitError, match="epochs is 1 on the chief and 2 on worker 1"):
        fit(Line, [floats(1, 3)], epochs=1 + worker)
    with pytest.raises(stepkit.StepkitError, match=r"another number of batches on each worker: \[1, 2\]"):
        fit(Line, [floats(1, 3)] * (1 + worker))
    fit(Line, [floats(1, worker)])


def a_fault_inside_the_graph_releases_the_other(worker):
    class Picky(Line):
        def forward(self, x):
            return {"loss": self.w * tf.debugging.check_numerics(x, "bad row")}

    with pytest.raises(tf.errors.InvalidArgumentError if worker else stepkit.StepkitError, match="bad row"):
        fit(Picky, [floats(1, np.nan)])
