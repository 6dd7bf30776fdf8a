"""A run leaves its process as it found it."""

import logging
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from steps import Line, fit, floats, trained
from tensorflow.python.framework import config
from tensorflow.python.ops import custom_gradient, gen_nn_ops

import stepkit
from stepkit.compat.global_rng import set_random_seed


def draws():
    return random.random(), np.random.rand(), float(tf.random.uniform([])), float(keras.random.uniform([]))


@pytest.mark.parametrize("fails", [False, True])
def test_the_callers_generators_go_on_where_they_were(fails):
    set_random_seed(7)
    right = draws(), draws()
    set_random_seed(7)
    first = draws()
    try:
        fit(Line, [floats(np.nan if fails else 1)])
    except stepkit.StepkitError:
        assert fails
    assert (first, draws()) == right


def process_state():
    patched = keras.Layer.add_loss, layers.BatchNormalization._moments, gen_nn_ops.conv2d
    summing = keras.optimizers.SGD._all_reduce_sum_gradients, custom_gradient._graph_mode_decorator
    return (
        *patched,
        *summing,
        config.is_op_determinism_enabled(),
        random.getstate(),
        logging.getLogger("stepkit").handlers,
    )


def test_runs_that_overlap_in_two_threads_leave_nothing_behind():
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def run(signals, waits_for):
        class Waiting(keras.optimizers.SGD):
            def update_step(self, *arguments):
                signals.set()
                assert waits_for.wait(60)
                super().update_step(*arguments)

        make = lambda: layers.Dense(1, use_bias=False, kernel_initializer="zeros")  # noqa: E731
        options = {"optimizer": lambda: Waiting(1.0), "devices": "cpu:2", "deterministic": True}
        return trained(make, lambda model, x: model(x), floats([1], [3]), **options).kernel.numpy().item()

    before = process_state()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(run, first_in, second_in)
        assert first_in.wait(60)
        second = pool.submit(run, second_in, first_out)
        assert first.result() == -2
        strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"], tf.distribute.ReductionToOneDevice())
        with strategy.scope():
            w, bystander = keras.Variable(0.0), keras.optimizers.SGD(1.0, name="bystander")
            bystander.build([w])
        strategy.run(lambda: bystander.apply([tf.constant(1.0)], [w]))
        first_out.set()
        assert second.result() == w.numpy() == -2
    assert process_state() == before


def test_the_fused_kernels_can_be_switched_off(monkeypatch):
    monkeypatch.setattr(tf.raw_ops, "ResourceApplyGradientDescent", None)
    monkeypatch.setattr(tf.compat.v1.nn, "fused_batch_norm", None)
    x = np.ones([2, 2, 2, 1], np.float32)
    norm = trained(layers.BatchNormalization, lambda model, x: model(x, training=True), x, fused_kernels=False)
    assert norm.beta.numpy().tolist() == [-1]
