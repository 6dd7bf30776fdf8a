"""DCGAN, WGAN-GP and a conditional GAN. None has a `call`."""

import keras
import tensorflow as tf
from keras import layers, ops

from .example import BATCH_SIZE, CLASSES, FEATURES, LATENT_DIM, Example, dense_network, images, labels, vectors


class GAN(keras.Model):
    def __init__(self, discriminator, generator):
        super().__init__()
        self.discriminator = discriminator
        self.generator = generator
        self.seed_generator = keras.random.SeedGenerator(1337)

    def compile(self, d_optimizer, g_optimizer, loss_fn):
        super().compile()
        self.d_optimizer = d_optimizer
        self.g_optimizer = g_optimizer
        self.loss_fn = loss_fn
        self.d_loss_metric = keras.metrics.Mean(name="d_loss")
        self.g_loss_metric = keras.metrics.Mean(name="g_loss")

    @property
    def metrics(self):
        return [self.d_loss_metric, self.g_loss_metric]

    def train_step(self, real_images):
        batch_size = ops.shape(real_images)[0]
        latents = keras.random.normal(shape=(batch_size, LATENT_DIM), seed=self.seed_generator)
        both = ops.concatenate([self.generator(latents), real_images], axis=0)
        is_fake = ops.concatenate([ops.ones((batch_size, 1)), ops.zeros((batch_size, 1))], axis=0)
        is_fake += 0.05 * tf.random.uniform(tf.shape(is_fake))
        with tf.GradientTape() as tape:
            d_loss = self.loss_fn(is_fake, self.discriminator(both))
        grads = tape.gradient(d_loss, self.discriminator.trainable_weights)
        self.d_optimizer.apply_gradients(zip(grads, self.discriminator.trainable_weights, strict=True))

        latents = keras.random.normal(shape=(batch_size, LATENT_DIM), seed=self.seed_generator)
        with tf.GradientTape() as tape:
            g_loss = self.loss_fn(ops.zeros((batch_size, 1)), self.discriminator(self.generator(latents)))
        grads = tape.gradient(g_loss, self.generator.trainable_weights)
        self.g_optimizer.apply_gradients(zip(grads, self.generator.trainable_weights, strict=True))

        self.d_loss_metric.update_state(d_loss)
        self.g_loss_metric.update_state(g_loss)
        return {"d_loss": self.d_loss_metric.result(), "g_loss": self.g_loss_metric.result()}


class GANMonitor(keras.callbacks.Callback):
    """Keeps the latest samples. As on keras.io, it never calls `super().__init__()`."""

    def __init__(self, num_img=2):
        self.num_img = num_img
        self.seed_generator = keras.random.SeedGenerator(42)

    def on_epoch_end(self, epoch, logs=None):
        latents = keras.random.normal(shape=(self.num_img, LATENT_DIM), seed=self.seed_generator)
        self.samples = self.model.generator(latents).numpy()


def dcgan():
    discriminator = keras.Sequential(
        [keras.Input((4, 4, 1)), layers.Conv2D(1, 4), layers.Flatten()], name="discriminator"
    )
    generator = keras.Sequential(
        [
            keras.Input((LATENT_DIM,)),
            layers.Reshape((1, 1, LATENT_DIM)),
            layers.Conv2DTranspose(1, 4, activation="sigmoid"),
        ],
        name="generator",
    )
    model = GAN(discriminator, generator)
    model.compile(
        d_optimizer=keras.optimizers.Adam(0.01, beta_1=0.5),
        g_optimizer=keras.optimizers.Adam(0.01, beta_1=0.5),
        loss_fn=keras.losses.BinaryCrossentropy(from_logits=True),
    )
    return Example(model, {"x": images(), "batch_size": BATCH_SIZE, "shuffle": False, "callbacks": [GANMonitor()]})


