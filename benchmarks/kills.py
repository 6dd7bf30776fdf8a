"""100 runs of the tiny GAN, each killed with SIGKILL at a random moment and started again.

A run ends exactly if its last checkpoint and its history equal those of an unbroken run, bit for bit.
"""

import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tiny_gan import BATCH_SIZE, TinyGAN, make_points
from verdicts import print_hardware, train_silently, verdict

import stepkit

KILLS = 100
EPOCHS = 8


def train(folder: Path) -> None:
    recipe = stepkit.Recipe(TinyGAN, stepkit.Arrays(make_points(50), BATCH_SIZE))
    train_silently(recipe, epochs=EPOCHS, save_every=15, keep=2, run_dir=folder)


def ending(folder: Path) -> list[bytes]:
    last = max((folder / "checkpoints").iterdir())
    return [path.read_bytes() for path in (folder / "metrics.jsonl", *sorted(last.iterdir()))]


def started(forks: Any, folder: Path) -> Any:
    """A training process, as its first save begins."""
    process = forks.Process(target=train, args=(folder,))
    process.start()
    while process.is_alive() and not (folder / "checkpoints").exists():
        time.sleep(0.001)
    return process


def main() -> bool:
    print_hardware()
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["stepkit.training.train"])
    rng = random.Random(0)
    kills = exact = in_a_save = resumed = 0
    with tempfile.TemporaryDirectory() as scratch:
        unbroken = started(forks, Path(scratch, "unbroken"))
        began = time.monotonic()
        unbroken.join()
        span, right = time.monotonic() - began, ending(Path(scratch, "unbroken"))
        while kills < KILLS:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            process = started(forks, folder)
            time.sleep(rng.uniform(0, span))
            process.kill()
            process.join()
            if (folder / "checkpoints" / f"{EPOCHS * 50:09d}").exists():  # Too late to count as a kill.
                continue
            kills += 1
            in_a_save += any(folder.glob("checkpoints/*.partial"))
            started(forks, folder).join()
            resumed += "Resuming at step" in (folder / "log.txt").read_text()
            exact += ending(folder) == right
    print(f"{in_a_save} kills fell in a save; {resumed} runs resumed, and the rest had not finished a save yet")
    return verdict(f"{exact} exact endings after {kills} kills", "all", exact == kills)


if __name__ == "__main__":
    sys.exit(not main())
