"""Puts a checkpoint's values into a step."""

from collections.abc import Collection
from typing import Any

import tensorflow as tf

from stepkit.base.log import logger
from stepkit.base.selection import Selection
from stepkit.optimize import loss_scale
from stepkit.step.state.inventory import Inventory, Key, Owner, replica_parts
from stepkit.step.state.outside_state import refresh_copies
from stepkit.store.checkpoint import Checkpoint
from stepkit.store.layouts import name_slots, saved_keys
from stepkit.store.restoring.coverage import cover_as_saved
from stepkit.store.restoring.matching import SELECTABLE, Misfit, check_same_parts, check_selection, names, source_of
from stepkit.store.restoring.slots import has_slots, pair_slots
from stepkit.store.restoring.tables import TableRestore, bare_tables
from stepkit.store.restoring.values import are_equal, describe, for_local_replicas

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
        self.checkpoint = checkpoint
        self._inventory = inventory
        self._selection = selection
        self.continues_run = continues_run
        self.needs_same_parts = needs_same_parts
        self._new_rates = new_rates
        self._settled: dict[Key, tf.Variable] = {}
        self._tables = TableRestore(checkpoint.tables, inventory, where)
        self._sources: dict[Any, Key] = {}  # For each variable, the saved one that it takes.
        self._slot_paths: dict[Key, str | None] = {}  # For each slot, the path of the saved one that it takes.
        self._slot_names: dict[Key, Key] = {}  # For messages.
        self._left_fresh: set[Owner] = set()
        self._first_owners: set[Owner] | None = None

    def apply(self) -> bool:
        """Checks, then assigns, all that has appeared. True if a graph that was traced before is now stale."""
        slots_changed = self._cover_as_saved()
        self._pair_slots()
        fresh = {key: each for key, each in self._inventory.variables.items() if self._settled.get(key) is not each}
        found = {key: parts for key, each in fresh.items() if (parts := self._checked(key, each)) is not None}
        self._refuse_clashes(fresh | self._inventory.aliases())
        tables_changed = self._tables.apply(self._source)
        for key, values in found.items():
            for part, value in zip(replica_parts(fresh[key]), values, strict=True):
                part.assign(value, read_value=False)
        self._settled.update(fresh)
        if self._first_owners is None:
            self._first_owners = self._inventory.owners - bare_tables(self._inventory)
        return refresh_copies(self._inventory, set(found)) or tables_changed or slots_changed

    def leave_fresh(self, owners: set[Owner]) -> None:
        self._left_fresh |= owners

    def is_complete(self) -> bool:
        lacks_parts = self.needs_same_parts and names(self.checkpoint.owners - self._own())
        return not (lacks_parts or self._left_over())

    def finish(self) -> set[Owner]:
        """What was restored."""
        own, saved = self._own(), self.checkpoint.owners
        if self.needs_same_parts:
            # What the step has made since it was constructed may be newer than the checkpoint.
            check_same_parts((saved & own) | (self._first_owners or set()), saved, self.where)
        else:
            check_selection(self._selection, own, saved, self.where)
        unused = {key.owner for key, each in self._inventory.optimizers.items() if not key.path and not each.built}
        for key in self._left_over():
            if key.owner not in unused:
                raise Misfit(
                    f"{self.where} holds {key}, but the step's '{key.owner.name}' has no such variable. {_FIX} "
                    "A model that train and evaluate never call must be built in __init__."
                )
        return {owner for owner in own if self._source(owner) in saved} - {key.owner for key in self._left_over()}

    def _own(self) -> set[Owner]:
        return self._inventory.owners | self._left_fresh

    def _cover_as_saved(self) -> bool:
        inventory, saved = self._inventory, self.checkpoint.optimizers
        changed = [
            cover_as_saved(optimizer, saved[source]["trains"], inventory, self._selection)
            for key, optimizer in inventory.optimizers.items()
            if (source := self._source(key.owner)) in saved
        ]
        if any(changed):
            inventory.refresh()
        return any(changed)

    def _pair_slots(self) -> None:
        namings = name_slots(self._inventory)
        self._slot_names = saved_keys(namings)
        for owner, naming in namings.items():
            if (source := self._source(owner)) not in self.checkpoint.optimizers:
                continue
            paths = pair_slots(owner.name, naming, self.checkpoint.optimizers[source], self._selection, self.where)
            for key, path in paths.items():
                # Only its variables tell which saved optimizer each in a MultiOptimizer is.
                if key in self._settled and self._saved_path(key) != path:
                    self._sources.pop(self._settled.pop(key).ref(), None)
            self._slot_paths |= paths

    def _saved_path(self, key: Key) -> str | None:
        return self._slot_paths.get(key, key.path)

    def _saved_key(self, key: Key) -> Key | None:
        owner, path = self._source(key.owner), self._saved_path(key)
        return (
            None
            if owner is None or path is None or Key(owner, path) not in self.checkpoint.values
            else Key(owner, path)
        )

    def _refuse_clashes(self, variables: dict[Key, tf.Variable]) -> None:
        saved = self.checkpoint.values
        for key, variable in variables.items():
            if (source := self._saved_key(key)) is None:
                continue
            first = self._sources.setdefault(variable.ref(), source)
            if not are_equal(saved[first], saved[source]):
                raise Misfit(
                    f"{self.where} holds different values for {first} and {source}, which are now one variable. "
                    "Name only the one to take in --restore, or build them apart again."
                )

    def _source(self, owner: Owner) -> Owner | None:
        if owner in self._left_fresh:
            return None
        if owner.kind in SELECTABLE:
            return source_of(owner, self._selection)
        return owner if self.continues_run else None

    def _checked(self, key: Key, variable: tf.Variable) -> list[tf.Tensor] | None:
        source = self._source(key.owner)
        if source is None or source not in self.checkpoint.owners:
            return None
        if _is_rate(key) and key.owner.name in self._new_rates:
            return None
        name = self._slot_names.get(key, key)
        if (saved_key := self._saved_key(key)) is None:
            if self._may_be_new(key, source):
                return None
            raise Misfit(f"The step has {name}, but '{source.name}' in {self.where} does not. {_FIX}")
        saved = self.checkpoint.values[saved_key]
        values = for_local_replicas(variable, saved) if variable.dtype == saved[0].dtype else saved
        if not variable.shape.is_compatible_with(values[0].shape) or variable.dtype != values[0].dtype:
            raise Misfit(
                f"'{key.owner.name}' does not fit {self.where}: its variable {name} is {describe(variable)}, "
                f"and the saved one is {describe(saved[0])}. {_FIX}"
            )
        return values

    def _may_be_new(self, key: Key, source: Owner) -> bool:
        if key.owner.kind == "optimizers":
            is_unlisted = key.path.startswith("_")  # Format 1 has only those that Keras lists.
            return _is_optional(key) or is_unlisted or not has_slots(self.checkpoint, source)
        if "/_self_" in f"/{key.path}":  # Format 1 took such attributes for TensorFlow's bookkeeping.
            logger.warning(f"{self.where} lacks the `_self_...` layers of '{source.name}', so they start fresh.")
            return True
        # A run may build a model, or a part of one, only in a later epoch.
        return key.owner.kind not in SELECTABLE or (self.continues_run and self._first_owners is not None)

    def _left_over(self) -> list[Key]:
        """Saved variables for which the step has no place yet."""
        saved_paths: dict[Owner | None, list[str]] = {}
        for key in self.checkpoint.values:
            saved_paths.setdefault(key.owner, []).append(key.path)
        selected = (owner for owner in sorted(self._inventory.owners) if owner.kind in SELECTABLE)
        wanted = (Key(owner, path) for owner in selected for path in saved_paths.get(self._source(owner), []))
        taken = {(key.owner, self._saved_path(key)) for key in self._settled}
        return [key for key in wanted if key not in taken and not _is_optional(key)]


def _is_rate(key: Key) -> bool:
    return key.owner.kind == "optimizers" and key.path.startswith("learning_rate")


def _is_optional(key: Key) -> bool:
    """Either side may lack it: a schedule is no variable, and only float16 has a loss scale."""
    return _is_rate(key) or (key.owner.kind == "optimizers" and key.path.startswith(loss_scale.ATTRIBUTE))
