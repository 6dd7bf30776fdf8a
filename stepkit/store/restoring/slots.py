"""Which saved slot each of an optimizer's takes: the one with its role, for the variable that its own was."""

from collections import defaultdict

from stepkit.base.selection import Selection
from stepkit.compat.in_keras.keras_slots import SCALARS
from stepkit.step.state.inventory import Key, Owner
from stepkit.store.checkpoint import Checkpoint
from stepkit.store.layouts import UNHELD, Layout, Naming, Slot
from stepkit.store.restoring.matching import Misfit

_FIX = "Put that back, or let it start fresh: --restore models."


def pair_slots(name: str, own: Naming, saved: Layout, selection: Selection, where: str) -> dict[Key, str | None]:
    """The saved path for each key, or None if there is none. Empty for format 1, whose paths are the inventory's."""
    _check_rule(name, own.layout, saved, where)
    if "slots" not in saved:
        trains = ["" if each.startswith(f"{UNHELD}/") else each for each in own.layout["trains"]]
        if trains != saved["trains"] and sorted(trains) == sorted(saved["trains"]):
            raise _in_another_order(name, where)
        return {}
    variables = _pair_variables(own, saved["trains"], selection)
    is_reordered = len(variables) == len(saved["trains"]) and _in_own_order(own.layout, variables) != saved["trains"]
    if is_reordered and any(map(_is_known_by_position, own.layout["slots"].values())):
        raise _in_another_order(name, where)
    parts = _pair_parts(own.layout, saved, variables)
    paths: dict[tuple[object, ...], str] = {tuple(slot): path for path, slot in saved["slots"].items()}

    def source(slot: Slot) -> str | None:
        return paths.get((parts.get(slot.part), slot.role, slot.variable and variables.get(slot.variable, "")))

    return {key: source(own.layout["slots"][path]) for key, path in own.paths.items()}


def has_slots(checkpoint: Checkpoint, owner: Owner) -> bool:
    """An optimizer that was saved before it was built has none."""
    saved = checkpoint.optimizers[owner]
    if "slots" not in saved:
        return Key(owner, "slot") in checkpoint.values
    return any(role.partition(":")[0] not in SCALARS for _, role, _ in saved["slots"].values())


def _check_rule(name: str, own: Layout, saved: Layout, where: str) -> None:
    ours, theirs = (sorted(each["rule"].split("+")) if "slots" in saved else each["rule"] for each in (own, saved))
    if ours != theirs and own["rule"] and saved["rule"]:  # A MultiOptimizer may make its own late.
        raise Misfit(f"'{name}' is {own['rule']}, but the one in {where} is {saved['rule']}. {_FIX}")


def _in_another_order(name: str, where: str) -> Misfit:
    return Misfit(f"'{name}' is given its variables in another order than the one in {where} was. {_FIX}")


def _in_own_order(own: Layout, variables: dict[str, str]) -> list[str]:
    return [variables[each] for each in own["trains"] if each in variables]


def _is_known_by_position(slot: Slot) -> bool:
    """One of a row that says nothing of what each is for."""
    role, _, number = slot.role.partition(":")
    return slot.variable is None and bool(number) and role not in SCALARS


def _pair_variables(own: Naming, saved: list[str], selection: Selection) -> dict[str, str]:
    """First as the selection renames their models, then by name. What is left was renamed without a word."""
    renamed = [
        (name, str(Key(Owner(key.owner.kind, selection.names[key.owner.name]), key.path)))
        for name, keys in own.holders.items()
        for key in keys
        if key.owner.name in selection.names
    ]
    same = [(name, str(key)) for name, keys in own.holders.items() for key in (name, *keys)]
    pairs, free = {}, dict.fromkeys(saved)
    for name, saved_name in (*renamed, *same):
        if name not in pairs and saved_name in free:
            pairs[name] = saved_name
            del free[saved_name]
    return pairs | _pair_the_rest([name for name in own.holders if name not in pairs], list(free))


def _pair_the_rest(own: list[str], saved: list[str]) -> dict[str, str]:
    """Model by model if they have the same paths, and otherwise in order."""
    if len(own) != len(saved):
        return {}
    ours, theirs = _by_model(own), _by_model(saved)
    if [set(each) for each in ours] != [set(each) for each in theirs]:
        return dict(zip(own, saved, strict=True))
    return {name: other[path] for one, other in zip(ours, theirs, strict=True) for path, name in one.items()}


def _by_model(names: list[str]) -> list[dict[str, str]]:
    models: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        model, _, path = name.partition("/")
        models[model][path] = name
    return list(models.values())


def _pair_parts(own: Layout, saved: Layout, variables: dict[str, str]) -> dict[int, int]:
    """A MultiOptimizer may list its optimizers in the order that its variables call for them."""
    ours = [(each["rule"], {variables.get(own["trains"][at]) for at in each["trains"]}) for each in own["parts"]]
    theirs = [(each["rule"], {saved["trains"][at] for at in each["trains"]}) for each in saved["parts"]]
    ranked = sorted(
        (mine != other, mine[0] != other[0], number != saved_number, number, saved_number)
        for number, mine in enumerate(ours)
        for saved_number, other in enumerate(theirs)
    )
    pairs: dict[int, int] = {}
    for *_, number, saved_number in ranked:
        if number not in pairs and saved_number not in pairs.values():
            pairs[number] = saved_number
    return pairs
