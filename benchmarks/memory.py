"""Host memory over 300 epochs, with evaluation, samples, a hook and checkpoints, for each kind of source.

The figure is the growth of the resident size from the median of epochs 51-75 to that of epochs 276-300.
"""

import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import psutil
import tensorflow as tf
from tiny_gan import BATCH_SIZE, NOISE, TinyGAN, make_points
from verdicts import print_hardware, train_silently, verdict

import stepkit

EPOCHS = 300
BATCHES = 20
LIMIT_MB = 10


def dataset() -> tf.data.Dataset:
    points = tf.data.Dataset.from_tensor_slices(make_points(BATCHES))
    return points.shuffle(1000).map(lambda point: point + tf.random.normal([2])).batch(BATCH_SIZE)


SOURCES: dict[str, Callable[[], Any]] = {
    "Arrays": lambda: stepkit.Arrays(make_points(BATCHES), BATCH_SIZE),
    "tf.data": dataset,
    "EachPass": lambda: stepkit.EachPass(lambda seed: dataset()),
    "a list": lambda: np.split(make_points(BATCHES), BATCHES),
}


class WatchedGAN(TinyGAN):
    evaluate = TinyGAN.forward

    def samples(self) -> dict[str, tf.Tensor]:
        return {"points": tf.reshape(tf.sigmoid(self.generator(self.rng.normal([32, NOISE]))), [4, 4, 4])}


def growth_in_mb(source: str) -> float:
    def measure(step: TinyGAN, epoch: stepkit.Epoch) -> dict[str, float]:
        return {"mb": psutil.Process().memory_info().rss / 1e6}

    recipe = stepkit.Recipe(WatchedGAN, SOURCES[source], eval_data=SOURCES[source], hooks=[measure])
    with tempfile.TemporaryDirectory() as folder:
        sizes = [row["mb"] for row in train_silently(recipe, epochs=EPOCHS, run_dir=folder).history]
    return statistics.median(sizes[-25:]) - statistics.median(sizes[50:75])


def main() -> bool:
    print_hardware()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        growths = zip(SOURCES, pool.map(growth_in_mb, SOURCES), strict=True)
        met = [verdict(f"{name}: {mb:+.1f} MB", f"under {LIMIT_MB} MB", mb < LIMIT_MB) for name, mb in growths]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
