"""CycleGAN: four networks, four optimizers, one persistent tape, and two zipped datasets."""

import keras
import tensorflow as tf

from .example import BATCH_SIZE, FEATURES, Example, dense_network, vectors


def generator_loss(fake):
    return tf.reduce_mean(tf.square(fake - 1))


def discriminator_loss(real, fake):
    return 0.5 * (tf.reduce_mean(tf.square(real - 1)) + tf.reduce_mean(tf.square(fake)))


class CycleGAN(keras.Model):
    def __init__(self, gen_g, gen_f, disc_x, disc_y, lambda_cycle=2.0):
        super().__init__()
        self.gen_g = gen_g
        self.gen_f = gen_f
        self.disc_x = disc_x
        self.disc_y = disc_y
        self.lambda_cycle = lambda_cycle

    def call(self, inputs):
        return self.disc_x(inputs), self.disc_y(inputs), self.gen_g(inputs), self.gen_f(inputs)

    def compile(self, gen_g_optimizer, gen_f_optimizer, disc_x_optimizer, disc_y_optimizer):
        super().compile()
        self.gen_g_optimizer = gen_g_optimizer
        self.gen_f_optimizer = gen_f_optimizer
        self.disc_x_optimizer = disc_x_optimizer
        self.disc_y_optimizer = disc_y_optimizer
        self.cycle_loss_fn = keras.losses.MeanAbsoluteError()

    def train_step(self, batch):
        real_x, real_y = batch
        with tf.GradientTape(persistent=True) as tape:
            fake_y = self.gen_g(real_x, training=True)
            fake_x = self.gen_f(real_y, training=True)
            fake_x_score = self.disc_x(fake_x, training=True)
            fake_y_score = self.disc_y(fake_y, training=True)
            g_cycle = self.cycle_loss_fn(real_y, self.gen_g(fake_x, training=True))
            f_cycle = self.cycle_loss_fn(real_x, self.gen_f(fake_y, training=True))
            g_loss = generator_loss(fake_y_score) + self.lambda_cycle * g_cycle
            f_loss = generator_loss(fake_x_score) + self.lambda_cycle * f_cycle
            x_loss = discriminator_loss(self.disc_x(real_x, training=True), fake_x_score)
            y_loss = discriminator_loss(self.disc_y(real_y, training=True), fake_y_score)

        g_grads = tape.gradient(g_loss, self.gen_g.trainable_variables)
        f_grads = tape.gradient(f_loss, self.gen_f.trainable_variables)
        x_grads = tape.gradient(x_loss, self.disc_x.trainable_variables)
        y_grads = tape.gradient(y_loss, self.disc_y.trainable_variables)
        self.gen_g_optimizer.apply_gradients(zip(g_grads, self.gen_g.trainable_variables, strict=True))
        self.gen_f_optimizer.apply_gradients(zip(f_grads, self.gen_f.trainable_variables, strict=True))
        self.disc_x_optimizer.apply_gradients(zip(x_grads, self.disc_x.trainable_variables, strict=True))
        self.disc_y_optimizer.apply_gradients(zip(y_grads, self.disc_y.trainable_variables, strict=True))
        return {"G_loss": g_loss, "F_loss": f_loss, "D_X_loss": x_loss, "D_Y_loss": y_loss}


def cyclegan():
    model = CycleGAN(
        gen_g=dense_network(FEATURES, FEATURES, "tanh", "generator_G"),
        gen_f=dense_network(FEATURES, FEATURES, "tanh", "generator_F"),
        disc_x=dense_network(FEATURES, 1, name="discriminator_X"),
        disc_y=dense_network(FEATURES, 1, name="discriminator_Y"),
    )
    model.compile(*(keras.optimizers.SGD(0.05) for _ in range(4)))
    horses = tf.data.Dataset.from_tensor_slices(vectors(seed=1)).batch(BATCH_SIZE)
    zebras = tf.data.Dataset.from_tensor_slices(-vectors(seed=2)).batch(BATCH_SIZE)
    return Example(model, {"x": tf.data.Dataset.zip((horses, zebras)), "shuffle": False})
