"""Flags from `Options` and from a recipe's config, with their comments as help."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any

import tyro

from stepkit.base.errors import StepkitError, suggestion
from stepkit.base.options import OPTION_NAMES, Options, override


def parse_flags(
    arguments: Sequence[str], options: Options, config: Any, *, prog: str, description: str
) -> tuple[Options, Any]:
    """The options and the config, with what the flags say in place of their values."""
    groups = {"config": config} if dataclasses.is_dataclass(config) else {}
    groups["options"] = options
    typed = {each.partition("=")[0][2:].replace("-", "_") for each in arguments if each.startswith("--")}
    _refuse_unknown(typed, [each.name for group in groups.values() for each in dataclasses.fields(group)], prog)
    flags = dataclasses.make_dataclass("Flags", [_unprefixed(name, group) for name, group in groups.items()])
    parsed: Any = tyro.cli(flags, args=arguments, prog=prog, description=description)
    changes = {name: getattr(parsed.options, name) for name in OPTION_NAMES if {name, f"no_{name}"} & typed}
    return override(options, **changes), getattr(parsed, "config", config)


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
