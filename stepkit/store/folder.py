"""A run's folder: who owns it, where it is, and the way in which it is written."""

import itertools
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.store.commits import CHECKPOINTS
from stepkit.store.files import PARTIAL, replace_file, vacant_name, writing_to
from stepkit.store.lock import LOCK, FolderLock
from stepkit.store.metadata import FORMAT, METADATA, as_stored, glance_at, is_run, read_metadata
from stepkit.store.places.holders import LEASE
from stepkit.store.places.place import Place, is_taken, move_folder, names_in, vacant_beside

RECIPE_COPY = "recipe.py"

_LAST_FORMAT_WITHOUT_LEASES = 2
_AFTER_A_FAILURE = "Earlier checkpoints are untouched, and the run continues from them when it is started again."


class RunFolder:
    """Nothing is written before `claim`, so a start that is refused leaves no trace.

    Writes go wherever the locked folder is now, whatever becomes of its name or of the current directory.
    """

    def __init__(self, path: str | Path, *, fresh: bool) -> None:
        path = Path(path)
        self.path: Place = path  # As it was given, for messages.
        self.metadata: dict[str, Any] = {}  # What run.json holds: empty for a new run.
        self.essentials: dict[str, bytes] = {}  # The files that a run needs beside a checkpoint.
        self.was_rescued = False
        self._home = Path(os.path.realpath(path))
        self._given = path
        self._lock: FolderLock | None = None
        self._turn = threading.RLock()  # Checkpoints are written by another thread.
        self._moves_aside = False
        with writing_to(self.path):
            if not is_run(self._home):
                require_vacant(self._home, self.path)
                return
            self._take_lock(self._home)
        self._moves_aside = fresh
        try:
            self.metadata = {} if fresh else read_metadata(path)
        except StepkitError:
            self.release()
            raise

    @property
    def has_moved(self) -> bool:
        return self.location() != self._home

    def location(self) -> Path | None:
        """The absolute path, or None if the folder was removed or emptied."""
        with self._turn, writing_to(self.path):
            here = self._home if self._lock is None else self._lock.folder()
            return None if here is None or (self.metadata and not (here / METADATA).exists()) else here

    def usable_path(self) -> Path:
        """The path as it was given, for as long as that leads to the folder."""
        here = self.location() or self._home
        with suppress(FileNotFoundError):  # The current directory may be gone.
            return self._given if Path(os.path.realpath(self._given)) == here else here
        return here

    def address(self) -> Path | str:
        """What opens the run again."""
        return self.usable_path()

    def checkpoints(self) -> Place:
        return self.usable_path() / CHECKPOINTS

    def require_lease(self) -> None:
        """Cheap while the lease is being renewed."""
        if self._lock is not None:
            with writing_to(self.path, _AFTER_A_FAILURE):
                self._lock.lease.require()

    def fence(self) -> None:
        """Before a change to the checkpoints in this folder."""
        if self._lock is not None:
            self._lock.lease.require(asking=True)

    def fence_store(self) -> None:
        """Before a change to `checkpoints()`."""
        self.fence()

    def saving(self, iteration: int, best: int | None, keep: int) -> AbstractContextManager[None]:
        """Around the writing of a checkpoint."""
        return nullcontext()

    def flush(self, *, patient: bool = True, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Returns once all that was written is where the run lies."""

    def claim(self) -> None:
        with writing_to(self.path):
            if self._moves_aside:
                self._move_aside()
            if self._lock is None:
                self._home.mkdir(parents=True, exist_ok=True)
                self._take_lock(self._home)
                require_vacant(self._home, self.path)  # Another process may have come and gone meanwhile.

    def write(self, action: Callable[[Path], object], part: str = "", *, rescuing: bool = False) -> None:
        """Calls `action` with the path of `part`. If the folder was removed, only `rescuing` writes, in a new one."""
        with writing_to(self.path / part, _AFTER_A_FAILURE):
            while here := self._rescued() if rescuing else self.location():
                try:
                    self.require_lease()
                    action(here / part)
                except Exception:
                    if self.location() == here:  # Or else it moved during the write.
                        raise
                else:
                    return

    def put(self, name: str, content: bytes) -> None:
        """Writes one of the essentials."""
        with self._turn:
            self.essentials[name] = content
            self.write(lambda here: replace_file(here / name, content))

    def note(self, **metadata: Any) -> None:
        with self._turn:
            metadata = {"format": FORMAT, **self.metadata, **metadata}
            self.put(METADATA, as_stored(metadata))
            self.metadata = metadata

    def release(self) -> None:
        if self._lock is not None:
            lock, self._lock = self._lock, None
            lock.release()

    def _rescued(self) -> Path:
        """Never under the old name, which another run may have by now."""
        with self._turn:
            if here := self.location():
                return here
            here = vacant_name(next(filter(Path.is_dir, self._home.parents)), f"{self._home.name}.rescued")
            here.mkdir()
            self._take_lock(here)
            for name, content in self.essentials.items():
                replace_file(here / name, content)
            self.was_rescued = True
            return here

    def _take_lock(self, folder: Path) -> None:
        has_leases = glance_at(folder).get("format", 0) > _LAST_FORMAT_WITHOUT_LEASES
        before, self._lock = self._lock, FolderLock(folder, self.path, has_leases=has_leases)
        if before is not None:
            before.release()

    def _move_aside(self) -> None:
        self.fence()
        move_run_aside(self._home)
        if self.location() != self._home:
            RunFolder.release(self)
        self._moves_aside = False


def move_run_aside(run: Place) -> None:
    aside = vacant_beside(run, (f"{run.name}.old{number}" for number in itertools.count(1)))
    move_folder(run, aside, stays=lambda name: name == LOCK or name.startswith(f"{LEASE}/"))
    logger.info(f"Moved the old run to {aside}.")


def require_vacant(folder: Place, name: object) -> None:
    if folder.is_file():
        raise StepkitError(f"{name} is a file. Give --run-dir a new or an empty folder.")
    ours = {LOCK, LEASE, METADATA + PARTIAL, "lost+found"}  # The last stands in any newly mounted volume.
    # Some stores go on listing a folder that has lost its last file.
    if other := next((each for each in sorted(set(names_in(folder)) - ours) if is_taken(folder / each)), None):
        raise StepkitError(
            f"{name} is not empty (it holds {other}) and is not a stepkit run. Give --run-dir a new or an empty folder."
        )
