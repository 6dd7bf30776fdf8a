"""A frozen weight has no slots until it is unfrozen, and that changes neither an update nor a resume."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers
from steps import assert_close_weights, assert_same_run, assert_same_state, fit, mlp, points, same_weights

import stepkit
from stepkit.store.manager import find_checkpoint

DATA = stepkit.Arrays(points(8), 4)


class Appending(optimizers.Optimizer):
    """Fills lists that its constructor has made, and guards against a second build."""

    def __init__(self):
        super().__init__(0.1)
        self._sums, self._rates = [], []

    def build(self, variables):
        if not hasattr(self, "_count"):
            super().build(variables)
            self._count = self.add_variable(())
            for each in variables:
                self._sums.append(self.add_variable_from_reference(each, "sum"))
                self._rates.append(1 / len(each.shape))

    def update_step(self, gradient, variable, learning_rate):
        index = self._get_variable_index(variable)
        self.assign_add(self._sums[index], gradient)
        self.assign_sub(variable, learning_rate * self._rates[index] * self._sums[index])


def decaying():
    optimizer = optimizers.AdamW(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def by_width():
    """It meets the optimizer of the backbone only when that is unfrozen."""
    inner = {1: optimizers.Adam(0.1), 2: optimizers.Nadam(0.2)}
    return optimizers.MultiOptimizer(lambda variable: inner[variable.shape[-1]])


OPTIMIZERS = {
    **{
        each.__name__: each
        for each in vars(optimizers).values()
        if isinstance(each, type) and issubclass(each, optimizers.Optimizer) and "Optimizer" not in each.__name__
    },
    "momentum": lambda: optimizers.SGD(0.1, momentum=0.5),
    "decaying": decaying,
    "accumulating": lambda: optimizers.RMSprop(momentum=0.5, gradient_accumulation_steps=3),
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.Nadam(0.1), initial_scale=2.0, dynamic_growth_steps=3),
    "own": Appending,
    **({"multi": by_width} if hasattr(optimizers, "MultiOptimizer") else {}),
}
if keras.version().startswith("3.10."):
    del OPTIMIZERS["Muon"]  # That one fails on TensorFlow by itself.


class Staged(stepkit.TrainStep):
    """Its backbone trains in the second epoch and from the fourth."""

    def __init__(self, optimizer, *, has_all_slots=False):
        super().__init__()
        self.backbone, self.head, self.optimizer = mlp(2), mlp(1, inputs=2), optimizer()
        if has_all_slots:
            self.optimizer.build([*self.backbone.weights, *self.head.weights])
        self.backbone.trainable = False

    def start_epoch(self, number):
        self.backbone.trainable = number not in (1, 3)

    def train(self, x):
        return stepkit.minimize(self.evaluate, x, {"loss": ([self.backbone, self.head], self.optimizer)})

    def evaluate(self, x):
        return {"loss": tf.square(self.head(self.backbone(x)) - 0.5)}


class Taping(Staged):
    def train(self, x):
        variables = [*self.backbone.trainable_variables, *self.head.trainable_variables]
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(self.evaluate(x)["loss"])
        self.optimizer.apply(tape.gradient(loss, variables), variables)


class Hooked(Staged):
    start_epoch = None


def toggle(step, epoch):
    step.backbone.trainable = epoch.number != 2


def averaging():
    return optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5)


def slots_in(checkpoint):
    values = find_checkpoint(Path(checkpoint))[1].values
    return {key.path.split("/")[1] for key in values if key.owner.kind == "optimizers" and "/" in key.path}


def assert_resumes(step, iterations, **options):
    """Each epoch has two steps."""
    unbroken = fit(step, DATA, epochs=4, run_dir="unbroken", save_every=1, keep=8, **options)
    for iteration in iterations:
        shutil.copytree("unbroken", f"from{iteration}")
        for later in range(iteration + 1, 9):
            shutil.rmtree(f"from{iteration}/checkpoints/{later:09}")
        assert_same_run(fit(step, DATA, epochs=4, run_dir=f"from{iteration}", **options), unbroken)
    return unbroken


def test_slots_come_with_the_unfreezing_and_outlast_the_next_freezing():
    counts = []
    hooks = [lambda step, _: counts.append(len(step.optimizer.variables) - 2)]
    fit(lambda: Staged(optimizers.Adam), DATA, epochs=3, hooks=hooks, run_dir="run", keep=3, plan="eager")
    assert counts == [4, 8, 8]
    assert [slots_in(f"run/checkpoints/00000000{at}") for at in (2, 6)] == [{"head"}, {"head", "backbone"}]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_updates_as_if_it_had_all_slots(name):
    def trained(**how):
        keras.utils.set_random_seed(0)
        step = Staged(OPTIMIZERS[name], **how)
        for number in (1, 1, 2, 3, 4, 4):
            step.start_epoch(number)
            step.train(tf.constant(points(4)))
        return step

    grown, whole = trained(), trained(has_all_slots=True)
    assert same_weights(grown.backbone, whole.backbone) and same_weights(grown.head, whole.head)
    assert len(grown.optimizer.variables) == len(whole.optimizer.variables)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "optimizer", "options", "iterations"),
    [
        (Staged, averaging, {"plan": "graph", "eval_data": DATA}, [1, 2, 5]),
        (Hooked, averaging, {"plan": "eager", "hooks": [toggle], "devices": "cpu:2"}, [2, 5]),
        (Taping, OPTIMIZERS["scaled"], {"plan": "eager"}, [2, 5]),
        (Staged, OPTIMIZERS.get("multi", Appending), {"plan": "eager"}, [2, 5]),
    ],
)
def test_a_resume_around_the_unfreezing_is_exact(step, optimizer, options, iterations):
    unbroken = assert_resumes(lambda: step(optimizer), iterations, **options)
    assert_same_state(stepkit.load("unbroken", recipe=stepkit.Recipe(lambda: step(optimizer), DATA)), unbroken.step)


def test_the_average_of_an_unfrozen_weight_starts_from_the_weight():
    grown = fit(lambda: Staged(averaging), DATA, epochs=2, plan="eager").step
    whole = fit(lambda: Staged(averaging, has_all_slots=True), DATA, epochs=2, plan="eager").step
    with stepkit.averaged(grown), stepkit.averaged(whole):
        assert_close_weights(grown.backbone, whole.backbone, 1e-7)


@pytest.mark.slow
def test_lora_may_be_enabled_in_a_later_epoch():
    class Adapting(Staged):
        def start_epoch(self, number):
            if number == 2:
                self.backbone.trainable = True
                self.backbone.layers[0].enable_lora(1)

    step = assert_resumes(lambda: Adapting(optimizers.Adam), [2, 5], plan="eager").step
    assert np.any(step.backbone.layers[0].lora_kernel_b.numpy()) and len(step.optimizer.variables) == 2 + 2 * 5


def test_an_optimizer_with_one_array_for_all_variables_is_built_on_all_at_once():
    class Flat(optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self._norms = self.add_variable([len(variables) + 1])

    assert fit(lambda: Staged(Flat), DATA, epochs=2, plan="eager").step.optimizer._norms.shape == (5,)


def test_one_optimizer_for_two_calls_of_minimize_is_refused():
    optimizer, x = keras.optimizers.SGD(), tf.constant(points())
    first, second = mlp(1), mlp(1)
    stepkit.minimize(lambda x: {"loss": first(x)}, x, {"loss": (first, optimizer)})
    with pytest.raises(stepkit.StepkitError, match="was built without"):
        stepkit.minimize(lambda x: {"loss": second(x)}, x, {"loss": (second, optimizer)})
