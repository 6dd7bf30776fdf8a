"""stepkit with its defaults against a Python loop that reads its metrics at each step, on the tiny GAN.

A round is one epoch of stepkit, with its checkpoint and records, then the same number of steps of the loop.
"""

import itertools
import statistics
import sys
import tempfile
import time
from typing import Any

import keras
import tensorflow as tf
from tiny_gan import BATCH_SIZE, TinyGAN, make_points
from verdicts import print_hardware, train_silently, verdict

import stepkit

STEPS = 2000
ROUNDS = 9


class PythonLoop:
    """tf.data and a step in tf.function. The graph works out the metrics, so reading them costs one copy each."""

    def __init__(self) -> None:
        self.gan = TinyGAN()
        self.means = {name: keras.metrics.Mean() for name in ("g_loss", "d_loss")}
        points = tf.data.Dataset.from_tensor_slices(make_points(STEPS))
        self.data = points.shuffle(STEPS * BATCH_SIZE).batch(BATCH_SIZE, drop_remainder=True).prefetch(2)

    @tf.function
    def step(self, real: tf.Tensor) -> dict[str, Any]:
        gan = self.gan
        updates = {"g_loss": (gan.generator, gan.g_optimizer), "d_loss": (gan.discriminator, gan.d_optimizer)}
        with tf.GradientTape(persistent=True) as tape:
            losses = {name: tf.reduce_mean(values) for name, values in gan.forward(real).items()}
        gradients = {
            name: tape.gradient(losses[name], model.trainable_variables) for name, (model, _) in updates.items()
        }
        for name, (model, optimizer) in updates.items():
            optimizer.apply(gradients[name], model.trainable_variables)
            self.means[name].update_state(losses[name])
        return {name: mean.result() for name, mean in self.means.items()}

    def epoch(self) -> None:
        step = self.step
        for real in self.data:
            for value in step(real).values():
                value.numpy()


def main() -> bool:
    print_hardware()
    marks: list[tuple[float, float]] = []
    loops: list[PythonLoop] = []

    def run_the_loop(step: TinyGAN, epoch: stepkit.Epoch) -> None:
        loops[:] = loops or [PythonLoop()]
        began = time.perf_counter()
        loops[0].epoch()
        marks.append((began, time.perf_counter()))

    recipe = stepkit.Recipe(TinyGAN, stepkit.Arrays(make_points(STEPS), BATCH_SIZE), hooks=[run_the_loop])
    with tempfile.TemporaryDirectory() as folder:
        train_silently(recipe, epochs=ROUNDS + 1, run_dir=folder)  # The first round traces both.
    ours = [began - last_end for (_, last_end), (began, _) in itertools.pairwise(marks)]
    theirs = [end - began for began, end in marks[1:]]
    ratios = sorted(their / our for our, their in zip(ours, theirs, strict=True))
    print(f"stepkit {STEPS / statistics.median(ours):,.0f} steps/s, loop {STEPS / statistics.median(theirs):,.0f}")
    figure = f"{statistics.median(ratios):.2f} times the Python loop, from {ratios[0]:.2f} to {ratios[-1]:.2f}"
    return verdict(figure, "2.5 or more", statistics.median(ratios) >= 2.5)


if __name__ == "__main__":
    sys.exit(not main())
