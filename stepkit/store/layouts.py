"""What an optimizer's slots mean. The inventory lists them by position, and a checkpoint by role and variable."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, TypedDict

from stepkit.compat.in_keras import keras_internals, keras_slots
from stepkit.compat.in_keras.nested_optimizers import updating_optimizers, with_inner_optimizers
from stepkit.step.state.inventory import Inventory, Key, Owner, backing

UNHELD = "?"  # Stands for the owner of a variable that the step does not hold.


class Slot(NamedTuple):
    part: int  # Which of the optimizers in a wrapper has it. The outermost is 0.
    role: str
    variable: str | None  # None if it is for the optimizer as a whole.


class Part(TypedDict):
    rule: str
    trains: list[int]  # Indices into those of the whole.


class Layout(TypedDict):
    rule: str
    trains: list[str]  # In the order that it was given them. Empty until the optimizer is built.
    parts: NotRequired[list[Part]]  # Format 1 has neither of these.
    slots: NotRequired[dict[str, Slot]]  # By saved path. They are plain lists once read.


@dataclass(frozen=True)
class Naming:
    """One optimizer of a live step."""

    layout: Layout
    paths: dict[Key, str]  # For each key in the inventory, the path that it is saved under.
    holders: dict[str, list[Key]]  # Each key under which the step holds a trained variable.


def name_slots(inventory: Inventory) -> dict[Owner, Naming]:
    holders: dict[int, list[Key]] = defaultdict(list)
    own: dict[Owner, dict[int, Key]] = defaultdict(dict)
    for key, variable in inventory.variables.items():
        if key.owner.kind == "optimizers":
            own[key.owner][id(variable)] = key
        else:
            holders[id(variable)].append(key)
    return {key.owner: _naming(each, own[key.owner], holders) for key, each in inventory.optimizers.items()}


def saved_keys(namings: dict[Owner, Naming]) -> dict[Key, Key]:
    return {key: Key(owner, path) for owner, naming in namings.items() for key, path in naming.paths.items()}


def _naming(optimizer: Any, own: dict[int, Key], holders: dict[int, list[Key]]) -> Naming:
    parts = with_inner_optimizers(optimizer)
    trained = {id(backing(each)): each for part in parts for each in keras_internals.trained_variables(part)}
    counts: Counter[str] = Counter()
    names = {
        at: str(holders[at][0]) if at in holders else _numbered(f"{UNHELD}/{keras_slots.own_name(each)}", counts)
        for at, each in trained.items()
    }
    slots = {own[at]: slot for at, slot in _slots(parts, names) if at in own}
    paths = _paths(slots, others=[key.path for key in own.values() if key not in slots])
    indices = {at: index for index, at in enumerate(trained)}
    layout = Layout(
        rule="+".join(type(each).__name__ for each in updating_optimizers(optimizer)),
        trains=list(names.values()),
        parts=[Part(rule=type(each).__name__, trains=[indices[at] for at in _trained_by(each)]) for each in parts],
        slots={paths[key]: slot for key, slot in slots.items()},
    )
    return Naming(layout, paths, {name: holders.get(at, []) for at, name in names.items()})


def _slots(parts: list[Any], names: dict[int, str]) -> Iterator[tuple[int, Slot]]:
    """The outermost comes last, to name whatever it lists that no other has claimed."""
    claimed: set[int] = set()
    for number in (*range(1, len(parts)), 0):
        trained, counts = _trained_by(parts[number]), defaultdict[str | None, Counter[str]](Counter)
        for variable, (role, index) in keras_slots.purposes(parts[number], with_inner=number == 0):
            if (at := id(backing(variable))) not in claimed:
                claimed.add(at)
                name = None if index is None else names[trained[index]]
                yield at, Slot(number, _numbered(role, counts[name]), name)


def _paths(slots: dict[Key, Slot], others: list[str]) -> dict[Key, str]:
    paths, taken = {}, set(others)
    for key, slot in sorted(slots.items(), key=lambda each: each[1].part):
        path = stem = "/".join(filter(None, [slot.role, slot.variable]))
        count = 0
        while path in taken:
            path = f"{stem}:{(count := count + 1)}"
        taken.add(path)
        paths[key] = path
    return paths


def _trained_by(optimizer: Any) -> list[int]:
    return [id(backing(each)) for each in keras_internals.trained_variables(optimizer)]


def _numbered(name: str, counts: Counter[str]) -> str:
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}:{counts[name] - 1}"
