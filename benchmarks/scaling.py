"""What a step sends between workers: its collectives, their sizes, and the bytes on each worker's interface."""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from namespaces import Network, inside, why_no_network
from verdicts import print_hardware, train_silently, verdict

import stepkit
from stepkit.compat.in_tensorflow.tf_cluster import Collective, launch_collectives_with

BATCH = 64
STEPS = 50


class Step(stepkit.TrainStep):
    def __init__(self, make_layers: Callable[[], list[Any]], micro_batches: int = 1, gathers: bool = False) -> None:
        super().__init__()
        self.model, self.optimizer = keras.Sequential(make_layers()), keras.optimizers.SGD(1e-3)
        self.micro_batches, self.gathers = micro_batches, gathers

    def train(self, batch: Any) -> Any:
        updates = {"loss": (self.model, self.optimizer)}
        return stepkit.minimize(self.forward, batch, updates, micro_batches=self.micro_batches)

    def forward(self, x: Any) -> Any:
        y = self.model(x, training=True)
        return {"loss": tf.square(tf.matmul(y, stepkit.gather(y), transpose_b=True) if self.gathers else y)}


def dense(width: int = 256, *, normalised: bool = False) -> list[Any]:
    """Three hidden layers."""
    kinds = [functools.partial(layers.Dense, width, "tanh"), *[layers.BatchNormalization] * normalised]
    return [*(kind() for _ in range(3) for kind in kinds), layers.Dense(16)]


def embedding() -> list[Any]:
    return [layers.Embedding(10_000, 32), layers.GlobalAveragePooling1D(), layers.Dense(16)]


WORKLOADS: dict[str, tuple[Callable[[], Step], dict[str, Any]]] = {
    "dense 16": (lambda: Step(lambda: dense(16)), {}),
    "dense 256": (lambda: Step(dense), {}),
    "dense 1024": (lambda: Step(lambda: dense(1024)), {}),
    "dense 256, 4 micro-batches": (lambda: Step(dense, micro_batches=4), {}),
    "dense 256, mixed_bfloat16": (lambda: Step(dense), {"precision": "mixed_bfloat16"}),
    "dense 256, 3 BatchNorms": (lambda: Step(lambda: dense(normalised=True)), {}),
    "dense 256, 3 local BatchNorms": (lambda: Step(lambda: dense(normalised=True)), {"batch_norm": "local"}),
    "dense 256, gather of 64 x 16": (lambda: Step(dense, gathers=True), {}),
    "embedding 10,000 x 32, 64 x 8 ids": (lambda: Step(embedding), {}),
}


class Meter:
    """Counts in the graph each collective that runs, and the bytes of its result."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._sums = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[3], shared_name="meter")
        tf.raw_ops.AssignVariableOp(resource=self._sums, value=tf.zeros([3], tf.int64))
        launch_collectives_with(strategy, self._counted)

    def read(self) -> Any:
        """Collectives, bytes reduced, bytes gathered, and bytes that have left through eth0."""
        (line,) = (each for each in Path("/proc/self/net/dev").read_text().splitlines() if "eth0:" in each)
        counted = tf.raw_ops.ReadVariableOp(resource=self._sums, dtype=tf.int64).numpy()
        return np.array([*counted, int(line.partition(":")[2].split()[8])])

    def _counted(self, op: Collective, value: tf.Tensor) -> tf.Tensor:
        result = op(value)
        size, has_grown = tf.size(result, tf.int64) * value.dtype.size, tf.size(result) > tf.size(value)
        reduced, gathered = size * tf.cast(~has_grown, tf.int64), size * tf.cast(has_grown, tf.int64)
        tf.raw_ops.AssignAddVariableOp(resource=self._sums, value=tf.stack([1, reduced, gathered]))
        return result


def second_epoch(name: str, steps: int, meter: Meter) -> tuple[int, Any]:
    """The number of trainable weights, and what the meter counted."""
    (make_step, options), readings = WORKLOADS[name], []
    ids = np.random.default_rng(0).integers(0, 10_000, (BATCH * steps, 8))
    data = stepkit.Arrays(ids if "embedding" in name else (ids / 10_000).astype("float32"), BATCH)
    recipe = stepkit.Recipe(make_step, data, hooks=[lambda *_: readings.append(meter.read())])
    step = train_silently(recipe, epochs=2, devices="cpu", **options).step
    return sum(int(np.prod(each.shape)) for each in step.model.trainable_variables), readings[1] - readings[0]


def work() -> None:
    """In each worker. An epoch has costs of its own, so a step's are the difference between two lengths."""
    first = stepkit.Recipe(WORKLOADS["dense 16"][0], [np.ones([BATCH, 8], "float32")])
    meter, figures = Meter(train_silently(first, devices="cpu").step.model.distribute_strategy), {}
    for name in WORKLOADS:
        (weights, short), (_, long) = (second_epoch(name, steps, meter) for steps in (5, 5 + STEPS))
        figures[name] = [weights, *((long - short) / STEPS)]
    print(json.dumps(figures))


def measure(count: int) -> dict[str, Any]:
    """For each workload, the mean over the workers."""
    with closing(Network(count)) as network:
        workers = [
            subprocess.Popen(
                [*inside(machine), sys.executable, __file__, "--worker"],
                env={**os.environ, "TF_CONFIG": network.tf_config(index), "TF_CPP_MIN_LOG_LEVEL": "2"},
                stdout=subprocess.PIPE,
            )
            for index, machine in enumerate(network.machines)
        ]
        figures = [json.loads(output) for output in [worker.communicate()[0] for worker in workers]]
    return {name: np.mean([each[name] for each in figures], axis=0) for name in WORKLOADS}


def ring_bytes(workers: int, reduced: float, gathered: float) -> float:
    """What each worker must send. A sum goes round the ring twice, and a gather once."""
    return (workers - 1) / workers * (2 * reduced + gathered)


def predicted(workers: int, collectives: float, reduced: float, gathered: float) -> float:
    return ring_bytes(workers, reduced, gathered) + 1000 * (workers - 1) * collectives


def main() -> bool:
    if why := why_no_network():
        sys.exit(f"This benchmark {why}.")
    print_hardware()
    verdicts = []
    for count in (2, 4):
        for name, (weights, collectives, reduced, gathered, sent) in measure(count).items():
            least, formula = ring_bytes(count, reduced, gathered), predicted(count, collectives, reduced, gathered)
            figure = (
                f"{count} workers, {name}: {weights:,.0f} weights, {collectives:g} collectives, {reduced:,.0f} B "
                f"reduced, {gathered:,.0f} B gathered, {sent:,.0f} B sent by each, {sent / formula:.3f} of the formula"
            )
            verdicts.append(verdict(figure, f"from {least:,.0f} B to 1.01 of it", least <= sent <= 1.01 * formula))
    return all(verdicts)


if __name__ == "__main__":
    work() if sys.argv[1:] == ["--worker"] else sys.exit(not main())
