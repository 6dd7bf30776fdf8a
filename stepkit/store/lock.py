"""A job's hold on a folder of a disk: the lease, and an open `.lock` that tells where the folder is now.

The lease decides. `.lock` is also locked where the disk can, since that is all that earlier releases look at.
"""

import fcntl
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from stepkit.base.log import logger
from stepkit.store.places.holders import holder_of, is_held
from stepkit.store.places.lease import InUse, Lease
from stepkit.store.places.place import Place
from stepkit.store.places.processes import is_locked_from_here

LOCK = ".lock"

_GLANCE_SECONDS = 0.2  # For which `is_in_use` may hold the lock.
_DEAD_NODE_SECONDS = 120  # NFS keeps the lock of one for 90.


class FolderLock:
    def __init__(self, folder: Path, name: object, *, has_leases: bool = False) -> None:
        """Raises `InUse` if another holds it. `has_leases` says that no release without them can open the run."""
        self._path = folder / LOCK
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        with ExitStack() as undo:
            undo.callback(self._close)
            if not self._lock_within(_GLANCE_SECONDS):
                self._pass_the_lock(name, has_leases)
            self.lease = Lease(self.folder, name)
            undo.pop_all()
        self._lock_within(0)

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
        self.lease.release()
        self._close()

    def _pass_the_lock(self, name: object, has_leases: bool) -> None:
        """A lock that is held may be a dead node's. If a lease goes with it, that will tell."""
        for second in range(_DEAD_NODE_SECONDS):
            holder = holder_of(self._path.parent)
            is_explained = holder.number > 0 and (has_leases or "released" not in holder.facts)
            is_outlived = is_explained and has_leases and (holder.has_left or not holder.is_here)
            if is_locked_from_here(self._descriptor) and not is_outlived:
                break
            if not (is_explained or second):
                logger.info(f"{name} is locked from another machine. Waiting up to {_DEAD_NODE_SECONDS} s for it.")
            if is_explained or self._lock_within(1):
                return
        raise InUse(name)

    def _lock_within(self, seconds: float) -> bool:
        """False only if another holds it: a disk that has no locks is in nobody's way."""
        deadline = time.monotonic() + seconds
        while _is_locked(self._descriptor, fcntl.LOCK_EX):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
        return True

    def _close(self) -> None:
        with suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # A forked child has the descriptor too.
        os.close(self._descriptor)

    def _is_at(self, path: Path) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.path.samestat(path.stat(), os.fstat(self._descriptor))
        return False


def is_in_use(run: Place) -> bool:
    """It needs no leave to write."""
    if isinstance(run, Path) and holder_of(run).has_left:
        with suppress(OSError), (run / LOCK).open("rb") as file:
            return _is_locked(file.fileno(), fcntl.LOCK_SH)
    return is_held(run)


def _is_locked(descriptor: int, kind: int) -> bool:
    """Takes the lock if it can."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
