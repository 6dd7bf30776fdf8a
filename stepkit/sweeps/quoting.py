"""A command line for people to paste into a shell."""

import shlex
from collections.abc import Iterable

from stepkit.base.urls import without_secrets


def as_typed(words: Iterable[str]) -> str:
    return " ".join(_quoted(without_secrets(word)) for word in words)


def _quoted(word: str) -> str:
    """It stays on one line, and cannot steer the terminal."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (
        each if each.isprintable() and each not in "\\'" else "".join(f"\\x{byte:02x}" for byte in _bytes(each))
        for each in word
    )
    return f"$'{''.join(escaped)}'"


def _bytes(character: str) -> bytes:
    return character.encode(errors="surrogateescape")
