"""One combination of values, and the settings by which it is known again however it was typed."""

import enum
import hashlib
import json
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stepkit.base.options import OPTION_NAMES, Options
from stepkit.base.urls import without_secrets
from stepkit.store.config import as_json

Settings = Mapping[str, Any]  # Flat JSON by a field's key: config.lr, options.seed.

# The other options say how long or how fast a trial trains, so a trial stays the same one when they change.
_DEFINING = ("seed", "steps_per_epoch", "eval_steps", "precision", "batch_norm", "restore", "init_from")


@dataclass(frozen=True)
class Trial:
    words: tuple[str, ...]  # Its flags for `stepkit train`.
    values: Mapping[str, Any]  # Of the axes that are swept, by their keys.
    settings: Settings = field(default_factory=dict)
    options: Options = field(default_factory=Options)
    refusal: str | None = None  # Why `train` does not take these values together.

    @property
    def identity(self) -> Hashable:
        return self.words if self.refusal else _hashable(self.settings, self.settings)


def settings_of(config: Any, options: Options) -> dict[str, Any]:
    """None counts as unset, so a field that a recipe gains does not make its trials new ones."""
    own = {name: getattr(options, name) for name in OPTION_NAMES if name not in ("run_dir", "fresh", "max_time")}
    own["devices"] = options.devices if isinstance(options.devices, str) else "strategy"
    return flat_settings("config", as_json(config)) | flat_settings("options", as_json(own))


def flat_settings(key: str, value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {path: each for name in value for path, each in flat_settings(f"{key}.{name}", value[name]).items()}
    return {} if value is None else {key: plain(value)}


def plain(value: Any) -> Any:
    """As JSON that may be stored and shown. Two URLs that differ only in their secrets still differ."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    value = as_json(value)
    if isinstance(value, str) and (hidden := without_secrets(value)) != value:
        return f"{hidden}#{digest(value)}"
    return value


def spelled(value: Any) -> str:
    return ",".join(map(spelled, value)) or "()" if isinstance(value, list) else str(value)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def defining(settings: Settings) -> list[str]:
    """The keys of those that make a trial another one, whether they are swept or not."""
    return [key for key in settings if not key.startswith("options.") or key.removeprefix("options.") in _DEFINING]


def definition(settings: Settings) -> Hashable:
    return _hashable(settings, defining(settings))


def differing(first: Settings, second: Settings) -> list[str]:
    return [key for key in {**first, **second} if first.get(key) != second.get(key)]


def labels_of(keys: Collection[str]) -> dict[str, str]:
    """lr for config.lr. An option keeps its prefix beside a field of its name."""
    short = {key: key.partition(".")[2] or "config" for key in keys}
    taken = {name for key, name in short.items() if key.startswith("config.")}
    return {key: key if name in taken and not key.startswith("config.") else name for key, name in short.items()}


def _hashable(settings: Settings, keys: Collection[str]) -> Hashable:
    return frozenset((key, _frozen(settings[key])) for key in keys)


def _frozen(value: Any) -> Hashable:
    """Unlike as text, 1 and 1.0 stay equal."""
    if isinstance(value, dict):
        return _hashable(value, value)
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
