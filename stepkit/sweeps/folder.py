"""A sweep's folder: its lock, and `sweep.json`, which says which settings each trial's folder stands for."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.store.files import PARTIAL, replace_file, vacant_name, writing_to
from stepkit.store.lock import LOCK, FolderLock
from stepkit.store.metadata import SWEEP_FILE, is_run
from stepkit.store.places.holders import LEASE
from stepkit.store.places.place import move_folder, names_in
from stepkit.sweeps.names import name_for
from stepkit.sweeps.space.trial import Trial, defining, definition, differing

OUTPUT = "output"

_FORMAT = 1
_Entry = dict[str, Any]  # "settings", and as "swept" the keys of those that differed between the trials of its time.


class SweepFolder:
    def __init__(self, path: Path, lock: FolderLock, varying: Collection[str]) -> None:
        self.path = path
        self._lock, self._varying = lock, sorted(varying)
        stored = _read_index(path / SWEEP_FILE)
        self._entries = {name: each for name, each in stored.items() if os.path.lexists(path / name)}
        self.earlier = list(self._entries)
        self._alike: dict[Hashable, list[str]] = defaultdict(list)
        for name, entry in self._entries.items():
            self._alike[definition(entry["settings"])].append(name)
        self._taken = {name.casefold() for name in names_in(path)}  # Some disks do not tell the cases apart.
        self._stored = dict(self._entries)
        self._write()

    def find(self, trial: Trial) -> str | None:
        """The name that it has here, under whatever flags it was started."""

        def changes(name: str) -> list[str]:
            return differing(self._entries[name]["settings"], trial.settings)

        alike = self._alike.get(definition(trial.settings), [])
        fitting = (name for name in alike if {*self._varying, *self._entries[name]["swept"]}.isdisjoint(changes(name)))
        return min(fitting, key=lambda name: len(changes(name)), default=None)

    def name_of(self, trial: Trial) -> str:
        if trial.refusal is None and (name := self.find(trial)) is not None:
            return name
        name = name_for({**self._news(trial), **trial.values}, lambda each: each.casefold() in self._taken)
        self._taken.add(name.casefold())
        if trial.refusal is None:
            self._entries[name] = {"settings": trial.settings, "swept": self._varying}
            self._alike[definition(trial.settings)].append(name)
        return name

    def enter(self, name: str, trial: Trial) -> None:
        """Before each start of a trial."""
        self._stored[name] = self._entries[name] | {"settings": trial.settings}
        self._write()

    def _news(self, trial: Trial) -> dict[str, Any]:
        """What all trials now have otherwise than the folder's first one."""
        if not self.earlier or trial.refusal:
            return {}
        first, now = self._entries[self.earlier[0]]["settings"], trial.settings
        keys = set(differing(first, now)) & {*defining(first), *defining(now)}
        return {key: now.get(key) for key in keys.difference(self._varying)}

    def _write(self) -> None:
        with writing_to(self.path):
            self._lock.lease.require()
            replace_file(
                self.path / SWEEP_FILE, json.dumps({"format": _FORMAT, "trials": self._stored}, indent=2).encode()
            )
            (self.path / OUTPUT).mkdir(exist_ok=True)


@contextmanager
def opened(path: Path, varying: Collection[str], *, fresh: bool) -> Iterator[SweepFolder]:
    """Raises `InUse` while another sweep has it."""
    if fresh and (path / SWEEP_FILE).is_file():
        with _locked(path), writing_to(path):
            home = path.resolve()
            aside = vacant_name(home.parent, f"{home.name}.old")
            move_folder(home, aside, stays=lambda name: name == LOCK or name.startswith(f"{LEASE}/"))
        logger.info(f"Moved the old sweep to {aside}.")
    with _locked(path) as lock:
        yield SweepFolder(path, lock, varying)


@contextmanager
def _locked(path: Path) -> Iterator[FolderLock]:
    with writing_to(path):
        _require_ours(path)
        path.resolve().mkdir(parents=True, exist_ok=True)
        lock = FolderLock(path.resolve(), path, has_leases=True)
    try:
        yield lock
    finally:
        lock.release()


def _require_ours(path: Path) -> None:
    fix = "Give --run-dir a new or an empty folder."
    if path.is_file() or is_run(path):
        raise StepkitError(f"{path} is {'a file' if path.is_file() else 'a single run'}, not a sweep. {fix}")
    others = set(names_in(path)) - {LOCK, LEASE, SWEEP_FILE + PARTIAL, "lost+found"}
    if others and not {SWEEP_FILE, LOCK} <= set(names_in(path)) and not _is_index(path / SWEEP_FILE):
        raise StepkitError(f"{path} is not empty (it holds {min(others)}) and is not a stepkit sweep. {fix}")


def _is_index(file: Path) -> bool:
    """Other tools write a sweep.json too."""
    return file.is_file() and b'"format"' in file.read_bytes() and b'"trials"' in file.read_bytes()


def _read_index(file: Path) -> dict[str, _Entry]:
    if not file.exists():
        return {}
    try:
        index = json.loads(file.read_bytes())
        if index["format"] > _FORMAT:
            raise StepkitError(f"{file} is from a later stepkit. Upgrade stepkit.")
        trials = index["trials"].items()
        return {name: {"settings": dict(each["settings"]), "swept": list(each["swept"])} for name, each in trials}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StepkitError(
            f"{file} cannot be read ({error}). Put a copy of it back, or start over with --fresh."
        ) from None
