"""From the command to the end of the first step: `stepkit train gan` against a bare `Model.fit` script of that GAN."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from verdicts import print_hardware, verdict

ROUNDS = 5
# Both leave as soon as a step is done. The run is of a length for which trials are considered, and then skipped.
RECIPE = """
import dataclasses, os
from gan import recipe
recipe = dataclasses.replace(recipe, loggers=[lambda *_: os._exit(0)])
"""
FIT = """
import os
import keras, tensorflow as tf
from gan import Config, load_images, make_discriminator, make_generator

class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.g, self.d, self.built = make_generator(Config()), make_discriminator(Config()), True
        self.adams = [keras.optimizers.Adam(1e-3, beta_1=0.5, use_ema=ema) for ema in (True, False)]

    def train_step(self, images):
        with tf.GradientTape(persistent=True) as tape:
            on_fake = self.d(self.g(tf.random.normal([tf.shape(images)[0], 64]), training=True))
            on_real = self.d(tf.cast(images, tf.float32) / 127.5 - 1)
            losses = tf.nn.softplus(-on_fake), tf.nn.softplus(on_fake) + tf.nn.softplus(-on_real)
            losses = [tf.reduce_mean(each) for each in losses]
        for loss, model, adam in zip(losses, (self.g, self.d), self.adams):
            adam.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return {"g_loss": losses[0], "d_loss": losses[1]}

model = GAN()
model.compile()
leave = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: os._exit(0))
model.fit(load_images(Config()).arrays, batch_size=64, callbacks=[leave], verbose=0)
"""


def seconds_of(*arguments: str, folder: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> bool:
    print_hardware()
    ours = ["-m", "stepkit", "train", "first.py", "--epochs", "5", "--log-every", "1", "--fresh"]
    with tempfile.TemporaryDirectory() as folder:
        gan = (Path(__file__).parents[1] / "recipes" / "gan.py").read_text()
        for name, code in {"gan.py": gan, "first.py": RECIPE, "fit.py": FIT}.items():
            Path(folder, name).write_text(code)
        pairs = [(seconds_of(*ours, folder=folder), seconds_of("fit.py", folder=folder)) for _ in range(ROUNDS + 1)][1:]
    ratio = statistics.median(our / their for our, their in pairs)
    times = " against ".join(f"{statistics.median(each):.1f} s" for each in zip(*pairs, strict=True))
    return verdict(f"{ratio:.2f} times the fit script ({times})", "1.5 at most", ratio <= 1.5)


if __name__ == "__main__":
    sys.exit(not main())
