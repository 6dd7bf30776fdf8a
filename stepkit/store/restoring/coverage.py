"""Gives an optimizer slots for just the variables that it had them for when it was saved.

It may have trained some that are frozen now. For those that are unfrozen since, the next step makes slots as it would
have in an unbroken run, from the restored weights.
"""

from typing import Any

import keras

from stepkit.base.selection import Selection
from stepkit.compat.in_keras import keras_internals
from stepkit.optimize.slots import keep_slots_for, offered_to
from stepkit.step.state.inventory import Inventory, Key, Owner, backing
from stepkit.step.state.walk import walk


def cover_as_saved(optimizer: keras.Optimizer, saved: list[str], inventory: Inventory, selection: Selection) -> bool:
    """Whether it has changed. One whose variables cannot be paired with the saved ones is left for `pair_slots`."""
    if not (saved and (offered := offered_to(optimizer))):
        return False
    own = _ids(keras_internals.trained_variables(optimizer))
    by_name = _by_saved_name(inventory, selection)
    named = [by_name.get(name) for name in saved]
    taken, held = set(named), set(map(id, inventory.variables.values()))
    # The others were renamed without a word, or the step does not hold them.
    for pool in (own, _ids(offered), *([at for at in each if at not in held] for each in (own, _ids(offered)))):
        rest = [at for at in pool if at not in taken] if None in taken else []
        if len(rest) == named.count(None):
            wanted = [rest.pop(0) if at is None else at for at in named]
            return set(wanted) != set(own) and _cover(optimizer, wanted, inventory)
    return False


def _cover(optimizer: keras.Optimizer, wanted: list[int], inventory: Inventory) -> bool:
    found = {id(each): each for each in inventory.variables.values()}
    found |= {id(each.value): each for _, each in walk(inventory.record.step) if isinstance(each, keras.Variable)}
    found |= {id(backing(each)): each for each in offered_to(optimizer)}
    keep_slots_for(optimizer, [found[at] for at in dict.fromkeys(wanted)])
    return True


def _by_saved_name(inventory: Inventory, selection: Selection) -> dict[str, int]:
    held = {key: id(each) for key, each in inventory.variables.items() if key.owner.kind != "optimizers"}
    renamed = {
        str(Key(Owner(key.owner.kind, selection.names[key.owner.name]), key.path)): at
        for key, at in held.items()
        if key.owner.name in selection.names
    }
    return {str(key): at for key, at in held.items() if key.owner.name not in selection.names} | renamed


def _ids(variables: list[Any]) -> list[int]:
    return [id(backing(each)) for each in variables]
