"""stepkit against `Model.fit`, against a hand-written loop, and against itself with calls of other lengths."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, regularizers
from steps import Plain, assert_close_weights, assert_same_run, fit, gan_recipe, mlp, points

import stepkit


def regularised_model():
    return keras.Sequential(
        [
            keras.Input([3]),
            layers.Dense(8, kernel_regularizer=regularizers.L2(0.05), activity_regularizer=regularizers.L1(0.02)),
            layers.BatchNormalization(momentum=0.8, gamma_regularizer=regularizers.L2(0.01)),
            layers.ReLU(),
            layers.Dense(2, bias_regularizer=regularizers.L1(0.01)),
        ]
    )


def test_equals_model_fit(devices, plan):
    x, y = points(23), points(23, 2)

    class Supervised(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.model = regularised_model()
            self.optimizer = keras.optimizers.SGD(0.05, momentum=0.9)

        def train(self, batch):
            return stepkit.minimize(self.forward, batch, {"loss": (self.model, self.optimizer)})

        def forward(self, batch):
            return {"loss": tf.square(self.model(batch[0], training=True) - batch[1])}

    run = fit(Supervised, stepkit.Arrays((x, y), 6, shuffle=False), epochs=3, seed=7, devices=devices, plan=plan)
    keras.utils.set_random_seed(7)
    reference = regularised_model()
    reference.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse")
    reference.fit(x, y, batch_size=6, epochs=3, shuffle=False, verbose=0)
    assert_close_weights(run.step.model, reference)


def gan_losses(generator, discriminator, real, noise):
    on_fake, on_real = discriminator(generator(noise)), discriminator(real)
    return {"g": tf.nn.softplus(-on_fake), "d": tf.nn.softplus(on_fake) + tf.nn.softplus(-on_real)}


@pytest.mark.parametrize("optimizer", [keras.optimizers.SGD, keras.optimizers.Adam])
def test_equals_a_hand_written_gan_loop(devices, optimizer):
    real, noise = points(22), points(22, 2)

    class GAN(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.nets = {"g": mlp(4, 3, inputs=2), "d": mlp(4, 1)}
            self.rules = {"g": optimizer(0.02), "d": optimizer(0.03)}

        def train(self, batch):
            updates = {name: (self.nets[name], self.rules[name]) for name in "gd"}
            return stepkit.minimize(lambda b: gan_losses(self.nets["g"], self.nets["d"], *b), batch, updates)

    run = fit(GAN, stepkit.Arrays((real, noise), 5, shuffle=False), epochs=2, devices=devices)

    keras.utils.set_random_seed(0)
    by_hand = GAN()
    for row in run.history:
        seen = []
        for start in range(0, 22, 5):
            with tf.GradientTape(persistent=True) as tape:
                losses = gan_losses(*by_hand.nets.values(), real[start : start + 5], noise[start : start + 5])
                means = {name: tf.reduce_mean(loss) for name, loss in losses.items()}
            gradients = {
                name: tape.gradient(means[name], net.trainable_variables) for name, net in by_hand.nets.items()
            }
            for name, net in by_hand.nets.items():
                by_hand.rules[name].apply(gradients[name], net.trainable_variables)
            seen.extend(losses["d"].numpy())
        assert row["d"] == pytest.approx(np.mean(seen), abs=1e-5)
    for name in "gd":
        assert_close_weights(run.step.nets[name], by_hand.nets[name])


def test_a_plain_object_trains_as_in_its_own_loop(devices, plan):
    run = fit(Plain, stepkit.Arrays(points(), 4, shuffle=False), epochs=2, devices=devices, plan=plan)
    keras.utils.set_random_seed(0)
    by_hand = Plain()
    for row in run.history:
        by_hand.metrics["loss"].reset_state()
        for batch in points().reshape(5, 4, 3):
            by_hand.train(batch)
        assert row["loss"] == pytest.approx(float(by_hand.metrics["loss"].result()), abs=1e-5)
    assert run.step.iteration.numpy() == 10
    for name in "ab":
        assert_close_weights(run.step.models[name], by_hand.models[name])


SOURCES = {
    "arrays": lambda: stepkit.Arrays(points(64), 4),
    "dataset": lambda: tf.data.Dataset.from_tensor_slices(points(62)).shuffle(62).batch(4),
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_length_of_a_call_cannot_change_the_bits(devices, source, monkeypatch):
    from stepkit.driver.timing import CallSizer

    def run_in_calls_of(length):
        calls = []

        def advance(sizer, *limits):
            calls.append(sizer.plan.advance(length))
            return calls[-1]

        monkeypatch.setattr(CallSizer, "advance", advance)
        run = stepkit.train(gan_recipe(data=SOURCES[source]), epochs=2, devices=devices)
        assert max(calls) == min(length, 16)
        return run

    whole = run_in_calls_of(1000)
    assert_same_run(run_in_calls_of(1), whole)
    assert_same_run(run_in_calls_of(7), whole)


def test_eager_equals_graph_with_the_same_draws(devices):
    recipe = gan_recipe(eval_data=stepkit.Arrays(points(6), 4))
    graph, eager = (stepkit.train(recipe, epochs=2, devices=devices, plan=plan) for plan in ("graph", "eager"))
    assert_close_weights(graph.step.discriminator, eager.step.discriminator)
    assert graph.history[-1] == pytest.approx(eager.history[-1], abs=1e-3)


def test_traces_stay_constant_over_epochs(devices):
    traces, counts = [], []

    class Counting(gan_recipe().step):
        def forward(self, real):
            traces.append(real.shape)
            return super().forward(real)

        def start_epoch(self, number):
            self.phase = "the same"

    fit(
        Counting,
        stepkit.Arrays(points(22), 4),
        eval_data=stepkit.Arrays(points(6), 4),
        hooks=[lambda step, epoch: counts.append(len(traces))],
        epochs=4,
        log_every=5,
        devices=devices,
    )
    replicas = 1 if devices == "cpu" else 2
    # Two variants of train and one of evaluate, each for the full and the short batch.
    # TensorFlow repeats the two traces that create an optimizer's slots.
    assert counts == [(6 + 2) * replicas] * 4
