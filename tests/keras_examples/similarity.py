"""Two models that learn embeddings: SimCLR with a linear probe, and a Siamese net with a triplet loss."""

import keras
import tensorflow as tf
from keras import layers, ops

from .example import BATCH_SIZE, CLASSES, FEATURES, Example, dense_network, labels, vectors


class RandomJitter(layers.Layer):
    def __init__(self, strength, **kwargs):
        super().__init__(**kwargs)
        self.strength = strength
        self.seed_generator = keras.random.SeedGenerator()

    def call(self, x, training=True):
        if training:
            x += keras.random.uniform(ops.shape(x), -self.strength, self.strength, seed=self.seed_generator)
        return x


class ContrastiveModel(keras.Model):
    def __init__(self, temperature=0.5):
        super().__init__()
        self.temperature = temperature
        self.weak_augmenter = RandomJitter(0.1)
        self.strong_augmenter = RandomJitter(0.4)
        self.encoder = dense_network(FEATURES, 3, "tanh", "encoder")
        self.projection_head = dense_network(3, 3, name="projection_head")
        self.linear_probe = dense_network(3, CLASSES, name="linear_probe")

    def compile(self, contrastive_optimizer, probe_optimizer, **kwargs):
        super().compile(**kwargs)
        self.contrastive_optimizer = contrastive_optimizer
        self.probe_optimizer = probe_optimizer
        self.probe_loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.contrastive_loss_tracker = keras.metrics.Mean(name="c_loss")
        self.probe_loss_tracker = keras.metrics.Mean(name="p_loss")
        self.probe_accuracy = keras.metrics.SparseCategoricalAccuracy(name="p_acc")

    @property
    def metrics(self):
        return [self.contrastive_loss_tracker, self.probe_loss_tracker, self.probe_accuracy]

    def project(self, x):
        return tf.math.l2_normalize(self.projection_head(self.encoder(x, training=True), training=True), axis=1)

    def train_step(self, data):
        unlabeled, (labeled, classes) = data
        x = ops.concatenate([unlabeled, labeled], axis=0)
        first, second = self.weak_augmenter(x, training=True), self.strong_augmenter(x, training=True)
        with tf.GradientTape() as tape:
            similarities = tf.matmul(self.project(first), self.project(second), transpose_b=True) / self.temperature
            contrastive_loss = keras.losses.sparse_categorical_crossentropy(
                ops.arange(ops.shape(x)[0]), similarities, from_logits=True
            )
        weights = self.encoder.trainable_weights + self.projection_head.trainable_weights
        grads = tape.gradient(contrastive_loss, weights)  # One loss an example, so this is the gradient of their sum.
        self.contrastive_optimizer.apply_gradients(zip(grads, weights, strict=True))
        self.contrastive_loss_tracker.update_state(contrastive_loss)

        with tf.GradientTape() as tape:
            logits = self.linear_probe(self.encoder(labeled, training=False), training=True)
            probe_loss = self.probe_loss(classes, logits)
        grads = tape.gradient(probe_loss, self.linear_probe.trainable_weights)
        self.probe_optimizer.apply_gradients(zip(grads, self.linear_probe.trainable_weights, strict=True))
        self.probe_loss_tracker.update_state(probe_loss)
        self.probe_accuracy.update_state(classes, logits)
        return {metric.name: metric.result() for metric in self.metrics}

    def test_step(self, data):
        labeled, classes = data
        logits = self.linear_probe(self.encoder(labeled, training=False), training=False)
        self.probe_loss_tracker.update_state(self.probe_loss(classes, logits))
        self.probe_accuracy.update_state(classes, logits)
        return {metric.name: metric.result() for metric in self.metrics[1:]}


def simclr():
    model = ContrastiveModel()
    model.compile(contrastive_optimizer=keras.optimizers.SGD(0.01), probe_optimizer=keras.optimizers.SGD(0.1))
    unlabeled = tf.data.Dataset.from_tensor_slices(vectors(seed=1)).batch(BATCH_SIZE)
    labeled = tf.data.Dataset.from_tensor_slices((vectors(6), labels(6))).batch(2)
    validation = tf.data.Dataset.from_tensor_slices((vectors(8, seed=2), labels(8, seed=2))).batch(BATCH_SIZE)
    train = tf.data.Dataset.zip((unlabeled, labeled)).prefetch(tf.data.AUTOTUNE)
    return Example(model, {"x": train, "validation_data": validation, "shuffle": False})


class DistanceLayer(layers.Layer):
    def call(self, anchor, positive, negative):
        return ops.sum(ops.square(anchor - positive), -1), ops.sum(ops.square(anchor - negative), -1)


class SiameseModel(keras.Model):
    def __init__(self, siamese_network, margin=0.5):
        super().__init__()
        self.siamese_network = siamese_network
        self.margin = margin
        self.loss_tracker = keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.loss_tracker]

    def call(self, inputs):
        return self.siamese_network(inputs)

    def triplet_loss(self, data):
        to_positive, to_negative = self.siamese_network(data)
        return tf.maximum(to_positive - to_negative + self.margin, 0.0)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.triplet_loss(data)
        grads = tape.gradient(loss, self.siamese_network.trainable_weights)
        self.optimizer.apply_gradients(zip(grads, self.siamese_network.trainable_weights, strict=True))
        self.loss_tracker.update_state(loss)
        return {"loss": self.loss_tracker.result()}

    def test_step(self, data):
        self.loss_tracker.update_state(self.triplet_loss(data))
        return {"loss": self.loss_tracker.result()}


def siamese():
    embedding = dense_network(FEATURES, 2, "tanh", "embedding")
    inputs = tuple(keras.Input((FEATURES,), name=name) for name in ("anchor", "positive", "negative"))
    model = SiameseModel(keras.Model(inputs, DistanceLayer()(*map(embedding, inputs))))
    model.compile(optimizer=keras.optimizers.SGD(0.05, momentum=0.9))
    triplets = tf.data.Dataset.from_tensor_slices(tuple(vectors(16, seed) for seed in range(3)))
    train, validation = triplets.take(12).batch(BATCH_SIZE), triplets.skip(12).batch(BATCH_SIZE)
    return Example(model, {"x": train, "validation_data": validation, "shuffle": False})
