"""Counts, lengths of time and intervals, as users type them."""

import numbers
import os
import re
from dataclasses import dataclass

from stepkit.base.errors import StepkitError, shown
from stepkit.base.typed.limits import has_too_many_digits

_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"\d+\.?\d*|\.\d+"
_PART = rf"({_NUMBER})\s*([smhd])\s*"
_TOO_LONG = r"(?<![.\d])\d{20}|(?s:.{100})"


@dataclass(frozen=True)
class Interval:
    """A number of steps or a length of time. With neither, it never passes."""

    steps: int | None = None
    seconds: float | None = None


def is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least


def parse_interval(option: str, value: int | str | None) -> Interval:
    if value is None:
        return Interval()
    text = _text(option, value)
    if text.isdecimal() and int(text) > 0:
        return Interval(steps=int(text))
    if seconds := _seconds_with_units(text):
        return Interval(seconds=seconds)
    raise StepkitError(
        f"{option} is {shown(value)}. Give a number of steps above 0, such as 500, or a time, such as 30s or 10m."
    )


def parse_duration(option: str, value: float | str | None) -> float | None:
    """Seconds. A bare number is taken as seconds too."""
    if value is None:
        return None
    text = _text(option, value)
    if seconds := float(text) if re.fullmatch(_NUMBER, text) else _seconds_with_units(text):
        return seconds
    raise StepkitError(f"{option} is {shown(value)}. Give a time above 0, such as 90s, 10m or 1h30m.")


def _text(option: str, value: object) -> str:
    if has_too_many_digits(value) or re.search(_TOO_LONG, str(value)):
        raise StepkitError(f"{option} is {shown(value)}. Give a number of at most 19 digits.")
    return str(value).strip()


def _seconds_with_units(text: str) -> float | None:
    if not re.fullmatch(f"(?:{_PART})+", text.lower()):
        return None
    return sum(float(count) * _SECONDS_IN[unit] for count, unit in re.findall(_PART, text.lower()))


def seconds_from(variable: str, default: float) -> float:
    """A time that the environment may set."""
    return parse_duration(variable, os.environ.get(variable) or None) or default
