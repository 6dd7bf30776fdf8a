"""The errors that a user can mend."""

import difflib
from collections.abc import Iterable


class StepkitError(Exception):
    """A fault in what stepkit was given. The message holds the cause and the fix."""


class RunFailed(StepkitError):
    """The input was sound, but the run cannot go on."""


class Diverged(RunFailed):
    """The weights are no longer finite."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def listing(names: Iterable[str]) -> str:
    return ", ".join(sorted(names)) or "none"


def kind_of(value: object) -> str:
    """The type of a value, as it reads in a message: 'a list', 'an int'."""
    if value is None:
        return "None"
    name = type(value).__name__
    return f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"
