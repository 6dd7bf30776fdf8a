"""How `eval` and `predict` ask `images` for data to look at, not to train on.

A recipe's own code stands between them, so the request travels in the one thing that passes through it: the name.
"""

import copy
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Inspection:
    """The images are wanted in order, for a trained step to look at."""

    trained_on: str | None  # If that is other data. Then none is held out, and the classes are numbered as there.
    needs_labels: bool
    names: list[str] | None = None  # The answer: those of the files, in order. None until `images` has given it.


def with_inspection(config: Any, inspection: Inspection) -> Any:
    """An equal config, each of whose strings and paths carries `inspection`."""
    if type(config) is str or isinstance(config, Path):
        # On the class, so that `path / "val"` carries it too.
        return type(type(config).__name__, (type(config),), {"stepkit_inspection": inspection})(config)
    if type(config) is dict:
        return {key: with_inspection(value, inspection) for key, value in config.items()}
    if not dataclasses.is_dataclass(config) or isinstance(config, type):
        return config
    carrier = copy.copy(config)  # Not `replace`: a `__post_init__` may rebuild its paths.
    for name in (field.name for field in dataclasses.fields(config) if hasattr(config, field.name)):
        object.__setattr__(carrier, name, with_inspection(getattr(config, name), inspection))
    return carrier


def inspection_of(name: str | Path) -> Inspection | None:
    return getattr(name, "stepkit_inspection", None)
