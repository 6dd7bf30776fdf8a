"""Writes that survive a kill or a power cut."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stepkit.base.errors import RunFailed

PARTIAL = ".partial"


def flush_to_disk(path: Path) -> None:
    """A file's content, or the names in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, content: bytes) -> None:
    aside = path.with_name(path.name + PARTIAL)
    aside.write_bytes(content)
    flush_to_disk(aside)
    aside.replace(path)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (isinstance(error, OSError) or hasattr(error, "error_code")):  # `show` must not import TensorFlow's.
            raise
        raise RunFailed(
            f"Could not write to {folder}: {_cause(error)}. Earlier checkpoints are untouched. Make room on the "
            "disk, or mend its permissions, and start the same run again to continue."
        ) from error


def _cause(error: Any) -> str:
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return error.message.splitlines()[0].rpartition("; ")[2].partition(" [Op:")[0]  # The system's own words.
