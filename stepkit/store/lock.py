"""The lock on a run's folder, which also tells where that folder is now."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

import filelock

LOCK = ".lock"

_GLANCE_SECONDS = 0.2  # For which `is_in_use` may hold the lock.


class FolderLock:
    """The system drops this kind of lock with its process, so a dead owner's is never in the way."""

    def __init__(self, folder: Path) -> None:
        """Raises `TimeoutError` if another holds it."""
        self._path = folder / LOCK
        self._lock = filelock.FileLock(self._path, timeout=_GLANCE_SECONDS, thread_local=False)  # A save may take it.
        self._lock.acquire()
        self._descriptor = os.open(self._path, os.O_RDONLY)

    def folder(self) -> Path | None:
        """None if it was removed. Only Linux tells where a renamed one has gone."""
        if self._is_at(self._path):
            return self._path.parent
        with suppress(FileNotFoundError):
            path = Path(f"/proc/self/fd/{self._descriptor}").readlink()
            if path.name == LOCK and self._is_at(path):
                return path.parent
        return None

    def release(self) -> None:
        os.close(self._descriptor)
        self._lock.release()

    def _is_at(self, path: Path) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.path.samestat(path.stat(), os.fstat(self._descriptor))
        return False


def is_in_use(path: Path) -> bool:
    """It needs no leave to write."""
    try:
        with (path / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
