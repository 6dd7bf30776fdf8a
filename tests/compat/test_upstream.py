"""Fails when TensorFlow or Keras changes a private name that stepkit relies on. test_workers covers the cluster's."""

import random
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from processes import ROOT
from steps import mlp

from stepkit import StepkitError
from stepkit.compat import patches
from stepkit.compat.in_keras import keras_internals
from stepkit.compat.in_tensorflow import tf_data, tf_graphs, tf_runtime, tf_variables


def test_no_other_module_imports_private_names():
    private = re.compile(r"tensorflow\.python|keras\.src|tf\.__internal__")
    paths = (path for path in (ROOT / "stepkit").rglob("*.py") if private.search(path.read_text()))
    users = {path.relative_to(ROOT / "stepkit").parts[0] for path in paths}
    assert users == {"compat"}


def test_autograph_converts_even_where_it_is_off_and_passes_our_errors_through():
    def sign(x):
        return 1 if x > 0 else -1

    def refuse(x):
        raise StepkitError("As it was written.")

    def traced(function):
        return tf.function(tf.autograph.experimental.do_not_convert(lambda x: tf_graphs.with_autograph(function)(x)))

    assert traced(sign)(tf.constant(-2)) == -1
    with pytest.raises(StepkitError, match=r"^As it was written\.$"):
        traced(refuse)(tf.constant(0))


def test_functions_and_the_runtime():
    assert [tf_graphs.is_xla_compiled(tf.function(abs, jit_compile=each)) for each in (True, None)] == [True, False]
    assert tf_runtime.runtime_has_started()
    assert [tf_graphs.is_stateful(each) for each in ("PrintV2", "Add", "a_function")] == [True, False, False]


def test_variables_read_at_once_keep_their_order_their_device_and_their_values(caplog):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        mirrored = tf.Variable(4.0)
    table = tf.Variable([[1.0], [2.0]])
    table.scatter_add(tf.IndexedSlices([[1.0]], [0]))  # From now on, TensorFlow writes to it in place.
    variables = [table, mirrored.values[1], tf.Variable(b"a"), mirrored, tf.Variable(3, dtype=tf.int64), table]
    values = tf_variables.read_all(iter(variables))
    table.scatter_add(tf.IndexedSlices([[1.0]], [0]))
    mirrored.assign_add(1)
    variables[4].assign_add(1)
    assert [np.asarray(each).tolist() for each in values] == [[[2], [2]], 4, b"a", 4, 3, [[2], [2]]]
    assert values[1].device.endswith("CPU:1") and not caplog.records
    assert tf.function(lambda: tf_variables.read_all([table]))()[0].numpy().tolist() == [[3], [2]]
    assert tf_variables.read_all([]) == []


def test_ops_and_traces_are_watched_and_inputs_replaced():
    def doubling_sines(op_type, inputs, outputs, is_traced):
        seen.append((op_type, is_traced))
        return [outputs[0] * 2] if op_type == "Sin" and is_traced else None

    def wave(x):
        total = tf.add(x, x)
        tf_graphs.replace_input(total.op, 1, tf.sin(x))
        return total

    seen, x = [], tf.constant(1.0)
    with tf_graphs.watching_ops(doubling_sines), patches.noting_traces() as names:
        assert tf.function(wave, autograph=False)(x).numpy() == pytest.approx(1 + 2 * tf.sin(x).numpy())
    assert ("Sin", False) in seen and names == ["wave"]
    graph = tf.function(lambda: tf.function(tf.sin, jit_compile=True)(x)).get_concrete_function().graph
    assert sum(map(tf_graphs.must_compile, graph.as_graph_def().node)) == 1


@pytest.mark.parametrize("order", [1, -1])
def test_one_watcher_of_ops_neither_undoes_nor_blinds_another(order):
    def doubling(op_type, inputs, outputs, is_traced):
        return [outputs[0] * 2] if op_type == "Sin" and is_traced else None

    seen = []
    first, second = [doubling, lambda op_type, inputs, outputs, _: seen.append((op_type, len(outputs)))][::order]
    with tf_graphs.watching_ops(first), tf_graphs.watching_ops(second), tf_graphs.watching_traced_ops((), print):
        sine = tf.function(lambda x: tf.sin(tf.cos(x)), autograph=False)(tf.constant(0.0))
        tf.tan(1.0)
    assert sine.numpy() == pytest.approx(2 * tf.sin(1.0).numpy())
    assert {("Sin", 1), ("Cos", 1), ("Tan", 1)} <= set(seen)


def test_global_randomness_is_swapped():
    def op_seeds(seed):
        before = tf_runtime.swap_global_randomness((seed, random.Random(seed), generator))
        try:
            keras.random.uniform([])
            return tf.compat.v1.get_seed(None)
        finally:
            tf_runtime.swap_global_randomness(before)

    generator = keras.random.SeedGenerator(1)
    assert op_seeds(5) == op_seeds(5) != op_seeds(6) and op_seeds(5)[0] == 5
    assert generator.state.numpy().tolist() != [1, 0]


