"""The names that the user's code speaks of, in branches that have not run too."""

import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

from stepkit.step.state.walk import is_users

_SETTING_UP = ("__init__", "compile")


def names_used_by(values: Iterable[Any]) -> set[str]:
    """Each is a function or an object with methods. What they only set up in `__init__` or `compile` is left out."""
    names: set[str] = set()
    seen: set[types.CodeType] = set()
    waiting = [function for value in values for function in _functions_of(value)]
    while waiting:
        function = waiting.pop()
        if function.__code__ not in seen:
            seen.add(function.__code__)
            is_set_up = function.__name__ in _SETTING_UP
            own = {name for code in list(_codes_in(function.__code__))[is_set_up:] for name in _names_in(code)}
            names |= own
            called = (function.__globals__.get(name) for name in own)
            waiting += (each for one in called for each in _functions_of(one) if each.__module__ == function.__module__)
    return names


def _functions_of(value: Any) -> Iterator[types.FunctionType]:
    value = value.func if isinstance(value, functools.partial) else value
    holder = getattr(value, "__self__", value) if inspect.ismethod(value) else value
    classes = (holder if isinstance(holder, type) else type(holder)).__mro__
    for each in (value, *(member for cls in classes if is_users(cls) for member in vars(cls).values())):
        inner = each.fget if isinstance(each, property) else inspect.unwrap(each) if callable(each) else None
        if isinstance(inner, types.FunctionType) and not str(inner.__module__).startswith("stepkit."):
            yield inner


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """It first, then the functions that it defines."""
    yield code
    yield from (inner for each in code.co_consts if isinstance(each, types.CodeType) for inner in _codes_in(each))


def _names_in(code: types.CodeType) -> list[str]:
    return [*code.co_names, *code.co_freevars, *(each for each in code.co_consts if isinstance(each, str))]
