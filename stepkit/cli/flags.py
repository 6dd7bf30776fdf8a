"""Flags from `Options` and from a recipe's config, with their comments as help."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro

from stepkit.base.errors import StepkitError, suggestion
from stepkit.base.options import OPTION_NAMES, Options
from stepkit.cli.config_file import read_config_file

_TOTALS = {"epochs", "steps"}


def parse_flags(
    arguments: Sequence[str], options: Options | None, config: Any, *, prog: str, description: str
) -> tuple[dict[str, Any], Any]:
    """The options that the flags and their `--config` file set, and the config with what they say."""
    reader = argparse.ArgumentParser(prog, add_help=False, allow_abbrev=False)
    reader.add_argument("--config", type=Path)
    asked, arguments = reader.parse_known_args(arguments)
    filed, config = ({}, config) if asked.config is None else read_config_file(asked.config, config)
    description += " --config FILE.toml sets any of these, and flags win over it."
    changes, config = _parse(arguments, options, config, prog, description)
    dropped = _TOTALS if changes.keys() & _TOTALS else set()
    return {name: value for name, value in filed.items() if name not in dropped} | changes, config


def _parse(
    arguments: Sequence[str], options: Options | None, config: Any, prog: str, description: str
) -> tuple[dict[str, Any], Any]:
    groups = {"config": config} if dataclasses.is_dataclass(config) else {}
    groups |= {} if options is None else {"options": options}
    typed = {each.partition("=")[0][2:].replace("-", "_") for each in arguments if each.startswith("--")}
    _refuse_unknown(typed, [each.name for group in groups.values() for each in dataclasses.fields(group)], prog)
    flags = dataclasses.make_dataclass("Flags", [_unprefixed(name, group) for name, group in groups.items()])
    try:
        parsed: Any = tyro.cli(flags, args=arguments, prog=prog, description=description)
    except NameError as error:
        raise StepkitError(
            f"The config's types make its flags, but {error}. Import that at the top of the recipe, "
            "outside `if TYPE_CHECKING`."
        ) from None
    changes = {name: getattr(parsed.options, name) for name in OPTION_NAMES if {name, f"no_{name}"} & typed}
    return changes, _derived_anew(getattr(parsed, "config", config))


def _derived_anew(config: Any) -> Any:
    """tyro copies the fields that `__post_init__` works out from the default config."""
    if not dataclasses.is_dataclass(config) or isinstance(config, type):
        return config
    fields = dataclasses.fields(config)
    given = {each.name: _derived_anew(getattr(config, each.name)) for each in fields if each.init}
    is_stale = len(given) < len(fields) or any(value is not getattr(config, name) for name, value in given.items())
    return dataclasses.replace(config, **given) if is_stale else config


def _unprefixed(name: str, group: Any) -> tuple[str, Any, Any]:
    return name, Annotated[type(group), tyro.conf.arg(name="")], dataclasses.field(default_factory=lambda: group)


def _refuse_unknown(typed: set[str], names: list[str], prog: str) -> None:
    for flag in sorted(typed):
        stem = flag.partition(".")[0]  # A nested config has flags such as --model.width.
        if not {stem, stem.removeprefix("no_")} & {"help", *names}:
            near = suggestion(_spelled(flag), map(_spelled, names))
            raise StepkitError(f"There is no flag {_spelled(flag)}.{near} For all of them: {prog} --help")


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")
