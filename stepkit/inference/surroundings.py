"""What a trace of a step holds fixed beyond the step's attributes: its classes, and what the user's code names."""

import argparse
import functools
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.code_objects import names_in
from stepkit.step.state.walk import is_users, walk

Named = Iterator[tuple[str, Any]]

_INSTALLED = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + "/")


def surroundings_of(step: Any) -> dict[str, Any]:
    """By names that hold within this process. Installed packages are taken not to change."""
    found: dict[str, Any] = {}
    seen: dict[int, Any] = {}  # Holds the objects, so that no id is reused.
    waiting = [step]
    while waiting:
        for _, value in list(walk(waiting.pop(), lambda each: id(each) not in seen)):
            for holder in (value, *value.__class__.__mro__) if is_users(value.__class__) else (value,):
                if id(holder) not in seen and (held := dict(_held_by(holder))):
                    seen[id(holder)] = holder
                    found |= {f"{id(holder)} {name}": each for name, each in held.items()}
                    waiting.append(held)
    return found


def _held_by(value: Any) -> Named:
    """What `walk` does not reach."""
    if isinstance(value, FunctionType):
        yield from _named_by(value)
    elif isinstance(value, type):
        yield from _members_of(value)
    elif isinstance(value, MethodType):
        yield from {"function": value.__func__, "object": value.__self__}.items()
    elif isinstance(value, functools.partial):
        yield from {"function": value.func, "arguments": value.args, "keywords": value.keywords}.items()
    elif isinstance(value, tf.types.experimental.PolymorphicFunction):
        yield "function", value.python_function
    elif isinstance(value, argparse.Namespace):
        yield from vars(value).items()
    elif isinstance(value, keras.Layer):
        yield "precision", value.dtype_policy.name
        if getattr(value, "compiled", False):
            yield "metrics", value.metrics  # Each compile makes new ones.


def _members_of(cls: type) -> Named:
    if is_users(cls) and not _is_installed(getattr(sys.modules.get(cls.__module__), "__file__", None)):
        yield "bases", cls.__bases__
        for name, member in vars(cls).items():
            if name == "__call__" or not name.startswith("__"):
                function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
                yield name, member.fget if isinstance(member, property) else function


def _named_by(function: FunctionType) -> Named:
    if _is_installed(function.__code__.co_filename):
        if wrapped := getattr(function, "__wrapped__", None):
            yield "wrapped", wrapped
        return
    yield "its code", (function.__code__, function.__defaults__, function.__kwdefaults__)
    names = names_in(function.__code__)
    yield from _looked_up(names, function.__globals__, "", set())
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            yield from _looked_up([name, *names], {name: cell.cell_contents}, "", set())


def _looked_up(names: list[str], scope: dict[str, Any], prefix: str, entered: set[int]) -> Named:
    """In the user's modules too, for `settings.TEMPERATURE`."""
    for name in filter(scope.__contains__, dict.fromkeys(names)):
        if not isinstance(value := scope[name], ModuleType):
            yield prefix + name, value
        elif id(value) not in entered and (file := vars(value).get("__file__")) and not _is_installed(file):
            yield from _looked_up(names, vars(value), f"{prefix}{name}.", entered | {id(value)})


def _is_installed(file: str | None) -> bool:
    """A notebook's code has no file."""
    return file is not None and (file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file)
