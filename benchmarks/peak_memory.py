"""Peak memory and graph size with micro-batches, and the memory that the plan `fused` takes beside its `Arrays`.

Each figure comes from a process of its own, and is its peak resident size over what it held before it trained.
"""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import keras
import numpy as np
import psutil
import tensorflow as tf
from keras import layers
from verdicts import print_hardware, train_silently, verdict

import stepkit
from stepkit.compat.in_tensorflow.tf_graphs import nodes_in

ROWS, POSITIONS, WIDTH, DEPTH = 64, 8192, 32, 16  # Each layer's output takes 67 MB.
DATA_MB = 900


class Step(stepkit.TrainStep):
    def __init__(self, shape: tuple[int, ...], depth: int, micro_batches: int = 1) -> None:
        super().__init__()
        self.model = keras.Sequential([keras.Input(shape), *(layers.Dense(WIDTH, "tanh") for _ in range(depth))])
        self.optimizer, self.micro_batches = keras.optimizers.Adam(), micro_batches

    def train(self, x: tf.Tensor) -> Any:
        return stepkit.minimize(
            self.forward, x, {"loss": (self.model, self.optimizer)}, micro_batches=self.micro_batches
        )

    def forward(self, x: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"loss": tf.reduce_mean(tf.square(self.model(x) - 0.5), axis=range(1, x.shape.rank))}


def peak_in_mb(make_step: Callable[[], Step], data: stepkit.Arrays, **options: Any) -> tuple[float, float]:
    """Over what the process held before, and in all."""
    before = psutil.Process().memory_info().rss
    train_silently(stepkit.Recipe(make_step, data), devices="cpu", **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (peak - before) / 1e6, peak / 1e6


def with_micro_batches(count: int, plan: str) -> tuple[float, float]:
    data = stepkit.Arrays(np.ones((ROWS, POSITIONS, 1), np.float32), ROWS)
    return peak_in_mb(lambda: Step((POSITIONS, 1), DEPTH, count), data, epochs=2, plan=plan)


def with_arrays(plan: str) -> tuple[float, float]:
    data = stepkit.Arrays(np.ones((DATA_MB * 250, 1000), np.float32), 500)
    return peak_in_mb(lambda: Step((1000,), 1), data, epochs=2, plan=plan)


def node_counts(counts: tuple[int, ...]) -> list[int]:
    def nodes(step: Step) -> int:
        graph = tf.function(step.train).get_concrete_function(tf.TensorSpec([ROWS, POSITIONS, 1])).graph
        return sum(1 for _ in nodes_in(graph))

    return [nodes(Step((POSITIONS, 1), DEPTH, count)) for count in counts]


def main() -> bool:
    print_hardware()
    met = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for plan in ("graph", "xla"):
            (one, all_of_one), (eight, all_of_eight) = pool.map(with_micro_batches, (1, 8), (plan, plan))
            figure = (
                f"{plan}: {one:,.0f} MB whole, {eight:,.0f} MB in 8 (processes: {all_of_one:,.0f}, {all_of_eight:,.0f})"
            )
            met.append(verdict(figure, "at most half", eight <= one / 2))
        one, four, many = pool.submit(node_counts, (1, 4, 64)).result()
        met.append(verdict(f"nodes: {one:,} whole, {four:,} in 4, {many:,} in 64", "no growth", many <= four))
        (xla, _), (fused, _) = pool.map(with_arrays, ("xla", "fused"))
        figure = f"beside {DATA_MB} MB of Arrays: {fused:,.0f} MB under fused, {xla:,.0f} MB under xla"
        met.append(verdict(figure, "no copy", fused - xla < DATA_MB / 10))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
