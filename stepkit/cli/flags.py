"""Flags from `Options` and from a recipe's config, with their comments as help."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from stepkit.base.errors import StepkitError
from stepkit.base.options import OPTION_NAMES, Options
from stepkit.base.typed.clashes import flag_of
from stepkit.base.typed.fields import field_names
from stepkit.cli.config_file import read_config_file
from stepkit.cli.parsing import parse_with_tyro, refuse_unknown, spellings_beside

TRAIN_FLAGS = ("config", *OPTION_NAMES)
_TOTALS = {"epochs", "steps"}


@dataclass(frozen=True)
class _ConfigFile:
    config: tyro.conf.DisallowNone[Path | None] = None


class _DefaultInt(int):
    """Unlike a small int, it is never the same object as the number that a flag gives."""


def parse_flags(
    arguments: Sequence[str],
    options: Options | None,
    config: Any,
    *,
    prog: str,
    description: str,
    own: Sequence[str] = (),
) -> tuple[dict[str, Any], Any]:
    """The options that the flags and their `--config` file set, and the config with what they say.

    `own` names the flags that the command has already taken out, since a mistyped one is left in.
    """
    fields = field_names(config)
    arguments = _adding_up(flag_of("log", fields), arguments)
    file, arguments = parse_with_tyro(spellings_beside(_ConfigFile, fields), arguments, prog=prog, add_help=False)
    filed, config = ({}, config) if file.config is None else read_config_file(file.config, config)
    defaults = {} if options is None else {name: getattr(options, name) for name in OPTION_NAMES} | filed
    description += f" {flag_of('config', fields)} FILE.toml sets any of these, and flags win over it."
    try:
        changes, config = _parse(arguments, defaults, config, prog, description, own)
    except NameError as error:
        raise StepkitError(
            f"The config's types make its flags, but {error}. Import that at the top of the recipe, "
            "outside `if TYPE_CHECKING`."
        ) from None
    dropped = _TOTALS if changes.keys() & _TOTALS else set()
    return {name: value for name, value in filed.items() if name not in dropped} | changes, config


def _adding_up(flag: str, arguments: Sequence[str]) -> list[str]:
    """`--log a --log b` means `--log a,b`, where tyro would keep only the last."""
    words = [part for each in arguments for part in (each.split("=", 1) if each.startswith(f"{flag}=") else [each])]
    names = []
    for index, word in enumerate(words[1:], 1):
        if words[index - 1] == flag and not word.startswith("-"):
            names.append(word)
            words[index] = ",".join(names)
    return words


def _parse(
    arguments: Sequence[str], defaults: dict[str, Any], config: Any, prog: str, description: str, own: Sequence[str]
) -> tuple[dict[str, Any], Any]:
    fields = field_names(config)
    defaults = {name: _DefaultInt(value) if type(value) is int else value for name, value in defaults.items()}
    spellings = [
        _grouped(config=config, options=kind(**defaults) if defaults else None)
        for kind in spellings_beside(Options, fields)
    ]
    parsed, unknown = parse_with_tyro(spellings, arguments, prog=prog, description=description)
    config = getattr(parsed, "config", config)
    if unknown and fields:
        long_form, unknown = parse_with_tyro([_grouped("config", config=config)], unknown, prog=prog)
        config = long_form.config
    known = [*_flags_of(config, ""), *(flag_of(name, fields) for name in (*defaults, *own))]
    refuse_unknown(unknown, known, prog)
    values = {name: getattr(parsed.options, name) for name in defaults}
    return {name: value for name, value in values.items() if value is not defaults[name]}, _derived_anew(config)


def _grouped(prefix: str = "", **groups: Any) -> Any:
    """One dataclass with the flags of all the groups that are dataclasses, whose values are the defaults."""

    def field(name: str, group: Any) -> tuple[str, Any, Any]:
        hint: Any = Annotated[type(group), tyro.conf.arg(name=prefix)]
        return name, hint, dataclasses.field(default_factory=lambda: group)

    fields = [field(name, group) for name, group in groups.items() if dataclasses.is_dataclass(group)]
    return dataclasses.make_dataclass("Flags", fields)


def _flags_of(config: Any, prefix: str) -> Iterator[str]:
    for name in field_names(config):
        yield from list(_flags_of(getattr(config, name), f"{prefix}{name}.")) or [flag_of(prefix + name)]


def _derived_anew(config: Any) -> Any:
    """tyro copies the fields that `__post_init__` works out from the default config."""
    if not dataclasses.is_dataclass(config) or isinstance(config, type):
        return config
    fields = dataclasses.fields(config)
    given = {each.name: _derived_anew(getattr(config, each.name)) for each in fields if each.init}
    is_stale = len(given) < len(fields) or any(value is not getattr(config, name) for name, value in given.items())
    return dataclasses.replace(config, **given) if is_stale else config
