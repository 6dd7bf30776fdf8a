"""Peak host memory of image folders: ten times the images in one that streams, and a few of the largest size."""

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
HUGE_SIDE = 8_900  # Just within the limit on an image's pixels.


class Brightness(stepkit.TrainStep):
    def train(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"brightness": tf.reduce_mean(tf.cast(images, tf.float32), [1, 2, 3])}


def peak_in_mb(count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for index in range(count):
            Image.new("RGB", (SIZE, SIZE), index).save(Path(folder, f"{index}.jpg"))
        train_silently(stepkit.Recipe(Brightness, lambda: stepkit.images(folder, 32)), epochs=1)
    return peak_so_far_in_mb()


def peak_so_far_in_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def write_huge_images(folder: str, mode: str) -> None:
    Image.new(mode, (HUGE_SIDE, HUGE_SIDE), "teal").save(first := Path(folder, "0.png"))
    for index in range(1, 8):
        Path(folder, f"{index}.png").hardlink_to(first)


def growth_in_mb(folder: str) -> float:
    before = peak_so_far_in_mb()
    stepkit.images(folder, 8, size=28)
    return peak_so_far_in_mb() - before


def measure_huge_images(pool: ProcessPoolExecutor, mode: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        pool.submit(write_huge_images, folder, mode).result()
        growth = pool.submit(growth_in_mb, folder).result()
    return verdict(f"{growth:,.0f} MB more to load eight huge {mode} images", "1,500 at most", growth <= 1_500)


def main() -> bool:
    print_hardware()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        few, many = pool.map(peak_in_mb, COUNTS)
        are_bounded = [measure_huge_images(pool, mode) for mode in ("RGB", "RGBA")]
    figure = f"{many / few:.2f} times the peak ({many:.0f} against {few:.0f} MB)"
    return verdict(figure, "1.1 at most", many <= 1.1 * few) and all(are_bounded)


if __name__ == "__main__":
    sys.exit(not main())
