"""How the trials that run at once share a machine: a GPU each, and a part of the cores."""

import itertools
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from stepkit.base.options import Options
from stepkit.distribute.clusters import slurm
from stepkit.distribute.devices import core_count
from stepkit.report import text

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"

_COUNT_GPUS = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"


@dataclass(frozen=True)
class Slots:
    count: int
    gpus: list[str]  # As CUDA_VISIBLE_DEVICES names them.
    environment: Mapping[str, str]

    def environment_of(self, slot: int, options: Options) -> dict[str, str]:
        """The threads are only a default there, so a trial that resumes keeps those that it began with."""
        threads = str(max(1, core_count() // self.count))
        shares = {"TF_NUM_INTRAOP_THREADS": threads, "OMP_NUM_THREADS": threads} if self.count > 1 else {}
        environment = {**shares, **self.environment, slurm.MODE: "apart"}
        environment.pop("TF_CONFIG", None)  # A trial never joins a cluster.
        if (gpu := self.gpu_of(slot, options)) is not None:
            environment[VISIBLE_GPUS] = gpu
        elif _devices(options).startswith("cpu"):
            environment[VISIBLE_GPUS] = "-1"
        return environment

    def gpu_of(self, slot: int, options: Options) -> str | None:
        return self.gpus[slot % len(self.gpus)] if self.gpus and leaves_the_choice(options) else None

    def __str__(self) -> str:
        used = min(self.count, len(self.gpus))
        return f"{self.count} at a time" + (f" on {text.counted(used, 'GPU')}" if used else "")


def leaves_the_choice(options: Options) -> bool:
    return _devices(options) in ("auto", "gpu")


def gpus_in(environment: Mapping[str, str], *, has_a_driver: bool) -> list[str]:
    """A child counts them where no variable names them, since a process that has looked keeps its hold on them."""
    if VISIBLE_GPUS in environment:
        names = (each.strip() for each in environment[VISIBLE_GPUS].split(","))
        return list(itertools.takewhile(lambda name: name and not name.startswith("-"), names))  # As CUDA reads it.
    if not has_a_driver:
        return []
    said = subprocess.run([sys.executable, "-P", "-c", _COUNT_GPUS], env=environment, capture_output=True, text=True)
    return list(map(str, range(int(said.stdout.split()[-1]) if said.returncode == 0 else 0)))


def _devices(options: Options) -> str:
    return str(options.devices).lower().replace(" ", "")
