"""How long commands take to answer: `--help`, `show` on a run that is training, and `check` on the GAN."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from first_step import seconds_of
from verdicts import print_hardware, verdict

STEPKIT = ("-m", "stepkit")


def answers_within(limit: float, *arguments: str, rounds: int, folder: str) -> bool:
    seconds = statistics.median(seconds_of(*STEPKIT, *arguments, folder=folder) for _ in range(rounds))
    return verdict(f"stepkit {' '.join(arguments)}: {seconds:.2f} s", f"under {limit:g} s", seconds < limit)


def shows_a_live_run(folder: str) -> bool:
    train = [sys.executable, *STEPKIT, "train", "gan", "--epochs", "1000"]
    with subprocess.Popen(train, cwd=folder, stdout=subprocess.DEVNULL) as run:
        try:
            while run.poll() is None and not any(Path(folder).glob("runs/gan/checkpoints/[0-9]*")):
                time.sleep(0.5)
            return answers_within(1, "show", "runs/gan", rounds=9, folder=folder) and run.poll() is None
        finally:
            run.terminate()


def main() -> bool:
    print_hardware()
    with tempfile.TemporaryDirectory() as folder:
        met = [
            answers_within(0.5, "--help", rounds=9, folder=folder),
            shows_a_live_run(folder),
            answers_within(60, "check", "gan", rounds=3, folder=folder),
        ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
