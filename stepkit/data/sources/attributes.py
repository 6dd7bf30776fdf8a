"""Looks into the attributes of a source, and of the objects that it holds."""

import copy
import dis
import functools
import inspect
import io
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from stepkit.step.state.walk import is_users

_DEPTH = 4
_WIDTH = 32  # A longer list or dict is data, not parts.
_NEXT = ("next", "__next__")
_COPIED_BYTES = 64 * 2**20
_CLOSED = (type, keras.Layer, tf.Module, io.IOBase)


def held_by(source: Any) -> Iterator[tuple[str, Any]]:
    """Each object once, by its path, beginning with the source."""
    seen, level = {id(source)}, [("", source)]
    for _ in range(_DEPTH + 1):
        yield from level
        below = {id(each): (f"{path}.{name}", each) for path, holder in level for name, each in _parts(holder)}
        level = [found for key, found in below.items() if key not in seen]
        seen |= below.keys()


def around(held: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """What their classes hold, and the modules of those."""
    seen = set()
    for path, holder in held:
        for depth, kind in enumerate(_classes_of(holder)):
            for mark, space in (("class", kind), ("module", sys.modules.get(kind.__module__))):
                if id(space) not in seen:
                    seen.add(id(space))
                    for name, value in list(getattr(space, "__dict__", {}).items()):
                        yield f"{path}:{mark}{depth}.{name}", value


def counters_of(holder: Any) -> list[str]:
    """The numbers in it that its methods both advance, as by `+=`, and use. A mere tally is left to count on."""
    kinds = _classes_of(holder)
    spaces = (*map(vars, kinds), vars(holder)) if kinds else ()
    names = {name for space in spaces for name, value in space.items() if type(value) in (int, float)}
    return [name for name in sorted(names) if _is_counter(kinds, name)]


def holds_an_iterator(source: Any) -> bool:
    """Then a batch may follow from those before it, whatever its index.

    Keras's old image loaders are iterators as well, and hold one, but only `next` moves either.
    """
    loaders = (each for path, each in held_by(source) if not path or isinstance(each, keras.utils.PyDataset))
    return any(_can_move(holder, each) for holder in loaders for each in getattr(holder, "__dict__", {}).values())


def snapshot_of_contents(source: Any) -> Callable[[], None]:
    """Its result undoes what passes have done to a source that cannot be made anew, except to a large array."""
    held = [each for _, each in held_by(source)]
    contents = [*filter(_is_copied, held), *(vars(each) for each in held if _is_open(each))]
    copies = list(map(copy.copy, contents))

    def undo() -> None:
        for content, before in zip(contents, copies, strict=True):
            if isinstance(content, dict | set):
                content.clear()
                content.update(before)
            else:
                content[:] = before

    return undo


def _is_open(holder: Any) -> bool:
    """Not the insides of a lock or a pool of threads, say, whose counts belong to one process."""
    is_ours = isinstance(holder, keras.utils.PyDataset | types.SimpleNamespace) or is_users(holder.__class__)
    return is_ours and isinstance(getattr(holder, "__dict__", None), dict) and not isinstance(holder, _CLOSED)


def _can_move(holder: Any, value: Any) -> bool:
    if not isinstance(value, Iterator) or isinstance(value, io.IOBase):
        return False
    if not (isinstance(holder, Iterator) or isinstance(value, keras.utils.PyDataset)):
        return True
    codes = (each for each in _methods(_classes_of(holder)) if each.co_name not in _NEXT)
    return any(any(_uses(code, name)) for code in codes for name in _NEXT)


def _classes_of(holder: Any) -> tuple[type, ...]:
    return type(holder).__mro__[:-1] if _is_open(holder) else ()


@functools.lru_cache(1024)
def _is_counter(kinds: tuple[type, ...], name: str) -> bool:
    uses = [use for code in _methods(kinds) for use in _uses(code, name)]
    reads = [line for action, line in uses if action == "LOAD_ATTR"]
    advances = {line for action, line in uses if action == "STORE_ATTR" and line in reads}
    return 0 < len(advances) < len(reads)


def _methods(kinds: tuple[type, ...]) -> Iterator[types.CodeType]:
    members = (each.fget if isinstance(each, property) else each for kind in kinds for each in vars(kind).values())
    functions = (inspect.unwrap(each) for each in members if inspect.isfunction(each))
    return (each.__code__ for each in functions if inspect.isfunction(each))


def _uses(code: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each instruction on an attribute of that name, and its line."""
    if isinstance(code, types.CodeType):
        for each in dis.get_instructions(code) if name in code.co_names else ():
            if each.argval == name:
                yield each.opname, (code, each.positions and each.positions.lineno)
        for inner in code.co_consts:
            yield from _uses(inner, name)


def _is_copied(value: Any) -> bool:
    if type(value) is np.ndarray:
        return bool(value.flags.writeable and value.ndim and value.nbytes <= _COPIED_BYTES)
    return type(value) in (list, dict, set)


def _parts(holder: Any) -> list[tuple[Any, Any]]:
    if type(holder) in (list, tuple, dict):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        return list(items) if len(holder) <= _WIDTH else []
    return list(vars(holder).items()) if _is_open(holder) else []
