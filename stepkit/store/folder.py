"""A run's folder: who owns it, and `run.json`."""

import fcntl
import itertools
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from stepkit.base.errors import StepkitError
from stepkit.base.notices import notices
from stepkit.store.files import PARTIAL, replace_file, writing_to

FORMAT = 1
RECIPE_COPY = "recipe.py"

_FACTS = "run.json"
_LOCK = ".lock"
_GLANCE_SECONDS = 0.2  # For which `is_in_use` may hold the lock.


class RunFolder:
    """Nothing is written before `claim`, so a start that is refused leaves no trace."""

    def __init__(self, path: str | Path, *, fresh: bool) -> None:
        self.path = Path(path).expanduser()
        self.facts: dict[str, Any] = {}  # What run.json holds: empty for a new run.
        self._lock: filelock.BaseFileLock | None = None
        self._moves_aside = False
        if is_run(self.path):
            self._take_lock()
            self._moves_aside = fresh
            try:
                self.facts = {} if fresh else read_facts(self.path)
            except StepkitError:
                self.release()
                raise
        else:
            self._require_vacant()

    def claim(self) -> None:
        with writing_to(self.path):
            if self._moves_aside:
                self._move_aside()
            if self._lock is None:
                self.path.resolve().mkdir(parents=True, exist_ok=True)
                self._take_lock()
                self._require_vacant()  # Another process may have come and gone meanwhile.

    def note(self, **facts: Any) -> None:
        self.facts = {"format": FORMAT, **self.facts, **facts}
        with writing_to(self.path):
            replace_file(self.path / _FACTS, json.dumps(self.facts, indent=2, allow_nan=False).encode() + b"\n")

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def _take_lock(self) -> None:
        # The system drops this kind of lock with its process, so a dead owner's is never in the way.
        lock = filelock.FileLock(self.path.resolve() / _LOCK, timeout=_GLANCE_SECONDS)
        with writing_to(self.path):
            try:
                lock.acquire()
            except filelock.Timeout:
                raise StepkitError(
                    f"{self.path} is in use by another process. Let that one end, or choose another --run-dir."
                ) from None
        self._lock = lock

    def _require_vacant(self) -> None:
        if self.path.is_file():
            raise StepkitError(f"{self.path} is a file. Give --run-dir a new or an empty folder.")
        ours = {_LOCK, _FACTS + PARTIAL, "lost+found"}  # The last stands in any newly mounted volume.
        if self.path.is_dir() and (others := {each.name for each in self.path.iterdir()} - ours):
            raise StepkitError(
                f"{self.path} is not empty (it holds {min(others)}) and is not a stepkit run. "
                "Give --run-dir a new or an empty folder."
            )

    def _move_aside(self) -> None:
        here = self.path.resolve()
        names = (here.with_name(f"{here.name}.old{number}") for number in itertools.count(1))
        aside = here.rename(next(name for name in names if not name.exists()))
        self.release()
        notices.info(f"Moved the old run to {aside}.")


def is_run(path: Path) -> bool:
    """Other tools write a run.json too, and ours may be damaged."""
    facts = path / _FACTS
    return facts.is_file() and ((path / _LOCK).exists() or b'"stepkit"' in facts.read_bytes())


def is_in_use(path: Path) -> bool:
    """It needs no leave to write."""
    try:
        with (path / _LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def read_facts(path: Path) -> dict[str, Any]:
    try:
        facts = json.loads((path / _FACTS).read_bytes())
        check_format(facts["format"], path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StepkitError(
            f"{path / _FACTS} cannot be read ({error}). Put a copy of it back, or start a new run from its weights "
            f"with --init-from {path / 'checkpoints'} and another --run-dir."
        ) from None
    return facts


def glance_at_facts(path: str | Path | None) -> dict[str, Any]:
    """Without the lock, and empty if they cannot be read."""
    with suppress(StepkitError):
        return {} if path is None else read_facts(Path(path).expanduser())
    return {}


def check_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise StepkitError(
            f"{path} has format {version}, from a later stepkit; this one reads up to format {FORMAT}. Upgrade stepkit."
        )
