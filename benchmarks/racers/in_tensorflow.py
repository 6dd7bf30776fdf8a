"""TensorFlow without stepkit: a Python loop, `Model.fit`, and hand-written loops inside the graph."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from racers.networks import Batch, losses_of, make_models, make_optimizer
from racers.workloads import BETA_1, BETA_2, EPSILON, RATE, Workload


class Trainer:
    def __init__(self, workload: Workload, make: Callable[[], Any] = make_optimizer) -> None:
        self.models = make_models(workload)
        self.optimizers = {name: make() for name in self.models}
        for name, model in self.models.items():
            self.optimizers[name].build(model.trainable_variables)
        self.rng = tf.random.Generator.from_seed(0, alg="philox")

    def step(self, batch: Batch) -> dict[str, tf.Tensor]:
        with tf.GradientTape(persistent=True) as tape:
            losses = {name: tf.reduce_mean(each) for name, each in losses_of(self.models, batch, self.rng).items()}
        gradients = {name: tape.gradient(losses[name], each.trainable_variables) for name, each in self.models.items()}
        for name, model in self.models.items():
            self.optimizers[name].apply(gradients[name], model.trainable_variables)
        return losses


class KernelAdam:
    """One op for each variable."""

    def build(self, variables: list[Any]) -> None:
        self.count = tf.Variable(0.0)
        self.slots = [[tf.Variable(tf.zeros_like(each)) for _ in range(2)] for each in variables]

    def apply(self, gradients: list[Any], variables: list[Any]) -> None:
        count = self.count.assign_add(1)
        shared = {"beta1_power": BETA_1**count, "beta2_power": BETA_2**count}
        shared |= {"lr": RATE, "beta1": BETA_1, "beta2": BETA_2, "epsilon": EPSILON}
        for gradient, variable, (m, v) in zip(gradients, variables, self.slots, strict=True):
            handles = {"var": variable.value.handle, "m": m.handle, "v": v.handle}
            tf.raw_ops.ResourceApplyAdam(**handles, **shared, grad=tf.convert_to_tensor(gradient))


class Fitted(keras.Model):  # type: ignore[misc]
    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.trainer, self.built = trainer, True
        self.means = [keras.metrics.Mean(name=name) for name in trainer.models]

    def train_step(self, batch: Batch) -> dict[str, tf.Tensor]:
        losses = self.trainer.step(tuple(tf.nest.flatten(batch)))
        for mean in self.means:
            mean.update_state(losses[mean.name])
        return {mean.name: mean.result() for mean in self.means}


def run(workload: Workload, lap: Callable[[], None], way: str, threads: int = 0, **setting: Any) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    ways: dict[str, Callable[..., None]] = {"python": in_python, "fit": in_fit, "hand": by_hand}
    ways[way](workload, lap, **setting)


def on_the_device(workload: Workload) -> Batch:
    return tuple(map(tf.constant, workload.examples()))


def shuffled_order(workload: Workload) -> tf.Tensor:
    return tf.reshape(tf.random.shuffle(tf.range(workload.steps * workload.batch_size)), [workload.steps, -1])


def rows_of(examples: Batch, rows: tf.Tensor) -> Batch:
    return tuple(tf.gather(each, rows) for each in examples)


def batches(workload: Workload) -> tf.data.Dataset:
    """Shuffles indices and gathers a batch at once, which is tf.data's fastest way over arrays."""
    examples = on_the_device(workload)

    def one_pass(_: tf.Tensor) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(rows_of(examples, shuffled_order(workload)))

    return tf.data.Dataset.counter().flat_map(one_pass).prefetch(4)


def in_python(workload: Workload, lap: Callable[[], None]) -> None:
    step = tf.function(Fitted(Trainer(workload)).train_step)
    for count, batch in enumerate(batches(workload), 1):
        for value in step(batch).values():
            value.numpy()
        if count % workload.steps == 0:
            lap()


def in_fit(workload: Workload, lap: Callable[[], None], in_graph: bool = False, xla: bool | str = "auto") -> None:
    model = Fitted(Trainer(workload))
    model.compile(steps_per_execution=workload.steps if in_graph else 1, jit_compile=xla)
    laps = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: lap())
    model.fit(
        batches(workload), epochs=10**6, steps_per_epoch=workload.steps, callbacks=[laps], verbose=0, shuffle=False
    )


def epoch_by_hand(trainer: Trainer, workload: Workload, xla: str | None) -> Callable[..., tf.Tensor]:
    step = tf.function(trainer.step, jit_compile=xla == "step")

    @tf.function(jit_compile=xla == "loop")
    def epoch(examples: Batch, order: tf.Tensor) -> tf.Tensor:
        sums = tf.zeros([len(trainer.models)])
        for index in tf.range(workload.steps):
            sums += tf.stack(list(step(rows_of(examples, tf.gather(order, index))).values()))
        return sums / workload.steps

    return epoch


def by_hand(workload: Workload, lap: Callable[[], None], xla: str | None) -> None:
    epoch, examples = epoch_by_hand(Trainer(workload, KernelAdam), workload, xla), on_the_device(workload)
    while True:
        epoch(examples, shuffled_order(workload)).numpy()
        lap()
