"""Peak memory under each plan, with micro-batches, and under `fused` beside its `Arrays`.

Each figure comes from a process of its own, and is its peak resident size over what it held before it trained.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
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
HEAVY_IN = {  # A row's shape, the rows, the layers and their width.
    "weights": ((3000,), 32, 6, 3000),
    "activations": ((POSITIONS, 1), ROWS, DEPTH, WIDTH),
    "nothing": ((8,), 32, 6, 8),
}


class Step(stepkit.TrainStep):
    def __init__(self, shape: tuple[int, ...], depth: int, micro_batches: int = 1, width: int = WIDTH) -> None:
        super().__init__()
        self.model = keras.Sequential([keras.Input(shape), *(layers.Dense(width, "tanh") for _ in range(depth))])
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
    hooks = [lambda _, epoch: stepkit.Stop() if epoch.number == 2 else None]
    train_silently(stepkit.Recipe(make_step, data, hooks=hooks), devices="cpu", **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (peak - before) / 1e6, peak / 1e6


def with_micro_batches(count: int, plan: str) -> tuple[float, float]:
    data = stepkit.Arrays(np.ones((ROWS, POSITIONS, 1), np.float32), ROWS)
    return peak_in_mb(lambda: Step((POSITIONS, 1), DEPTH, count), data, epochs=2, plan=plan)


def under_a_plan(heavy_in: str, plan: str) -> tuple[float, float]:
    """The run looks long, so that `auto` makes its trials, and stops after two epochs."""
    shape, rows, depth, width = HEAVY_IN[heavy_in]
    data = stepkit.Arrays(np.ones((rows, *shape), np.float32), rows)
    with tempfile.TemporaryDirectory() as os.environ["STEPKIT_CACHE"]:
        return peak_in_mb(lambda: Step(shape, depth, width=width), data, epochs=10**6, plan=plan, threads=1)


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
        fixed = pool.map(under_a_plan, ["nothing"] * 3, ("graph", "xla", "auto"))
        print("        with a tiny model, graph, xla and auto grow by", *(f"{growth:,.0f} MB" for growth, _ in fixed))
        for heavy_in in ("weights", "activations"):
            graph, *others = pool.map(under_a_plan, [heavy_in] * 3, ("graph", "xla", "auto"))
            for plan, (growth, whole) in zip(("xla", "auto"), others, strict=True):
                figure = f"heavy in {heavy_in}: {plan} grows {growth / graph[0]:.2f} times as much as graph"
                figure += f" ({graph[0]:,.0f} MB; processes: {whole / graph[1]:.2f})"
                met.append(verdict(figure, "under 1.15", growth < 1.15 * graph[0]))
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
