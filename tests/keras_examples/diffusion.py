"""A denoising diffusion model, which trains one network and evaluates an averaged copy of it."""

import keras
import tensorflow as tf
from keras import layers, ops

from .example import BATCH_SIZE, FEATURES, Example, dense_network, vectors


class DiffusionModel(keras.Model):
    def __init__(self, ema=0.9):
        super().__init__()
        self.ema = ema
        self.normalizer = layers.Normalization()
        self.network = dense_network(FEATURES + 1, FEATURES, name="denoiser")
        self.ema_network = keras.models.clone_model(self.network)
        self.ema_network.set_weights(self.network.get_weights())

    def compile(self, **kwargs):
        super().compile(**kwargs)
        self.noise_loss_tracker = keras.metrics.Mean(name="n_loss")

    @property
    def metrics(self):
        return [self.noise_loss_tracker]

    def noise_loss(self, examples, training):
        examples = self.normalizer(examples, training=training)
        noises = keras.random.normal(shape=(BATCH_SIZE, FEATURES))
        angles = keras.random.uniform(shape=(BATCH_SIZE, 1), minval=0.3, maxval=1.5)
        noisy = ops.cos(angles) * examples + ops.sin(angles) * noises
        network = self.network if training else self.ema_network
        return self.loss(noises, network(ops.concatenate([noisy, angles], axis=1), training=training))

    def train_step(self, examples):
        with tf.GradientTape() as tape:
            loss = self.noise_loss(examples, training=True)
        grads = tape.gradient(loss, self.network.trainable_weights)
        self.optimizer.apply_gradients(zip(grads, self.network.trainable_weights, strict=True))
        self.noise_loss_tracker.update_state(loss)
        for weight, ema_weight in zip(self.network.weights, self.ema_network.weights, strict=True):
            ema_weight.assign(self.ema * ema_weight + (1 - self.ema) * weight)
        return {metric.name: metric.result() for metric in self.metrics}

    def test_step(self, examples):
        self.noise_loss_tracker.update_state(self.noise_loss(examples, training=False))
        return {metric.name: metric.result() for metric in self.metrics}


def diffusion():
    model = DiffusionModel()
    model.compile(optimizer=keras.optimizers.AdamW(0.01, weight_decay=0.01), loss=keras.losses.mean_squared_error)
    train = tf.data.Dataset.from_tensor_slices(vectors()).batch(BATCH_SIZE, drop_remainder=True)
    validation = tf.data.Dataset.from_tensor_slices(vectors(4, seed=1)).batch(BATCH_SIZE, drop_remainder=True)
    model.normalizer.adapt(train)
    return Example(model, {"x": train, "validation_data": validation, "shuffle": False})
