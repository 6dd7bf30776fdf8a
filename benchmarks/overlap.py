"""Steps a second when a batch and a step each take 30 ms, as a share of the 33.3 that overlapping them allows.

Both sleep, so that the figure does not depend on the cores. Epochs are short, since each begins with an empty queue.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from verdicts import print_hardware, train_silently, verdict

import stepkit

SECONDS, BATCHES, EPOCHS, ROUNDS = 0.03, 60, 3, 3
TARGET = 0.9


def sleep() -> bool:
    time.sleep(SECONDS)
    return True


def load(_: Any = None) -> np.ndarray:
    sleep()
    return np.random.rand(32, 8).astype(np.float32)


class Slow(keras.utils.PyDataset):  # type: ignore[misc]
    num_batches = BATCHES

    def __getitem__(self, index: int) -> np.ndarray:
        return load()


class Sleeping(stepkit.TrainStep):
    def train(self, batch: tf.Tensor) -> dict[str, Any]:
        tf.numpy_function(sleep, [], tf.bool)
        return {"x": batch}


def generated() -> Any:
    return map(load, range(BATCHES))


SOURCES: dict[str, Callable[[], Any]] = {
    "PyDataset": Slow,
    "PyDataset in a process": lambda: Slow(use_multiprocessing=True),
    "generator": lambda: stepkit.EachPass(lambda seed: generated()),
    "OwnRows": lambda: stepkit.OwnRows(stepkit.Arrays(np.arange(BATCHES), 1), load),
    "tf.data": lambda: tf.data.Dataset.from_generator(generated, output_signature=tf.TensorSpec([32, 8])),
}


def share_of_the_limit(data: Callable[[], Any], **options: Any) -> float:
    """Over whole epochs after the first."""
    ends: list[float] = []
    recipe = stepkit.Recipe(Sleeping, data, hooks=[lambda *_: ends.append(time.perf_counter())])
    train_silently(recipe, epochs=EPOCHS + 1, **options)
    return statistics.median(BATCHES * SECONDS / (end - last) for last, end in itertools.pairwise(ends))


def main() -> bool:
    print_hardware()
    rounds = [{name: share_of_the_limit(data) for name, data in SOURCES.items()} for _ in range(ROUNDS)]
    print(f"PyDataset with prefetch=0: {share_of_the_limit(Slow, prefetch=0):.2f}")
    shares = {name: statistics.median(each[name] for each in rounds) for name in SOURCES}
    met = [verdict(f"{name}: {share:.2f}", f"{TARGET}", share >= TARGET) for name, share in shares.items()]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
