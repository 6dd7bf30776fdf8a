"""Knows a step again without building it, since building it would start TensorFlow."""

import dataclasses
import functools
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from stepkit.base.code_objects import names_in
from stepkit.base.recipe import Recipe
from stepkit.data.sources.arrays import Arrays

_DEPTH, _ITEMS = 6, 50
_LIBRARIES = ("stepkit.", "keras", "tensorflow", "numpy", "builtins")


def identity_of(recipe: Recipe) -> list[Any]:
    """A guess, which the trace confirms or refutes later. It leaves out floats, such as a learning rate."""
    options = recipe.options
    parts = recipe.step, recipe.data, recipe.config, options.devices, options.precision, options.fused_kernels
    return list(_features(parts, _DEPTH, set()))


def _features(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    if value is None or isinstance(value, int | str | bytes):
        yield value
    elif isinstance(value, np.ndarray):
        yield value.shape, value.dtype.name
    elif depth and id(value) not in seen:
        seen.add(id(value))
        yield type(value).__name__
        for part in _parts_of(value)[:_ITEMS]:
            yield from _features(part, depth - 1, seen)


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, type | FunctionType) and str(value.__module__).startswith(_LIBRARIES):
        return [value.__qualname__]
    if isinstance(value, FunctionType):
        return [value.__code__, *(value.__defaults__ or ()), *_referred_to(value)]
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_consts]
    if isinstance(value, type):
        return [*value.__bases__, *(each for each in vars(value).values() if isinstance(each, FunctionType | int))]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, Arrays):
        return [value.batch_size, value.arrays]
    if dataclasses.is_dataclass(value):
        return [getattr(value, each.name, None) for each in dataclasses.fields(value)]
    return list(dict.values(value) if isinstance(value, dict) else value if isinstance(value, list | tuple) else ())


def _referred_to(function: FunctionType) -> Iterator[Any]:
    yield from (function.__globals__[name] for name in names_in(function.__code__) if name in function.__globals__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is not set yet.
            yield cell.cell_contents
