"""A variational autoencoder and a vector-quantized one. Each is compiled with an optimizer and no loss."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from .example import BATCH_SIZE, FEATURES, LATENT_DIM, Example, dense_network, vectors


class Sampling(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seed_generator = keras.random.SeedGenerator(1337)

    def call(self, inputs):
        mean, log_var = inputs
        return mean + ops.exp(0.5 * log_var) * keras.random.normal(shape=ops.shape(mean), seed=self.seed_generator)


class VAE(keras.Model):
    def __init__(self, encoder, decoder, **kwargs):
        super().__init__(**kwargs)
        self.encoder = encoder
        self.decoder = decoder
        self.total_loss_tracker = keras.metrics.Mean(name="total_loss")
        self.kl_loss_tracker = keras.metrics.Mean(name="kl_loss")

    @property
    def metrics(self):
        return [self.total_loss_tracker, self.kl_loss_tracker]

    def train_step(self, data):
        with tf.GradientTape() as tape:
            mean, log_var, z = self.encoder(data)
            reconstruction_loss = ops.mean(keras.losses.binary_crossentropy(data, self.decoder(z)))
            kl_loss = ops.mean(ops.sum(0.5 * (ops.square(mean) + ops.exp(log_var) - log_var - 1), axis=1))
            total_loss = reconstruction_loss + kl_loss
        grads = tape.gradient(total_loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(grads, self.trainable_weights, strict=True))
        self.total_loss_tracker.update_state(total_loss)
        self.kl_loss_tracker.update_state(kl_loss)
        return {"loss": self.total_loss_tracker.result(), "kl_loss": self.kl_loss_tracker.result()}


def vae():
    inputs = keras.Input((FEATURES,))
    mean = layers.Dense(LATENT_DIM, name="z_mean")(inputs)
    log_var = layers.Dense(LATENT_DIM, name="z_log_var")(inputs)
    encoder = keras.Model(inputs, [mean, log_var, Sampling()([mean, log_var])], name="encoder")
    model = VAE(encoder, dense_network(LATENT_DIM, FEATURES, "sigmoid", "decoder"))
    model.compile(optimizer=keras.optimizers.SGD(0.1))
    return Example(model, {"x": vectors(), "batch_size": 5, "shuffle": False})  # The last batch is short.


class VectorQuantizer(layers.Layer):
    def __init__(self, num_embeddings, beta=0.25, **kwargs):
        super().__init__(**kwargs)
        self.num_embeddings = num_embeddings
        self.beta = beta

    def build(self, input_shape):
        self.embeddings = self.add_weight(
            shape=(self.num_embeddings, input_shape[-1]), initializer="random_uniform", name="embeddings"
        )

    def call(self, x):
        distances = tf.reduce_sum(tf.square(x[:, None] - self.embeddings), axis=-1)
        quantized = tf.matmul(tf.one_hot(tf.argmin(distances, axis=1), self.num_embeddings), self.embeddings)
        commitment_loss = tf.reduce_mean((tf.stop_gradient(quantized) - x) ** 2)
        codebook_loss = tf.reduce_mean((quantized - tf.stop_gradient(x)) ** 2)
        self.add_loss(self.beta * commitment_loss + codebook_loss)
        return x + tf.stop_gradient(quantized - x)


class VQVAETrainer(keras.Model):
    def __init__(self, train_variance, **kwargs):
        super().__init__(**kwargs)
        self.train_variance = train_variance
        # Without an Input, the weights are made in the first training step.
        self.vqvae = keras.Sequential(
            [layers.Dense(LATENT_DIM), VectorQuantizer(3), layers.Dense(FEATURES)], name="vq_vae"
        )
        self.total_loss_tracker = keras.metrics.Mean(name="total_loss")
        self.vq_loss_tracker = keras.metrics.Mean(name="vq_loss")

    @property
    def metrics(self):
        return [self.total_loss_tracker, self.vq_loss_tracker]

    def train_step(self, x):
        with tf.GradientTape() as tape:
            reconstruction_loss = tf.reduce_mean((x - self.vqvae(x)) ** 2) / self.train_variance
            total_loss = reconstruction_loss + sum(self.vqvae.losses)
        grads = tape.gradient(total_loss, self.vqvae.trainable_variables)
        self.optimizer.apply_gradients(zip(grads, self.vqvae.trainable_variables, strict=True))
        self.total_loss_tracker.update_state(total_loss)
        self.vq_loss_tracker.update_state(sum(self.vqvae.losses))
        return {"loss": self.total_loss_tracker.result(), "vqvae_loss": self.vq_loss_tracker.result()}


def vq_vae():
    x = vectors() - 0.5
    model = VQVAETrainer(np.var(x))
    model.compile(optimizer=keras.optimizers.SGD(0.05))
    return Example(model, {"x": x, "batch_size": BATCH_SIZE, "shuffle": False})