class WGAN(keras.Model):
    def __init__(self, critic, generator, critic_steps=3, gp_weight=10.0):
        super().__init__()
        self.critic = critic
        self.generator = generator
        self.critic_steps = critic_steps
        self.gp_weight = gp_weight

    def compile(self, d_optimizer, g_optimizer, d_loss_fn, g_loss_fn):
        super().compile()
        self.d_optimizer = d_optimizer
        self.g_optimizer = g_optimizer
        self.d_loss_fn = d_loss_fn
        self.g_loss_fn = g_loss_fn

    def gradient_penalty(self, real, fake):
        mixed = real + tf.random.uniform([tf.shape(real)[0], 1], 0.0, 1.0) * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(mixed)
            scores = self.critic(mixed, training=True)
        return tf.reduce_mean((tf.norm(tape.gradient(scores, mixed), axis=1) - 1.0) ** 2)

    def train_step(self, real):
        if isinstance(real, tuple):
            real = real[0]
        batch_size = tf.shape(real)[0]
        for _ in range(self.critic_steps):
            fake = self.generator(tf.random.normal(shape=(batch_size, LATENT_DIM)), training=True)
            with tf.GradientTape() as tape:
                d_loss = self.d_loss_fn(self.critic(real, training=True), self.critic(fake, training=True))
                d_loss += self.gp_weight * self.gradient_penalty(real, fake)
            grads = tape.gradient(d_loss, self.critic.trainable_variables)
            self.d_optimizer.apply_gradients(zip(grads, self.critic.trainable_variables, strict=True))

        with tf.GradientTape() as tape:
            fake = self.generator(tf.random.normal(shape=(batch_size, LATENT_DIM)), training=True)
            g_loss = self.g_loss_fn(self.critic(fake, training=True))
        grads = tape.gradient(g_loss, self.generator.trainable_variables)
        self.g_optimizer.apply_gradients(zip(grads, self.generator.trainable_variables, strict=True))
        return {"d_loss": d_loss, "g_loss": g_loss}


class WGANMonitor(keras.callbacks.Callback):
    """Like `GANMonitor`, but it draws from TensorFlow's global stream."""

    def __init__(self, num_img=2):
        self.num_img = num_img

    def on_epoch_end(self, epoch, logs=None):
        self.samples = self.model.generator(tf.random.normal(shape=(self.num_img, LATENT_DIM))).numpy()


def wgan_gp():
    model = WGAN(dense_network(FEATURES, 1, "tanh", "critic"), dense_network(LATENT_DIM, FEATURES, name="generator"))
    model.compile(
        d_optimizer=keras.optimizers.SGD(0.01),
        g_optimizer=keras.optimizers.SGD(0.05),
        d_loss_fn=lambda real, fake: tf.reduce_mean(fake) - tf.reduce_mean(real),
        g_loss_fn=lambda fake: -tf.reduce_mean(fake),
    )
    return Example(model, {"x": vectors(), "batch_size": BATCH_SIZE, "shuffle": False, "callbacks": [WGANMonitor()]})


class ConditionalGAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.discriminator = dense_network(FEATURES + CLASSES, 1, name="discriminator")
        self.generator = dense_network(LATENT_DIM + CLASSES, FEATURES, "sigmoid", "generator")
        self.gen_loss_tracker = keras.metrics.Mean(name="generator_loss")
        self.disc_loss_tracker = keras.metrics.Mean(name="discriminator_loss")

    @property
    def metrics(self):
        return [self.gen_loss_tracker, self.disc_loss_tracker]

    def compile(self, d_optimizer, g_optimizer, loss_fn):
        super().compile()
        self.d_optimizer = d_optimizer
        self.g_optimizer = g_optimizer
        self.loss_fn = loss_fn

    def labelled_fakes(self, one_hot):
        latents = keras.random.normal(shape=(ops.shape(one_hot)[0], LATENT_DIM))  # No seed: Keras's global generator.
        return ops.concatenate([self.generator(ops.concatenate([latents, one_hot], axis=1)), one_hot], axis=1)

    def train_step(self, data):
        real, one_hot = data
        zeros = ops.zeros((ops.shape(real)[0], 1))
        both = ops.concatenate([self.labelled_fakes(one_hot), ops.concatenate([real, one_hot], axis=1)], axis=0)
        with tf.GradientTape() as tape:
            d_loss = self.loss_fn(ops.concatenate([zeros + 1, zeros], axis=0), self.discriminator(both))
        self.d_optimizer.apply(
            tape.gradient(d_loss, self.discriminator.trainable_weights), self.discriminator.trainable_weights
        )
        with tf.GradientTape() as tape:
            g_loss = self.loss_fn(zeros, self.discriminator(self.labelled_fakes(one_hot)))
        self.g_optimizer.apply(
            tape.gradient(g_loss, self.generator.trainable_weights), self.generator.trainable_weights
        )
        self.gen_loss_tracker.update_state(g_loss)
        self.disc_loss_tracker.update_state(d_loss)
        # The keys differ from the trackers' names, as on keras.io.
        return {"g_loss": self.gen_loss_tracker.result(), "d_loss": self.disc_loss_tracker.result()}


def conditional_gan():
    model = ConditionalGAN()
    model.compile(
        keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.1), keras.losses.BinaryCrossentropy(from_logits=True)
    )
    one_hot = keras.utils.to_categorical(labels(), CLASSES).astype("float32")
    dataset = tf.data.Dataset.from_tensor_slices((vectors(), one_hot)).batch(BATCH_SIZE)
    return Example(model, {"x": dataset, "shuffle": False})
