"""Walks everything that an object holds, by paths that are the same in every process."""

import enum
import functools
import re
import sys
import sysconfig
import types
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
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
                stack += reversed([((*path, name), child) for name, child in _opener_of(value.__class__)(value)])


def is_container(value: Any) -> bool:
    return _opener_of(value.__class__) in (_mapping_children, _set_children, _sequence_children)


@functools.cache
def _opener_of(cls: type) -> Callable[[Any], Children]:
    """By class, since a step with hooks is walked twice an epoch."""
    openers: dict[Any, Callable[[Any], Children]] = {
        (*VARIABLE_TYPES, Kept): _no_children,
        Mapping: _mapping_children,
        (set, frozenset): _set_children,
        (list, tuple, deque): _sequence_children,
        keras.Layer: _layer_children,
        keras.Optimizer: _optimizer_children,
        keras.Metric: lambda metric: [*_by_own_name(metric.variables), *_attributes(metric)],
        (keras.random.SeedGenerator, tf.random.Generator): lambda generator: [("state", generator.state)],
        _OPEN_TYPES: _attributes,
    }
    otherwise = _attributes if is_users(cls) else _no_children
    return next((opener for kinds, opener in openers.items() if issubclass(cls, kinds)), otherwise)


@functools.cache
def is_users(cls: type) -> bool:
    """Whether its objects may hold state of the user's."""
    # Plain functions, classes and modules are instances of built-in types, so they end here too.
    package = cls.__module__.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package not in _OPAQUE_PACKAGES
    file = getattr(sys.modules.get(package), "__file__", None)  # The user's package may be named `code`.
    return file is not None and not file.startswith(sysconfig.get_path("stdlib"))


def _no_children(_: Any) -> Children:
    return ()


def _mapping_children(mapping: Mapping[Any, Any]) -> Children:
    items = enumerate(mapping.items())
    return ((str(key if isinstance(key, (*PLAIN_TYPES, tuple)) else index), item) for index, (key, item) in items)


def _set_children(items: Iterable[Any]) -> Children:
    return _sequence_children(sorted(items, key=str))


def _sequence_children(items: Iterable[Any]) -> Children:
    return ((str(index), item) for index, item in enumerate(items))


def _attributes(value: Any, but: Container[str] = ()) -> Children:
    slots = ((name, getattr(value, name, None)) for name in _slot_names(value.__class__))
    attributes = (*getattr(value, "__dict__", {}).items(), *slots)
    return [each for each in attributes if not (each[0] in but or keras_internals.is_tracking_attribute(each[0]))]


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
    yield from _attributes(layer, but=keras_internals.bookkeeping_attributes())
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
    counts: dict[str, int] = defaultdict(int)
    for name, child in children:
        yield f"{name}:{counts[name]}" if counts[name] else name, child
        counts[name] += 1
