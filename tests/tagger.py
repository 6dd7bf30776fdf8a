"""One model with all that goes wrong on several devices, as a step and as a loop written by hand for one."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import stepkit

LENGTH = 3


def sentences(count, seed=0):
    """Token ids, with 0 as padding, and a target for each token."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(1, 6, (count, LENGTH)) * (np.arange(LENGTH) < rng.integers(0, LENGTH + 1, (count, 1)))
    ids[:, 0] += ids.sum() == 0
    return ids, rng.normal(size=(count, LENGTH)).astype(np.float32)


class Network(keras.Model):
    def __init__(self, normalises):
        super().__init__()
        self.embedding = layers.Embedding(6, 2, embeddings_initializer=keras.initializers.RandomNormal(0, 1, seed=1))
        self.norm = layers.BatchNormalization(momentum=0.8) if normalises else None
        self.head = layers.Dense(
            1, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(0.1), activity_regularizer="l1"
        )

    def call(self, ids):
        x = self.embedding(ids)
        return self.head(tf.tanh(x if self.norm is None else self.norm(x, training=True, mask=ids > 0)))[..., 0]


def make_optimizer():
    return keras.optimizers.SGD(0.1, momentum=0.5, global_clipnorm=0.5)


class Tagger(stepkit.TrainStep):
    def __init__(self, normalises=True, micro_batches=1):
        super().__init__()
        self.model, self.optimizer, self.micro_batches = Network(normalises), make_optimizer(), micro_batches

    def train(self, batch):
        updates = {"loss": (self.model, self.optimizer)}
        return stepkit.minimize(self.forward, batch, updates, micro_batches=self.micro_batches)

    def forward(self, batch):
        ids, targets = batch
        outputs = self.model(ids)
        error = stepkit.Weighted(tf.square(outputs - targets), ids > 0)
        return {"loss": [error, 0.1 * tf.square(outputs[:, 0])], "error": error}


def by_hand(batches, epochs, normalises=True):
    """The weights, and the last epoch's error."""
    model, optimizer = Network(normalises), make_optimizer()
    for _ in range(epochs):
        seen = []
        for ids, targets in batches:
            with tf.GradientTape() as tape:
                outputs = model(tf.constant(ids))
                errors = tf.square(outputs - targets)[ids > 0]
                masked = tf.reduce_sum(errors) / max(1, len(errors))
                loss = masked + 0.1 * tf.reduce_mean(tf.square(outputs[:, 0])) + sum(model.losses)
            gradients = tape.gradient(loss, model.trainable_variables)
            optimizer.apply(list(map(tf.convert_to_tensor, gradients)), model.trainable_variables)
            seen.extend(errors.numpy())
    return model.get_weights(), np.mean(seen)


def batches_of(data, size):
    return [tuple(each[start : start + size] for each in data) for start in range(0, len(data[0]), size)]


def assert_matches(run, right):
    weights, error = right
    for found, expected in zip(run.step.model.get_weights(), weights, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5, rtol=0)
    np.testing.assert_allclose(run.history[-1]["error"], error, atol=1e-5, rtol=0)
