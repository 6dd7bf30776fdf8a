"""What a step seems to do wrong."""

from typing import NamedTuple


class Mistake(NamedTuple):
    name: str  # Of its warning, for `silence`.
    subject: str  # The model, the optimizer or the line. Each is told of once.
    words: str  # The cause and the fix.
    has_check: bool = False  # `check` finds it in another way.

    def __str__(self) -> str:
        return f"{self.words} If it is meant, pass --silence {self.name}"
