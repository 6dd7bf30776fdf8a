"""Reads a TOML file, within limits on its size, its depth and its numbers."""

import math
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from stepkit.base.errors import StepkitError, shown
from stepkit.base.typed.limits import MAX_CONFIG_BYTES, MAX_DEPTH, MAX_DIGITS, check_path, has_too_many_digits

# tomllib's time and memory grow with the square of a dotted key's length, so such a key is looked for first.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])[ \t]*+(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}", re.MULTILINE)


def read_toml(path: Path) -> dict[str, Any]:
    text = _text(path)
    try:
        if _DEEP_KEY.search(text):
            raise RecursionError
        table = tomllib.loads(text, parse_float=_float)
        _check_sizes(table, depth=0)
    except tomllib.TOMLDecodeError as error:
        raise StepkitError(_explained(path, text, str(error))) from None
    except RecursionError:
        raise StepkitError(f"{path} is nested more than {MAX_DEPTH} deep. Flatten its lists and tables.") from None
    except ValueError:
        raise StepkitError(f"{path} holds a number of more than {MAX_DIGITS} digits. Give a smaller one.") from None
    return table


def _text(path: Path) -> str:
    check_path("--config", path)
    try:
        # Path.expanduser raises for a user who does not exist.
        with Path(os.path.expanduser(path)).open(encoding="utf-8-sig") as file:  # noqa: PTH111
            text = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise StepkitError(f"{path} cannot be read: {error.strerror}. Give --config a TOML file.") from None
    except UnicodeDecodeError:
        raise StepkitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text.encode()) > MAX_CONFIG_BYTES:
        raise StepkitError(
            f"{path} is larger than {MAX_CONFIG_BYTES // 2**20} MiB. Give --config a TOML file of settings, "
            "and keep data in files of its own."
        )
    return text


def _float(text: str) -> float:
    if math.isinf(value := float(text)) and "inf" not in text:
        raise ValueError(text)
    return value


def _check_sizes(value: Any, depth: int) -> None:
    """Raises what tomllib itself does at its own, higher limits."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if has_too_many_digits(value):
        raise ValueError
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _check_sizes(each, depth + 1)


def _explained(path: Path, text: str, cause: str) -> str:
    if not re.match("Cannot overwrite|Cannot declare|Duplicate", cause):
        return (
            f"{path} is not valid TOML: {cause}. Write lines such as lr = 0.001 or data = 'C:\\photos', "
            "with straight quotes around text."
        )
    lines, place = text.split("\n"), re.search(r"at line (\d+)", cause)
    number = int(place[1]) if place else len(lines)
    return f"{path} gives a key twice, the second time in line {number}: {shown(lines[number - 1])}. Keep one."
