"""A range of numbers, as in 0..0.5 or log:1e-5..1e-2."""

import math
import re
from dataclasses import dataclass

from stepkit.base.errors import StepkitError, shown
from stepkit.sweeps.space.fields import Field

_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"(log:)?({_NUMBER})\.\.(?!\.)({_NUMBER})")  # 0...1 could be read in two ways.
_DIGITS = 4
_LARGEST_WHOLE = 2**53  # Optuna holds every number as a float.


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_log: bool
    is_whole: bool

    @property
    def size(self) -> float:
        return self.high - self.low + 1 if self.is_whole else math.inf

    def rounded(self, value: float) -> float:
        """To what a person would type, with more digits in a narrow range."""
        if self.is_whole:
            return int(value)
        narrowness = max(abs(self.low), abs(self.high)) / (self.high - self.low)
        digits = _DIGITS + max(0, int(math.log10(narrowness)))
        return min(max(float(f"{value:.{digits}g}"), self.low), self.high)


def range_in(word: str, flag: str, field: Field) -> Range | None:
    """Only a number has one, so a path such as ../data stays what it is."""
    if not ({int, float} & {each for each in field.kinds if isinstance(each, type)}):
        return None
    if (match := _RANGE.fullmatch(word)) is None:
        if ".." in word and not field.takes_text:
            raise _misfit(flag, word, "Write a range as LOW..HIGH, or as log:LOW..HIGH.")
        return None
    low, high, is_log, is_whole = float(match[2]), float(match[3]), bool(match[1]), float not in field.kinds
    if not (low < high and math.isfinite(high - low)):
        raise _misfit(flag, word, "Give two finite numbers, the lower one first.")
    if is_log and low <= 0:
        raise _misfit(flag, word, "A log range must begin above 0.")
    if is_whole and not all(each.is_integer() and abs(each) < _LARGEST_WHOLE for each in (low, high)):
        raise _misfit(flag, word, "It takes whole numbers, so give two of those, below 2^53.")
    return Range(int(low), int(high), is_log, True) if is_whole else Range(low, high, is_log, False)


def _misfit(flag: str, word: str, fix: str) -> StepkitError:
    return StepkitError(f"{flag} was given {shown(word)}. {fix}")
