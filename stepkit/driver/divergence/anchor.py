"""The state from which a replay starts: that of the last save, or of the start of the epoch.

It is taken after `start_epoch` and the callbacks have had their turn, so that a replay need call none of them.
"""

import functools
import logging
from collections import deque
from typing import Any

import tensorflow as tf

from stepkit.base.log import sending_messages_to
from stepkit.compat.in_tensorflow.tf_variables import read_to_host
from stepkit.driver.job import Job
from stepkit.driver.progress import from_saved
from stepkit.driver.saving.python_state import read_states, write_states
from stepkit.driver.startup.building import BuildSettings, build_step
from stepkit.driver.step_runner import StepRunner
from stepkit.step.state.inventory import Inventory, Key, put_back, replica_parts, snapshot_of
from stepkit.step.state.newborn import FirstValues
from stepkit.store.checkpoint import Checkpoint
from stepkit.store.layouts import name_slots, saved_keys
from stepkit.store.manager import CheckpointManager, read_whole
from stepkit.store.restoring.values import for_local_replicas

HELD_BYTES = 128 * 2**20
HELD_BESIDE_A_CHECKPOINT = 8 * 2**20  # For rates and the like, which may have been assigned since the save.
_SMALL_BYTES = 2**16  # A frozen variable of this size may be a moving statistic.
_MOST_LANDMARKS = 1000

Held = list[tuple[tf.Variable, tf.Tensor]]


class CannotReplay(Exception):
    """The message is the reason, as a clause."""


class Anchor:
    """Holds the smallest variables on the host. The rest are in the checkpoint, or as the step first made them."""

    def __init__(self, job: Job, runner: StepRunner, startup_state: dict[str, Any]) -> None:
        plan, self._job, self._runner, self._startup_state = runner.training, job, runner, startup_state
        self.iteration, self.position, self._totals = plan.done, plan.stream.position(), plan.task.sums.totals
        self.landmarks: deque[tuple[int, tf.Tensor]] = deque(maxlen=_MOST_LANDMARKS)  # The sums after each call.
        self.newborn: FirstValues = {}  # An eager step makes its slots as it goes.
        self._is_saved = job.is_saved and plan.done > 0
        held, self._unheld = _split(runner.inventory, HELD_BESIDE_A_CHECKPOINT if self._is_saved else HELD_BYTES)
        self._undo = snapshot_of(held, runner.inventory.tables.values(), read_to_host)
        self._first_sizes = {} if plan.done else {key: _size(each) for key, each in self._unheld.items()}
        with sending_messages_to(logging.NullHandler()):  # A state that cannot be saved is for a save to tell of.
            self._states = read_states(runner.stateful)

    @functools.cached_property
    def checkpoint(self) -> Checkpoint | None:
        if not self._is_saved or (storage := self._job.storage) is None:
            return None
        storage.saver.wait()
        storage.folder.flush()  # At a URL, it may still be on its way.
        return read_whole(CheckpointManager(storage.folder.checkpoints()).folder_of(self.iteration))

    def restore(self) -> None:
        put_back(self._the_rest)
        self._undo()
        put_back(self.newborn.values())
        write_states(self._runner.stateful, self._states)
        self._runner.training.done = self.iteration
        self._runner.training.task.sums.rewind(self._totals)

    @functools.cached_property
    def _the_rest(self) -> Held:
        names, saved = saved_keys(name_slots(self._runner.inventory)), self.checkpoint and self.checkpoint.values
        found: Held = []
        for key, variable in self._unheld.items():
            if saved and names.get(key, key) in saved:
                values = for_local_replicas(variable, saved[names.get(key, key)])
                found += zip(replica_parts(variable), values, strict=True)
            elif not _is_frozen(key, self._runner.inventory):
                found += ((part, self._first_value(key, variable)) for part in replica_parts(variable))
        return found

    def _first_value(self, key: Key, variable: tf.Variable) -> tf.Tensor:
        if (size := self._first_sizes.get(key)) == 0:
            with tf.device("CPU:0"):
                return tf.zeros(variable.shape, variable.dtype)
        if size is not None and key in self._made_anew and _size(self._made_anew[key]) == size:
            return read_to_host([self._made_anew[key]])[0]
        raise CannotReplay(
            f"no checkpoint holds {key} as it was before, and the step has more than the {HELD_BYTES >> 20} MiB of "
            "state that is kept in memory; give it a run_dir, and set save_every"
        )

    @functools.cached_property
    def _made_anew(self) -> dict[Key, tf.Variable]:
        job, settings = self._job, from_saved(BuildSettings, self._startup_state)
        return Inventory(build_step(job.parts.make_step, job.strategy, settings, self._runner.training.name)).variables


def _split(inventory: Inventory, budget: int) -> tuple[list[tf.Variable], dict[Key, tf.Variable]]:
    """Those that fit, and the rest. What is most easily found elsewhere comes last."""
    if sum(map(_bytes, variables := inventory.distinct_variables())) <= budget:
        return variables, {}
    keys = {id(variable): key for key, variable in reversed(inventory.variables.items())}

    def rank(variable: tf.Variable) -> tuple[bool, bool, int]:
        is_large = (size := _bytes(variable)) > _SMALL_BYTES
        key = keys[id(variable)]
        return is_large and _is_frozen(key, inventory), is_large and key.owner.kind == "optimizers", size

    held, rest = [], {}
    for variable in sorted(variables, key=rank):
        if (budget := budget - _bytes(variable)) >= 0:
            held.append(variable)
        else:
            rest[keys[id(variable)]] = variable
    return held, rest


def _is_frozen(key: Key, inventory: Inventory) -> bool:
    return key.owner.kind == "models" and id(inventory.variables[key]) in inventory.frozen


def _bytes(variable: tf.Variable) -> int:
    return (variable.shape.num_elements() or 0) * variable.dtype.size * len(replica_parts(variable))


def _size(variable: tf.Variable) -> float | None:
    """The sum of its squares, which tells first values from others."""
    return float(tf.nn.l2_loss(variable.read_value())) if variable.dtype.is_floating else None
