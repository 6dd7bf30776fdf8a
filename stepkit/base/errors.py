"""The errors that a user can mend, and the pieces of their messages."""

import difflib
import re
import reprlib
from collections.abc import Iterable

from stepkit.base.urls import without_secrets

_LONGEST_VALUE = 100
_LONGEST_WORD = 300  # Leaves a path whole.
_LONGEST_CLAUSE = 200
_LONGEST_MESSAGE = 2000


class StepkitError(Exception):
    """A fault that you can mend, such as a wrong argument. The message gives the cause and the fix.

    It is also the base class of `RunFailed` and `Diverged`. What your own code raises is not wrapped in it.

    Example:
        >>> try:
        ...     stepkit.Options(epochs=-1)
        ... except stepkit.StepkitError as error:
        ...     print(error)
        epochs is -1. Give a whole number, 0 or more.
    """

    def __str__(self) -> str:
        return readable(super().__str__())


class RunFailed(StepkitError):
    """The input was sound, but the run cannot go on: a write failed, a worker was lost, or memory ran out.

    Once the cause is gone, the same call continues from the last checkpoint.

    Example:
        >>> try:
        ...     run = stepkit.train(stepkit.Recipe(Line, data), run_dir="runs/first")
        ... except stepkit.RunFailed as error:
        ...     print(f"Try again later: {error}")
    """


class Diverged(RunFailed):
    """Training has made some weights NaN or infinite. They are not saved, so the last checkpoint is still sound.

    The message names the first step that went wrong, and the input, loss or gradient that was not finite in it.

    Attributes:
        step: The number of that step, from 1. None if a replay could not find it, or if no step is to blame.

    Example:
        >>> try:
        ...     stepkit.train(stepkit.Recipe(lambda: Line(learning_rate=1e30), data))
        ... except stepkit.Diverged as error:
        ...     print(f"It began at step {error.step}.")
        It began at step 2.
    """

    step: int | None = None


class _ShortRepr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = _LONGEST_VALUE

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to write out thousands of digits.
        return repr(x) if abs(x) < 10**40 else "a number of more than 40 digits"


def shown(value: object) -> str:
    """A value for a message: its repr, but short however long or deep it is."""
    value = without_secrets(value) if isinstance(value, str) else value
    return _shortened(_ShortRepr().repr(value), 2 * _LONGEST_VALUE)


def readable(message: str) -> str:
    """One line of bounded length that is safe to print. It keeps the start and the end: the cause and the fix."""
    words = re.sub(r"[^ ]+", lambda word: _shortened(printable(word[0]), _LONGEST_WORD), without_secrets(message))
    return _shortened(words, _LONGEST_MESSAGE)


def printable(text: str) -> str:
    """Control characters spelled out, so that a name can neither break a line nor steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _shortened(text: str, longest: int) -> str:
    kept = (longest - len("...")) // 2
    return text if len(text) <= longest else f"{text[:kept]}...{text[-kept:]}"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def listing(names: Iterable[str]) -> str:
    return ", ".join(sorted(names)) or "none"


def some_of(names: Iterable[object], most: int = 4) -> str:
    """The first few, and how many more there are."""
    distinct = list(dict.fromkeys(map(str, names)))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most:,} more" if len(distinct) > most else "")


def kind_of(value: object) -> str:
    """The type of a value, as it reads in a message: 'a list', 'an int'."""
    if value is None:
        return "None"
    name = type(value).__name__
    return f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"


def first_line(error: Exception) -> str:
    """Of its message, as a clause."""
    return str(error).strip().partition("\n")[0][:_LONGEST_CLAUSE].rstrip(".")


def in_brief(error: Exception) -> str:
    """As it reads after 'raises'."""
    return type(error).__name__ + (f" ({words})" if (words := first_line(error)) else "")
