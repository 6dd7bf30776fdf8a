"""Names as a tracker accepts them."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

Value = TypeVar("Value")

_LONGEST = 200  # MLflow takes 250, and some get a prefix or a number.
_LONGEST_IN_A_FILE_NAME = 100


class Renamer:
    """Mends names, and numbers those that would then be equal. A name that is sound has the first right to itself."""

    def __init__(self, mended: Callable[[str], str]) -> None:
        self._mended = mended
        self._names: dict[str, str] = {}

    def __call__(self, values: Mapping[str, Value]) -> dict[str, Value]:
        new = values.keys() - self._names.keys()
        for name in sorted(new, key=lambda name: (self._mended(name) != name, name)):
            mended, taken = self._mended(name), set(self._names.values())
            numbered = (f"{mended}-{number}" for number in itertools.count(2))
            self._names[name] = next(each for each in itertools.chain([mended], numbered) if each not in taken)
        return {self._names[name]: value for name, value in values.items()}


def as_key(name: str) -> str:
    """MLflow's rule: a few marks only, and as a path it must lead to no other name."""
    parts = re.sub(r"[^\w.\- :/]", "_", name)[:_LONGEST].split("/")
    return "/".join(re.sub(r"^(\.\.|\.?$)", "_", part) for part in parts)


def as_picture_name(name: str) -> str:
    """Both trackers make a file's name of it."""
    return "samples/" + (re.sub(r"[^\w\-]", "_", name, flags=re.ASCII)[:_LONGEST_IN_A_FILE_NAME] or "_")
