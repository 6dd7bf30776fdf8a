"""A run's folder: who owns it, where it is, and `run.json`."""

import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.store.files import PARTIAL, replace_file, vacant_name, writing_to
from stepkit.store.lock import LOCK, FolderLock

FORMAT = 2
RECIPE_COPY = "recipe.py"

_METADATA = "run.json"
_AFTER_A_FAILURE = "Earlier checkpoints are untouched, and the run continues from them when it is started again."


class RunFolder:
    """Nothing is written before `claim`, so a start that is refused leaves no trace.

    Writes go wherever the locked folder is now, whatever becomes of its name or of the current directory.
    """

    def __init__(self, path: str | Path, *, fresh: bool) -> None:
        self.path = Path(path).expanduser()  # As it was given, for messages.
        self.metadata: dict[str, Any] = {}  # What run.json holds: empty for a new run.
        self.essentials: dict[str, bytes] = {}  # The files that a run needs beside a checkpoint.
        self.was_rescued = False
        self._home = Path(os.path.realpath(self.path))
        self._lock: FolderLock | None = None
        self._turn = threading.RLock()  # Checkpoints are written by another thread.
        self._moves_aside = False
        with writing_to(self.path):
            if not is_run(self._home):
                self._require_vacant()
                return
            self._take_lock(self._home)
        self._moves_aside = fresh
        try:
            self.metadata = {} if fresh else read_metadata(self.path)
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
            return None if here is None or (self.metadata and not (here / _METADATA).exists()) else here

    def usable_path(self) -> Path:
        """The path as it was given, for as long as that leads to the folder."""
        here = self.location() or self._home
        with suppress(FileNotFoundError):  # The current directory may be gone.
            return self.path if Path(os.path.realpath(self.path)) == here else here
        return here

    def claim(self) -> None:
        with writing_to(self.path):
            if self._moves_aside:
                self._move_aside()
            if self._lock is None:
                self._home.mkdir(parents=True, exist_ok=True)
                self._take_lock(self._home)
                self._require_vacant()  # Another process may have come and gone meanwhile.

    def write(self, action: Callable[[Path], object], part: str = "", *, rescuing: bool = False) -> None:
        """Calls `action` with the path of `part`. If the folder was removed, only `rescuing` writes, in a new one."""
        with writing_to(self.path / part, _AFTER_A_FAILURE):
            while here := self._rescued() if rescuing else self.location():
                try:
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
            self.put(_METADATA, json.dumps(metadata, indent=2, allow_nan=False).encode() + b"\n")
            self.metadata = metadata

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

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
        try:
            lock = FolderLock(folder)
        except TimeoutError:
            raise StepkitError(
                f"{self.path} is in use by another process. Let that one end, or choose another --run-dir."
            ) from None
        self.release()
        self._lock = lock

    def _require_vacant(self) -> None:
        if self._home.is_file():
            raise StepkitError(f"{self.path} is a file. Give --run-dir a new or an empty folder.")
        ours = {LOCK, _METADATA + PARTIAL, "lost+found"}  # The last stands in any newly mounted volume.
        if self._home.is_dir() and (others := {each.name for each in self._home.iterdir()} - ours):
            raise StepkitError(
                f"{self.path} is not empty (it holds {min(others)}) and is not a stepkit run. "
                "Give --run-dir a new or an empty folder."
            )

    def _move_aside(self) -> None:
        aside = self._home.rename(vacant_name(self._home.parent, f"{self._home.name}.old"))
        self.release()
        logger.info(f"Moved the old run to {aside}.")


def is_run(path: Path) -> bool:
    """Other tools write a run.json too, and ours may be damaged."""
    metadata = path / _METADATA
    return metadata.is_file() and ((path / LOCK).exists() or b'"stepkit"' in metadata.read_bytes())


def read_metadata(path: Path) -> dict[str, Any]:
    try:
        metadata = json.loads((path / _METADATA).read_bytes())
        check_format(metadata["format"], path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StepkitError(
            f"{path / _METADATA} cannot be read ({error}). Put a copy of it back, or start a new run from its weights "
            f"with --init-from {path / 'checkpoints'} and another --run-dir."
        ) from None
    return metadata


def glance_at_metadata(path: str | Path | None) -> dict[str, Any]:
    """Without the lock, and empty if they cannot be read."""
    with suppress(StepkitError):
        return {} if path is None else read_metadata(Path(path).expanduser())
    return {}


def check_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise StepkitError(
            f"{path} has format {version}, from a later stepkit; this one reads up to format {FORMAT}. Upgrade stepkit."
        )
