"""A trial's folder is named by its values: lr=0.001,seed=0. The name is safe in any shell and on any disk."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from stepkit.sweeps.space.trial import digest, labels_of, spelled

_LONGEST_VALUE = 32
_LONGEST_NAME = 150


def name_for(values: Mapping[str, Any], is_taken: Callable[[str], bool]) -> str:
    """The order of the flags makes no difference to it."""
    labels = labels_of(values)
    keys = sorted(values, key=lambda key: (labels[key].endswith("seed"), labels[key]))
    name = ",".join(f"{_safe(labels[key])}={_safe_value(values[key])}" for key in keys) or "trial"
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{digest(dict(values))}"
    plain, count = name, 1
    while is_taken(name):
        name = f"{plain}+{(count := count + 1)}"
    return name


def _safe_value(value: Any) -> str:
    """What cannot stand in a name as it is gets a digest, so that two values do not come to look alike."""
    text = "_".join(map(spelled, value)) if isinstance(value, list) else spelled(value)
    safe = _safe(text)[-_LONGEST_VALUE:]  # The end of a path tells more than its start.
    return text if safe == text and not text.endswith(".") else f"{safe.strip('._')}-{digest(value)[:6]}".lstrip("-")


def _safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._+-]+", "_", text)
