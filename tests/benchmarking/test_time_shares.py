"""What the step's twins leave out and what they keep, and the shares that follow from their speeds."""

from contextlib import contextmanager

import keras
import numpy as np
import pytest
import tensorflow as tf
from steps import Plain, floats, mlp, points

import stepkit
from stepkit.benchmarking.measuring import parts, timing
from stepkit.benchmarking.measuring.timing import Timing
from stepkit.benchmarking.measuring.work import Work, work_of
from stepkit.benchmarking.results import time_shares
from stepkit.data.sources.cached import CachedPass
from stepkit.driver.running import open_job
from stepkit.driver.startup.start import start
from stepkit.training.resolving import resolve


@contextmanager
def planned(step, data, plan="graph", **options):
    with open_job(resolve(stepkit.Recipe(step, data)), stepkit.Options(plan=plan, steps=9, **options)) as job:
        plan = start(job).runner.training
        yield plan, CachedPass(plan.stream.upcoming())


class Watched(stepkit.TrainStep):
    """Notes the gradient that each replica computes, in an op that is pruned if nothing needs it."""

    def __init__(self):
        super().__init__()
        self.w, self.optimizer, self.gradients = tf.Variable(0.0), keras.optimizers.SGD(1.0), []

    def train(self, x):
        def note(gradient):
            self.gradients.append(float(gradient))
            return gradient

        @tf.custom_gradient
        def watched(w):
            return tf.identity(w), lambda d: tf.reshape(tf.numpy_function(note, [d], d.dtype, stateful=False), [])

        return stepkit.minimize(lambda x: {"loss": watched(self.w + 0) * x}, x, {"loss": (self.w, self.optimizer)})


def compiled_model():
    model = mlp(3)
    model.compile("adam", "mse")
    return model


def test_without_the_optimizer_the_backward_pass_still_runs(plan, devices):
    with planned(Watched, [floats(1, 3)], plan, devices=devices) as (real, batch):
        step = real.task.record.step
        parts.without_optimizer(real, batch).advance(1)
        assert (sum(step.gradients), step.w.numpy()) == (2, 0)
        real.advance(1)
        assert step.w.numpy() == -2


@pytest.mark.slow
def test_without_the_all_reduce_each_replica_is_alone():
    class Summing(stepkit.TrainStep):
        def train(self, x):
            total = tf.distribute.get_replica_context().all_reduce("SUM", tf.reduce_sum(x))
            return {"total": stepkit.Mean(total)}

    with planned(Summing, [floats(1, 3)], devices="cpu:2") as (real, batch):
        totals = []
        for each in (parts.without_optimizer(real, batch, all_reduces=False), real):
            real.task.reset()
            each.advance(1)
            totals.append(real.task.read()["total"])
        assert totals == [1, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "data", "name"),
    [(Plain, [points(4)], "xla"), (compiled_model, stepkit.Arrays((points(),) * 2, 4), "fused")],
)
def test_every_kind_of_step_runs_without_its_update(step, data, name):
    with planned(step, data, name) as (real, batch):
        models = real.task.record.members("models").values()
        before = [each.get_weights() for each in models]
        assert timing._without_updates(real, batch, 0.001)["optimizer"].plan.done > 0
        np.testing.assert_equal([each.get_weights() for each in models], before)


def test_an_update_that_cannot_be_left_out_is_not_called_free():
    @tf.function
    def update(optimizer, w):
        optimizer.apply([tf.ones([])], [w])

    class Hidden(Watched):
        def train(self, x):
            update(self.optimizer, self.w)

    with planned(Hidden, [floats(1)]) as (real, batch), pytest.raises(RuntimeError, match="outside the step"):
        timing._without_updates(real, batch, 0.001)


def taking(whole, *milliseconds, **more):
    without = dict(zip(("input", "optimizer", "all_reduce"), (1000 / each for each in milliseconds), strict=False))
    return Timing(1000 / whole, 0, None, without, **more)


@pytest.mark.parametrize(
    ("timings", "expected"),
    [
        ([taking(10, 8, 5, 4)], (0.2, 0.4, 0.1, 0.3)),
        ([taking(10, 8, 5), taking(30, 24, 15), taking(10, 1, 90)], (0.2, 0.5, 0, 0.3)),
        ([taking(10, 11, 12, 11)], (0, 1, 0, 0)),
        ([taking(10, 10, 5, 6)], (0, 0.5, 0, 0.5)),
        ([taking(10, 10, waiting=0.1)], (0.1, 0.9, 0, 0)),
        ([taking(10, 2, 1, waiting=0.2, has_one_shape=False)], (0.2, 0.4, 0, 0.4)),
    ],
    ids=["all", "drift and an outlier", "noise", "noise in one", "waiting", "shapes vary"],
)
def test_the_shares_add_up(timings, expected):
    shares = time_shares(timings)
    assert list(shares) == ["input", "compute", "all_reduce", "optimizer"]
    assert list(shares.values()) == pytest.approx(expected)


class Squaring(stepkit.TrainStep):
    def train(self, x):
        return {"value": tf.reduce_sum(tf.matmul(x, x, transpose_b=True), axis=1)}


def test_a_short_last_batch_is_no_other_shape():
    with planned(Squaring, stepkit.Arrays(points(10), 4)) as (real, _):
        assert work_of(real) == Work(2 * 4 * 4 * 3, rows=4, varies=False)
        real.advance(3)
        assert parts.has_one_shape(real)


def test_batches_of_several_shapes_give_their_mean():
    with planned(Squaring, [points(4, width) for width in (1, 2, 2, 7)]) as (real, _):
        assert work_of(real) == Work(2 * 4 * 4 * 3, rows=4, varies=True)
        assert not parts.has_one_shape(real)
