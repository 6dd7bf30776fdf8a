"""Races stepkit, at its defaults, against other ways to run the same training step, each at its best settings.

Every setting has a process of its own, and they take turns of one epoch. A peer's best setting is found in a few
rounds first, and only later rounds count. PyTorch and JAX take part if they are installed: `uv sync --group peers`.
With --fit, it races stepkit.fit against Model.fit on one compiled model.
"""

import argparse
import importlib
import importlib.util
import os
import random
import statistics
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from racers.workloads import WORKLOADS, Workload
from verdicts import print_hardware, verdict

from stepkit.children.child import Child, ChildFailed, Report

QUALIFYING_ROUNDS = 3
_THREADS = (0, 1)  # The library's default, and one.
Peer = tuple[str, list[dict[str, Any]]]  # A module of `racers`, and its settings.
PEERS: dict[str, Peer] = {
    "stepkit": ("stepkit", [{}]),
    "Python loop": ("tensorflow", [{"way": "python"}]),
    "fit, defaults": ("tensorflow", [{"way": "fit"}]),
    "fit, best": (
        "tensorflow",
        [{"way": "fit", "in_graph": True, "xla": xla, "threads": n} for xla in (False, True) for n in _THREADS],
    ),
    "by hand, best": (
        "tensorflow",
        [{"way": "hand", "xla": xla, "threads": n} for xla in (None, "step", "loop") for n in _THREADS],
    ),
    "PyTorch": ("torch", [*({"threads": n} for n in _THREADS), {"compiled": True}]),
    "JAX": ("jax", [{"generator": each} for each in ("threefry2x32", "rbg")]),
}
TARGETS = {
    "Python loop": {"tiny": 2.5},
    "fit, best": {"tiny": 3.0, "dense": 1.3, "conv": 1.0},
    "by hand, best": {"tiny": 0.95, "dense": 0.95, "conv": 0.95},
    "PyTorch": {"tiny": 1.0, "dense": 1.0, "conv": 1.0},
    "JAX": {"tiny": 1.0, "dense": 1.0, "conv": 1.0},
}
FIT_PEERS: dict[str, Peer] = {
    "stepkit": ("stepkit_fit", [{"threads": n} for n in _THREADS]),
    "all threads": ("stepkit_fit", [{}]),
    "batch callback": ("stepkit_fit", [{"hears_batches": True}]),
    **{name: PEERS[name] for name in ("fit, defaults", "fit, best")},
}
FIT_TARGETS = {"fit, defaults": {"tiny": 5.0}, "fit, best": dict.fromkeys(WORKLOADS, 1.0)}


@dataclass
class Entrant:
    setting: dict[str, Any]
    child: Child
    speeds: list[float] = field(default_factory=list)


def run_laps(report: Report, library: str, workload: Workload, setting: dict[str, Any]) -> None:
    began = time.perf_counter()

    def lap() -> None:
        nonlocal began
        report(workload.steps / (time.perf_counter() - began))
        began = time.perf_counter()

    importlib.import_module(f"racers.in_{library}").run(workload, lap, **setting)


def best_of(name: str, peer: Peer, workload: Workload, stack: ExitStack) -> Entrant | None:
    library, settings = peer
    entrants = []
    for setting in settings if importlib.util.find_spec(library.partition("_")[0]) else []:
        child = stack.enter_context(closing(Child(run_laps, library, workload, setting)))
        try:
            child.turn()  # It compiles.
            entrants.append(Entrant(setting, child))
        except ChildFailed as error:
            print(f"{name} with {setting} fails: {str(error)[:200]}")
    for _ in range(QUALIFYING_ROUNDS):
        for each in entrants if len(entrants) > 1 else []:
            each.speeds.append(each.child.turn())
        entrants.sort(key=lambda each: -statistics.median(each.speeds or [0]))
        entrants = [each for each in entrants if max(each.speeds or [1]) > min(entrants[0].speeds or [0]) / 2]
    return entrants[0] if entrants else None


def race(workload: Workload, rounds: int, peers: dict[str, Peer], targets: dict[str, dict[str, float]]) -> list[bool]:
    with ExitStack() as stack:
        finalists = {name: best for name, peer in peers.items() if (best := best_of(name, peer, workload, stack))}
        # In a new order each round, since a turn is affected by the one before it.
        orders = (random.Random(number).sample(list(finalists), len(finalists)) for number in range(rounds))
        laps = [{peer: finalists[peer].child.turn() for peer in order} | matmul_peak() for order in orders]
    share = statistics.median(lap["stepkit"] * workload.flops / lap["peak"] for lap in laps)
    peak = statistics.median(lap["peak"] for lap in laps)
    print(f"\n{workload.name}: stepkit reaches {share:.0%} of the matrix-multiply peak, {peak / 1e9:,.0f} GFLOP/s")
    met = []
    for peer, each in finalists.items():
        ratios = sorted(lap["stepkit"] / lap[peer] for lap in laps)
        ratio, speed = statistics.median(ratios), statistics.median(lap[peer] for lap in laps)
        figure = f"{peer:<14}{speed:>9,.1f} steps/s  stepkit is {ratio:.2f} times that"
        figure += f" ({ratios[0]:.2f} to {ratios[-1]:.2f})  {each.setting or ''}"
        if (target := targets.get(peer, {}).get(workload.name)) is None:
            print(f"        {figure}")
        else:
            met.append(verdict(figure, f"{target} or more", ratio >= target))
    return met


def matmul_peak(size: int = 2048) -> dict[str, float]:
    """In float32, on the GPU if there is one, and otherwise by NumPy on all cores."""
    import tensorflow as tf

    matrix: Any = np.ones((size, size), np.float32)
    matrix = tf.constant(matrix) if tf.config.list_physical_devices("GPU") else matrix
    times = []
    for _ in range(3):
        began = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - began)
    time.sleep(0.3)  # NumPy's threads spin for a while.
    return {"peak": 2 * size**3 / min(times)}


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--fit", action="store_true", help="race stepkit.fit")
    asked = parser.parse_args()
    os.environ |= {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # All share a GPU.
    print_hardware()
    entries = (FIT_PEERS, FIT_TARGETS) if asked.fit else (PEERS, TARGETS)
    return all([met for name in asked.workloads for met in race(WORKLOADS[name], asked.rounds, *entries)])  # noqa: C419


if __name__ == "__main__":
    sys.exit(not main())
