"""Peak host memory over an epoch of a folder that streams, and of one with ten times the images."""

import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tensorflow as tf
from PIL import Image
from verdicts import print_hardware, train_silently, verdict

import stepkit

COUNTS = (2_000, 20_000)
SIZE = 256  # Decoded, the folders take 0.4 and 3.9 GB.


class Brightness(stepkit.TrainStep):
    def train(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"brightness": tf.reduce_mean(tf.cast(images, tf.float32), [1, 2, 3])}


def peak_in_mb(count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for index in range(count):
            Image.new("RGB", (SIZE, SIZE), index).save(Path(folder, f"{index}.jpg"))
        train_silently(stepkit.Recipe(Brightness, lambda: stepkit.images(folder, 32)), epochs=1)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> bool:
    print_hardware()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        few, many = pool.map(peak_in_mb, COUNTS)
    return verdict(
        f"{many / few:.2f} times the peak ({many:.0f} against {few:.0f} MB)", "1.1 at most", many <= 1.1 * few
    )


if __name__ == "__main__":
    sys.exit(not main())
