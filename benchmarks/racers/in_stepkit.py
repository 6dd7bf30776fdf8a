"""`stepkit.train` with its default options."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

import stepkit
from racers.networks import Batch, losses_of, make_models, make_optimizer
from racers.workloads import Workload


class Step(stepkit.TrainStep):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.models = make_models(workload)
        self.optimizers = {f"{name}_adam": make_optimizer() for name in self.models}

    def train(self, batch: Batch) -> dict[str, tf.Tensor]:
        updates = {name: (model, self.optimizers[f"{name}_adam"]) for name, model in self.models.items()}
        return stepkit.minimize(lambda batch: losses_of(self.models, batch, self.rng), batch, updates)


def run(workload: Workload, lap: Callable[[], None], **options: Any) -> None:
    data = stepkit.Arrays(workload.examples(), workload.batch_size)
    stepkit.train(stepkit.Recipe(lambda: Step(workload), data, hooks=[lambda *_: lap()]), epochs=10_000, **options)
