"""The tape of `minimize` records only what its updates need."""

import keras
import pytest
import tensorflow as tf
from keras import layers
from steps import Scale, floats, trained

import stepkit
from stepkit import StepkitError


def noting_its_gradient(taken):
    @tf.custom_gradient
    def identity(x):
        return x, lambda upstream: taken.append(None) or upstream

    return identity


class Lazy(keras.Model):
    def __init__(self, start):
        super().__init__()
        self.norm = layers.BatchNormalization(
            center=False, scale=False
        )  # Replicas meet in it, before the rest is built.
        self.dense = layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(start))

    def call(self, x):
        return self.dense(x + 0 * self.norm(x, training=True))


@pytest.mark.parametrize("make", [Scale, Lazy])
def test_a_teacher_gets_no_gradient(make, devices, plan):
    def forward(models, x):
        student, teacher = models
        return student(x) * noted(teacher(x))

    noted = noting_its_gradient(taken := [])
    student, _ = trained(
        lambda: [make(0.0), make(2.0)], forward, floats([1], [3]), lambda both: both[0], devices=devices, plan=plan
    )
    assert student.trainable_weights[0].numpy().item() == pytest.approx(-10) and not taken


def test_a_model_that_is_built_by_its_first_call_trains_in_mixed_precision(plan):
    model = trained(lambda: Lazy(0.0), Lazy.__call__, floats([1], [3]), precision="mixed_bfloat16", plan=plan)
    assert model.dense.kernel.numpy().item() == -2


def test_a_teachers_loop_and_function_keep_nothing_for_a_backward_pass():
    teacher, student, optimizer = layers.SimpleRNN(2), layers.Dense(2), keras.optimizers.SGD()
    teach = tf.function(layers.Dense(2))

    @tf.function
    def train(x):
        stepkit.minimize(lambda x: {"loss": student(x[:, 0]) * teach(teacher(x))}, x, {"loss": (student, optimizer)})

    library = train.get_concrete_function(tf.TensorSpec([4, 3, 2])).graph.as_graph_def().library
    names = [each.signature.name for each in library.function]
    assert names and not [name for name in names if "grad" in name or "backward" in name or "rewritten" in name]


class Module(tf.Module):
    def __init__(self, is_late=False):
        self.w, self.is_late = None, is_late

    def __call__(self, x):
        w = tf.Variable(0.0) if self.w is None else self.w
        self.w = self.w if self.is_late else w
        y = tf.raw_ops.Mul(x=w, y=x)
        self.w = w
        return y


def test_a_module_may_make_its_variable_in_its_first_call(plan):
    assert trained(Module, Module.__call__, floats(1, 3), plan=plan).w.numpy() == -2


def test_a_module_may_hold_layers_that_its_first_call_builds(devices, plan):
    def make():
        module = tf.Module()
        module.inner = keras.Sequential([Lazy(0.0)])
        return module

    module = trained(make, lambda module, x: module.inner(x), floats([1], [3]), devices=devices, plan=plan)
    assert module.inner.trainable_weights[0].numpy().item() == pytest.approx(-2)


def test_a_variable_that_joins_its_model_too_late_is_named():
    with pytest.raises(StepkitError, match="Assign it to its attribute first"):
        trained(lambda: Module(is_late=True), Module.__call__, floats(1, 3))
