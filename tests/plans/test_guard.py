"""No compiled plan hides an error that the graph plan raises, and each runs on the device that it is given."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from steps import checkpoints, fit, floats, line_with

import stepkit

TABLE = floats(1, 2, 3)


def ids(last):
    return stepkit.Arrays(np.array([1, 2, 2, 1, 1, last]), 2, shuffle=False)


def in_a_loop(x):
    return tf.map_fn(lambda index: tf.constant(TABLE)[index], x, fn_output_signature=tf.float32)


def asserting(x):
    tf.debugging.assert_less(x, tf.constant(5, tf.int64), "too large")
    return tf.cast(x, tf.float32)


@tf.function
def helper(x):
    return tf.gather(TABLE, x)


CASES = {
    "gather": (lambda x: tf.gather(TABLE, x), -1, r"-1 is not in \[0, 3\)"),
    "label": (lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(x, tf.ones([2, 3])), 7, "label value of 7"),
    "points": (lambda x: tf.gather_nd(TABLE, x[:, None]), 3, "index"),
    "scatter": (lambda x: tf.scatter_nd(x[:, None], [1.0, 1.0], [3]), 3, "index"),
    "segments": (lambda x: tf.math.unsorted_segment_sum([1.0, 1.0], x, 3), 3, "out of range"),
    "division": (lambda x: tf.cast(6 // x, tf.float32), 0, "division by zero"),
    "loop": (in_a_loop, 3, "slice index 3"),
    "assertion": (asserting, 5, "too large"),
    "numerics": (lambda x: tf.debugging.check_numerics(1 / tf.cast(x, tf.float32), "bad row"), 0, "bad row"),
    "inverse": (lambda x: tf.linalg.inv(tf.linalg.diag(tf.cast(x, tf.float32))), 0, "not invertible"),
    "helper": (helper, 3, r"3 is not in \[0, 3\)"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("case", "plan"), list(zip(CASES, ["xla", "fused"] * len(CASES), strict=False)))
def test_an_error_in_a_later_batch_is_raised(case, plan):
    compute, wrong, message = CASES[case]
    step = line_with(lambda self, x: {"loss": self.w * compute(x)})
    for each in ("graph", plan):
        seen = []
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            fit(step, ids(wrong), plan=each, log_every=1, loggers=[lambda _, at, seen=seen: seen.append(at)])
        assert seen == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["xla", "fused"])
def test_an_embedding_trains_as_under_graph_and_a_bad_id_is_never_saved(plan):
    class Step(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer = layers.Embedding(3, 1, "zeros"), keras.optimizers.SGD(1.0)

        def train(self, x):
            return stepkit.minimize(lambda x: {"loss": self.model(x)}, x, {"loss": (self.model, self.optimizer)})

    assert fit(Step, ids(0), plan=plan).step.model.get_weights()[0][:, 0].tolist() == [-0.5, -1.5, -1]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"9 is not in \[0, 3\)"):
        fit(Step, ids(9), plan=plan, run_dir="run")
    assert 3 not in checkpoints("run")


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["xla", "fused"])
@pytest.mark.parametrize("make", [tf.distribute.OneDeviceStrategy, lambda name: tf.distribute.MirroredStrategy([name])])
def test_on_a_device_that_is_not_the_default_one(plan, make):
    step = line_with(lambda self, x: {"loss": self.w * tf.gather(TABLE, x)})
    for data in (ids(0), tf.data.Dataset.from_tensor_slices(ids(0).arrays).batch(2)):
        assert fit(step, data, plan=plan, devices=make("/cpu:1")).step.w.numpy() == -6.5
