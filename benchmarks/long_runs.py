"""Costs that must not grow with the length of a run: a resume of each kind of source, and an epoch's bookkeeping.

Each round takes the short run and the long one in turn, from fresh copies of their folders.
"""

import functools
import itertools
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grain  # type: ignore[import-untyped]
import keras
import numpy as np
import tensorflow as tf
from verdicts import print_hardware, train_silently, verdict

import stepkit

ROUNDS = 11
TIMED_EPOCHS = 50
BATCHES = 3000  # In a pass.
LIMIT = 1.15


class Line(stepkit.TrainStep):
    def __init__(self) -> None:
        super().__init__()
        self.w, self.optimizer = tf.Variable(0.0), keras.optimizers.SGD(0.1)

    def train(self, batch: tf.Tensor) -> dict[str, Any]:
        return stepkit.minimize(lambda x: {"loss": (self.w - x) ** 2}, batch, {"loss": (self.w, self.optimizer)})


def numbers(count: int) -> stepkit.Arrays:
    return stepkit.Arrays(np.linspace(0, 1, count, dtype=np.float32), 1)


class Shuffled(keras.utils.PyDataset):  # type: ignore[misc]
    num_batches = BATCHES

    def __init__(self) -> None:
        super().__init__()
        self.values = np.linspace(0, 1, BATCHES, dtype=np.float32)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[index, None] + np.float32(np.random.rand())

    def on_epoch_end(self) -> None:
        np.random.shuffle(self.values)


def of_grain(_: Path) -> Any:
    values = grain.MapDataset.source(np.linspace(0, 1, BATCHES, dtype=np.float32))
    return values.seed(0).shuffle().repeat().to_iter_dataset(grain.ReadOptions(0, 0)).batch(1)


def of_records(folder: Path) -> tf.data.Dataset:
    for shard, values in enumerate(np.split(np.linspace(0, 1, BATCHES), 4)):
        with tf.io.TFRecordWriter(str(folder / f"{shard}.tfrecord")) as writer:
            for value in values:
                writer.write(str(value).encode())
    records = tf.data.Dataset.list_files(str(folder / "*.tfrecord")).interleave(tf.data.TFRecordDataset, 2)
    return records.shuffle(1000).batch(1).map(tf.strings.to_number)


SOURCES: dict[str, Callable[[Path], Any]] = {
    "Arrays": lambda _: numbers(30_000),
    "a PyDataset": lambda _: Shuffled(),
    "Grain": of_grain,
    "TFRecord shards": of_records,
}


def seconds_to_resume(data: Callable[[], Any], folder: Path, done: int) -> float:
    """From the call until one more step is done and saved."""
    recipe = stepkit.Recipe(Line, data)
    began = time.perf_counter()
    train_silently(recipe, steps=done + 1, run_dir=folder, plan="graph")
    return time.perf_counter() - began


def seconds_an_epoch(folder: Path, done: int, more: int = TIMED_EPOCHS) -> float:
    """An epoch is one step, so nearly all of it is the hook, the records, the best value and the checkpoint."""
    ends: list[float] = []
    recipe = stepkit.Recipe(Line, numbers(1), hooks=[lambda *_: ends.append(time.perf_counter())])
    train_silently(recipe, epochs=done + more, best="min:loss", run_dir=folder)
    return statistics.median(end - last for last, end in itertools.pairwise(ends))


def compare(what: str, measure: Callable[[Path, int], float], runs: dict[int, Path]) -> bool:
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as scratch:
            rounds.append([measure(shutil.copytree(run, Path(scratch, run.name)), at) for at, run in runs.items()])
    ratio = statistics.median(long / short for short, long in rounds)
    short, long = runs
    print(f"{what} {short:,}: {statistics.median(each[0] for each in rounds) * 1e3:.1f} ms")
    return verdict(f"{what} {long:,}: {ratio:.2f} times that", f"under {LIMIT}", ratio < LIMIT)


def resumes_at_once(name: str, scratch: Path) -> bool:
    resume = functools.partial(seconds_to_resume, lambda: SOURCES[name](scratch))
    by_steps = {steps: scratch / f"{name} {steps}" for steps in (100, 100_000)}
    for steps, folder in by_steps.items():
        resume(folder, steps - 1)
    is_quick = compare(f"resuming {name} at step", resume, by_steps)
    return stays_exact(name, scratch, by_steps[100_000], 100_000) and is_quick


def stays_exact(name: str, scratch: Path, folder: Path, done: int) -> bool:
    """Into later passes, whose order a resume could lose."""
    recipe, steps = stepkit.Recipe(Line, lambda: SOURCES[name](scratch)), done + 2 * BATCHES
    runs = [train_silently(recipe, steps=steps, run_dir=each, plan="graph") for each in (folder, None)]
    resumed, unbroken = ((run.step.w.numpy(), run.history) for run in runs)
    return verdict(f"{name}, {steps - done:,} steps after that resume", "an unbroken run's bits", resumed == unbroken)


def main() -> bool:
    print_hardware()
    with tempfile.TemporaryDirectory() as scratch:
        resumes = [resumes_at_once(name, Path(scratch)) for name in SOURCES]
        by_epochs = {epochs: Path(scratch, f"epochs{epochs}") for epochs in (10, 2000)}
        for epochs, folder in by_epochs.items():
            seconds_an_epoch(folder, 0, epochs)
        return compare("an epoch after epoch", seconds_an_epoch, by_epochs) and all(resumes)


if __name__ == "__main__":
    sys.exit(not main())
