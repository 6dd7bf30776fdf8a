"""Lets the trackers' processes on one machine take turns."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def taking_turns(*subject: str) -> Iterator[None]:
    digest = hashlib.sha256(ascii([os.getuid(), *subject]).encode()).hexdigest()
    path = Path(tempfile.gettempdir(), f"stepkit-tracker-{digest[:16]}.lock")
    while True:
        with path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_nlink:  # Or the last holder has removed it, and it locks nobody out.
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
