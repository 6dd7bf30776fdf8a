"""How long a save of 200 MB holds training up, and how much memory it takes.

Every step writes to all 200 MB. The hold-up is the time of a save and the step after it, less that of a usual step.
In each round it is set against a plain `tf.train.Checkpoint.write` of the same variables, which does not flush to
disk. The steps that share the processor with the write are slower too, and that loss is shown apart. Memory is the
peak of a process that saves, less that of one that does not.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from verdicts import print_hardware, train_silently, verdict

import stepkit

MEGABYTES = 200
VARIABLES = 20
SAVE_EVERY = 120  # Long enough for a write to end.
WINDOW = 30  # Steps.
ROUNDS = 9


class Heavy(stepkit.TrainStep):
    def __init__(self) -> None:
        super().__init__()
        size = MEGABYTES * 10**6 // 4 // VARIABLES
        self.weights = [tf.Variable(tf.ones([size])) for _ in range(VARIABLES)]

    def train(self, batch: tf.Tensor) -> None:
        change = tf.fill(self.weights[0].shape, batch[0])
        for weight in self.weights:
            weight.assign_add(change)


def train(step: Heavy, rounds: int, *loggers: Any, **options: Any) -> None:
    data = stepkit.Arrays(np.ones(SAVE_EVERY * (rounds + 1) - 1, np.float32), 1)
    train_silently(stepkit.Recipe(lambda: step, data, loggers=loggers), save_every=SAVE_EVERY, keep=1, **options)


def timed_rounds(scratch: Path) -> tuple[list[float], list[float], list[float]]:
    """The hold-up, the whole loss over the window, and the plain save."""
    step = Heavy()
    times: dict[int, float] = {}
    plain: list[float] = []

    def watch(values: dict[str, float], iteration: int) -> None:
        times[iteration] = time.perf_counter()
        if iteration > SAVE_EVERY and iteration % SAVE_EVERY == SAVE_EVERY * 3 // 4:
            tf.train.Checkpoint(weights=list(step.weights)).write(str(scratch / f"plain{iteration}"))
            plain.append(time.perf_counter() - times[iteration])
            for path in scratch.glob("plain*"):
                path.unlink()

    train(step, ROUNDS, watch, log_every=1, run_dir=scratch / "timed")
    saves = range(SAVE_EVERY, SAVE_EVERY * ROUNDS + 1, SAVE_EVERY)
    usual = {at: statistics.median(times[i + 1] - times[i] for i in range(at - 20, at)) for at in saves}
    held, lost = ([times[at + steps] - times[at] - steps * usual[at] for at in saves] for steps in (1, WINDOW))
    return held, lost, plain


def peak_mb(run_dir: Path | None) -> float:
    train(Heavy(), 3, run_dir=run_dir)
    (line,) = (each for each in Path("/proc/self/status").read_text().splitlines() if each.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 / 1e6


def main() -> bool:
    print_hardware()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**17)  # So that the children's peaks count only live memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            saving, not_saving = pool.map(peak_mb, [Path(scratch, "run"), None])
        held, lost, plain = timed_rounds(Path(scratch))
    share = statistics.median(ours / theirs for ours, theirs in zip(held, plain, strict=True))
    for label, seconds in {"held up": held, f"lost over {WINDOW} steps": lost, "a plain save": plain}.items():
        print(f"{label}: {statistics.median(seconds) * 1e3:.0f} ms")
    is_quick = verdict(f"{share:.2f} of a plain save", "under 0.25", share < 0.25)
    copies = (saving - not_saving) / MEGABYTES
    return verdict(f"{copies:.2f} extra copies in memory", "1, and write buffers of 10%", copies < 1.1) and is_quick


if __name__ == "__main__":
    sys.exit(not main())
