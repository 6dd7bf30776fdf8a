"""Hides what converters and runtimes print: pages of it, even where all goes well. Their errors are raised anyway."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from stepkit.base.process.borrowing import borrowing

_STDERR = 2


@contextmanager
def silenced() -> Iterator[None]:
    with (
        _native_code_silenced(),
        _logging_silenced(),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


@contextmanager
def _native_code_silenced() -> Iterator[None]:
    def give_back(original: int) -> None:
        os.dup2(original, _STDERR)
        os.close(original)

    sys.stderr.flush()
    with borrowing("descriptor 2", lambda: os.dup(_STDERR), give_back), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), _STDERR)
        yield


@contextmanager
def _logging_silenced() -> Iterator[None]:
    """absl gives the root logger a handler if it has none, and every later message would then show twice."""
    with borrowing("logging", lambda: logging.root.manager.disable, logging.disable):
        logging.disable()
        logging.root.addHandler(placeholder := logging.NullHandler())
        try:
            yield
        finally:
            logging.root.removeHandler(placeholder)
