"""Races stepkit, at its defaults, against other ways to run the same training step, each at its best settings.

Every setting has a process of its own, and they take turns of one epoch. A peer's best setting is found in a few
rounds first, and only later rounds count. PyTorch and JAX take part if they are installed: `uv sync --group peers`.
With --fit, it races stepkit.fit against Model.fit on one compiled model.
"""

import argparse
import importlib
import importlib.util
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from profiles import print_profiles, profile_laps
from racers.workloads import WORKLOADS, Workload
from verdicts import print_hardware, verdict

from stepkit.children.child import Child, ChildFailed, Report

QUALIFYING_ROUNDS, PROFILED_ROUNDS = 3, 5
PROFILED = ("stepkit", "by hand, best", "fit, best", "PyTorch")
LARGE = ("dcgan", "resnet", "gpt")
_THREADS = (0, 1)  # The library's default, and one.
# TensorFlow turns oneDNN on by itself only on some processors.
_UNCOMPILED = [{"threads": n, "onednn": on} for on in (True, False) for n in _THREADS]
Peer = tuple[str, list[dict[str, Any]]]  # A module of `racers`, and its settings.
PEERS: dict[str, Peer] = {
    "stepkit": ("stepkit", [{}]),
    "Python loop": ("tensorflow", [{"way": "python"}]),
    "fit, defaults": ("tensorflow", [{"way": "fit"}]),
    "fit, best": (
        "tensorflow",
        [
            *({"way": "fit", "in_graph": True, "xla": False, **each} for each in _UNCOMPILED),
            *({"way": "fit", "in_graph": True, "xla": True, "threads": n} for n in _THREADS),
        ],
    ),
    "by hand, best": (
        "tensorflow",
        [
            *({"way": "hand", "xla": None, **each} for each in _UNCOMPILED),
            *({"way": "hand", "xla": xla, "threads": n} for xla in ("step", "loop") for n in _THREADS),
        ],
    ),
    "PyTorch": ("torch", [*({"threads": n} for n in _THREADS), {"compiled": True}]),
    "JAX": ("jax", [{"scans": False}, *({"generator": each} for each in ("threefry2x32", "rbg"))]),
}
TARGETS = {
    "Python loop": {"tiny": 2.5},
    "fit, best": dict.fromkeys(WORKLOADS, 0.97) | {"tiny": 3.0, "dense": 1.3, "conv": 1.15, "dcgan": 1.15},
    "by hand, best": dict.fromkeys(WORKLOADS, 0.97),
    "PyTorch": dict.fromkeys(WORKLOADS, 1.0),
    "JAX": dict.fromkeys(WORKLOADS, 1.0),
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


def run_laps(report: Report, library: str, workload: Workload, setting: dict[str, Any]) -> None:
    began = time.perf_counter()

    def lap() -> None:
        nonlocal began
        report(workload.steps / (time.perf_counter() - began))
        began = time.perf_counter()

    importlib.import_module(f"racers.in_{library}").run(workload, lap, **setting)


def enter(library: str, workload: Workload, setting: dict[str, Any], work: Callable[..., None] = run_laps) -> Child:
    """TensorFlow reads its choice of oneDNN as it is imported, so such a child starts from scratch."""
    arguments = {name: value for name, value in setting.items() if name != "onednn"}
    if "onednn" not in setting:
        return Child(work, library, workload, arguments)
    with mock.patch.dict(os.environ, TF_ENABLE_ONEDNN_OPTS=str(int(setting["onednn"]))):
        return Child(work, library, workload, arguments, from_scratch=True)


def is_worth_trying(workload: Workload, setting: dict[str, Any]) -> bool:
    """On a CPU, XLA is ten times slower with convolutions in a loop, and a large step leaves it cores to fill."""
    in_a_loop = setting.get("xla") == "loop" or "generator" in setting
    is_narrow = setting.get("threads") == 1 and not setting.get("onednn")
    return workload.name not in LARGE or not (is_narrow or (in_a_loop and not workload.heads))


def best_of(name: str, peer: Peer, workload: Workload, stack: ExitStack) -> Entrant | None:
    """Settings compile two at a time. Then each meets the best so far, so that few are in memory."""
    (library, settings), best = peer, None
    if not importlib.util.find_spec(library.partition("_")[0]):
        return None
    settings = [each for each in settings if is_worth_trying(workload, each)]
    for pair in (settings[start : start + 2] for start in range(0, len(settings), 2)):
        entrants = [Entrant(each, stack.enter_context(closing(enter(library, workload, each)))) for each in pair]
        with ThreadPoolExecutor() as pool:
            are_ready = list(pool.map(partial(compiles, name), entrants))
        for entrant in itertools.compress(entrants, are_ready):
            if best is not None:
                best, entrant = (entrant, best) if beats(entrant, best) else (best, entrant)
                entrant.child.close()
            best = best or entrant
    return best


def compiles(name: str, entrant: Entrant) -> bool:
    try:
        entrant.child.turn()
    except ChildFailed as error:
        print(f"{name} with {entrant.setting} fails: {str(error)[:200]}")
        return False
    return True


def beats(entrant: Entrant, best: Entrant) -> bool:
    ratios = [entrant.child.turn() / best.child.turn()]
    while len(ratios) < QUALIFYING_ROUNDS and 0.85 < ratios[0] < 1 / 0.85:
        ratios.append(entrant.child.turn() / best.child.turn())
    return statistics.median(ratios) > 1


def race(
    workload: Workload, rounds: int, peers: dict[str, Peer], targets: dict[str, dict[str, float]], *, profiled: bool
) -> list[bool]:
    with ExitStack() as stack:
        finalists = {name: best for name, peer in peers.items() if (best := best_of(name, peer, workload, stack))}
        # In a new order each round, since a turn is affected by the one before it.
        orders = (random.Random(number).sample(list(finalists), len(finalists)) for number in range(rounds))
        laps = [{peer: finalists[peer].child.turn() for peer in order} | matmul_peak() for order in orders]
    share = statistics.median(lap["stepkit"] * workload.least_flops() / lap["peak"] for lap in laps)
    peak = statistics.median(lap["peak"] for lap in laps)
    print(f"\n{workload.name}: {workload.least_flops() / 1e9:.3g} GFLOP a step")
    met = judged(
        f"stepkit reaches {share:.0%} of the peak, {peak / 1e9:,.0f} GFLOP/s", share, 0.6 * (workload.name in LARGE)
    )
    for peer, each in finalists.items():
        ratios = sorted(lap["stepkit"] / lap[peer] for lap in laps)
        ratio, speed = statistics.median(ratios), statistics.median(lap[peer] for lap in laps)
        figure = f"{peer:<14}{speed:>9,.1f} steps/s  stepkit is {ratio:.2f} times that"
        figure += f" ({ratios[0]:.2f} to {ratios[-1]:.2f})  {each.setting or ''}"
        met += judged(figure, ratio, targets.get(peer, {}).get(workload.name))
    if profiled:
        profile(workload, {name: (peers[name][0], finalists[name].setting) for name in PROFILED if name in finalists})
    return met


def profile(workload: Workload, racers: dict[str, tuple[str, dict[str, Any]]]) -> None:
    """In new processes, since the profiler slows a step."""
    with ExitStack() as stack:
        children = {
            name: stack.enter_context(closing(enter(library, workload, setting, profile_laps)))
            for name, (library, setting) in racers.items()
        }
        with ThreadPoolExecutor() as pool:
            list(pool.map(Child.turn, children.values()))  # They compile.
        laps = [{name: child.turn() for name, child in children.items()} for _ in range(PROFILED_ROUNDS)]
    print_profiles({name: [lap[name] for lap in laps] for name in children})


def judged(figure: str, value: float, target: float | None) -> list[bool]:
    if not target:
        print(f"        {figure}")
        return []
    return [verdict(figure, f"{target} or more", value >= target)]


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
    parser.add_argument("--profile", action="store_true", help="also show where the best racers spend their time")
    asked = parser.parse_args()
    os.environ |= {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # All share a GPU.
    os.environ["STEPKIT_CACHE"] = (cache := tempfile.TemporaryDirectory()).name  # As on a machine's first run.
    print_hardware()
    entries = (FIT_PEERS, FIT_TARGETS) if asked.fit else (PEERS, TARGETS)
    with cache:
        races = [race(WORKLOADS[name], asked.rounds, *entries, profiled=asked.profile) for name in asked.workloads]
    return all(itertools.chain(*races))


if __name__ == "__main__":
    sys.exit(not main())
