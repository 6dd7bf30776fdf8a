"""What a function's code holds, in the functions that it defines too."""

from collections.abc import Iterator
from types import CodeType


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """It first, then the functions that it defines."""
    yield code
    yield from (inner for each in code.co_consts if isinstance(each, CodeType) for inner in codes_in(each))


def names_in(code: CodeType) -> list[str]:
    """Of globals and attributes."""
    return [name for each in codes_in(code) for name in each.co_names]
