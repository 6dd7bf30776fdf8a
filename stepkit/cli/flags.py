"""Flags from `Options` and from a recipe's config, with their comments as help."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from stepkit.base.options import OPTION_NAMES, Options, override


@dataclass(frozen=True, kw_only=True)
class _TypedOptions(Options):
    run_dir: Path | None = None
    devices: str = "auto"
    restore: str | None = None
    init_from: Path | None = None


def parse_flags(
    arguments: Sequence[str], options: Options, config: Any, *, prog: str, description: str
) -> tuple[Options, Any]:
    """The options and the config, with what the flags say in place of their values."""
    fields: list[Any] = [("options", tyro.conf.OmitArgPrefixes[Options], dataclasses.field(default=options))]
    if dataclasses.is_dataclass(config):
        fields.insert(
            0,
            (
                "config",
                tyro.conf.OmitArgPrefixes[type(config)],
                dataclasses.field(default_factory=lambda: config),
            ),
        )
    parsed = tyro.cli(
        dataclasses.make_dataclass("Flags", fields), args=arguments, prog=prog, description=description
    )
    typed = {argument.partition("=")[0].removeprefix("--").replace("-", "_") for argument in arguments}
    changes = {
        name: getattr(parsed.options, name) for name in OPTION_NAMES if name in typed or f"no_{name}" in typed
    }
    return override(options, **changes), getattr(parsed, "config", config)
