"""Plants a known cost in a step, and checks that `stepkit bench` finds it.

python benchmarks/time_shares.py [CASE ...]
"""

import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

import stepkit


def model_of(*widths: int, optimizer: str) -> Callable[[], keras.Model]:
    def make() -> keras.Model:
        model = keras.Sequential([keras.Input(widths[:1]), *(keras.layers.Dense(each, "tanh") for each in widths[1:])])
        model.compile(optimizer, "mse")
        return model

    return make


def arrays(width: int, batch_size: int, batches: int = 64) -> stepkit.Arrays:
    x = np.random.default_rng(0).normal(size=(batches * batch_size, width)).astype("float32")
    return stepkit.Arrays((x, x), batch_size)


def slow_batches(seed: int) -> Iterator[Any]:
    for batch in stepkit.endless(arrays(16, 8), seed):
        time.sleep(0.02)
        yield batch


class Case(NamedTuple):
    step: Callable[[], keras.Model]
    data: Any
    part: str
    least: float
    plans: tuple[str, ...] = ("graph", "xla", "fused")
    devices: str = "cpu"


CASES = {
    "loader": Case(model_of(16, 16, optimizer="sgd"), stepkit.EachPass(slow_batches), "input", 0.8),
    "batch": Case(model_of(32, 512, 512, 32, optimizer="sgd"), arrays(32, 512), "compute", 0.8),
    "optimizer": Case(model_of(1024, 1024, 1024, optimizer="lamb"), arrays(1024, 1), "optimizer", 0.5),
    "replicas": Case(
        model_of(1024, 1024, 1024, optimizer="sgd"), arrays(1024, 2), "all_reduce", 0.1, ("graph",), "cpu:2"
    ),
}


def finds(name: str, case: Case) -> bool:
    report = stepkit.bench(stepkit.Recipe(case.step, case.data), plan=case.plans, devices=case.devices, rounds=3)
    shares = [(each.get("time_shares") or {}).get(case.part, 0.0) for each in report.results]
    is_found = min(shares) >= case.least
    print(f"{report!r}\n\n{name}: {case.part} is to take {case.least:.0%}: {'found' if is_found else 'MISSED'}\n")
    return is_found


if __name__ == "__main__":
    found = [finds(name, CASES[name]) for name in sys.argv[1:] or CASES]
    sys.exit(not all(found))
