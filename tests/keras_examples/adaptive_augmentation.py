"""A GAN whose augmentation grows with the discriminator's accuracy, evaluated by a kernel distance."""

import keras
import tensorflow as tf

from .example import BATCH_SIZE, FEATURES, LATENT_DIM, Example, dense_network, vectors


class KID(keras.metrics.Metric):
    """Compares real and generated examples in the features of a frozen network."""

    def __init__(self, name="kid", **kwargs):
        super().__init__(name=name, **kwargs)
        self.kid_tracker = keras.metrics.Mean()
        self.encoder = dense_network(FEATURES, 2, "tanh", "encoder")
        self.encoder.trainable = False

    def mean_kernel(self, first, second):
        return tf.reduce_mean((first @ tf.transpose(second) / 2 + 1) ** 3)

    def update_state(self, real, generated, sample_weight=None):
        real = self.encoder(real, training=False)
        generated = self.encoder(generated, training=False)
        within = self.mean_kernel(real, real) + self.mean_kernel(generated, generated)
        self.kid_tracker.update_state(within - 2 * self.mean_kernel(real, generated))

    def result(self):
        return self.kid_tracker.result()

    def reset_state(self):
        self.kid_tracker.reset_state()


class AdaptiveAugmenter(keras.Model):
    def __init__(self):
        super().__init__()
        self.probability = tf.Variable(0.5)  # Keras does not list it in `variables`.

    def call(self, examples, training=False):
        if not training:
            return examples
        chosen = tf.random.uniform(shape=(tf.shape(examples)[0], 1)) < self.probability
        return tf.where(chosen, tf.reverse(examples, [1]), examples)

    def update(self, real_logits):
        error = tf.reduce_mean(tf.sigmoid(real_logits)) - 0.85
        self.probability.assign(tf.clip_by_value(self.probability + error / 10, 0.0, 1.0))


class AugmentedGAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.augmenter = AdaptiveAugmenter()
        self.generator = dense_network(LATENT_DIM, FEATURES, "sigmoid", "generator")
        self.discriminator = dense_network(FEATURES, 1, name="discriminator")

    def compile(self, generator_optimizer, discriminator_optimizer, **kwargs):
        super().compile(**kwargs)
        self.generator_optimizer = generator_optimizer
        self.discriminator_optimizer = discriminator_optimizer
        self.g_loss_tracker = keras.metrics.Mean(name="g_loss")
        self.d_loss_tracker = keras.metrics.Mean(name="d_loss")
        self.probability_tracker = keras.metrics.Mean(name="aug_p")
        self.kid = KID()

    @property
    def metrics(self):
        return [self.g_loss_tracker, self.d_loss_tracker, self.probability_tracker, self.kid]

    def generate(self, batch_size, training):
        return self.generator(tf.random.normal(shape=(batch_size, LATENT_DIM)), training=training)

    def train_step(self, real):
        real = self.augmenter(real, training=True)
        with tf.GradientTape(persistent=True) as tape:
            fake = self.augmenter(self.generate(BATCH_SIZE, training=True), training=True)
            real_logits = self.discriminator(real, training=True)
            fake_logits = self.discriminator(fake, training=True)
            g_loss = tf.reduce_mean(tf.nn.softplus(-fake_logits))
            d_loss = tf.reduce_mean(tf.nn.softplus(-real_logits) + tf.nn.softplus(fake_logits))
        g_grads = tape.gradient(g_loss, self.generator.trainable_weights)
        d_grads = tape.gradient(d_loss, self.discriminator.trainable_weights)
        self.generator_optimizer.apply_gradients(zip(g_grads, self.generator.trainable_weights, strict=True))
        self.discriminator_optimizer.apply_gradients(zip(d_grads, self.discriminator.trainable_weights, strict=True))
        self.augmenter.update(real_logits)

        self.g_loss_tracker.update_state(g_loss)
        self.d_loss_tracker.update_state(d_loss)
        self.probability_tracker.update_state(self.augmenter.probability)
        return {metric.name: metric.result() for metric in self.metrics[:-1]}  # KID is too slow for training.

    def test_step(self, real):
        self.kid.update_state(real, self.generate(BATCH_SIZE, training=False))
        return {self.kid.name: self.kid.result()}


def gan_with_ada():
    model = AugmentedGAN()
    model.compile(generator_optimizer=keras.optimizers.SGD(0.1), discriminator_optimizer=keras.optimizers.SGD(0.1))
    train = tf.data.Dataset.from_tensor_slices(vectors()).batch(BATCH_SIZE, drop_remainder=True)
    validation = tf.data.Dataset.from_tensor_slices(vectors(8, seed=1)).batch(BATCH_SIZE, drop_remainder=True)
    return Example(model, {"x": train, "validation_data": validation, "shuffle": False})
