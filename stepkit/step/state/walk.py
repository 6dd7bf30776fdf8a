"""Walks everything that an object holds, by paths that are the same in every process."""

import enum
import functools
import re
import sys
import sysconfig
import types
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from stepkit.compat.in_keras import keras_internals
from stepkit.compat.in_keras.nested_optimizers import with_inner_optimizers
from stepkit.step.origin import Kept

Path = tuple[str, ...]
Children = Iterable[tuple[str, Any]]

PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, enum.Enum)
VARIABLE_TYPES = (tf.Variable, keras.Variable)

# Objects of these packages hold no state of the user's, apart from the types below.
_OPAQUE_PACKAGES = {"keras", "numpy", "pandas", "rich", "tensorflow"}
_OPEN_TYPES = (
    keras.losses.Loss,
    keras.optimizers.schedules.LearningRateSchedule,
    keras.regularizers.Regularizer,
    tf.Module,
    tf.train.Checkpoint,
    tf.train.ExponentialMovingAverage,
    types.SimpleNamespace,
)


def walk(root: Any, enters: Callable[[Any], bool] = lambda _: True) -> Iterator[tuple[Path, Any]]:
    """Depth first from `root`, each object once. It yields, but does not open, what `enters` refuses."""
    seen: dict[int, Any] = {}  # Holds the objects, so that no id is reused.
    stack: list[tuple[Path, Any]] = [((), root)]
    while stack:
        path, value = stack.pop()
        if isinstance(value, PLAIN_TYPES):
            yield path, value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            if value is root or enters(value):
                stack.extend(((*path, name), child) for name, child in reversed(list(_children(value))))


def is_container(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple | deque | set | frozenset)


def _children(value: Any) -> Children:
    if isinstance(value, (*VARIABLE_TYPES, Kept)):
        return ()
    if isinstance(value, Mapping):
        return ((_key_name(key, index), item) for index, (key, item) in enumerate(value.items()))
    if is_container(value):
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        return ((str(index), item) for index, item in enumerate(items))
    if isinstance(value, keras.Layer):
        return _layer_children(value)
    if isinstance(value, keras.Optimizer):
        return _optimizer_children(value)
    if isinstance(value, keras.Metric):
        return [*_by_own_name(value.variables), *_attributes(value)]
    if isinstance(value, keras.random.SeedGenerator | tf.random.Generator):
        return [("state", value.state)]
    return _attributes(value) if isinstance(value, _OPEN_TYPES) or is_users(value.__class__) else ()


@functools.cache
def is_users(cls: type) -> bool:
    """Whether its objects may hold state of the user's."""
    # Plain functions, classes and modules are instances of built-in types, so they end here too.
    package = cls.__module__.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package not in _OPAQUE_PACKAGES
    file = getattr(sys.modules.get(package), "__file__", None)  # The user's package may be named `code`.
    return file is not None and not file.startswith(sysconfig.get_path("stdlib"))


def _key_name(key: Any, index: int) -> str:
    return str(key if isinstance(key, (*PLAIN_TYPES, tuple)) else index)


def _attributes(value: Any) -> Children:
    slots = ((name, getattr(value, name, None)) for name in _slot_names(value.__class__))
    attributes = (*getattr(value, "__dict__", {}).items(), *slots)
    return ((name, item) for name, item in attributes if not keras_internals.is_tracking_attribute(name))


@functools.cache
def _slot_names(cls: type) -> list[str]:
    members = (each for base in cls.__mro__ for each in vars(base).items())
    return [
        name for name, each in members if isinstance(each, types.MemberDescriptorType) and not name.startswith("__")
    ]


def _layer_children(layer: Any) -> Children:
    yield from _by_own_name(keras_internals.own_variables(layer))
    if keras_internals.is_layer_graph(layer):
        # A layer's own name depends on how many layers the process made before it.
        yield from _numbered((type(each).__name__.lower(), each) for each in layer.layers)
    bookkeeping = keras_internals.bookkeeping_attributes()
    yield from ((name, item) for name, item in _attributes(layer) if name not in bookkeeping)
    yield "trainable", layer.trainable


def _optimizer_children(optimizer: Any) -> Children:
    scalars = ("iteration", "learning_rate")
    yield from _numbered((each.name if each.name in scalars else "slot", each) for each in optimizer.variables)
    # Inside a LossScaleOptimizer, Keras does not list Nadam's scalar.
    held = (each for inner in with_inner_optimizers(optimizer) for each in vars(inner).items())
    yield from _numbered(each for each in held if each[0].startswith("_") and isinstance(each[1], keras.Variable))
    yield "schedule", keras_internals.learning_rate_source(optimizer)
    # The private attributes lead to the models' variables.
    yield from ((name, item) for name, item in _attributes(optimizer) if not name.startswith("_"))


def _by_own_name(variables: Iterable[Any]) -> Children:
    return _numbered((re.sub(r"^variable_\d+$", "variable", each.name), each) for each in variables)


def _numbered(children: Children) -> Children:
    counts: Counter[str] = Counter()
    for name, child in children:
        yield f"{name}:{counts[name]}" if counts[name] else name, child
        counts[name] += 1
