"""Any number of devices and of micro-batches gives the update of a loop that was written by hand for one."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from on_workers import Remembering, Typed, assert_any_dtype_comes_through
from steps import Line, Scale, assert_close_weights, assert_same_run, fit, floats, line_with, points, trained
from tagger import Tagger, assert_matches, batches_of, by_hand, sentences

import stepkit
from stepkit import Mean, StepkitError, Weighted
from stepkit.store.checkpoint import read_manifest
from stepkit.store.manager import find_checkpoint


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["cpu", "cpu:2", "cpu:3"])
def test_several_epochs_equal_a_hand_written_loop(devices):
    batches = batches_of(sentences(11), 5)
    assert_matches(fit(Tagger, batches, epochs=3, devices=devices), by_hand(batches, 3))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_any_sizes_masks_replicas_and_micro_batches(seed):
    rng = np.random.default_rng(seed)
    size, replicas, pieces = int(rng.integers(1, 9)), 1 + seed % 3, int(rng.integers(2, 4)) if seed < 4 else 1
    data = sentences(size + int(rng.integers(0, size + 1)), seed)
    source = tf.data.Dataset.from_tensor_slices(data).batch(size) if seed % 2 else batches_of(data, size)
    run = fit(lambda: Tagger(pieces == 1, pieces), source, epochs=2, devices=f"cpu:{replicas}")
    assert_matches(run, by_hand(batches_of(data, size), 2, normalises=pieces == 1))


@pytest.mark.parametrize(
    "strategy",
    [
        lambda: tf.distribute.OneDeviceStrategy("/cpu:1"),
        lambda: tf.distribute.MirroredStrategy(["/cpu:2"]),
        lambda: tf.distribute.MirroredStrategy(["/cpu:1", "/cpu:2"], tf.distribute.ReductionToOneDevice()),
    ],
)
def test_a_strategy_from_python(strategy):
    assert fit(Line, [floats(1, 2, 3)], devices=strategy(), run_dir="run").step.w.numpy() == pytest.approx(-2)


def test_one_all_reduce_of_the_gradients_serves_all_optimizers(monkeypatch):
    reduced, reduce = [], tf.distribute.ReductionToOneDevice.batch_reduce

    def noting(self, op, pairs, *more, **options):
        reduced.append([value.values[0].shape.as_list() for value, _ in pairs])
        return reduce(self, op, pairs, *more, **options)

    class Two(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.a, self.b = tf.Variable(tf.ones([5])), tf.Variable(tf.ones([7]))
            self.first = keras.optimizers.SGD(1.0, clipnorm=1.0)
            self.second = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0))

        def train(self, x):
            updates = {"a": (self.a, self.first), "b": (self.b, self.second)}
            stepkit.minimize(lambda x: {"a": x * self.a, "b": x * self.b}, x, updates)

    monkeypatch.setattr(tf.distribute.ReductionToOneDevice, "batch_reduce", noting)
    fit(Two, [floats([1], [2])], devices="cpu:2", plan="eager")
    assert [shapes for shapes in reduced if any(shapes)] == [[[5], [7]]]


def by_its_own_tape(make_optimizer):
    class Own:
        def __init__(self):
            self.w, self.models, self.optimizers = tf.Variable([0.0, 0.0]), {}, {"sgd": make_optimizer()}

        def train(self, x):
            with tf.GradientTape() as tape:
                loss = self.optimizers["sgd"].scale_loss(tf.reduce_sum(self.w * x) / 2)
            self.optimizers["sgd"].apply_gradients([(tape.gradient(loss, self.w), self.w)])

    return Own


def test_a_step_with_its_own_tape_clips_the_sum(devices, plan):
    step = by_its_own_tape(lambda: keras.optimizers.SGD(1.0, clipnorm=1.0))
    run = fit(step, [floats([6, 0], [0, 8])], devices=devices, plan=plan)
    np.testing.assert_allclose(run.step.w.numpy(), [-0.6, -0.8], rtol=1e-6)


def test_a_step_with_its_own_loss_scale_skips_on_all(devices):
    step = by_its_own_tape(lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0)))
    run = fit(step, [floats([1, 1], [1e38, 1]), floats([1, 2], [3, 4])], devices=devices)
    assert run.step.w.numpy().tolist() == [-2, -3]
    assert (run.history[0]["sgd_skipped_steps"], run.history[0]["sgd_loss_scale"]) == (1, 2**14)


def test_the_optimizer_may_accumulate_gradients(devices):
    class Accumulating(Line):
        def __init__(self):
            super().__init__()
            self.optimizer = keras.optimizers.SGD(1.0, gradient_accumulation_steps=2)

    assert fit(Accumulating, [floats(1, 2), floats(3, 4)], devices=devices).step.w.numpy() == pytest.approx(-2.5)


def in_pieces(forward, count):
    def train(self, x):
        return stepkit.minimize(self.forward, x, {"loss": (self.w, self.optimizer)}, micro_batches=count)

    return type("Pieces", (line_with(forward),), {"train": train})


def test_micro_batches_return_what_one_pass_would(devices, plan):
    def forward(self, x):
        mean = tf.reduce_mean(x)
        return {"loss": self.w * x, "x": x, "mean": Mean(mean), "masked": Weighted(x, x > 1), "all": [Weighted(x, 2)]}

    run = fit(in_pieces(forward, 3), [floats(1, 2, 3, 4)], devices=devices, plan=plan)
    assert run.step.w.numpy() == pytest.approx(-2.5)
    assert {"x": 2.5, "mean": 2.5, "masked": 3, "all": 2.5}.items() <= run.history[0].items()


@pytest.mark.parametrize("count", [1, 2])
def test_learned_weights_of_a_loss_get_their_gradient(devices, count):
    step = in_pieces(lambda self, x: {"loss": Weighted(x, 1 + self.w * x)}, count)
    assert fit(step, [floats(1, 2, 6)], devices=devices).step.w.numpy() == pytest.approx(-floats(1, 2, 6).var())


def test_a_loss_whose_length_depends_on_the_data_counts_each_element_once(plan):
    step = in_pieces(lambda self, x: {"loss": self.w * x[x > 1]}, 2)
    assert fit(step, [floats(1, 2, 3, 4)], plan=plan).step.w.numpy() == pytest.approx(-3)


@pytest.mark.slow(every_version=True)
def test_an_empty_micro_batch_leaves_batch_norm_alone():
    class Normed(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.norm, self.optimizer = layers.BatchNormalization(momentum=0.9), keras.optimizers.SGD()

        def train(self, x):
            forward = lambda x: {"loss": self.norm(x, training=True)}  # noqa: E731
            stepkit.minimize(forward, x, {"loss": (self.norm, self.optimizer)}, micro_batches=2)

    norm = fit(Normed, tf.data.Dataset.from_tensor_slices(floats([10])).batch(4)).step.norm
    assert norm.moving_mean.numpy() == pytest.approx([1])


@pytest.mark.parametrize(
    ("count", "batch", "message"),
    [(0, floats(1), "micro_batches is 0"), (1.5, floats(1), "whole number"), (2, 1.0, "only scalars")],
)
def test_wrong_micro_batches_are_refused(count, batch, message):
    with pytest.raises(StepkitError, match=message):
        fit(in_pieces(Line.forward, count), [batch])


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("mode", ["synced", "local"])
def test_batch_norm_stays_finite_with_an_empty_share(mode):
    make = lambda: layers.BatchNormalization(momentum=0.9)  # noqa: E731
    norm = trained(make, lambda m, x: m(x, training=True), floats([4]), devices="cpu:2", batch_norm=mode)
    right = [0.4, 0.4 if mode == "synced" else 0]
    assert [part.numpy().item() for part in norm.moving_mean.value.values] == pytest.approx(right)


def test_batch_norm_keeps_its_digits_beside_a_large_mean():
    x = 10_000 + points(7, 1)
    make = lambda: layers.BatchNormalization(momentum=0.0)  # noqa: E731
    norm = trained(make, lambda m, x: m(x, training=True), x, devices="cpu:2")
    assert norm.moving_variance.numpy().item() == pytest.approx(x.astype(np.float64).var(), rel=1e-5)


def moments_by_definition(x, axes, keepdims=False):
    """An older TensorFlow's own have a wrong second derivative."""
    squares = tf.square(x - tf.reduce_mean(x, axes, keepdims=True))
    return tf.reduce_mean(x, axes, keepdims), tf.reduce_mean(squares, axes, keepdims)


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("norm", [layers.BatchNormalization, layers.LayerNormalization])
def test_a_gradient_penalty_through_spectral_and_other_normalisation(devices, norm, monkeypatch):
    def make():
        inner = layers.Dense(3, activation="tanh")
        return keras.Sequential([keras.Input([3]), layers.SpectralNormalization(inner), norm()])

    def penalty(critic, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            scores = tf.tanh(critic(x, training=True))
        return tf.square(tf.reduce_sum(tf.square(tape.gradient(scores, x)), 1) - 1)

    found = trained(make, penalty, points(5), optimizer=lambda: keras.optimizers.SGD(0.001), devices=devices, epochs=2)
    monkeypatch.setattr(tf.nn, "moments", moments_by_definition)
    keras.utils.set_random_seed(0)
    critic, optimizer = make(), keras.optimizers.SGD(0.001)
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(penalty(critic, tf.constant(points(5))))
        optimizer.apply(tape.gradient(loss, critic.trainable_variables), critic.trainable_variables)
    assert_close_weights(found, critic)


def test_an_in_batch_softmax_sees_the_whole_batch(devices):
    def forward(self, batch):
        embeddings, labels = batch
        logits = (self.w + 1) * embeddings @ tf.transpose(stepkit.gather(embeddings))
        flags = stepkit.gather(labels > 0)
        return {"loss": tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits), "flags": flags}

    run = fit(line_with(forward), [(np.ones((4, 2), np.float32), np.arange(4, dtype=np.int32))], devices=devices)
    assert (run.history[0]["loss"], run.history[0]["flags"]) == pytest.approx((np.log(4), 0.75))


