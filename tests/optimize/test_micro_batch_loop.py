"""Micro-batches in a loop: a graph that does not grow, and the results of the pieces one after another."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from steps import Line, assert_same_run, fit, floats, points
from tagger import Tagger, assert_matches, batches_of, by_hand, sentences

import stepkit
from stepkit import Mean, Weighted
from stepkit.compat.in_tensorflow.tf_graphs import nodes_in
from stepkit.driver.progress import as_saved
from stepkit.driver.saving import checkpointing
from stepkit.optimize.micro_batches import looping


def in_pieces(forward, count):
    """A function from a batch to the weight after one update, and the outputs."""
    w, optimizer = tf.Variable(0.0), keras.optimizers.SGD(1.0)
    optimizer.build([w])

    def update(batch):
        outputs = stepkit.minimize(lambda x: forward(w, x), batch, {"loss": (w, optimizer)}, micro_batches=count)
        plain = {key: vars(each) if isinstance(each, Weighted | Mean) else each for key, each in outputs.items()}
        return w.read_value(), plain

    return update


def op_types(concrete):
    return [node.op for node in nodes_in(concrete.graph)]


def has_a_loop(concrete):
    return not {"While", "StatelessWhile"}.isdisjoint(op_types(concrete))


def assert_same(found, right):
    for one, other in zip(*(tf.nest.flatten(each, expand_composites=True) for each in (found, right)), strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [643, None])
def test_the_graph_does_not_grow_with_their_number(rows):
    def size(count):
        spec = (tf.TensorSpec([rows, 3], tf.int64), tf.TensorSpec([rows, 3]))
        return len(op_types(tf.function(_updating(count)).get_concrete_function(spec)))

    assert size(64) <= size(8)


def _updating(count):
    step = Tagger(False, count)
    step.model(tf.ones([1, 3], tf.int64))
    return lambda batch: step.train(batch) and None


def of_every_kind(w, x):
    return {
        "loss": w * x,
        "mean": Mean(tf.reduce_mean(x)),
        "masked": Weighted(x, x > 1),
        "count": tf.shape(x)[0],
        "wide": tf.stack([x, -x], 1) > 2,
    }


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("rows", "known"), [(8, 8), (11, 11), (8, None), (11, None), (2, None)])
def test_outputs_come_back_whole_and_in_order(rows, known, compiles):
    x = tf.range(rows, dtype=tf.float32)
    concrete = tf.function(in_pieces(of_every_kind, 4), jit_compile=compiles).get_concrete_function(
        tf.TensorSpec([known])
    )
    (w, outputs), (_, right) = concrete(x), in_pieces(of_every_kind, 4)(x)
    assert has_a_loop(concrete) and w.numpy() == pytest.approx(-(rows - 1) / 2)
    assert concrete.structured_outputs[1]["wide"].shape.as_list() == [known, 2]
    for one, other in zip(tf.nest.flatten(outputs), tf.nest.flatten(right), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-6)


def test_ragged_sparse_and_text_outputs_are_joined():
    def forward(w, batch):
        return {"loss": batch[0] * w, "batch": batch}

    ragged = tf.ragged.constant([[1.0, 2.0], [], [3.0], [4.0, 5.0, 6.0], [7.0], [8.0], [9.0]])
    batch = (ragged, tf.sparse.from_dense(ragged.to_tensor()), tf.constant(list("abcdefg")), tf.constant(2.0))
    concrete = tf.function(in_pieces(forward, 5)).get_concrete_function(batch)
    w, outputs = concrete(batch)
    assert has_a_loop(concrete) and w.numpy() == pytest.approx(-5)
    assert_same(outputs["batch"], batch)


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("known", [None, 8])
@pytest.mark.parametrize("pick", [lambda x: x[x > 2], lambda x: x[: tf.reduce_sum(tf.cast(x > 2, tf.int32))]])
def test_xla_keeps_the_length_of_each_piece_where_it_depends_on_the_data(pick, known):
    x, update = floats(3, 1, 5, 6, 1, 1, 7, 1), in_pieces(lambda w, x: {"loss": w * pick(x), "x": pick(x)}, 4)
    w, outputs = tf.function(update, jit_compile=True, input_signature=[tf.TensorSpec([known])])(x)
    assert outputs["x"].numpy().tolist() == [3, 5, 6, 7] and w.numpy() == pytest.approx(-5.25)


@pytest.mark.slow(every_version=True)
def test_arrays_of_two_open_lengths_lose_no_row():
    update = in_pieces(lambda w, batch: {"loss": [w * batch[0], w * batch[1]], "batch": batch}, 4)
    function = tf.function(update, input_signature=[(tf.TensorSpec([None]),) * 2])
    batch = (tf.range(10.0), tf.range(7.0))
    w, outputs = function(batch)
    assert w.numpy() == pytest.approx(-4.5 - 3)
    assert_same(outputs["batch"], batch)


def test_a_forward_that_changes_from_piece_to_piece_is_unrolled():
    calls = []

    def forward(w, x):
        calls.append(x)
        return {"loss": w * x, **({} if len(calls) == 1 else {"later": x})}

    assert tf.function(in_pieces(forward, 4))(tf.range(8.0))[0].numpy() == pytest.approx(-3.5)


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "plan"), [("cpu:2", "graph"), ("cpu", "fused")])
def test_the_update_is_that_of_a_hand_written_loop(devices, plan):
    data = sentences(14)
    source = stepkit.Arrays(data, 14, shuffle=False)
    source = source if plan == "fused" else tf.data.Dataset.from_tensor_slices(data).batch(14)
    run = fit(lambda: Tagger(False, 4), source, epochs=2, devices=devices, plan=plan)
    assert_matches(run, by_hand(batches_of(data, 14), 2, normalises=False))


class Noisy(stepkit.TrainStep):
    def __init__(self):
        super().__init__()
        self.model = keras.Sequential([layers.Dense(3), layers.BatchNormalization(), layers.Dropout(0.5)])
        self.optimizer, self.seen = keras.optimizers.Adam(0.1), keras.metrics.Mean()

    def train(self, x):
        return stepkit.minimize(self.forward, x, {"loss": (self.model, self.optimizer)}, micro_batches=4)

    def forward(self, x):
        noise = self.rng.normal(tf.shape(x)) + tf.random.normal(tf.shape(x)) + tf.random.normal(tf.shape(x), seed=1)
        self.seen.update_state(noise)
        return {"loss": tf.square(self.model(x + noise, training=True) - 1)}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"devices": "cpu:2", "batch_norm": "local"}])
def test_draws_metrics_and_statistics_are_those_of_unrolled_pieces(options, monkeypatch):
    looped = fit(Noisy, [points(24)], epochs=2, **options)
    monkeypatch.setattr(looping, "may_loop", lambda: False)
    assert_same_run(looped, fit(Noisy, [points(24)], epochs=2, **options))


@pytest.mark.slow(every_version=True)
def test_pieces_that_meet_other_replicas_are_unrolled():
    class Gathering(Line):
        def train(self, x):
            forward = lambda x: {"loss": stepkit.share(stepkit.gather(self.w * x))}  # noqa: E731
            return stepkit.minimize(forward, x, {"loss": (self.w, self.optimizer)}, micro_batches=3)

    assert fit(Gathering, [floats(1, 2, 3, 4, 5, 6)], devices="cpu:2").step.w.numpy() == pytest.approx(-3.5)


@pytest.mark.slow(every_version=True)
def test_a_run_from_before_the_loop_stays_unrolled(monkeypatch):
    class Counting(Line):
        def train(self, x):
            return stepkit.minimize(self.forward, x, {"loss": (self.w, self.optimizer)}, micro_batches=8)

        def forward(self, x):
            calls.append(None)
            return super().forward(x)

    def passes_traced(epochs):
        calls.clear()
        fit(Counting, [points(8, 1)], epochs=epochs, run_dir="run")
        return len(calls)

    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(checkpointing, "as_saved", lambda *records: as_saved(*records) | {"micro_batches": {}})
        assert passes_traced(1) == 2
    assert [passes_traced(2), passes_traced(3)] == [8, 8]
