"""The update that `minimize` makes, against values worked out by hand."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from steps import Line, Scale, fit, floats, line_with, mlp, points, trained

import stepkit
from stepkit import Mean, StepkitError, Weighted
from stepkit.optimize.gradients import unique_rows


def weight_after(forward, batch, **options):
    return fit(line_with(forward), [batch], **options).step.w.numpy()


@pytest.mark.parametrize(("batch", "right"), [([1, 2, 3, 4], -2.5), ([1, 2, 3], -2), ([4], -4), ([[1, 2], [3, 6]], -3)])
def test_averages_over_the_global_batch(devices, plan, batch, right):
    assert fit(Line, [floats(*batch)], devices=devices, plan=plan).step.w.numpy() == pytest.approx(right)


def test_masked_loss_is_the_mean_over_all_valid_tokens(devices):
    values = np.arange(80, dtype=np.float32).reshape(2, 40)
    mask = np.arange(40) < [[36], [6]]
    run = fit(line_with(lambda s, b: {"loss": Weighted(s.w * b[0], b[1])}), [(values, mask)], devices=devices)
    assert run.step.w.numpy() == pytest.approx(-values[mask].mean())


@pytest.mark.parametrize("weights", [floats(1, 3), floats([1], [3])])
@pytest.mark.parametrize(
    ("values", "right"), [(floats([1, 3], [5, 7]), -5), (floats(2, 6), -5), (floats([2], [6]), -5)]
)
def test_weights_line_up_with_the_leading_axes(values, weights, right):
    assert weight_after(lambda s, x: {"loss": Weighted(s.w * x, weights)}, values) == pytest.approx(right)


def test_a_wholly_masked_batch_changes_nothing(devices):
    assert weight_after(lambda s, x: {"loss": Weighted(s.w * x, x * 0)}, floats(1, 2), devices=devices) == 0


@pytest.mark.slow(every_version=True)
def test_ragged_losses_count_each_element_once(devices):
    batch = tf.ragged.constant([[1.0, 2.0, 3.0], [], [6.0]])
    assert weight_after(lambda s, x: {"loss": x * s.w}, batch, devices=devices) == pytest.approx(-3)
    weighted = weight_after(
        lambda s, b: {"loss": Weighted(b[0] * s.w, b[1])}, (batch, floats(1, 9, 3)), devices=devices
    )
    assert weighted == pytest.approx(-4)


@pytest.mark.parametrize(("batch", "right"), [([1, 2, 3], -2), ([4], -4)])
def test_mean_counts_by_share(devices, batch, right):
    found = weight_after(lambda s, x: {"loss": Mean(tf.reduce_mean(s.w * x))}, floats(*batch), devices=devices)
    assert found == pytest.approx(right)


def test_terms_of_a_list_are_added(devices):
    def forward(self, x):
        return {"loss": [(self.w + 1) * x, Mean(10 * self.w + 1), Weighted((self.w + 1) * x, x > 2)]}

    run = fit(line_with(forward), [floats(1, 2, 3)], devices=devices)
    assert run.step.w.numpy() == pytest.approx(-15)
    assert run.history[0]["loss"] == pytest.approx(2 + 1 + 3)


def test_forward_may_branch_on_a_tensor():
    def forward(self, x):
        factor = 1.0
        if tf.reduce_sum(x) > 2:
            factor = 2.0
        return {"loss": factor * self.w * x}

    assert weight_after(forward, floats(1, 3)) == -4


def test_all_gradients_are_taken_before_any_update(devices):
    class Product(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.a, self.b = tf.Variable(2.0), tf.Variable(3.0)
            self.first, self.second = keras.optimizers.SGD(1.0), keras.optimizers.SGD(1.0)

        def train(self, x):
            updates = {"a": (self.a, self.first), "b": (self.b, self.second)}
            stepkit.minimize(lambda x: dict.fromkeys("ab", self.a * self.b * x), x, updates)

    class Alternating(Product):
        def train(self, x):
            stepkit.minimize(lambda x: {"a": self.a * self.b * x}, x, {"a": (self.a, self.first)})
            stepkit.minimize(lambda x: {"b": self.a * self.b * x}, x, {"b": (self.b, self.second)})

    together, in_turn = (fit(step, [floats(1, 1)], devices=devices).step for step in (Product, Alternating))
    assert (together.a.numpy(), together.b.numpy()) == (-1, 1)
    assert (in_turn.a.numpy(), in_turn.b.numpy()) == (-1, 4)


def test_one_optimizer_for_two_losses_steps_once(devices):
    class Two(Line):
        def train(self, x):
            updates = {"one": (self.w, self.optimizer), "two": (self.w, self.optimizer)}
            stepkit.minimize(lambda x: {"one": self.w * x, "two": 2 * self.w * x}, x, updates)

    step = fit(Two, [floats(1, 3)], devices=devices).step
    assert (step.w.numpy(), step.optimizer.iterations.numpy()) == (-6, 1)


def test_a_layer_in_two_listed_models_moves_once(devices):
    def make():
        shared = Scale(1.0, keras.regularizers.L2(0.5))
        return [keras.Sequential([keras.Input([]), shared]) for _ in range(2)]

    models = trained(make, lambda models, x: models[0](x), floats(1, 3), devices=devices)
    assert models[0].weights[0].numpy() == pytest.approx(1 - 2 - 1)


def test_weight_penalty_counts_once_however_often_the_model_is_called(devices):
    model = trained(
        lambda: Scale(3.0, keras.regularizers.L2(0.5)), lambda m, x: m(x) - m(x), floats(1, 2, 3), devices=devices
    )
    assert model.w.numpy() == pytest.approx(0, abs=1e-6)


def test_added_losses_count_by_share(devices, plan):
    model = trained(lambda: Scale(adds_loss=True), lambda m, x: 0 * m(x), floats(1, 2, 3), devices=devices, plan=plan)
    assert model.w.numpy() == pytest.approx(-2)


@pytest.mark.parametrize("what", [lambda model: model, lambda model: model.trainable_variables])
def test_added_losses_of_every_call_count(devices, what):
    model = trained(
        lambda: Scale(adds_loss=True), lambda m, x: 0 * (m(x) + m(3 * x)), floats(1, 1), what, devices=devices
    )
    assert model.w.numpy() == pytest.approx(-4)


def test_added_losses_of_a_model_built_on_its_first_call_count_once(plan):
    class Lazy(keras.Model):
        def build(self, shape):
            self.inner = Scale(adds_loss=True)

        def call(self, x):
            return self.inner(x)

    model = trained(lambda: keras.Sequential([Lazy()]), lambda m, x: 0 * m(x), floats([2], [2]), plan=plan)
    assert model.weights[0].numpy() == pytest.approx(-2)


def test_an_added_loss_that_no_update_owns_is_named(capsys):
    def make():
        return [Scale(1.0), layers.ActivityRegularization(l2=1.0, name="stray")]

    trained(make, lambda m, x: m[1](m[0](x)), floats(1), what=lambda models: models[0])
    assert capsys.readouterr().err.count("'stray' adds a loss") == 1
    listed = trained(make, lambda m, x: m[1](m[0](x)), floats(1))
    assert listed[0].w.numpy() == pytest.approx(1 - 1 - 2)
    assert "adds a loss" not in capsys.readouterr().err


def test_gradients_are_summed_before_they_are_clipped(devices):
    clipping = lambda: keras.optimizers.SGD(1.0, clipnorm=1.0)  # noqa: E731
    batch = floats([6, 0], [0, 8])
    w = trained(
        lambda: tf.Variable([0.0, 0.0]),
        lambda w, x: tf.reduce_sum(w * x, 1),
        batch,
        optimizer=clipping,
        devices=devices,
    )
    np.testing.assert_allclose(w.numpy(), [-0.6, -0.8], rtol=1e-6)


def test_repeated_rows_of_a_sparse_gradient_are_merged(devices):
    model = trained(
        lambda: layers.Embedding(4, 1, embeddings_initializer="zeros"),
        lambda model, ids: 3 * model(ids),
        np.array([1, 3, 1]),
        optimizer=lambda: keras.optimizers.SGD(1.0, clipnorm=1.0),
        devices=devices,
    )
    np.testing.assert_allclose(model.get_weights()[0][:, 0], [0, -0.894, 0, -0.447], atol=1e-3)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("count", [0, 1, 200])
def test_rows_are_merged_in_the_order_of_tf_unique(count, is_compiled):
    ids = tf.constant(np.random.default_rng(0).integers(0, 50, count))
    function = tf.function(lambda ids: unique_rows(ids, 50), jit_compile=is_compiled).get_concrete_function(ids)
    assert [each.numpy().tolist() for each in function(ids)] == [each.numpy().tolist() for each in tf.unique(ids)]
    assert "Unique" not in {op.type for op in function.graph.get_operations()}


def test_a_loss_scale_optimizer_scales_and_skips(devices):
    def scaled():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0))

    assert trained(Scale, Scale.__call__, floats(1, 3), optimizer=scaled, devices=devices).w.numpy() == -2
    assert trained(Scale, Scale.__call__, floats(1, 1e38), optimizer=scaled, devices=devices).w.numpy() == 0


@pytest.mark.slow
def test_batch_norm_uses_the_whole_batch_unless_told_otherwise():
    def moving_mean(**options):
        make = lambda: layers.BatchNormalization(momentum=0.9)  # noqa: E731
        model = trained(
            make, lambda m, x: m(x, training=True), floats([0], [0], [10], [10]), devices="cpu:2", **options
        )
        return [part.numpy().item() for part in model.moving_mean.value.values]

    assert moving_mean() == pytest.approx([0.5, 0.5])
    assert moving_mean(batch_norm="local") == pytest.approx([0, 1])


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("devices", ["cpu", "cpu:2", "cpu:3"])
def test_gather_and_share_couple_examples_across_uneven_shares(devices):
    def forward(self, x):
        everyone = stepkit.gather((self.w + 1) * x)
        return {"loss": stepkit.share(everyone * tf.cumsum(everyone))}

    x = floats(1, 2, 3, 4, 5)
    assert weight_after(forward, x, devices=devices) == pytest.approx(-2 * (x * x.cumsum()).mean())


def test_works_without_the_driver_and_returns_what_forward_gave():
    step, outputs = Line(), {}

    def forward(x):
        outputs.update(loss=step.w * x, note="kept")
        return outputs

    assert stepkit.minimize(forward, tf.constant([1.0, 3.0]), {"loss": (step.w, step.optimizer)}) is outputs
    assert step.w.numpy() == -2


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda s, x: {"loss": tf.reduce_mean(s.w * x)}, r"^The loss 'loss' is a bare scalar.*stepkit\.Mean"),
        (lambda s, x: {"loss": [s.w * x, s.w]}, "bare scalar"),
        (lambda s, x: {"los": s.w * x}, "Did you mean 'los'"),
        (lambda s, x: s.w * x, "Return a dict"),
        (lambda s, x: {"loss": x}, "no gradient"),
        (lambda s, x: {"loss": None}, "'loss' is None"),
        (lambda s, x: {"loss": []}, "empty list"),
        (lambda s, x: {"loss": Mean(s.w * x)}, "Mean takes a scalar"),
        (lambda s, x: {"loss": Weighted(s.w * x, tf.ones([3]))}, r"shape \(2,\) and weights of shape \(3,\)"),
    ],
)
def test_a_wrong_loss_is_refused_with_the_fix(plan, forward, message):
    with pytest.raises(StepkitError, match=message):
        weight_after(forward, floats(1, 2), plan=plan)


def test_wrong_updates_are_refused_with_the_fix():
    model, optimizer, x = mlp(1), keras.optimizers.SGD(), tf.constant(points())

    def attempt(updates, message):
        with pytest.raises(StepkitError, match=message):
            stepkit.minimize(lambda x: {"loss": model(x)}, x, updates)

    attempt([model, optimizer], "Pass a dict")
    attempt({"loss": (optimizer, model)}, "pair of what to train and its optimizer")
    attempt({"loss": ("model", optimizer)}, "Pass a model, a variable")
    attempt({"loss": ([], optimizer)}, "lists nothing")
    optimizer.build(mlp(1).trainable_variables)
    attempt({"loss": (model, optimizer)}, "was built without")


def test_keras_layers_inside_a_module_are_trained(capsys):
    def make():
        module = tf.Module()
        module.inner = tf.Module()
        module.inner.layers, module.bias = [Scale(1.0, keras.regularizers.L2(0.5))], tf.Variable(0.0)
        return module

    module = trained(make, lambda m, x: m.inner.layers[0](x) + m.bias, floats(1, 3))
    assert (module.inner.layers[0].w.numpy(), module.bias.numpy()) == (1 - 2 - 1, -1)
    assert "2 parameters" in capsys.readouterr().out


def test_a_bare_variable_on_a_model_is_named_until_it_is_listed(capsys):
    def make():
        model = Scale()
        model.bias = tf.Variable(0.0)
        return model

    assert trained(make, lambda m, x: m(x) + m.bias, floats(1)).bias.numpy() == 0
    assert ".bias is a tf.Variable" in capsys.readouterr().err
    assert trained(make, lambda m, x: m(x) + m.bias, floats(1), lambda m: [m, m.bias]).bias.numpy() == -1
    assert "is a tf.Variable" not in capsys.readouterr().err
