"""The inventory of state: everything in a step that training can change, keyed by attribute path."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from stepkit.compat.in_keras import keras_internals
from stepkit.compat.in_tensorflow.tf_variables import read_all
from stepkit.step.record import StepRecord
from stepkit.step.state.lookup_tables import snapshot_of_tables, table_in
from stepkit.step.state.walk import VARIABLE_TYPES, walk


class Owner(NamedTuple):
    """What is restored as one: a model, an optimizer, a metric, a counter or another attribute."""

    kind: str  # "models", "optimizers", "metrics", "counters" or "variables".
    name: str


class Key(NamedTuple):
    owner: Owner
    path: str

    def __str__(self) -> str:
        return "/".join(filter(None, [self.owner.name, self.path]))


class Inventory:
    """A variable that two models share is listed under both, so that either can be restored alone."""

    def __init__(self, record: StepRecord) -> None:
        self.record = record
        self.refresh()

    def refresh(self) -> None:
        """Takes stock again, after code that may have built something."""
        self.owners: set[Owner] = set()
        self.variables: dict[Key, tf.Variable] = {}
        self.layers: dict[Key, keras.Layer] = {}
        self.seed_generators: dict[Key, keras.random.SeedGenerator] = {}
        self.optimizers: dict[Key, keras.Optimizer] = {}
        self.tables: dict[Key, Any] = {}  # Of `tf.lookup`.
        self.frozen: set[int] = set()  # The ids of the variables that Keras does not train now.
        self._listed: dict[int, Any] = {id(self.record.step): self.record.step}
        self._waiting = deque(self._named_owners())
        self._listed.update((id(root), root) for _, root in self._waiting)
        self._list_waiting()
        self._list_other_attributes()
        self._list_waiting()

    def parts(self) -> dict[Key, Any]:
        """Every layer, variable and table, to tell later which of them were replaced."""
        return {**self.layers, **self.variables, **self.tables}

    def replaced_since(self, before: dict[Key, Any]) -> set[Owner]:
        now = self.parts()
        return {key.owner for key, part in before.items() if now.get(key) is not part}

    def aliases(self) -> dict[Key, tf.Variable]:
        """The variables of each attribute that holds a model or a variable which is listed under another name."""
        found: dict[Key, tf.Variable] = {}
        for name, value in getattr(self.record.step, "__dict__", {}).items():
            owner = Owner("variables" if isinstance(value, VARIABLE_TYPES) else "models", name)
            if owner not in self.owners and isinstance(value, (*VARIABLE_TYPES, keras.Layer, tf.Module)):
                held = walk(value, self._belongs_to_its_holder)
                found |= {Key(owner, "/".join(at)): backing(v) for at, v in held if isinstance(v, VARIABLE_TYPES)}
        return found

    def distinct_variables(self) -> list[tf.Variable]:
        return list({id(variable): variable for variable in self.variables.values()}.values())

    def _named_owners(self) -> Iterator[tuple[Owner, Any]]:
        for kind in ("models", "optimizers", "metrics"):
            yield from ((Owner(kind, name), member) for name, member in self.record.members(kind).items())
        for name, counter in (("iteration", self.record.iteration), ("rng", self.record.rng)):
            if counter is not None:
                yield Owner("counters", name), counter

    def _list_waiting(self) -> None:
        while self._waiting:
            owner, root = self._waiting.popleft()
            self.owners.add(owner)
            for path, value in walk(root, self._belongs_to_its_holder):
                key = Key(owner, "/".join(path))
                if value is root or self._belongs_to_its_holder(value):
                    self._add(key, value)
                else:
                    self._set_apart(key, value)

    def _list_other_attributes(self) -> None:
        listed = self._listed.copy()

        def is_new(value: Any) -> bool:
            return id(value) not in listed and self._belongs_to_its_holder(value)

        for path, value in walk(self.record.step, is_new):
            if path and id(value) not in listed:
                key = Key(Owner("variables", path[0]), "/".join(path[1:]))
                (self._add if is_new(value) else self._set_apart)(key, value)

    def _belongs_to_its_holder(self, value: Any) -> bool:
        # The optimizer of a compiled model is not part of the model.
        return value is not self.record.step and not isinstance(value, keras.Optimizer | keras.Metric)

    def _set_apart(self, key: Key, value: Any) -> None:
        if id(value) not in self._listed:
            self._listed[id(value)] = value
            kind = "optimizers" if isinstance(value, keras.Optimizer) else "metrics"
            self._waiting.append((Owner(kind, str(key).replace("/", ".")), value))

    def _add(self, key: Key, value: Any) -> None:
        if isinstance(value, VARIABLE_TYPES):
            self.variables[key] = backing(value)
            if isinstance(value, keras.Variable) and not value.trainable:
                self.frozen.add(id(value.value))
        elif isinstance(value, keras.Layer):
            self.layers[key] = value
        elif isinstance(value, keras.random.SeedGenerator):
            self.seed_generators[key] = value
        elif isinstance(value, keras.Optimizer):
            self.optimizers[key] = value
        elif (table := table_in(value)) is not None and not self._is_a_layers_own(key):
            self.tables[key] = table
        else:
            return
        self.owners.add(key.owner)
        self._listed[id(value)] = value

    def _is_a_layers_own(self, key: Key) -> bool:
        """Keras's lookup layers are saved by their vocabulary."""
        holder = self.layers.get(Key(key.owner, key.path.rpartition("/")[0]))
        return isinstance(holder, keras.layers.StringLookup | keras.layers.IntegerLookup)


def backing(variable: Any) -> tf.Variable:
    """The TensorFlow variable behind a Keras one."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def replica_parts(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    """The variable's copy on each local replica."""
    return tuple(variable.values) if isinstance(variable, tf.distribute.DistributedValues) else (variable,)


def per_replica_keys(inventory: Inventory) -> set[Key]:
    """The variables that may differ between replicas: all but the optimizers' own, and those that they train."""
    trained = {
        id(backing(each)) for one in inventory.optimizers.values() for each in keras_internals.trained_variables(one)
    }
    variables = inventory.variables.items()
    return {key for key, variable in variables if key.owner.kind != "optimizers" and id(variable) not in trained}


def snapshot(inventory: Inventory) -> Callable[[], None]:
    """A function that puts every variable and table back as it is now. A variable is copied once it is written to."""
    return snapshot_of(inventory.distinct_variables(), inventory.tables.values())


def snapshot_of(
    variables: Iterable[tf.Variable],
    tables: Iterable[Any] = (),
    read: Callable[[Iterable[tf.Variable]], list[tf.Tensor]] = read_all,
) -> Callable[[], None]:
    parts = {id(part): part for variable in variables for part in replica_parts(variable)}
    held, undo_tables = list(zip(parts.values(), read(parts.values()), strict=True)), snapshot_of_tables(tables)

    def undo() -> None:
        undo_tables()
        put_back(held)

    return undo


def put_back(held: Iterable[tuple[tf.Variable, tf.Tensor]]) -> None:
    for part, value in held:
        part.assign(value, read_value=False)


@contextmanager
def rolled_back(inventory: Inventory) -> Iterator[None]:
    undo = snapshot(inventory)
    try:
        yield
    finally:
        undo()