def test_layers_and_their_variables():
    norm = layers.BatchNormalization()
    model = keras.Sequential([keras.Input([3]), keras.Sequential([norm])])
    model.trainable = False
    assert norm in keras_internals.sublayers(model) and keras_internals.own_variables(model) == []
    assert [each.name for each in keras_internals.own_variables(norm)] == [
        "gamma",
        "beta",
        "moving_mean",
        "moving_variance",
    ]
    assert [each.name for each in keras_internals.thawable_variables(model)] == ["gamma", "beta"]
    functional = keras.Model(model.inputs, model.outputs)
    assert [keras_internals.is_layer_graph(each) for each in (model, functional, keras.Model())] == [True, True, False]
    assert {"_layers", "_operations", "_functional"} <= keras_internals.bookkeeping_attributes() & {
        *vars(model),
        *vars(functional),
    }


def test_optimizers():
    optimizer, (kernel, bias) = keras.optimizers.SGD(0.5, use_ema=True), mlp(1).weights
    optimizer.apply([tf.ones_like(kernel)], [kernel])
    assert keras_internals.knows_variable(optimizer, kernel) and not keras_internals.knows_variable(optimizer, bias)
    assert [each is kernel for each in keras_internals.trained_variables(optimizer)] == [True]
    assert keras_internals.learning_rate_source(optimizer).numpy() == 0.5
    ((variable, average),) = keras_internals.moving_averages(optimizer)
    assert variable is kernel and (average.numpy() == kernel.numpy()).all()


def test_endless_datasets():
    unknown = tf.data.Dataset.range(3).repeat().filter(lambda _: True)
    finite = tf.data.Dataset.range(3).filter(lambda _: True)
    assert tf_data.dataset_is_endless(unknown.batch(2)) and tf_data.dataset_is_endless(
        tf.data.Dataset.zip(unknown, unknown)
    )
    for dataset in (finite, unknown.take(2), unknown.take_while(lambda x: x < 2), tf.data.Dataset.zip(unknown, finite)):
        assert not tf_data.dataset_is_endless(dataset)


def test_added_losses_of_every_call_are_collected():
    layer = layers.ActivityRegularization(l1=1.0)
    with patches.collecting_added_losses() as added:
        layer(tf.ones([1, 1]))
        layer(tf.ones([1, 3]))
    layer(tf.ones([1, 5]))
    assert [(owner, float(term)) for owner, term in added] == [(layer, 1), (layer, 3)]


def test_determinism_is_turned_off_again():
    with tf_runtime.op_determinism(), pytest.raises(RuntimeError, match="determinism is enabled"):
        before = tf_runtime.swap_global_randomness((None, None, None))
        try:
            tf.random.normal([])
        finally:
            tf_runtime.swap_global_randomness(before)
    assert not tf_runtime.config.is_op_determinism_enabled()


def test_batch_norm_takes_other_moments():
    norm = layers.BatchNormalization(momentum=0.0)
    with patches.computing_moments_with(lambda layer, x, mask: (tf.constant([7.0]), tf.constant([9.0]))):
        norm(tf.ones([2, 1]), training=True)
    assert (norm.moving_mean.numpy(), norm.moving_variance.numpy()) == (7, 9)
    norm(tf.ones([2, 1]), training=True)
    assert norm.moving_mean.numpy() == 1


def test_image_ops_go_through_another_caller():
    flat, solid = tf.ones([1, 2, 2, 1]), tf.ones([1, 2, 2, 2, 1])

    def totals():
        images = [
            tf.nn.conv2d(flat, tf.ones([1, 1, 1, 1]), 1, "VALID"),
            tf.nn.conv3d(solid, tf.ones([1, 1, 1, 1, 1]), [1] * 5, "VALID"),
            tf.nn.depthwise_conv2d(flat, tf.ones([1, 1, 1, 1]), [1] * 4, "VALID"),
            tf.nn.max_pool2d(flat, 2, 2, "VALID"),
            tf.nn.max_pool3d(solid, 2, 2, "VALID"),
            tf.pad(flat, [[0, 0], [1, 1], [0, 0], [0, 0]], "REFLECT"),
        ]
        return [float(tf.reduce_sum(each)) for each in images]

    with patches.calling_image_ops_with(lambda op, x: op(10 * x)):
        assert totals() == [40, 80, 40, 10, 10, 80]
    assert totals() == [4, 8, 4, 1, 1, 8]


def test_an_optimizer_can_be_kept_from_summing():
    strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"], tf.distribute.ReductionToOneDevice())
    with strategy.scope():
        w, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)
        optimizer.build([w])
    strategy.run(lambda: optimizer.apply([tf.constant(1.0)], [w]))
    with patches.applying_summed_gradients([optimizer], strategy, branches=False):
        strategy.run(lambda: optimizer.apply([tf.constant(1.0)], [w]))
    assert w.numpy() == -3 and strategy.extended._use_merge_call()


def test_a_watched_op_still_gives_a_list():
    with tf_graphs.watching_traced_ops((), print):
        joined = tf.function(lambda x: tf.stack(tf.unstack(x) + [x[0]]), autograph=False)(tf.constant([1, 2]))  # noqa: RUF005
    assert joined.numpy().tolist() == [1, 2, 1]
