"""The one rule for `checkpoints`, on a disk or in a store: a checkpoint counts once its manifest is in its folder.

The manifest comes last and goes first, so at no moment is there less than the last whole checkpoint.
"""

import itertools
import os
import re
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path

from stepkit.store.files import PARTIAL, flush_to_disk, writing_to
from stepkit.store.places.place import Place, copy, folders_in, move_folder, names_in, put, vacant_beside
from stepkit.store.places.remote import Remote

CHECKPOINTS = "checkpoints"
MANIFEST = "manifest.json"
FILES = (MANIFEST, "state.index", "state.data-00000-of-00001")

_REPLACED = ".replaced"
_NAME = re.compile(r"(\d{9,})(\.partial|\.replaced)?")
_OURS = re.compile(rf"({'|'.join(map(re.escape, FILES))})(\.partial)?|state\..*\.tempstate.*")


class Commits:
    def __init__(self, path: Place, fence: Callable[[], None] = lambda: None) -> None:
        """`fence` is called before each change, and raises if this job may no longer make it."""
        self.path = path
        self._fence = fence

    def folder_of(self, iteration: int) -> Place:
        return self.path / f"{iteration:09d}"

    def folders(self) -> list[Place]:
        """Oldest first, damaged ones too. One with only a user's files is what rotation has left of a checkpoint."""
        contents, found = self._contents(), []
        for name in _steps_in(contents):
            files = contents.get(name, set())
            if MANIFEST not in files and MANIFEST in contents.get(name + _REPLACED, ()):
                found.append(self.path / (name + _REPLACED))
            elif MANIFEST in files or (name + PARTIAL not in contents and self._is_damaged(name, files)):
                found.append(self.path / name)
        return found

    def whole(self) -> list[int]:
        """The steps that count, oldest first."""
        names = (name for name, files in self._contents().items() if MANIFEST in files and not name.endswith(PARTIAL))
        return sorted({int(name.removesuffix(_REPLACED)) for name in names})

    def commit(self, source: Path, iteration: int) -> None:
        """From a folder with the finished files, which on a disk is `<name>.partial`. It follows a `tidy`."""
        folder = self.folder_of(iteration)
        marker, replaced = (self.path / (folder.name + suffix) for suffix in (PARTIAL, _REPLACED))
        self._fence()
        if isinstance(marker, Remote):
            (marker / MANIFEST).write_bytes(b"")
        if isinstance(folder, Path) and os.path.lexists(folder) and (folder.is_symlink() or not folder.is_dir()):
            folder.rename(str(replaced))
        elif held := set(names_in(folder)):
            if held.issuperset(FILES):  # Saved before its epoch was evaluated, and now again after.
                self._copy(folder, replaced)
            self._remove(folder)
        for name in reversed(FILES):
            self._fence()
            put(source / name, folder / name)
        if isinstance(self.path, Path):
            flush_to_disk(self.path)
        self.tidy()

    def rotate(self, keep: int, spare: Container[int | None]) -> None:
        contents = self._contents()
        kept = [name for name in _steps_in(contents) if MANIFEST in contents.get(name, ())][-keep:]
        for name in _steps_in(contents):
            if kept and int(name) < int(kept[0]) and int(name) not in spare:
                self._remove(self.path / name)

    def tidy(self) -> None:
        """Clears away what an unfinished commit has left, and puts back what it was replacing."""
        contents = self._contents()
        for name in _steps_in(contents):
            left = [name + suffix for suffix in (_REPLACED, PARTIAL) if name + suffix in contents]
            if left and MANIFEST not in contents.get(name, ()):
                self._remove(self.path / name)
                if contents.get(name + _REPLACED, set()).issuperset(FILES):
                    self._copy(self.path / (name + _REPLACED), self.path / name)
            for each in (self.path / each for each in left):
                self._remove(each)
                if isinstance(each, Path) and os.path.lexists(each):
                    self.move_aside(each, "kept")

    def move_aside(self, folder: Place, label: str) -> Place:
        names = (f"{folder.name.partition('.')[0]}.{label}{number or ''}" for number in itertools.count())
        with writing_to(self.path):
            self._fence()
            move_folder(folder, aside := vacant_beside(folder, names))
        return aside

    def _contents(self) -> dict[str, set[str]]:
        return folders_in(self.path, _NAME.fullmatch)

    def _is_damaged(self, name: str, files: set[str]) -> bool:
        is_empty = not files and isinstance(folder := self.path / name, Path) and folder.is_dir()
        return is_empty or not files.isdisjoint(FILES)

    def _copy(self, folder: Place, target: Place) -> None:
        for name in reversed(FILES):
            self._fence()
            copy(folder / name, target / name)

    def _remove(self, folder: Place) -> None:
        """Only what stepkit and TensorFlow wrote: a user's file keeps its folder, and a link is the user's."""
        if isinstance(folder, Path) and folder.is_symlink():
            return
        for name in sorted(filter(_OURS.fullmatch, names_in(folder))):  # The manifest is the first.
            self._fence()
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()


def is_checkpoint_file(name: str) -> bool:
    """For a path from the run's folder. Damaged checkpoints count, and a user's files beside them do not."""
    match = re.fullmatch(rf"{CHECKPOINTS}/\d{{9,}}(\.\w+)?/(.*)", name)
    return match is not None and _OURS.fullmatch(match[2]) is not None


def _steps_in(contents: dict[str, set[str]]) -> list[str]:
    return sorted({name.partition(".")[0] for name in contents}, key=int)
