"""stepkit on two replicas against a hand-written `strategy.run` loop inside the graph, on the GANs of race.py."""

import statistics
import sys
import time
from contextlib import closing
from typing import Any

import tensorflow as tf
from racers import in_stepkit
from racers.in_tensorflow import KernelAdam, batches
from racers.networks import losses_of, make_models
from racers.workloads import WORKLOADS, Workload
from verdicts import print_hardware, verdict

from stepkit.children.child import Child, Report
from stepkit.distribute import devices

ROUNDS = 11


def by_hand(workload: Workload, lap: Any, on: str) -> None:
    strategy = devices.start(on, threads=None)  # The same devices and threads.
    with strategy.scope():
        models, rng = make_models(workload), tf.random.Generator.from_seed(0, alg="philox")
        optimizers = {name: KernelAdam() for name in models}
        for name, model in models.items():
            optimizers[name].build(model.trainable_variables)

    def step(batch: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape(persistent=True) as tape:
            losses = {
                name: tf.reduce_sum(each) / workload.batch_size for name, each in losses_of(models, batch, rng).items()
            }
        gradients = {name: tape.gradient(losses[name], each.trainable_variables) for name, each in models.items()}
        gradients = tf.distribute.get_replica_context().all_reduce("SUM", gradients)
        for name, model in models.items():
            optimizers[name].apply(gradients[name], model.trainable_variables)
        return tf.stack(list(losses.values()))

    @tf.function
    def epoch(iterator: Any) -> tf.Tensor:
        sums = tf.zeros([len(models)])
        for _ in tf.range(workload.steps):
            sums += strategy.reduce("SUM", strategy.run(step, args=(next(iterator),)), axis=None)
        return sums

    iterator = iter(strategy.experimental_distribute_dataset(batches(workload)))
    while True:
        epoch(iterator).numpy()
        lap()


def run_laps(report: Report, is_stepkit: bool, workload: Workload, on: str) -> None:
    began = time.perf_counter()

    def lap() -> None:
        nonlocal began
        report(time.perf_counter() - began)
        began = time.perf_counter()

    # Keras's BatchNorm is local unless it is told otherwise.
    in_stepkit.run(workload, lap, devices=on, batch_norm="local") if is_stepkit else by_hand(workload, lap, on)


def compare(workload: Workload, on: str) -> bool:
    with closing(Child(run_laps, True, workload, on)) as ours, closing(Child(run_laps, False, workload, on)) as theirs:
        ratios = sorted([theirs.turn() / ours.turn() for _ in range(ROUNDS + 1)][1:])  # The first round traces.
    ratio = statistics.median(ratios)
    figure = f"{workload.name}: {ratio:.2f} times the hand-written loop, from {ratios[0]:.2f} to {ratios[-1]:.2f}"
    return verdict(figure, "0.95 or more", ratio >= 0.95)


def main() -> bool:
    print_hardware()
    on = "gpu:0,1" if len(tf.config.list_physical_devices("GPU")) > 1 else "cpu:2"
    return all([compare(WORKLOADS[name], on) for name in ("tiny", "dense", "conv")])  # noqa: C419


if __name__ == "__main__":
    sys.exit(not main())
