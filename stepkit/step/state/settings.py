"""Notices a change to anything that a traced graph has frozen: flags, numbers, functions, members."""

import math
import zlib
from typing import Any

import keras
import numpy as np

from stepkit.step.state.trainable_flags import flag_holders
from stepkit.step.state.walk import PLAIN_TYPES, Path, is_container, walk

_SCALAR_TYPES = (*PLAIN_TYPES, np.generic)


class Settings:
    """The Python side of a step at one moment."""

    def __init__(self, step: Any, most_bytes: float = math.inf) -> None:
        """An array of more bytes than that is not read, so only its replacement is noticed."""
        self._found = list(walk(step))  # Holds the objects, so that no id is reused.
        self._summary = [
            (path, id(value) if isinstance(value, np.ndarray) and value.nbytes > most_bytes else _summary(value))
            for path, value in self._found
        ]
        self.trainable_flags = {path: each.trainable for path, each in flag_holders(self._found).items()}

    def differ_from(self, other: "Settings") -> bool:
        return self._summary != other._summary

    def changed_since(self, before: "Settings") -> dict[str, Any]:
        """What each attribute that has changed, come or gone holds now."""
        changed = {path for path, _ in set(self._summary) ^ set(before._summary)}
        now = dict(self._found)
        return {".".join(path): now.get(path) for path in sorted(changed)}

    def reassigned_since(self, before: "Settings") -> dict[Path, Any]:
        """The numbers, texts and flags that were there before, and have another value now."""
        earlier = dict(before._summary)
        plain = ((path, value) for path, value in self._found if isinstance(value, _SCALAR_TYPES))
        return {path: value for path, value in plain if earlier.get(path, _summary(value)) != _summary(value)}

    def plain_values(self) -> dict[str, str]:
        """The numbers, texts and arrays, as they would read in any process."""
        return {
            ".".join(path): str(_summary(value))
            for path, value in self._found
            if isinstance(value, (*_SCALAR_TYPES, np.ndarray))
        }


def _summary(value: Any) -> Any:
    if isinstance(value, _SCALAR_TYPES):
        return repr(value)  # Tells 1 from 1.0, and equals itself for NaN.
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, zlib.crc32(value.tobytes())
    if isinstance(value, keras.Variable):
        return id(value), value.trainable
    if is_container(value):
        return None  # Its items stand for it.
    if hasattr(value, "__func__"):  # A bound method is made anew at each access.
        return id(value.__func__), id(value.__self__)
    return id(value)
