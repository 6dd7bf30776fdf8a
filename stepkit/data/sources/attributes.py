"""Looks into the attributes of a source, and of the objects that it holds."""

import copy
import io
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_DEPTH = 4
_WIDTH = 32  # A longer list or dict is data, not parts.
_COPIED_BYTES = 64 * 2**20
_CLOSED = (type, types.ModuleType, types.FunctionType, keras.Layer, tf.Module, tf.Tensor, tf.Variable, io.IOBase)


def held_by(source: Any) -> Iterator[tuple[str, Any]]:
    """Each object once, by its path, beginning with the source."""
    seen, level = {id(source)}, [("", source)]
    for _ in range(_DEPTH + 1):
        yield from level
        below = {id(each): (f"{path}.{name}", each) for path, holder in level for name, each in _parts(holder)}
        level = [found for key, found in below.items() if key not in seen]
        seen |= below.keys()


def holds_an_iterator(source: Any) -> bool:
    """Then a batch may follow from those before it, whatever its index."""
    return any(
        isinstance(each, Iterator) and not isinstance(each, io.IOBase)
        for each in getattr(source, "__dict__", {}).values()
    )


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
    return isinstance(getattr(holder, "__dict__", None), dict) and not isinstance(holder, _CLOSED)


def _is_copied(value: Any) -> bool:
    if type(value) is np.ndarray:
        return bool(value.flags.writeable and value.ndim and value.nbytes <= _COPIED_BYTES)
    return type(value) in (list, dict, set)


def _parts(holder: Any) -> list[tuple[Any, Any]]:
    if type(holder) in (list, tuple, dict):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        return list(items) if len(holder) <= _WIDTH else []
    return list(vars(holder).items()) if _is_open(holder) else []
