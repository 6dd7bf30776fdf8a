"""A column that meets a vector is told of, and a matrix that is meant is not."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from mistaken import X, Y, mistakes_of, names, step_with
from steps import points

import stepkit
from stepkit.compat.watching import watching_real_ops
from stepkit.mistakes.broadcasts import Broadcasts


def in_a_loop(scores, y):
    return tf.while_loop(lambda i, _: i < 2, lambda i, total: (i + 1, total + tf.reduce_sum(scores - y)), (0, 0.0))[1]


def distances(scores, y):
    a, b = tf.concat([scores, y[:, None]], 1), tf.concat([y[:, None], scores], 1)
    return tf.reduce_sum(a * a, 1, keepdims=True) + tf.reduce_sum(b * b, 1) - 2 * tf.matmul(a, b, transpose_b=True)


# Each is a loss of scores (B, 1) and y (B,).
SLIPS = {
    "returned": lambda s, y: tf.square(s - y),
    "other way round": lambda s, y: tf.abs(y - s),
    "mean": lambda s, y: tf.reduce_mean((s - y) ** 2),
    "one axis summed": lambda s, y: tf.reduce_sum(keras.ops.square(keras.ops.subtract(s, y)), axis=-1),
    "weights": lambda s, y: tf.square(s - y[:, None]) * tf.abs(y),
    "cross-entropy": lambda s, y: -(y * tf.math.log_sigmoid(s) + (1 - y) * tf.math.log_sigmoid(-s)),
    "target": lambda s, y: tf.square(tf.stop_gradient(y + 0.9 * s) - s),
    "labels of ones": lambda s, y: tf.square(s - 0.9 * tf.ones(tf.shape(s)[0])),
    "constant labels": lambda s, y: tf.square(s - tf.ones(8)),
    "a GAN's labels": lambda s, y: tf.square(s - tf.concat([tf.ones(4), tf.zeros(4)], 0)),
    "huber": lambda s, y: tf.where(tf.abs(s - y) < 1, (s - y) ** 2, tf.abs(s - y)),
    "flattened": lambda s, y: tf.reshape(tf.square(s - y), [-1]),
    "in a loop": in_a_loop,
    "in a function": lambda s, y: tf.function(lambda s, y: tf.reduce_mean(s * y))(s, y),
}
MEANT = {
    "squeezed": lambda s, y: tf.square(tf.squeeze(s, -1) - y),
    "expanded": lambda s, y: tf.square(s - y[:, None]),
    "keras loss": lambda s, y: keras.losses.MeanSquaredError()(y, s),
    "ranking": lambda s, y: tf.nn.softplus(tf.transpose(s) - s) * tf.cast(y[:, None] > y[None, :], tf.float32),
    "ranking, briefly": lambda s, y: tf.nn.softplus(s[:, 0] - s) * tf.sign(y[:, None] - y),
    "hinge": lambda s, y: tf.nn.relu(1 + tf.sin(s[:, 0])[:, None] - s[:, 0] * y),
    "similarities": lambda s, y: tf.reduce_logsumexp(tf.matmul(s, s, transpose_b=True), 1),
    "distances": distances,
    "in-batch softmax": lambda s, y: tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(8), s * y),
    "without its diagonal": lambda s, y: (s - y) * (1 - tf.eye(8)),
    "hardest pair": lambda s, y: tf.reduce_max(s - y, 1),
    "as many centres as rows": lambda s, y: tf.square(s - tf.linspace(0.0, 1.0, 8)),
    "as many in a table": lambda s, y: tf.square(s - np.arange(8, dtype="float32")),
    "as many features": lambda s, y: s * tf.reduce_mean(tf.tile(y[:, None], [1, 8]), 0),
}


def found_in(loss, plan, rows=8):
    broadcasts, weight = Broadcasts("Step.train"), tf.Variable(tf.ones([3, 1]))

    def step(x, y):
        with tf.GradientTape() as tape:
            total = tf.reduce_mean(loss(x @ weight, y))
        return tape.gradient(total, weight)

    batch = tf.constant(X[:8]), tf.constant(Y[:8])
    broadcasts.lineage.note_batch(batch)
    with watching_real_ops(broadcasts.note):
        if plan == "eager":
            step(*batch)
        else:
            tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec([rows, 3]), tf.TensorSpec([rows]))
    return {each.subject for each in broadcasts.mistakes()}


@pytest.mark.parametrize("case", SLIPS)
def test_a_slip_is_found_at_its_line(case, plan):
    (place,) = found_in(SLIPS[case], plan)
    assert "test_broadcasts.py, line" in place


@pytest.mark.parametrize("case", MEANT)
def test_what_is_meant_passes(case, plan):
    assert found_in(MEANT[case], plan) == set()


def test_the_size_of_the_batch_need_not_be_known():
    assert found_in(SLIPS["mean"], "graph", None) and not found_in(distances, "graph", None)


def squared(self, scores, y):
    return stepkit.Mean(tf.reduce_mean(tf.square(scores - y)))


def test_a_run_tells_once_with_the_shapes_and_the_line(plan, devices):
    data = stepkit.Arrays((X[:12], Y[:12]), 8)  # The short batch is traced too.
    (mistake,) = mistakes_of(step_with(loss=squared), data, plan=plan, devices=devices)
    size, line = 8 if devices == "cpu" else 4, squared.__code__.co_firstlineno + 1
    assert f"test_broadcasts.py, line {line}, a tensor of shape ({size}, 1) meets one of shape ({size},)" in str(
        mistake
    )


def test_in_micro_batches_and_in_a_rare_variant(plan):
    def loss(self, scores, y):
        return tf.square(scores - (y if self.every(3) else y[:, None]))

    assert names(mistakes_of(step_with(loss=loss, micro_batches=2), plan=plan, steps=3)) == ["broadcast"]


def test_a_table_of_frequencies_as_long_as_the_batch_is_no_slip():
    frequencies = tf.constant(np.geomspace(1, 100, 256), tf.float32)  # Over 128 entries: captured as a Placeholder.

    def loss(self, scores, y):
        time = self.rng.uniform([256, 1])
        code = tf.concat([tf.sin(time * frequencies), tf.cos(time * frequencies)], 1)
        return tf.square(scores[:, 0] - y) * tf.reduce_mean(tf.square(code), 1)

    data = stepkit.Arrays((points(256), points(256)[:, 0]), 256)
    assert names(mistakes_of(step_with(loss=loss), data, plan="graph")) == []
