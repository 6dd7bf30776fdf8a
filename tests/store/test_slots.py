"""Each optimizer slot is saved under its role and its variable, and goes back to them in any order."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers
from steps import require_multi_optimizer

from stepkit import StepkitError, TrainStep
from stepkit.base.selection import parse_selection
from stepkit.step.record import record_of
from stepkit.step.state.inventory import Inventory
from stepkit.store.folder import RunFolder
from stepkit.store.manager import find_checkpoint
from stepkit.store.restoring.restore import Restore
from stepkit.store.saver import Saver


class Own(optimizers.Optimizer):
    """Keeps slots in each of the ways that people do. `turn` is the order in which it makes them."""

    def __init__(self, turn=1):
        super().__init__(0.1)
        self.turn = turn

    def build(self, variables):
        super().build(variables)
        self._by_key = {}
        for role in ("fast", "slow")[:: self.turn]:
            made = {
                self._var_key(each): self.add_variable_from_reference(each, role) for each in variables[:: self.turn]
            }
            self._by_key[role] = made
        self._pairs = [(self.add_variable_from_reference(each), self.add_variable(each.shape)) for each in variables]
        self.plain = [tf.Variable(tf.zeros(each.shape)) for each in variables]
        self._count = self.add_variable(())

    def update_step(self, gradient, variable, learning_rate):
        key, index = self._var_key(variable), self._get_variable_index(variable)
        slots = (self._by_key["fast"][key], self._by_key["slow"][key], *self._pairs[index], self.plain[index])
        for factor, slot in enumerate(slots, 1):
            slot.assign_add(factor * gradient)
            variable.assign_sub(learning_rate * factor * tf.convert_to_tensor(slot))


def by_rank():
    """It lists its optimizers in the order that the variables call for them."""
    require_multi_optimizer()
    inner = [optimizers.Adam(0.2), optimizers.Adam(0.01), optimizers.SGD(0.1, momentum=0.5)]
    return optimizers.MultiOptimizer(lambda variable: inner[len(variable.shape)])


def by_pattern(turn=1):
    require_multi_optimizer()
    rates = [(".*kernel", optimizers.Adam(0.2)), (".*bias", optimizers.Adam(0.01))]
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.Nadam(), dict(rates[::turn])))


BUILT_IN = {
    each.__name__: each
    for each in vars(optimizers).values()
    if isinstance(each, type) and issubclass(each, optimizers.Optimizer) and "Optimizer" not in each.__name__
}
OPTIMIZERS = {
    **BUILT_IN,
    "options": lambda: optimizers.RMSprop(momentum=0.5, centered=True, use_ema=True, gradient_accumulation_steps=2),
    "amsgrad": lambda: optimizers.Adam(amsgrad=True),
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(), initial_scale=2.0),
    "by_rank": by_rank,
    "by_pattern": by_pattern,
    "own": Own,
}


class Mixed(TrainStep):
    """Its variables have equal shapes and equal names, so only their places tell them apart."""

    def __init__(self, optimizer, *, turn=1, names=("a", "b"), bare=True):
        super().__init__()
        models = [layers.Dense(2, kernel_initializer="ones", name="same") for _ in names]
        for name, model in zip(names, models, strict=True):
            model.build([None, 2])
            setattr(self, name, model)
        self.shared = keras.Sequential([models[0]])
        self.bare = [tf.Variable(1.0), tf.Variable(1.0)] if bare else [keras.Variable(1.0), keras.Variable(1.0)]
        unheld = [keras.Variable(1.0, name=name) for name in ("far", "away")]
        variables = [*models[0].weights, *models[1].weights, *self.bare, *unheld]
        self.optimizer = optimizer
        self.listed = lambda: variables
        self.turn = turn

    def train(self, batch):
        pairs = [
            (tf.fill(each.shape, np.sin(index + batch, dtype="f")), each) for index, each in enumerate(self.listed())
        ]
        self.optimizer.apply_gradients(pairs[:: self.turn])


def save(step, run_dir="run"):
    for batch in (1, 2, 3):
        step.train(batch)
    folder = RunFolder(run_dir, fresh=False)
    folder.claim()
    folder.note(versions={"stepkit": ""})
    saver = Saver(folder, keep=1)
    saver.save(Inventory(record_of(step)), {"iteration": 3, "best_iteration": None}, {})
    saver.close()
    folder.release()
    return find_checkpoint(folder.path)[1]


def restore(step, checkpoint, selection="all"):
    """In two stages, as the driver does for an optimizer that is built late."""
    inventory = Inventory(record_of(step))
    restoring = Restore(checkpoint, inventory, parse_selection(selection), where="run", continues_run=False)
    restoring.apply()
    step.optimizer.build(step.listed()[:: step.turn])
    inventory.refresh()
    restoring.apply()
    restoring.finish()


def assert_same_update(saved, step):
    for one, other in zip(saved.listed(), step.listed(), strict=True):
        other.assign(one.numpy())
    for each in (saved, step):
        each.train(4)
    for one, other in zip(saved.listed(), step.listed(), strict=True):
        np.testing.assert_array_equal(one.numpy(), other.numpy())


def paths(checkpoint):
    return {key.path for key in checkpoint.values if key.owner.name == "optimizer"}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_slots_follow_their_variables_into_another_order(name):
    make, bare = OPTIMIZERS[name], name not in ("Muon", "by_pattern")  # These two need a variable's `path`.
    saved = Mixed(make(), bare=bare)
    checkpoint = save(saved)
    assert not [path for path in paths(checkpoint) if path.startswith("slot")]
    step = Mixed(make(-1) if name in ("own", "by_pattern") else make(), turn=-1, bare=bare)
    restore(step, checkpoint)
    assert_same_update(saved, step)


def test_a_path_is_the_role_and_the_variable():
    variables = ["a/kernel", "a/bias", "b/kernel", "b/bias", "bare/0", "bare/1", "?/far", "?/away"]
    for make, roles, scalars in [
        (optimizers.Nadam, ["momentum", "velocity"], {"u_product"}),
        (optimizers.Adafactor, ["r", "c", "velocity"], set()),
    ]:
        slots = {f"{role}/{variable}" for role in roles for variable in variables}
        assert paths(save(Mixed(make()), make.__name__)) == {"iteration", "learning_rate", *scalars, *slots}


@pytest.mark.parametrize(
    ("names", "turn", "selection"),
    [
        (("x", "y"), -1, "x=a,y=b,optimizer"),
        (("b", "a"), -1, "b=a,a=b,optimizer"),
        (("x", "y"), 1, "optimizer"),
        (("x", "b"), -1, "optimizer"),
    ],
)
def test_slots_follow_a_renamed_model(names, turn, selection):
    saved, step = Mixed(optimizers.Adam()), Mixed(optimizers.Adam(), names=names, turn=turn)
    restore(step, save(saved), selection)
    assert_same_update(saved, step)


def test_a_slot_that_one_side_lacks_is_named():
    plain, amsgrad = (save(Mixed(optimizers.Adam(amsgrad=each)), str(each)) for each in (False, True))
    with pytest.raises(StepkitError, match="The step has optimizer/velocity_hat/a/kernel, but"):
        restore(Mixed(optimizers.Adam(amsgrad=True)), plain)
    with pytest.raises(StepkitError, match="run holds optimizer/velocity_hat/a/kernel, but"):
        restore(Mixed(optimizers.Adam()), amsgrad)
    with pytest.raises(StepkitError, match="optimizer/average_gradient/a/kernel"):
        restore(Mixed(optimizers.RMSprop(centered=True)), save(Mixed(optimizers.RMSprop(momentum=0.5))))


def test_slots_that_say_nothing_of_their_variables_keep_to_their_order():
    class Heap(optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self._heap = [self.add_variable(()) for _ in 2 * variables]

    checkpoint = save(Mixed(Heap()))
    restore(Mixed(Heap()), checkpoint)
    with pytest.raises(StepkitError, match="given its variables in another order"):
        restore(Mixed(Heap(), turn=-1), checkpoint)