def test_any_dtype_is_gathered_and_predicted(devices):
    class Gathering(Typed):
        def predict(self, x):
            return stepkit.share(stepkit.gather(super().predict(x)))

    for device in tf.config.list_logical_devices():
        with tf.device(device.name):
            tf.constant(0.0, tf.float32)  # TensorFlow caches it, and would give it for -0.0 too.
    assert_any_dtype_comes_through(devices=devices)
    assert_any_dtype_comes_through(Gathering, devices=devices, plan="eager")


def test_rows_of_another_shape_on_each_replica_are_refused():
    step = line_with(lambda self, x: {"loss": self.w * stepkit.gather(tf.ones([1, tf.cast(x[0], tf.int32)]))})
    with pytest.raises(tf.errors.InvalidArgumentError, match="Pad them to one shape"):
        fit(step, [floats(1, 3)], devices="cpu:2")


@pytest.mark.slow
def test_state_that_differs_between_replicas_resumes_exactly():
    data = stepkit.Arrays(points(20), 4)
    fit(Remembering, data, steps=3, run_dir="run", devices="cpu:2")
    resumed, unbroken = (fit(Remembering, data, epochs=2, run_dir=each, devices="cpu:2") for each in ("run", None))
    assert_same_run(resumed, unbroken)


def test_a_frozen_model_is_stored_once(tmp_path):
    class Frozen(Line):
        def __init__(self):
            super().__init__()
            self.teacher = Scale(2.0)

    fit(Frozen, [floats(1, 2)], devices="cpu:3", run_dir="run")
    variables = read_manifest(find_checkpoint(tmp_path / "run")[0])["variables"]
    assert [len(set(each["tensors"])) for each in variables if each["owner"] == "teacher"] == [1]


@pytest.mark.slow(every_version=True)
def test_own_rows_on_one_machine_is_all_rows_and_resumes_without_loading(devices):
    loaded = []

    def load(rows):
        loaded.append(rows.tolist())
        return (rows + np.random.uniform(size=len(rows))).astype(np.float32)

    data = stepkit.OwnRows(stepkit.Arrays(np.arange(9), 2, shuffle=False), load)
    unbroken = fit(Line, data, epochs=2, devices=devices)
    assert loaded[:5] == [[0, 1], [2, 3], [4, 5], [6, 7], [8]]
    fit(Line, data, steps=8, devices=devices, run_dir="run")
    loaded.clear()
    assert_same_run(fit(Line, data, epochs=2, devices=devices, run_dir="run"), unbroken)
    assert [2, 3] not in loaded and [4, 5] not in loaded
