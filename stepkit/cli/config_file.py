"""`--config FILE.toml`: values for a recipe's config and for the options."""

import dataclasses
import enum
import types
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from stepkit.base.errors import StepkitError, listing, shown, suggestion
from stepkit.base.options import OPTION_NAMES, Options
from stepkit.base.typed.fields import field_names
from stepkit.base.typed.limits import check_path
from stepkit.base.typed.spellings import did_you_mean
from stepkit.cli.toml_file import read_toml

_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    Path: "a path in quotes",
}
_Entry = tuple[str, str, Any]  # The heading, the key as it is spelled, and the value.


class _Misfit(Exception):
    """The message says what would fit."""


def read_config_file(path: Path, config: Any) -> tuple[dict[str, Any], Any]:
    """The options that it sets, and the config with its values. They may stand under [config] and [options]."""
    fields = field_names(config)
    for_options: list[_Entry] = []
    for_config: list[_Entry] = []
    for heading, key, value in _entries(read_toml(path), config):
        name = key.replace("-", "_")
        _require_known(path, [name], [*fields, *OPTION_NAMES], "")
        is_option = name in OPTION_NAMES and (heading == "options" or name not in fields)
        (for_options if is_option else for_config).append((heading, key, value))
    options = _values(path, _once_each(path, for_options), Options(), "")
    table = _once_each(path, for_config)
    return options, dataclasses.replace(config, **_values(path, table, config, "")) if table else config


def _entries(table: Mapping[str, Any], config: Any) -> Iterator[_Entry]:
    for key, value in table.items():
        if key not in ("config", "options") or not isinstance(value, dict):
            yield "", key, value
            continue
        # The config may have a nested field of the heading's name.
        nested = field_names(getattr(config, key, None))
        if own := {name: each for name, each in value.items() if name.replace("-", "_") in nested}:
            yield "", key, own
        yield from ((key, name, each) for name, each in value.items() if name not in own)


def _once_each(path: Path, entries: Iterable[_Entry]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    for heading, key, value in entries:
        name, place = key.replace("-", "_"), f"'{key}' " + (f"under [{heading}]" if heading else "at the top")
        if name in places:
            raise StepkitError(f"{path} gives {name} twice: as {places[name]}, and as {place}. Keep one.")
        values[name], places[name] = value, place
    return values


def _require_known(path: Path, keys: Iterable[str], names: list[str], prefix: str) -> None:
    for key in (key for key in keys if key not in names):
        hint = did_you_mean(key.lower(), names) or f" The keys are: {listing(names)}."
        raise StepkitError(f"{path} has the unknown key '{prefix}{key}'.{hint}")


def _values(path: Path, table: Mapping[str, Any], holder: Any, prefix: str) -> dict[str, Any]:
    hints, values = typing.get_type_hints(type(holder)), {}
    for key, value in table.items():
        if dataclasses.is_dataclass(inner := getattr(holder, key)) and isinstance(value, dict):
            nested = _once_each(path, ((prefix + key, name, each) for name, each in value.items()))
            _require_known(path, nested, field_names(inner), f"{prefix}{key}.")
            values[key] = dataclasses.replace(inner, **_values(path, nested, inner, f"{prefix}{key}."))  # type: ignore[type-var]
            continue
        try:
            values[key] = _as(hints[key], value)
        except _Misfit as misfit:
            raise StepkitError(f"In {path}, '{prefix}{key}' is {shown(value)}. Give {misfit}.") from None
        _check_paths(f"In {path}, '{prefix}{key}'", values[key])
    return values


def _check_paths(name: str, value: Any) -> None:
    for each in value if isinstance(value, list | tuple) else [value]:
        if isinstance(each, Path):
            check_path(name, each)


def _as(hint: Any, value: Any) -> Any:
    """Strictly: a conversion library would make 2 of 2.5, and True of "false"."""
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (typing.Union, types.UnionType):
        return _as_one_of([each for each in parts if each is not type(None)], value)
    if kind is Literal or (isinstance(kind, type) and issubclass(kind, enum.Enum)):
        choices = {each: each for each in parts} if kind is Literal else dict(hint.__members__)
        if isinstance(value, list | dict) or value not in choices:
            raise _Misfit(
                f"one of: {listing(map(str, choices))}.{suggestion(str(value), map(str, choices))}".rstrip(".")
            )
        return choices[value]
    if kind in (tuple, list, Sequence):
        is_fixed = kind is tuple and bool(parts) and parts[-1] is not ...
        if not isinstance(value, list) or (is_fixed and len(value) != len(parts)):
            raise _Misfit(f"a list of {len(parts)} in brackets" if is_fixed else "a list in brackets")
        items = map(_as, parts if is_fixed else [(*parts, Any)[0]] * len(value), value)
        return list(items) if kind is list else tuple(items)
    if kind in _WORDS:
        if type(value) not in {float: (int, float), Path: (str,)}.get(kind, (kind,)):
            raise _Misfit(_WORDS[kind])
        return kind(value)
    if dataclasses.is_dataclass(kind):
        raise _Misfit("a table, under a [heading] of that name")
    return value


def _as_one_of(hints: list[Any], value: Any) -> Any:
    wanted = []
    for hint in hints:
        try:
            return _as(hint, value)
        except _Misfit as misfit:
            wanted.append(str(misfit))
    raise _Misfit(" or ".join(wanted))
