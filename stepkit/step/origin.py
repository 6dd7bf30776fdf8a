"""How a step was built and run, kept on the step for whoever is handed it later."""

from dataclasses import dataclass
from typing import Any

_ATTRIBUTE = "_stepkit_origin"


@dataclass(frozen=True)
class Origin:
    seed: int = 0
    precision: str | None = None
    is_eager: bool = False


def note_origin(step: Any, origin: Origin) -> None:
    getattr(step, "__dict__", {})[_ATTRIBUTE] = origin


def origin_of(step: Any) -> Origin:
    return getattr(step, _ATTRIBUTE, Origin())
