"""`--config FILE.toml`: values for a recipe's config and for the options."""

import dataclasses
import enum
import tomllib
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from stepkit.base.errors import StepkitError, listing, suggestion
from stepkit.base.options import OPTION_NAMES, Options

_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    Path: "a path in quotes",
}


class _Misfit(Exception):
    """The message says what would fit."""


def read_config_file(path: Path, config: Any) -> tuple[dict[str, Any], Any]:
    """The options that it sets, and the config with its values. They may stand under [config] and [options]."""
    table = _read(path)
    for group in ("config", "options"):
        if isinstance(table.get(group), dict):
            table |= table.pop(group)
    table = {key.replace("-", "_"): value for key, value in table.items()}
    _require_known(path, table, [*_field_names(config), *OPTION_NAMES], "")
    options = _values(path, {key: table.pop(key) for key in OPTION_NAMES if key in table}, Options(), "")
    return options, dataclasses.replace(config, **_values(path, table, config, "")) if table else config


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StepkitError(f"{path} cannot be read: {error.strerror}. Give --config a TOML file.") from None
    except UnicodeDecodeError:
        raise StepkitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise StepkitError(
            f"{path} is not valid TOML: {error}. Write lines such as lr = 0.001 or data = 'C:\\photos', "
            "with straight quotes around text."
        ) from None


def _field_names(holder: Any) -> list[str]:
    return [each.name for each in dataclasses.fields(holder) if each.init] if dataclasses.is_dataclass(holder) else []


def _require_known(path: Path, table: Mapping[str, Any], names: list[str], prefix: str) -> None:
    for key in (key for key in table if key not in names):
        hint = suggestion(key.lower(), names) or f" The keys are: {listing(names)}."
        raise StepkitError(f"{path} has the unknown key '{prefix}{key}'.{hint}")


def _values(path: Path, table: Mapping[str, Any], holder: Any, prefix: str) -> dict[str, Any]:
    hints, values = typing.get_type_hints(type(holder)), {}
    for key, value in table.items():
        if dataclasses.is_dataclass(inner := getattr(holder, key)) and isinstance(value, dict):
            nested = {name.replace("-", "_"): each for name, each in value.items()}
            _require_known(path, nested, _field_names(inner), f"{prefix}{key}.")
            values[key] = dataclasses.replace(inner, **_values(path, nested, inner, f"{prefix}{key}."))  # type: ignore[type-var]
            continue
        try:
            values[key] = _as(hints[key], value)
        except _Misfit as misfit:
            raise StepkitError(f"In {path}, '{prefix}{key}' is {value!r}. Give {misfit}.") from None
    return values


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
