"""Puts a checkpoint's values into a step."""

from collections.abc import Collection
from typing import Any

import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.selection import Selection
from stepkit.step.inventory import Inventory, Key, Owner, replica_parts
from stepkit.step.outside_state import refresh_copies, write_tables
from stepkit.store.checkpoint import Checkpoint
from stepkit.store.matching import SELECTABLE, check_same_parts, check_selection, names, source_of

_FIX = "Build it as it was saved, or name only the others in --restore."


class Restore:
    """Variables appear as a step is built, so `apply` is called after each stage, and `finish` at the end."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        inventory: Inventory,
        selection: Selection,
        *,
        where: str,
        continues_run: bool,
        needs_same_parts: bool = False,
        new_rates: Collection[str] = (),
    ) -> None:
        """`new_rates` names the optimizers that keep the learning rate that they were just given."""
        self.where = where
        self._checkpoint = checkpoint
        self._inventory = inventory
        self._selection = selection
        self._continues_run = continues_run
        self._needs_same_parts = needs_same_parts
        self._new_rates = new_rates
        self._settled: set[Key] = set()
        self._is_first_stage = True
        self._first_owners = set(inventory.owners)

    def apply(self) -> bool:
        """Checks, then assigns, all that has appeared. True if a graph that was traced before is now stale."""
        fresh = {key: each for key, each in self._inventory.variables.items() if key not in self._settled}
        found = {key: parts for key, each in fresh.items() if (parts := self._checked(key, each)) is not None}
        tables = {
            Key(owner, key.path): table
            for owner in self._inventory.owners
            for key, table in self._checkpoint.tables.items()
            if key.owner == self._source(owner)
        }
        tables_changed = write_tables(self._inventory, tables)
        for key, parts in found.items():
            _assign(fresh[key], parts)
        self._settled.update(fresh)
        self._is_first_stage = False
        return refresh_copies(self._inventory, set(found)) or tables_changed

    def is_complete(self) -> bool:
        lacks_parts = self._needs_same_parts and names(self._checkpoint.owners - self._inventory.owners)
        return not (lacks_parts or self._left_over())

    def finish(self) -> set[Owner]:
        """What was restored."""
        own, saved = self._inventory.owners, self._checkpoint.owners
        if self._needs_same_parts:
            # What the step has made since it was constructed may be newer than the checkpoint.
            check_same_parts((saved & own) | self._first_owners, saved, self.where)
        else:
            check_selection(self._selection, own, saved, self.where)
        unused = {key.owner for key, each in self._inventory.optimizers.items() if not key.path and not each.built}
        for key in self._left_over():
            if key.owner not in unused:
                raise StepkitError(
                    f"{self.where} holds {key}, but the step's '{key.owner.name}' has no such variable. {_FIX} "
                    "A model that train and evaluate never call must be built in __init__."
                )
        return {owner for owner in own if self._source(owner) in saved} - {key.owner for key in self._left_over()}

    def _source(self, owner: Owner) -> Owner | None:
        if owner.kind in SELECTABLE:
            return source_of(owner, self._selection)
        return owner if self._continues_run else None

    def _checked(self, key: Key, variable: tf.Variable) -> list[tf.Tensor] | None:
        source = self._source(key.owner)
        if source is None or source not in self._checkpoint.owners:
            return None
        if _is_rate(key) and key.owner.name in self._new_rates:
            return None
        parts = self._checkpoint.values.get(Key(source, key.path))
        if parts is None:
            if not self._may_be_new(key, source):
                raise StepkitError(f"The step has {key}, but '{source.name}' in {self.where} does not. {_FIX}")
        elif not variable.shape.is_compatible_with(parts[0].shape) or variable.dtype != parts[0].dtype:
            raise StepkitError(
                f"'{key.owner.name}' does not fit {self.where}: its variable {key} is {_describe(variable)}, "
                f"and the saved one is {_describe(parts[0])}. {_FIX}"
            )
        return parts

    def _may_be_new(self, key: Key, source: Owner) -> bool:
        if key.owner.kind == "optimizers":
            return _is_rate(key) or Key(source, "slot") not in self._checkpoint.values
        # A run may build a model, or a part of one, only in a later epoch.
        return key.owner.kind not in SELECTABLE or (self._continues_run and not self._is_first_stage)

    def _left_over(self) -> list[Key]:
        """Saved variables for which the step has no place yet."""
        saved_paths: dict[Owner | None, list[str]] = {}
        for key in self._checkpoint.values:
            saved_paths.setdefault(key.owner, []).append(key.path)
        selected = (owner for owner in sorted(self._inventory.owners) if owner.kind in SELECTABLE)
        wanted = (Key(owner, path) for owner in selected for path in saved_paths.get(self._source(owner), []))
        return [key for key in wanted if key not in self._settled and not _is_rate(key)]


def _is_rate(key: Key) -> bool:
    """A number is a variable of the optimizer and a schedule is not, so either side may lack it."""
    return key.owner.kind == "optimizers" and key.path.startswith("learning_rate")


def _describe(value: Any) -> str:
    return f"{value.dtype.name} of shape {value.shape}"


def _assign(variable: tf.Variable, saved: list[tf.Tensor]) -> None:
    parts = replica_parts(variable)
    if len(saved) != len(parts):
        is_summed = (variable.synchronization.name, variable.aggregation.name) == ("ON_READ", "SUM")
        # Spread over replicas, a count of 7 would round down to 6.
        rest = [tf.zeros_like(saved[0]) if is_summed else saved[0]] * (len(parts) - 1)
        saved = [tf.add_n(saved) if is_summed else saved[0], *rest]
    for part, value in zip(parts, saved, strict=True):
        part.assign(value, read_value=False)
