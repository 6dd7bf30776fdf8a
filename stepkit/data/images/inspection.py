"""How `eval` and `predict` ask `images` for data to look at, not to train on.

A recipe's own code stands between them, so the request travels in the one thing that passes through it: the name.
"""

import copy
import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Inspection:
    """The images are wanted in order, for a trained step to look at."""

    trained_on: str | None  # If that is other data. Then none is held out, and the classes are numbered as there.
    needs_labels: bool
    names: list[str] | None = None  # The answer: those of the files, in order. None until `images` has given it.
    replaced: dict[str, str] = field(default_factory=dict)  # For each name that a flag has changed, the run's own.

    def in_training(self, name: str) -> str:
        """What stood in the place of this name, which may lie inside a folder that a flag has changed."""
        changed = sorted((each for each in self.replaced if Path(name).is_relative_to(each)), key=len)
        return str(self.replaced[changed[-1]] / Path(name).relative_to(changed[-1])) if changed else name


def replaced_names(trained: Any, config: Any) -> dict[str, str]:
    """Each string or path of `config` that differs from the one in its place in `trained`, with that one."""
    if isinstance(config, str | Path):
        return {str(config): str(trained)} if config and config != trained else {}
    before = _members(trained)
    changes = (replaced_names(before.get(key), value) for key, value in _members(config).items())
    return {new: old for each in changes for new, old in each.items()}


def _members(config: Any) -> dict[Any, Any]:
    if dataclasses.is_dataclass(config):
        return {each.name: getattr(config, each.name, None) for each in dataclasses.fields(config)}
    return dict(enumerate(config)) if isinstance(config, tuple | list) else config if isinstance(config, dict) else {}


def with_inspection(config: Any, inspection: Inspection) -> Any:
    """An equal config, each of whose strings and paths carries `inspection`."""
    if type(config) is str or isinstance(config, Path):
        # On the class, so that `path / "val"` carries it too.
        return type(type(config).__name__, (type(config),), {"stepkit_inspection": inspection})(config)
    if type(config) is dict:
        return {key: with_inspection(value, inspection) for key, value in config.items()}
    if type(config) in (tuple, list):
        return type(config)(with_inspection(value, inspection) for value in config)
    if not dataclasses.is_dataclass(config) or isinstance(config, type):
        return config
    carrier = copy.copy(config)  # Not `replace`: a `__post_init__` may rebuild its paths.
    for name in (each.name for each in dataclasses.fields(config) if hasattr(config, each.name)):
        object.__setattr__(carrier, name, with_inspection(getattr(config, name), inspection))
    return carrier


def inspection_of(name: str | Path) -> Inspection | None:
    return getattr(name, "stepkit_inspection", None)
