"""What each variable of a Keras optimizer is for. Keras keeps no record: only names and private attributes tell."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from stepkit.compat.in_keras.keras_internals import is_tracking_attribute, trained_variables

SCALARS = ("iteration", "learning_rate")

_BOOKKEEPING = ("_variables", "_trainable_variables", "_trainable_variables_indices")
_UNNAMED = "var"  # The role that `add_variable_from_reference` gives by default.
_MAX_DEPTH = 3


class Purpose(NamedTuple):
    role: str
    trained: int | None  # The index of the variable that it is for, unless it is for the optimizer as a whole.


def purposes(optimizer: Any, *, with_inner: bool) -> Iterator[tuple[Any, Purpose]]:
    """Each variable of the optimizer. `with_inner` adds those that it lists on behalf of other optimizers."""
    trained = trained_variables(optimizer)
    places = _places(optimizer)
    names = _Names(trained)
    listed = {id(each): each for each in (*optimizer._variables, *(optimizer.variables if with_inner else ()))}
    for variable in listed.values():
        place = places.get(id(variable), (variable, Purpose("slot", None)))[1]
        if variable.name in SCALARS and place.trained is None:
            yield variable, Purpose(variable.name, None)
        else:
            yield variable, names.purpose_of(variable, place) or place
    # Keras does not list a plain tf.Variable.
    yield from (each for name, each in places.items() if name not in listed and each[1].trained is not None)


def own_name(variable: Any) -> str:
    """Without the number that depends on what else the process has made."""
    return re.sub(r"^variable_\d+$", "variable", variable.name.partition(":")[0].rpartition("/")[2])


class _Names:
    """Reads `<path of the trained variable>_<role>`. Paths need not differ, and both halves may have underscores."""

    def __init__(self, trained: list[Any]) -> None:
        self._trained = trained
        self._seen: Counter[tuple[Any, ...]] = Counter()
        self._indices = defaultdict(list)
        for index, each in enumerate(trained):
            path = each.path if hasattr(each, "path") else each.name.replace(":", "_")
            self._indices[path.replace("/", "_")].append(index)

    def purpose_of(self, slot: Any, place: Purpose) -> Purpose | None:
        name, shape = slot.name, tuple(slot.shape)
        if own_name(slot) == "variable" or (place.trained is not None and name == self._trained[place.trained].name):
            return None
        readings = [
            Purpose(name[cut.end() :], index)
            for cut in re.finditer("_", name)
            for index in self._indices.get(name[: cut.start()], ())
            if tuple(self._trained[index].shape) == shape
        ]
        if not readings:
            return None
        reading = next((each for each in readings if each.trained == place.trained), None)
        if reading is None:  # Equal names are taken to stand in the order of their variables.
            alike = [each for each in readings if each.role == readings[-1].role]
            reading = alike[self._seen[name, shape, place.role] % len(alike)]
            self._seen[name, shape, place.role] += 1
        return reading._replace(role=place.role) if reading.role == _UNNAMED else reading


def _places(optimizer: Any) -> dict[int, tuple[Any, Purpose]]:
    """By the attribute that holds it: a list with an item for each trained variable, or a dict keyed by them."""
    trained = trained_variables(optimizer)
    indices = {key: index for index, each in enumerate(trained) for key in _keys_for(optimizer, index, each)}
    found: dict[int, tuple[Any, Purpose]] = {}

    def visit(value: Any, place: Purpose, depth: int) -> None:
        if isinstance(value, keras.Variable | tf.Variable):
            found.setdefault(id(value), (value, place))
        elif depth < _MAX_DEPTH and isinstance(value, list | tuple):
            is_parallel = place.trained is None and len(value) == len(trained) and not _holds_lists_of(value, trained)
            for index, each in enumerate(value):
                visit(each, Purpose(place.role, index) if is_parallel else place, depth + 1)
        elif depth < _MAX_DEPTH and isinstance(value, Mapping):
            for key, each in value.items():
                plain = id(key.deref()) if hasattr(key, "deref") else key  # A `ref()` compares with nothing else.
                if place.trained is None and plain in indices:
                    visit(each, Purpose(place.role, indices[plain]), depth + 1)
                else:  # A key with a digit may hold the name of a layer, which differs between processes.
                    is_word = isinstance(key, str) and re.fullmatch(r"[A-Za-z_]+", key)
                    visit(each, place._replace(role=f"{place.role}.{key}") if is_word else place, depth + 1)

    for name, value in vars(optimizer).items():
        if name not in _BOOKKEEPING and not is_tracking_attribute(name):
            visit(value, Purpose(name.strip("_"), None), 0)
    return found


def _holds_lists_of(value: Any, trained: list[Any]) -> bool:
    """Two roles for two variables: whether the inner lists are the ones that run along the variables."""
    shapes = [tuple(each.shape) for each in trained]
    inner = (each if isinstance(each, list | tuple) else () for each in value)
    return all([tuple(getattr(slot, "shape", [None])) for slot in each] == shapes for each in inner)


def _keys_for(optimizer: Any, index: int, variable: Any) -> tuple[Any, ...]:
    """What an optimizer may key a dict of slots by."""
    backing = variable.value if isinstance(variable, keras.Variable) else variable
    return index, id(variable), id(backing), optimizer._var_key(variable), getattr(variable, "path", variable.name)
