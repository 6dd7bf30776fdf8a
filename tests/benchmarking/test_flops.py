"""The FLOPs of a step, against counts by hand."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from steps import mlp, points, state_of

import stepkit
from stepkit.benchmarking.flops import Uncountable, flops_of
from stepkit.benchmarking.graphs.products import cost_of
from stepkit.driver.running import open_job
from stepkit.driver.startup.start import start
from stepkit.training.resolving import resolve


def counted(step, data, **options):
    with open_job(resolve(stepkit.Recipe(step, data)), stepkit.Options(plan="graph", steps=1, **options)) as job:
        runner = start(job).runner
        before = state_of(runner.record.step)
        flops = flops_of(runner.training.first_trace(), runner.training.stream.current.peek())
        np.testing.assert_equal(state_of(runner.record.step), before)
        return flops


def with_open_axes(batch):
    spec = tf.TensorSpec([None, *batch.shape[1:]])
    return tf.data.Dataset.from_tensors(batch).map(lambda x: tf.compat.v1.placeholder_with_default(x, spec.shape))


def training(make_model, *, through_input=False, **more):
    class Step(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.model, self.gain, self.optimizer = make_model(), tf.Variable(1.0), keras.optimizers.SGD()

        def forward(self, x):
            return {"loss": tf.square(self.model(self.gain * x, training=True))}

        def train(self, x):
            trained = [self.model, self.gain] if through_input else self.model
            return stepkit.minimize(self.forward, x, {"loss": (trained, self.optimizer)}, **more)

    return Step


def logging(compute):
    class Step(stepkit.TrainStep):
        def train(self, x):
            return {"value": stepkit.Mean(tf.reduce_sum(compute(self, x)))}

    return Step


def square(x):
    return x @ tf.ones([3, 3])


SQUARE = 2 * 4 * 3 * 3  # For four points.
# For one example: the first layer forward and for its weights, and the second for its input too.
MLP = 2 * (2 * 3 * 5) + 3 * (2 * 5 * 2)


@pytest.mark.parametrize("data", [list, lambda batches: with_open_axes(*batches)], ids=["fixed", "open"])
def test_the_gradient_of_the_batch_is_left_out_and_replicas_add_up(data, devices):
    assert counted(training(lambda: mlp(5, 2)), data([points(7)]), devices=devices) == 7 * MLP


def test_micro_batches_add_up(devices):
    assert counted(training(lambda: mlp(5, 2), micro_batches=3), [points(7)], devices=devices) == 7 * MLP


def test_a_compiled_model():
    def make():
        model = mlp(5, 2)
        model.compile("adam", "mse")
        return model

    assert counted(make, stepkit.Arrays((points(8), points(8, 2)), 4)) == 4 * MLP


@pytest.mark.parametrize(
    ("layer", "shape", "multiply_adds"),
    [
        (lambda: layers.Conv1D(5, 3), (9, 2), 7 * 5 * 3 * 2),
        (lambda: layers.Conv2D(5, (3, 2), strides=2, padding="same"), (8, 6, 2), 4 * 3 * 5 * 3 * 2 * 2),
        (lambda: layers.Conv2D(6, 3, groups=2), (5, 5, 4), 3 * 3 * 6 * 9 * 2),
        (lambda: layers.Conv3D(5, 2), (3, 4, 5, 2), 2 * 3 * 4 * 5 * 8 * 2),
        (lambda: layers.Conv2DTranspose(5, 4, strides=2, padding="same"), (3, 3, 2), 3 * 3 * 2 * 16 * 5),
        (lambda: layers.Conv3DTranspose(5, 2, strides=2), (1, 2, 3, 2), 6 * 2 * 8 * 5),
        (lambda: layers.DepthwiseConv2D(3, depth_multiplier=2), (5, 6, 4), 3 * 4 * 8 * 9),
        (lambda: layers.Dense(5), (6, 2), 6 * 2 * 5),
        (lambda: layers.EinsumDense("abc,cde->abde", (6, 5, 7)), (6, 2), 6 * 2 * 5 * 7),
    ],
)
def test_each_gradient_of_a_layer_costs_what_its_forward_pass_does(layer, shape, multiply_adds):
    step = training(lambda: keras.Sequential([keras.Input(shape), layer()]), through_input=True)
    assert counted(step, with_open_axes(np.ones([3, *shape], "float32"))) == 3 * (3 * 2 * multiply_adds)


def test_products_by_their_axes():
    def compute(_, x):
        a, b = x[:, :, None] * tf.ones([5]), tf.ones([1, 3, 7])
        sparse = tf.SparseTensor([[0, 0], [1, 2]], [1.0, 2.0], [9, 4])
        products = [
            tf.linalg.matmul(a, b, transpose_a=True),
            tf.raw_ops.Einsum(inputs=[a, b], equation="...ij,...ik->...jk"),
            tf.raw_ops.Einsum(inputs=[a, a], equation="ij...,ij...->..."),
            tf.raw_ops.Einsum(inputs=[a], equation="abc->cb"),
            tf.sparse.sparse_dense_matmul(sparse, x),
        ]
        return sum(map(tf.reduce_sum, products))

    assert counted(logging(compute), [points(4)]) == 2 * (2 * 4 * 5 * 7 * 3 + 4 * 3 * 5 + 2 * 3)


@pytest.mark.slow(every_version=True)
def test_an_rnn_counts_for_each_time_step():
    step = training(lambda: keras.Sequential([keras.Input([None, 2]), layers.LSTM(5)]))
    data = tf.data.Dataset.from_generator(lambda: [np.ones([3, 7, 2])], output_signature=tf.TensorSpec([None, None, 2]))
    of_input, of_state = 2 * 3 * 2 * 20, 2 * 3 * 5 * 20
    assert counted(step, data) == 7 * (2 * of_input + 3 * of_state)


def test_a_cudnn_rnn_uses_each_weight_once_a_time_step():
    @tf.function
    def rnn(x, state, weights):
        return tf.raw_ops.CudnnRNNV3(input=x, input_h=state, input_c=state, params=weights, sequence_lengths=[1]).output

    graph = rnn.get_concrete_function(*(tf.TensorSpec(each) for each in ([7, 3, 2], [1, 3, 5], [180]))).function_def
    (cost,) = filter(None, map(cost_of, graph.node_def))
    assert (cost.factor, [(each.tensor, each.begin, each.end) for each in cost.axes]) == (
        2,
        [("x", 0, 2), ("weights", 0, None)],
    )


@pytest.mark.parametrize("jit_compile", [False, True])
def test_each_call_of_a_function_counts_what_it_needs(jit_compile):
    both = tf.function(lambda x: (square(x), square(square(2 * x))), jit_compile=jit_compile)
    assert counted(logging(lambda _, x: both(x)[0] + both(-x)[1]), [points(4)]) == 3 * SQUARE


def test_loops_and_branches_that_shapes_decide():
    def compute(_, x):
        unused = x
        for turn in tf.range(tf.shape(x)[0]):
            unused = square(unused)
            if turn > 0:
                for _ in tf.range(turn):
                    x = square(x)
        return x

    assert counted(logging(compute), with_open_axes(points(4))) == (1 + 2 + 3) * SQUARE


def test_variants_count_by_their_share_of_the_steps():
    def compute(step, x):
        for period, products in ((4, 1), (6, 10)):
            for _ in range(products * step.every(period)):
                x = square(x)
        return x

    assert counted(logging(compute), [points(4)]) == SQUARE / 4 + 10 * SQUARE / 6


@pytest.mark.parametrize(
    ("compute", "reason"),
    [
        (lambda step, x: tf.cond(step.iteration % 5 == 0, lambda: square(x), lambda: x), "whether a branch"),
        (lambda step, x: tf.cond(step.rng.uniform([]) < 0.5, lambda: square(x), lambda: x), "whether a branch"),
        (lambda _, x: tf.while_loop(lambda x: tf.norm(x) < 99, lambda x: [square(x)], [x])[0], "how often a loop"),
        (lambda _, x: tf.py_function(square, [x], tf.float32), "inside EagerPyFunc"),
    ],
)
def test_what_cannot_be_known_is_not_guessed(compute, reason):
    with pytest.raises(Uncountable, match=reason):
        counted(logging(compute), [points(4)])


def test_a_branch_without_products_does_not_matter():
    step = logging(lambda step, x: tf.cond(step.iteration % 5 == 0, lambda: -x, lambda: x) @ tf.ones([3, 3]))
    assert counted(step, [points(4)]) == SQUARE
