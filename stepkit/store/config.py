"""A recipe's config as JSON: to record it, to compare it, and to get it back."""

import dataclasses
import enum
import hashlib
import math
import os
import re
import typing
from collections.abc import Iterator, Mapping
from typing import Any

import cattrs.preconf.json
import numpy as np

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.base.typed.fields import field_names
from stepkit.base.typed.limits import MAX_DEPTH, MAX_DIGITS, has_too_many_digits
from stepkit.step.state.walk import PLAIN_TYPES, walk

_ABSENT = "(not set)"


def as_json(value: Any, depth: int = 0) -> Any:
    """The same for equal values in any process."""
    if depth > MAX_DEPTH:
        raise StepkitError(f"The config holds itself, or is nested more than {MAX_DEPTH} deep. Flatten it.")
    if has_too_many_digits(value):
        raise StepkitError(f"The config holds a number of more than {MAX_DIGITS} digits. Give a smaller one.")
    if isinstance(value, enum.Enum):
        return as_json(value.value)
    if isinstance(value, np.generic):
        return as_json(value.item())
    if isinstance(value, float):
        return value if math.isfinite(value) else repr(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): as_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = value if isinstance(value, list | tuple) else sorted(value, key=repr)
        return [as_json(item, depth + 1) for item in items]
    if isinstance(value, np.ndarray):
        content = repr(value.tolist()).encode() if value.dtype == object else value.tobytes()
        return f"{value.dtype}{list(value.shape)} {hashlib.sha256(content).hexdigest()[:16]}"
    if hasattr(value, "__qualname__"):  # A function or a class.
        return value.__qualname__
    if dataclasses.is_dataclass(value):
        return {field.name: as_json(getattr(value, field.name), depth + 1) for field in dataclasses.fields(value)}
    if repr(value) == object.__repr__(value):  # Its text tells nothing.
        return {"class": type(value).__name__, **_plain_attributes(value)}
    return re.sub(" at 0x[0-9a-f]+", "", repr(value))


def _plain_attributes(value: Any) -> dict[str, Any]:
    # Keras numbers the names that it makes up, and other objects may lead anywhere.
    plain = {"/".join(path): each for path, each in walk(value) if isinstance(each, PLAIN_TYPES) and len(path) < 4}
    return {path: as_json(each) for path, each in plain.items() if not re.search(r"(^|/)(_|name$)", path)}


def differences(before: Any, now: Any, name: str = "", wording: str = "was {} and is now {}") -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in {**before, **now}:
            inner = f"{name}.{key}".lstrip(".")
            yield from differences(before.get(key, _ABSENT), now.get(key, _ABSENT), inner, wording)
    elif before != now:
        yield f"{name or 'config'} {wording.format(before, now)}"


def with_recorded(config: Any, recorded: Any) -> Any:
    """`config`, with the values that a run recorded in place of those that differ."""
    if not dataclasses.is_dataclass(config) or isinstance(config, type) or not isinstance(recorded, dict):
        return config
    changes = {}
    for name in (name for name in field_names(config) if name in recorded):
        value = getattr(config, name)
        if dataclasses.is_dataclass(value):
            changes[name] = with_recorded(value, recorded[name])
        elif as_json(value) != recorded[name]:
            changes[name] = _revived(config, name, recorded[name])
    return dataclasses.replace(config, **changes)


def _revived(config: Any, name: str, recorded: Any) -> Any:
    try:
        return cattrs.preconf.json.make_converter().structure(recorded, typing.get_type_hints(type(config))[name])
    except (
        cattrs.BaseValidationError,
        cattrs.StructureHandlerNotFoundError,
        NameError,
        TypeError,
        ValueError,
    ):
        logger.warning(
            f"The run's config had {name} = {recorded}, which cannot be rebuilt from text, so the recipe's value "
            "is used. Pass a recipe whose config has the run's value."
        )
        return getattr(config, name)
