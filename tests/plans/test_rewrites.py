"""The rewrites of a traced step do less work, or do it faster, and leave the update as the eager plan makes it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from steps import assert_close_weights, fit, trained

import stepkit
from stepkit.compat.in_tensorflow import tf_onednn
from stepkit.optimize.shortcuts.shared_backward import share_backward_passes
from stepkit.plans.rewrites import cpu_products, matrices


def needed_types(outputs):
    found, waiting = set(), [each.op for each in outputs]
    while waiting:
        found.add(op := waiting.pop())
        waiting += [each.op for each in op.inputs if each.op not in found]
    return [op.type for op in found]


class Halving(layers.Layer):
    """Dropout with a fixed mask."""

    def call(self, x):
        return tf.where(x > 0.1, x / 0.5, 0.0)


class Centring(layers.Layer):
    def call(self, x):
        return x - tf.reduce_mean(x, 0)


def convolutions(*between):
    first = [layers.Conv2D(4, 3, 2, "same"), layers.LeakyReLU(0.2)]
    return [*first, layers.Conv2D(16, 3, activation="tanh"), *between, layers.Flatten(), layers.Dense(1)]


def dense(*between):
    return [layers.Flatten(), layers.Dense(8, "tanh"), layers.Dense(128, "relu"), *between, layers.Dense(1)]


JUDGES = {  # With the products that sharing saves.
    "dense": (dense, 2),
    "convolutions": (convolutions, 2),
    "dropout": (lambda: dense(Halving()), 2),
    "pooling": (lambda: convolutions(layers.MaxPooling2D()), 2),
    "mixing": (lambda: dense(Centring()), 0),
    "batch norm": (lambda: convolutions(layers.BatchNormalization()), 0),
    "two scores": (lambda: [*dense()[:-1], layers.Dense(2)], 0),
}


@pytest.mark.parametrize("rows", [5, None])
@pytest.mark.parametrize("kind", JUDGES)
def test_two_losses_share_a_backward_pass_only_where_examples_are_judged_alone(kind, rows):
    keras.utils.set_random_seed(0)
    make, saved = JUDGES[kind]
    judge, products = keras.Sequential([keras.Input([8, 8, 1]), *make()]), []

    def gradients(fake, shares):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(fake)
            scores = judge(fake, training=True)
            fooling, judging = tf.nn.softplus(-scores), tf.nn.relu(scores) ** 2  # The second is 0 for some.
        found = [tape.gradient(fooling, fake), *tape.gradient(judging, judge.trainable_variables)]
        found = list(map(tf.identity, found))
        if shares:
            share_backward_passes(tf.compat.v1.get_default_graph())
        types = needed_types(found)
        products.append(types.count("MatMul") + types.count("Conv2DBackpropInput"))
        return found

    fake, spec = tf.random.stateless_normal([5, 8, 8, 1], [1, 2]), tf.TensorSpec([rows, 8, 8, 1])
    traced = tf.function(gradients, autograph=False)
    right, found = (traced.get_concrete_function(spec, shares)(fake) for shares in (False, True))
    for one, other in zip(found, right, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)
    is_opaque = rows is None and kind == "dropout"  # Its gradient then asks at run time which axes to sum.
    assert products[0] - products[1] == (0 if is_opaque else saved)


class PenalisedGAN(stepkit.TrainStep):
    def __init__(self):
        super().__init__()
        self.maker = keras.Sequential([keras.Input([8, 8, 1]), layers.Dense(1)])
        self.judge = keras.Sequential([keras.Input([8, 8, 1]), *dense()])
        self.optimizers = {"g": keras.optimizers.SGD(0.1), "d": keras.optimizers.SGD(0.1)}

    def forward(self, real):
        fake = self.maker(real)
        with tf.GradientTape() as tape:
            tape.watch(fake)
            on_fake = self.judge(fake)
        penalty = tf.reduce_sum(tape.gradient(on_fake, fake) ** 2, [1, 2])
        return {
            "g": tf.nn.softplus(-on_fake),
            "d": tf.nn.softplus(on_fake) + tf.nn.softplus(-self.judge(real)) + penalty,
        }

    def train(self, real):
        updates = {"g": (self.maker, self.optimizers["g"]), "d": (self.judge, self.optimizers["d"])}
        return stepkit.minimize(self.forward, real, updates)


def images(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.slow
def test_a_gan_with_a_gradient_penalty_trains_as_it_does_eagerly(devices):
    found, right = (
        fit(PenalisedGAN, [images(5, 8, 8, 1)] * 2, **how).step for how in ({"devices": devices}, {"plan": "eager"})
    )
    assert_close_weights(found.maker, right.maker)
    assert_close_weights(found.judge, right.judge)


@pytest.fixture
def on_onednn(monkeypatch):
    """The types of the ops that go there. Every product counts as large, on any x86 processor."""
    if not all(map(_has_kernel, tf_onednn._KERNELS.values())):
        pytest.skip("this build of TensorFlow has no oneDNN")
    used, through = [], tf_onednn.through_onednn
    monkeypatch.setattr(tf_onednn, "lies_idle", lambda: True)
    monkeypatch.setattr(tf_onednn, "through_onednn", lambda op: used.append(op.type) or through(op))
    monkeypatch.setattr(matrices, "LEAST_PRODUCTS", 0)
    monkeypatch.setattr(matrices, "_LEAST_PLAIN", 0)
    return used


def _has_kernel(name):
    from tensorflow.python.framework import kernels

    return bool(kernels.get_registered_kernels_for_op(name).kernel)


def every_kind_of_product():
    x = inputs = keras.Input([9, 11, 3])
    x = layers.Conv2D(8, 3, padding="same", activation="tanh")(x)
    x = layers.Conv2D(8, 3, dilation_rate=2, padding="same")(layers.Conv2D(8, 1, groups=2)(x))
    x = layers.Conv2D(8, (3, 2), strides=2)(x)
    x = layers.Conv2DTranspose(8, 4, strides=2, padding="same")(layers.Conv2D(9, 4, strides=(2, 2), padding="same")(x))
    x = layers.Reshape([-1, 8])(x)
    return keras.Model(inputs, layers.Dense(2)(layers.SimpleRNN(3)(layers.MultiHeadAttention(2, 2)(x, x))))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"devices": "cpu:3"}], ids=["one device", "an empty share"])
def test_onednn_makes_the_same_update(on_onednn, options):
    def run(**options):
        loss = lambda model, x: (model(x) - 1) ** 2  # noqa: E731
        return trained(
            every_kind_of_product, loss, images(2, 9, 11, 3), optimizer=lambda: keras.optimizers.SGD(0.1), **options
        )

    assert_close_weights(run(**options), run(plan="eager"))
    assert set(on_onednn) == set(tf_onednn._KERNELS)


def test_onednn_reaches_into_a_loop_and_leaves_the_trace_as_it_was(on_onednn):
    @tf.function
    def power(x):
        for _ in tf.range(2):
            x = x @ x
        return x

    function = power.get_concrete_function(tf.TensorSpec([2, 2]))
    faster, x = cpu_products.with_fast_products(function), tf.constant([[1.0, 1.0], [0.0, 1.0]])
    assert faster is not function and on_onednn == ["MatMul"]
    for each in (faster, tf.function(lambda x: function(x), jit_compile=True)):  # XLA knows no op of oneDNN's.
        assert each(x).numpy().tolist() == [[1, 4], [0, 1]]


def test_no_fused_kernels_keeps_to_the_usual_ones(on_onednn):
    trained(lambda: layers.Dense(2), lambda model, x: model(x), images(2, 3), fused_kernels=False)
    assert on_onednn == []


def assert_same_values(compute, *shapes, rows):
    """The rewrites must leave the result and its gradients as they are."""

    @tf.function(autograph=False)
    def all_of(*given):
        with tf.GradientTape() as tape:
            tape.watch(given)
            result = tf.sin(compute(*given))
        return [result, *tape.gradient(result, given)]

    specs = [tf.TensorSpec([rows if size == 5 else size for size in shape]) for shape in shapes]
    function, given = all_of.get_concrete_function(*specs), [tf.constant(images(*shape)) for shape in shapes]
    for found, right in zip(cpu_products.with_fast_products(function)(*given), function(*given), strict=True):
        np.testing.assert_allclose(found, right, atol=1e-4)


@pytest.mark.parametrize("rows", [5, None])
@pytest.mark.parametrize(
    ("equation", "is_a_stack"),
    [("aecd,abcd->acbe", True), ("acbe,aecd->abcd", True), ("abc,adb->dca", True), ("abc,acd->abd", True),
     ("ab,cb->ca", False), ("abc,abc->a", False), ("abcd,acde->abe", False), ("...b,bc->...c", False),
     ("abb,abc->ac", False)],
)  # fmt: skip
def test_an_einsum_keeps_its_values(on_onednn, equation, is_a_stack, rows):
    operands = equation.partition("->")[0].replace("...", "a").split(",")
    shapes = [[{"a": 5, "b": 2, "c": 3, "d": 3, "e": 4}[axis] for axis in each] for each in operands]
    assert_same_values(lambda *given: tf.einsum(equation, *given), *shapes, rows=rows)
    assert on_onednn.count("BatchMatMulV2") == 3 * is_a_stack


@pytest.mark.parametrize("rows", [5, None])
@pytest.mark.parametrize(
    ("shapes", "how", "products"),
    [(([5, 3, 3], [3, 3]), {}, 3), (([5, 2, 3, 4], [4, 2]), {}, 3), (([5, 3, 3], [3, 3]), {"adj_y": True}, 3),
     (([5, 3, 3], [3, 3]), {"adj_x": True}, 0), (([3, 3], [5, 3, 3]), {}, 0), (([5, 3, 3], [1, 3, 3]), {}, 0)],
)  # fmt: skip
def test_a_stack_times_one_matrix_is_one_product_and_so_are_its_gradients(on_onednn, shapes, how, products, rows):
    assert_same_values(lambda x, y: tf.raw_ops.BatchMatMulV2(x=x, y=y, **how), *shapes, rows=rows)
    assert on_onednn.count("MatMul") == products
