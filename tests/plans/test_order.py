"""A variable that a step reads and then writes is read first, however late the read's thread is."""

import time

import keras
import pytest
import tensorflow as tf
from steps import fit, floats

import stepkit
from stepkit.compat.in_tensorflow.tf_order import in_traced_order


def late(variable):
    """A write that does not wait for this read overtakes it, as it now and then does on a busy machine."""
    with tf.control_dependencies([tf.numpy_function(lambda: time.sleep(0.05) or True, [], tf.bool)]):
        return variable.read_value()


@tf.custom_gradient
def steeper(first, second):
    """TensorFlow joins the results of a custom gradient in one op, as it does those of an all-reduce."""
    return (first + 1, second + 1), lambda one, other: (10 * one, 10 * other)


class Product(stepkit.TrainStep):
    """The gradient of `b` does not depend on `b`, like that of the last layer of a Wasserstein critic."""

    def __init__(self):
        super().__init__()
        self.a, self.b = tf.Variable(2.0), tf.Variable(3.0)
        self.optimizer = keras.optimizers.SGD(1.0)

    def loss(self, x):
        return self.a * late(self.b) * x

    def train(self, x):
        stepkit.minimize(lambda x: {"loss": self.loss(x)}, x, {"loss": ([self.a, self.b], self.optimizer)})


class WithItsOwnTape(Product):
    def train(self, x):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(self.loss(x))
        self.optimizer.apply(tape.gradient(loss, [self.a, self.b]), [self.a, self.b])


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("step", [Product, WithItsOwnTape])
def test_no_replica_takes_a_gradient_at_weights_that_are_already_updated(step):
    trained = fit(step, [floats(1, 1)], devices="cpu:2").step
    assert (trained.a.numpy(), trained.b.numpy()) == (-1, 1)


class Swap(stepkit.TrainStep):
    def __init__(self):
        super().__init__()
        self.kept, self.seen = tf.Variable(3.0), tf.Variable(0.0)

    def swap(self, x):
        old, new = steeper(late(self.kept), x[0])
        self.kept.assign(new)
        self.seen.assign(old)
        return x


PLACES = {
    "the step": lambda swap, x: swap(x),
    "a branch": lambda swap, x: tf.cond(x[0] > 0, lambda: swap(x), lambda: x),
    "a case": lambda swap, x: tf.switch_case(tf.cast(x[0] > 0, tf.int32), [lambda: x, lambda: swap(x)]),
    "a loop": lambda swap, x: tf.while_loop(lambda y: y[0] > 0, lambda y: [-swap(y)], [x]),
    "a function": lambda swap, x: tf.function(swap)(x),
    "a function in a branch": lambda swap, x: tf.cond(x[0] > 0, lambda: tf.function(swap)(x), lambda: x),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_custom_gradient_keeps_the_order_in(place):
    class Step(Swap):
        def train(self, x):
            PLACES[place](self.swap, x)

    step = fit(Step, [floats(5)]).step
    assert (step.kept.numpy(), step.seen.numpy()) == (6, 4)


@pytest.mark.slow(every_version=True)
def test_the_ops_between_the_stages_of_xla_keep_the_order():
    class Step(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            own = {"synchronization": tf.VariableSynchronization.ON_READ, "aggregation": tf.VariableAggregation.MEAN}
            self.kept, self.seen, self.scratch = (tf.Variable(each, **own) for each in (3.0, 0.0, 0.0))

        def train(self, x):
            large = tf.ones([400, 400]) * self.scratch  # XLA takes no Python, so a product makes the read late.
            with tf.control_dependencies([self.scratch.assign(tf.linalg.trace(large @ large), read_value=False)]):
                kept = self.kept.read_value()
            old, new = steeper(kept, tf.unique(x)[0])  # What is shaped by values stays outside the stages.
            self.kept.assign(new[0])
            self.seen.assign(old)

    step = fit(Step, [floats(5, 5)], devices="cpu:2", plan="xla").step
    assert (step.kept.numpy(), step.seen.numpy()) == (6, 4)


def test_predict_keeps_the_order():
    class Step(Swap):
        def train(self, x):
            pass

        def predict(self, x):
            return self.swap(x) * self.seen

    assert stepkit.predict(fit(Step, [floats(5)]).step, [floats(5)]) == [5 * 4]


def test_a_function_keeps_its_custom_gradient_in_the_step_and_for_later_traces():
    @tf.function
    def joined(a, b):
        first, second = steeper(a, b)
        return first * second

    class Step(Product):
        def loss(self, x):
            joined(self.b.read_value(), tf.stop_gradient(self.a))  # The same trace, called for another purpose.
            return joined(self.a.read_value(), late(self.b)) * x

    for _ in range(2):
        step = fit(Step, [floats(1)]).step
        assert (step.a.numpy(), step.b.numpy()) == (2 - 40, 3 - 30)


def test_what_waited_still_waits_and_the_trace_stays_as_it_was():
    def waiting(x):
        first, second, third = tf.sin(x, "first"), tf.cos(x, "second"), tf.tan(x, "third")
        with tf.control_dependencies([third]):
            one, other = tf.identity_n([first, second])
        with tf.control_dependencies([other]):
            return tf.negative(x, "follower"), tf.abs(one, "user")

    def inputs(nodes):
        return {node.name: {each.partition(":")[0] for each in node.input} for node in nodes}

    function = tf.function(waiting).get_concrete_function(tf.TensorSpec([]))
    before = inputs(function.graph.as_graph_def().node)
    after = inputs(in_traced_order(function).function_def.node_def)
    assert after["follower"] == {"x", "^first", "^second", "^third"} and after["user"] == {"first", "^third"}
    assert inputs(function.graph.as_graph_def().node) == before
