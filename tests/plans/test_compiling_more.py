"""XLA on several replicas, on batches of many shapes and in evaluation."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from steps import Half, Line, assert_same_run, fit, floats, gan_recipe, line_with, mlp, points, trained
from tagger import Tagger, assert_matches, batches_of, by_hand, sentences

import stepkit
from stepkit.plans.rewrites import per_device
from stepkit.plans.tracing import snapshots
from stepkit.plans.xla.compiled_shapes import MOST_SHAPES


def is_compiled(x):
    """For each of some ones, 1 if XLA has compiled this and 0 if not. Only XLA clips a float that int32 cannot hold."""
    return tf.cast(tf.cast(x * 1e10, tf.int32) > 0, tf.float32)


class Telling(Line):
    def forward(self, x):
        return {"loss": self.w * x, "compiled": is_compiled(x)}

    def evaluate(self, x):
        return {"compiled": is_compiled(x), "loss": tf.abs(self.w * x - 1)}


@pytest.fixture(autouse=True)
def told_apart():
    if is_compiled(tf.ones(1)):
        pytest.skip("this processor clips a float that int32 cannot hold, as XLA does")


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize(("plan", "right"), [("graph", 0), ("xla", 1), ("fused", 1)])
def test_training_and_evaluation_are_compiled_alike(devices, plan, right):
    ones = stepkit.Arrays(np.ones(4, np.float32), 4)
    (row,) = fit(Telling, ones, eval_data=ones, plan=plan, devices=devices).history
    assert (row["compiled"], row["val_compiled"]) == (right, right)


def test_an_evaluation_that_draws_gives_what_evaluate_gives():
    class Drawing(Line):
        def evaluate(self, x):
            return {"noise": self.rng.normal([2]) * x}

    run = fit(Drawing, [floats(1, 2)], eval_data=[floats(1, 2)], plan="xla")
    assert run.history[0]["val_noise"] == stepkit.evaluate(run.step, [floats(1, 2)])["noise"]


def test_a_compiled_evaluation_raises_for_a_bad_index_in_a_later_batch():
    class Picking(Line):
        def evaluate(self, ids):
            return {"picked": tf.gather([1.0, 2.0], ids)}

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"7 is not in \[0, 2\)"):
        fit(Picking, [floats(1)], eval_data=[np.array([0]), np.array([7])], plan="xla")


@pytest.mark.slow
def test_two_compiled_replicas_make_the_update_of_one_device():
    batches = batches_of(sentences(11), 5)  # Uneven and empty shares, BatchNorm, a mask and a sparse gradient.
    assert_matches(fit(Tagger, batches, epochs=2, devices="cpu:2", plan="xla"), by_hand(batches, 2))


@pytest.mark.slow
def test_two_compiled_replicas_resume_exactly():
    stepkit.train(gan_recipe(), plan="xla", devices="cpu:2", steps=3, run_dir="run")
    resumed = stepkit.train(gan_recipe(), devices="cpu:2", epochs=2, run_dir="run")
    assert_same_run(resumed, stepkit.train(gan_recipe(), plan="xla", devices="cpu:2", epochs=2))


@pytest.mark.slow
def test_an_overflow_on_one_compiled_replica_skips_the_step_on_both():
    run = fit(Half, [floats(0.5, 1000), floats(0.25, 0.75)], precision="mixed_float16", devices="cpu:2", plan="xla")
    assert (run.step.w.numpy(), run.history[0]["optimizer_skipped_steps"]) == (-0.5, 1)


@pytest.mark.slow
def test_a_bad_index_on_the_second_replica_is_raised():
    step = line_with(lambda self, x: {"loss": self.w * tf.gather([1.0, 2.0], x)})
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"9 is not in \[0, 2\)"):
        fit(step, [np.array([0, 1]), np.array([0, 9])], devices="cpu:2", plan="xla")


@pytest.mark.slow
def test_each_replica_has_its_forward_and_backward_pass_in_one_stage(monkeypatch):
    found, stages_of = [], per_device.stages_of
    monkeypatch.setattr(per_device, "stages_of", lambda *given: found.extend(stages_of(*given)) or found)
    trained(lambda: mlp(4, 4, 1), lambda model, x: model(x), points(4), devices="cpu:2", plan="xla")
    products = [(each.device, count) for each in found if (count := sum(op.type == "MatMul" for op in each.ops))]
    assert sorted(products) == [("/device:CPU:0", 8), ("/device:CPU:1", 8)]


def lengths():
    return [np.ones([1, length], np.float32) for length in [*range(1, MOST_SHAPES + 4), 3, MOST_SHAPES + 3]]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["list", "dataset", "rows"])
def test_only_the_first_few_shapes_are_compiled_and_a_resume_knows_which(source):
    def data():
        rows = tf.ragged.constant([each[0].tolist() for each in lengths()])
        dataset = tf.data.Dataset.range(len(lengths())).map(lambda index: rows[index])
        dataset = dataset if source == "rows" else dataset.batch(1)  # In the former, only the first axis varies.
        return lengths() if source == "list" else dataset

    seen = []
    options = {"plan": "xla", "log_every": 1, "loggers": [lambda values, _: seen.append(values["compiled"])]}
    unbroken = fit(Telling, data, **options)
    taken = MOST_SHAPES + (source == "list")  # Its first shape has a trace of its own.
    assert [each == 1 for each in seen[:taken]] == [True] * taken and seen[taken] < 1
    assert unbroken.history[0]["compiled"] < 1
    fit(Telling, data, plan="xla", steps=taken, run_dir="run")
    assert_same_run(fit(Telling, data, plan="xla", run_dir="run"), unbroken)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("disk", ["sound", "full"])
def test_a_snapshot_of_large_variables_undoes_again_and_again(monkeypatch, dtype, disk):
    if disk == "full":
        monkeypatch.setattr(snapshots.tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b", buffering=0))  # noqa: PTH123, SIM115
    before = [tf.random.stateless_normal(shape, [0, 0], dtype=dtype) for shape in ([400, 400], [3], [500, 300])]
    variables = list(map(tf.Variable, before))
    undo = snapshots.snapshot_on_disk(variables, [])
    for _ in range(2):
        for each in variables:
            each.assign(each + 1)
        undo()
        assert all(tf.reduce_all(each == right) for each, right in zip(variables, before, strict=True))


@pytest.mark.slow
def test_a_rehearsal_leaves_no_trace_in_a_large_model():
    def make():
        return keras.Sequential([keras.Input([3]), layers.Dense(300), layers.Dense(300, kernel_initializer="ones")])

    found, right = (trained(make, lambda model, x: model(x), points(4), plan=each) for each in ("xla", "graph"))
    np.testing.assert_allclose(found.get_weights()[2], right.get_weights()[2], atol=1e-5)
