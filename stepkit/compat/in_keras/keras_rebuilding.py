"""Builds a Keras optimizer again, on other variables. Keras builds each once, and refuses any variable after that."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras

from stepkit.base.errors import StepkitError
from stepkit.compat.in_keras.keras_internals import is_tracking_attribute, trained_variables
from stepkit.compat.in_keras.keras_slots import SCALARS, purposes
from stepkit.compat.in_keras.nested_optimizers import with_inner_optimizers

_Place = tuple[int, str, int | None, int]  # The optimizer, the role, the trained variable, and a count among equals.


class Rebuilder:
    """Notes what the optimizer's own `build` changes, so that this can be undone whatever its class."""

    def __init__(self, optimizer: keras.Optimizer, variables: Sequence[Any]) -> None:
        before = {id(part): _Unbuilt(part) for part in with_inner_optimizers(optimizer) if not part.built}
        optimizer.build(list(variables))
        self._parts = {at: each.compared() for at, each in before.items()}

    def rebuild(self, optimizer: keras.Optimizer, variables: Sequence[Any]) -> list[Any]:
        """Slots of variables that stay keep their memory, so a trace that uses them holds. Gives the new slots."""
        old = dict(_slots(optimizer))
        self.unbuild(optimizer)
        optimizer.build(list(variables))
        new = dict(_slots(optimizer))
        staying = {None, *map(_identity, variables)}
        for place, slot in old.items():
            if place[2] in staying:
                _hand_over(optimizer, slot, new.pop(place, None))
        return list(new.values())

    def unbuild(self, optimizer: keras.Optimizer) -> None:
        for part in with_inner_optimizers(optimizer):
            if id(part) in self._parts:
                self._parts[id(part)].put_back()
            else:  # A MultiOptimizer has found it while it was built.
                _drop_variables(part, keep=[each for each in part._variables if each.name in SCALARS])
                vars(part).update(built=False, _trainable_variables=[], _trainable_variables_indices={})


def ties_slots_to_variables(optimizer: keras.Optimizer) -> bool:
    """False for one that keeps a nameless row of slots, or one array for all its variables."""
    whole = ((place, slot) for place, slot in _slots(optimizer) if place[2] is None)
    return not any(place[3] or len(slot.shape) for place, slot in whole)


def scope_of(optimizer: Any) -> AbstractContextManager[Any]:
    return optimizer._distribution_strategy.scope()


class _Unbuilt:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._variables = list(optimizer._variables)
        self._before = {name: _copied(value) for name, value in _attributes(optimizer)}
        self._changed: list[str] = []

    def compared(self) -> "_Unbuilt":
        """Call it just after `build`. What is set later, like a new weight decay, is not undone."""
        now, before = _attributes(self._optimizer), self._before
        self._changed = [name for name, value in now if name not in before or _outline(value) != _outline(before[name])]
        self._changed += [
            "built",
            "_trainable_variables",
            "_trainable_variables_indices",
        ]
        return self

    def put_back(self) -> None:
        _drop_variables(self._optimizer, keep=self._variables)
        for name in self._changed:
            if name in self._before:
                vars(self._optimizer)[name] = _copied(self._before[name])
            else:
                vars(self._optimizer).pop(name, None)


def _attributes(optimizer: Any) -> Iterator[tuple[str, Any]]:
    return (
        (name, each)
        for name, each in vars(optimizer).items()
        if not (name == "_variables" or is_tracking_attribute(name))
    )


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(each) for key, each in value.items()} if value else value.copy()
    if isinstance(value, list):
        return [_copied(each) for each in value]
    return set(value) if isinstance(value, set) else value


def _outline(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [_outline(each) for each in value.values()]
    return [_outline(each) for each in value] if isinstance(value, list | set) else id(value)


def _drop_variables(optimizer: Any, keep: list[Any]) -> None:
    kept = set(map(id, keep))
    for variable in [each for each in optimizer._variables if id(each) not in kept]:
        optimizer._tracker.untrack(variable)


def _slots(optimizer: keras.Optimizer) -> Iterator[tuple[_Place, Any]]:
    counts: Counter[tuple[int, str, int | None]] = Counter()
    for part in with_inner_optimizers(optimizer):
        listed, trained = {id(each) for each in part._variables}, trained_variables(part)
        found = {id(slot): (slot, *purpose) for slot, purpose in purposes(part, with_inner=False)}
        for name, value in vars(part).items():  # Inside a LossScaleOptimizer, Keras does not list Nadam's scalar.
            if isinstance(value, keras.Variable) and id(value) not in listed:
                found.setdefault(id(value), (value, name.strip("_"), None))
        for slot, role, index in found.values():
            kind = (id(part), role, None if index is None else _identity(trained[index]))
            yield (*kind, counts[kind]), slot
            counts[kind] += 1


def _identity(variable: Any) -> int:
    return id(variable.value if isinstance(variable, keras.Variable) else variable)


def _hand_over(optimizer: keras.Optimizer, old: Any, new: Any) -> None:
    if new is None and not len(old.shape):
        return  # Of an inner optimizer that has no variables now.
    if new is None or tuple(new.shape) != tuple(old.shape):
        raise StepkitError(
            f"The optimizer '{optimizer.name}' cannot keep its slot {old.name} while it takes on unfrozen weights. "
            "Call optimizer.build(variables) in __init__ with all that it will ever train."
        )
    if isinstance(new, keras.Variable):
        new._value = old._value
    else:
        new.assign(old)
