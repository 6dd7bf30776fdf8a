"""Puts saved vocabularies into a step's layers, and saved content into its `tf.lookup` tables."""

from collections.abc import Callable
from typing import Any

from stepkit.step.state.inventory import Inventory, Key, Owner
from stepkit.step.state.lookup_tables import Content, fits, write_content
from stepkit.step.state.outside_state import Tables, content_keys, write_tables
from stepkit.store.restoring.matching import Misfit


class TableRestore:
    """Fills each `tf.lookup` table once, since `start_epoch` may then change it."""

    def __init__(self, saved: Tables, inventory: Inventory, where: str) -> None:
        self._saved = saved
        self._inventory = inventory
        self._where = where
        self._settled: dict[Key, Any] = {}

    def apply(self, source_of: Callable[[Owner], Owner | None]) -> bool:
        """True if a graph that was traced before is now stale."""
        saved = {
            Key(owner, key.path): table
            for owner in self._inventory.owners
            for key, table in self._saved.items()
            if key.owner == source_of(owner)
        }
        fresh = {key: each for key, each in self._inventory.tables.items() if self._settled.get(key) is not each}
        contents = {key: content for key, each in fresh.items() if (content := self._checked(key, each, saved))}
        changed = [write_tables(self._inventory.layers, saved)]
        changed += [write_content(fresh[key], content) for key, content in contents.items()]
        self._settled |= fresh
        return any(changed)

    def _checked(self, key: Key, table: Any, saved: Tables) -> Content | None:
        if not all(name in saved for name in content_keys(key)):
            return None
        if not fits(table, content := Content(*(saved[name] for name in content_keys(key)))):
            raise Misfit(
                f"The table {key} has other keys or values, by their type or shape, than the one in {self._where}. "
                "Build it as it was saved, or name only the others in --restore."
            )
        return content


def bare_tables(inventory: Inventory) -> set[Owner]:
    """The attributes that hold nothing but tables. Format 1 knows nothing of them."""
    others = {key.owner for key in (*inventory.variables, *inventory.layers)}
    return {key.owner for key in inventory.tables if key.owner.kind == "variables"} - others
