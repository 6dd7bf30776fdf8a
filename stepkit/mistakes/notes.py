"""A note for each tensor, which keeps none alive: an eager step frees its activations as it goes."""

import weakref
from typing import Any, Generic, TypeVar

Note = TypeVar("Note")


class Notes(Generic[Note]):
    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[Any], Note]] = {}

    def get(self, tensor: Any) -> Note | None:
        entry = self._by_id.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def put(self, tensor: Any, note: Note) -> None:
        self._by_id[id(tensor)] = (weakref.ref(tensor), note)
