"""The names that the user's code speaks of, in branches that have not run too."""

import dis
import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

from stepkit.base.code_objects import codes_in
from stepkit.step.state.walk import is_users

_SETTING_UP = ("__init__", "compile")
_ENDING_AN_EXPRESSION = ("STORE", "CALL", "POP", "RETURN")


def names_used_by(values: Iterable[Any]) -> set[str]:
    """Each is a function or an object with methods. What they only set up in `__init__` or `compile` is left out."""
    return {name for code in _codes_of(values) for name in _words_of(code)}


def attributes_branched_on(values: Iterable[Any]) -> set[str]:
    """Those that the condition of an `if` reads itself, not through a call."""
    found: set[str] = set()
    for code in _codes_of(values):
        read: set[str] = set()
        for each in dis.get_instructions(code):
            if each.opname == "LOAD_ATTR":
                read.add(each.argval)
            elif "JUMP" in each.opname and "_IF_" in each.opname and not each.opname.endswith("NONE"):
                found |= read
            if each.opname.startswith(_ENDING_AN_EXPRESSION):
                read = set()
    return found


def _codes_of(values: Iterable[Any]) -> Iterator[types.CodeType]:
    seen: set[types.CodeType] = set()
    waiting = [function for value in values for function in _functions_of(value)]
    while waiting:
        function = waiting.pop()
        if function.__code__ not in seen:
            seen.add(function.__code__)
            own = list(codes_in(function.__code__))[function.__name__ in _SETTING_UP :]
            yield from own
            called = (function.__globals__.get(name) for code in own for name in _words_of(code))
            waiting += (each for one in called for each in _functions_of(one) if each.__module__ == function.__module__)


def _functions_of(value: Any) -> Iterator[types.FunctionType]:
    value = value.func if isinstance(value, functools.partial) else value
    holder = getattr(value, "__self__", value) if inspect.ismethod(value) else value
    classes = (holder if isinstance(holder, type) else type(holder)).__mro__
    for each in (value, *(member for cls in classes if is_users(cls) for member in vars(cls).values())):
        inner = each.fget if isinstance(each, property) else inspect.unwrap(each) if callable(each) else None
        if isinstance(inner, types.FunctionType) and not str(inner.__module__).startswith("stepkit."):
            yield inner


def _words_of(code: types.CodeType) -> list[str]:
    return [*code.co_names, *code.co_freevars, *(each for each in code.co_consts if isinstance(each, str))]
