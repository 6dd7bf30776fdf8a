"""How a step was built and run, kept on the step for whoever is handed it later."""

from dataclasses import dataclass, field
from typing import Any

_ATTRIBUTE = "_stepkit_origin"


class Kept:
    """What stepkit remembers of a step. It lives and dies with the step, but is no part of its state or of a copy."""

    def __init__(self) -> None:
        self.shapes: list[Any] = []  # The `Specs` of its run's training, and then of its evaluation.
        self.traces: Any = None  # Those of `evaluate` and `predict`.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Kept, ()


@dataclass(frozen=True)
class Origin:
    seed: int = 0
    precision: str | None = None
    is_eager: bool = False
    kept: Kept = field(default_factory=Kept, compare=False, repr=False)


def note_origin(step: Any, origin: Origin) -> None:
    getattr(step, "__dict__", {})[_ATTRIBUTE] = origin


def origin_of(step: Any) -> Origin:
    return getattr(step, _ATTRIBUTE, Origin())


def kept_with(step: Any) -> Kept:
    """Also for a step that no run has built."""
    note_origin(step, origin := origin_of(step))
    return origin.kept
