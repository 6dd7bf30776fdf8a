"""A reader that leaves early, as `head` does, changes neither what a command does nor its exit code."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO


class _PipeSafe:
    """A stream that drops what it is given once its pipe is closed. A pipe of the recipe's own still raises."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._dropping():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            os.dup2(nowhere := os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            os.close(nowhere)


@contextmanager
def surviving_closed_pipes() -> Iterator[None]:
    with redirect_stdout(_safe(sys.stdout)), redirect_stderr(_safe(sys.stderr)):
        yield


def _safe(stream: TextIO | None) -> Any:
    if stream is None:  # Closed from the start, as by `>&-`.
        return open(os.devnull, "w")  # noqa: PTH123
    return stream if stream.isatty() else _PipeSafe(stream)
