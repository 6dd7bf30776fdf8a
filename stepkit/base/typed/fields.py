"""The fields of a recipe's config."""

import dataclasses
from typing import Any


def field_names(holder: Any) -> list[str]:
    """Those that a flag, a key or a keyword can set. Only a dataclass has any."""
    return [each.name for each in dataclasses.fields(holder) if each.init] if dataclasses.is_dataclass(holder) else []
